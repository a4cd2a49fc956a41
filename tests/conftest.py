import contextlib
import logging
import resource
import signal

import pytest
from hypothesis import HealthCheck, settings

import fsmkv
from fsmkv.transports.library import load
from support import clock
from support.hosts import Host
from support.libraries import CHOSEN, skip_if_lacking
from support.marks import USUAL_ROUTES

collect_ignore = ["sglang_backend", "vllm_connector"]  # left to their own targets, which have the servers

# A shell's background jobs ignore Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded, so that a red run means a change in the code. `--hypothesis-profile=long` searches afresh.
_UNHURRIED = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", derandomize=True, max_examples=200, **_UNHURRIED)
settings.register_profile("long", derandomize=False, max_examples=5000, **_UNHURRIED)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _engines_clock():
    clock.install()


def pytest_runtest_setup(item):
    skip_if_lacking(item)


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="Write specs/surface.md again from the code.")


@pytest.fixture(params=USUAL_ROUTES)
def transport(request):
    return request.param


@pytest.fixture
def many_descriptors():
    """Enough for 512 engines in this process, each with a cache and both ends of a link."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < (needed := 512 * 30):
        pytest.skip(f"hundreds of engines in one process need {needed:,} descriptors; the limit is {hard:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def make_engine(caplog):
    """Makes engines that are closed after the test, which fails if any of them stopped on a bug."""
    engines = []

    def make(**options):
        engines.append(fsmkv.Engine(**options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
    records = [*caplog.get_records("call"), *caplog.records]
    assert [record.exc_text for record in records if record.levelno >= logging.CRITICAL] == []


@pytest.fixture
def prefill(make_engine, transport):
    return make_engine(transport=transport)


@pytest.fixture
def decode(make_engine, transport):
    return make_engine(transport=transport)


@pytest.fixture(scope="session")
def ucx_before_mpi():
    """MPICH brings an older UCX, after which no later test in this process could load UCXX."""
    with contextlib.suppress(fsmkv.Error):
        load("ucx", "ucxx._lib.libucxx")


@pytest.fixture
def two_hosts(tmp_path):
    """With nothing between them yet."""
    with contextlib.closing(Host(1, tmp_path)) as one, contextlib.closing(Host(2, tmp_path)) as other:
        yield one, other


def pytest_collection_modifyitems(items):
    """With chosen transports, keep the tests that use them. A scripted peer speaks only shm and tcp."""
    if CHOSEN:
        items[:] = [item for item in items if _uses_a_chosen_transport(item)]


def _uses_a_chosen_transport(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    is_chosen = parameters.get("route", parameters.get("transport")) in CHOSEN
    return is_chosen and "scripted_peer" not in item.fixturenames
