"""What `make test` does not install, for the tests that need some of it."""

import os
import shutil
from importlib.machinery import PathFinder

import pytest

from fsmkv.transports import TRANSPORTS

NAMES_ON_THE_WIRE = {name.partition("-")[0] for name in TRANSPORTS}

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HAS_REAL_GPU = bool(os.environ.get("FSMKV_TEST_GPU"))

_MODULES = {"ucx": "ucxx", "nixl": "nixl_cu12", "mpi": "mpi4py"}

# `make scenarios` names here the transports that the tests are to use in place of shm and tcp.
CHOSEN = os.environ.get("FSMKV_TEST_TRANSPORTS", "").split()

# Within a host NIXL reads directly only by UCX's cma, which crashes AddressSanitizer and so is off under it.
needs_cma = pytest.mark.not_under_sanitizers


def needs(what):
    """Marks a test for `make test-extras`. It names a transport, a module, "chromium" or "gpu"."""
    return pytest.mark.needs(what)


def each(*transports):
    return [pytest.param(transport, marks=needs(transport)) for transport in transports]


def skip_if_lacking(item):
    for what in (mark.args[0] for mark in item.iter_markers("needs") if mark.args):
        if what == "gpu":
            if not HAS_REAL_GPU:
                pytest.skip("it needs a real GPU: make test-gpu runs it")
        elif what == "chromium":
            if not CHROMIUM:
                pytest.skip("there is no chromium on PATH")
        elif not _is_installed(module := _MODULES.get(what.partition("-")[0], what)):
            pytest.skip(f"{module} is not installed; make extras gets it")


def _is_installed(module):
    """By the path, since the test double of CuPy may be among the loaded modules."""
    return PathFinder.find_spec(module) or PathFinder.find_spec(module.replace("cu12", "cu13"))
