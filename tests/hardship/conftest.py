import contextlib
import os
from pathlib import Path

import pytest

from support import daemons
from support.nursery import Child


@pytest.fixture(scope="session")
def hardship_nursery():
    with contextlib.closing(daemons.start_nursery()) as nursery:
        nursery.run(exec, "import gc, support.shortages; gc.freeze()")
        yield nursery


@pytest.fixture
def new_child(hardship_nursery):
    """Makes processes that can be deprived of things with no harm to any other."""
    with contextlib.ExitStack() as cleanup:

        def make(kind=Child, *arguments):
            cleanup.callback((child := kind(hardship_nursery, *arguments)).dispose)
            return child

        yield make


@pytest.fixture
def daemon(hardship_nursery):
    with contextlib.closing(daemons.DaemonHost(hardship_nursery, None)) as node:
        yield node.start("--pool-size", "1MiB")


@pytest.fixture
def other_users(hardship_nursery, request):
    """Children can then `shortages.become` them, and still run the functions of the test's own file."""
    if os.geteuid() or Path("/proc/self/uid_map").read_text().split()[:2] != ["0", "0"]:
        pytest.skip("only the host's root can become another user")
    hardship_nursery.run(exec, f"import sys; sys.path.append({str(request.path.parent)!r})")
    hardship_nursery.run(exec, f"import {request.module.__name__}")
