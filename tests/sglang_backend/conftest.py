import importlib
import os
import sys
from pathlib import Path

import pytest

from support.hosts import require_namespaces

os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
sys.path.append(str(Path(__file__).with_name("site")))


def pytest_collect_file(file_path):
    """SGLang's classes come into this process only for the tests that have no servers."""
    if file_path.name.startswith("test_") and not file_path.name.startswith("test_real_"):
        importlib.import_module("loaded")


@pytest.fixture(scope="session")
def real_model():
    from servers import REAL_MODEL, download

    return download(REAL_MODEL)


@pytest.fixture(scope="session")
def namespace(real_model, tmp_path_factory):
    """Nothing can be downloaded after this."""
    from servers import Fleet

    require_namespaces()
    Fleet.prepare(tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="module")
def fleet(namespace, tmp_path_factory):
    """For the servers that a file's tests share."""
    from servers import Fleet

    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture
def own_fleet(namespace, tmp_path):
    from servers import Fleet

    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def make_shell(tmp_path_factory):
    from shells import Shell

    shells = []

    def make(*arguments, **options):
        shells.append(Shell(tmp_path_factory.getbasetemp(), *arguments, **options))
        return shells[-1]

    yield make
    for shell in shells:
        shell.close()
