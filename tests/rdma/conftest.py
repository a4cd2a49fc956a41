"""Real verbs between two kernels. `make test-rdma` runs these, and boots the guests once for all of them."""

import compileall
import contextlib
import os
from pathlib import Path

import pytest

from support.hosts import SECRET
from support.nodes import Node
from support.pairs import Pair
from support.rdma import inside
from support.rdma.guests import REPOSITORY, on_each, two_guests
from support.rdma.image import Image

FOLDER = Path(os.environ.get("FSMKV_TEST_RIG") or REPOSITORY / "build/rdma").resolve()
UCX_WITH_VERBS = FOLDER / "ucx"


@pytest.fixture(scope="session")
def guests(tmp_path_factory):
    """Prefill's and decode's."""
    for sources in "fsmkv", "tests/support":  # They cannot write there, and are slow to compile.
        compileall.compile_dir(REPOSITORY / sources, quiet=1)
    with two_guests(Image(FOLDER), tmp_path_factory.mktemp("guests"), [FOLDER]) as booted:
        yield booted


@pytest.fixture(autouse=True)
def _heal_and_show_the_consoles(guests):
    seen = [len(guest.console.read_bytes()) for guest in guests]
    yield
    for guest, start in zip(guests, seen, strict=True):
        guest.run(inside.heal)
        print(f"{guest.address}:\n{guest.console.read_bytes()[start:].decode(errors='replace')}")


@pytest.fixture(scope="session")
def set_up_for():
    """The variables that docs/transports.md asks for, by transport."""

    def variables(transport):
        if transport == "ucx":
            if not UCX_WITH_VERBS.exists():
                pytest.skip("UCX with verbs comes from conda-forge, and needs micromamba")
            return {"LD_LIBRARY_PATH": f"{UCX_WITH_VERBS}/lib", "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "true"}
        return {"LD_PRELOAD": "libibverbs.so.1"} if transport.startswith("nixl") else {}

    return variables


@pytest.fixture(scope="session")
def nursery_for(set_up_for):
    return lambda guest, transport: guest.nursery(transport.partition("-")[0], **set_up_for(transport))


@pytest.fixture
def new_node(nursery_for):
    def make(guest, transport, *, nursery=None, **variables):
        node = Node(nursery or nursery_for(guest, transport), transport)
        cleanup.callback(node.dispose)
        node.run(inside.suit_to_emulation, **variables)
        return node.start(listen=f"{guest.address}:0", secret=SECRET)

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.fixture
def new_pair(guests, new_node):
    return lambda transport, **variables: Pair(
        *on_each(guests, lambda guest: new_node(guest, transport, **variables))
    )
