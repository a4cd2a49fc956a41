import contextlib
import subprocess

import pytest

from support import daemons


@pytest.fixture(scope="session")
def daemon_nursery():
    with contextlib.closing(daemons.start_nursery()) as nursery:
        yield nursery


@pytest.fixture(scope="session")
def plain_program(tmp_path_factory):
    return daemons.compile_plain_worker(tmp_path_factory.mktemp("plain"))


@pytest.fixture
def bare(daemon_nursery, plain_program):
    """A node whose daemon has not been started."""
    with contextlib.closing(daemons.DaemonHost(daemon_nursery, plain_program)) as node:
        yield node


@pytest.fixture
def node(bare):
    """Its patience is endless, so that whatever it recovers, it recovers by knowing of a death."""
    return bare.start("--pool-size", "1MiB", "--patience", "1000")


@pytest.fixture
def impatient(bare):
    return bare.start("--pool-size", "1MiB", "--patience", "0.3")


@pytest.fixture(scope="session")
def container():
    """The start of a command that runs as process 1 of a PID namespace."""
    launcher = "unshare", "--user", "--map-root-user", "--pid", "--kill-child"
    if subprocess.run([*launcher, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this host does not let the tests make a PID namespace")
    return launcher
