import logging
import os

import pytest

from support.libraries import skip_if_lacking

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}


def pytest_runtest_setup(item):
    skip_if_lacking(item)


@pytest.fixture
def make_shell(tmp_path):
    from shells import Shell
    from vllm.platforms.interface import CpuArchEnum, Platform

    shells = []

    def make(*kinds, **options):
        shells.append(Shell(tmp_path, *kinds, **options))
        return shells[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Platform, "get_cpu_architecture", classmethod(lambda _: CpuArchEnum.OTHER))  # no Triton
        yield make
    for shell in shells:
        shell.close()


@pytest.fixture
def warnings(caplog, monkeypatch):
    """The connector's own, once each. vLLM has warnings for every shell."""
    logger = logging.getLogger("vllm.fsmkv")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.filtering(logging.Filter(logger.name)):
        yield caplog
