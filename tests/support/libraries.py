"""The optional libraries, for tests that need one."""

import os
from importlib.util import find_spec

import pytest

from fsmkv.transports import TRANSPORTS

NAMES_ON_THE_WIRE = {name.partition("-")[0] for name in TRANSPORTS}

_MODULES = {"ucx": "ucxx", "nixl": "nixl_cu12", "mpi": "mpi4py"}

# `make scenarios` names here the transports that the tests are to use in place of shm and tcp.
CHOSEN = os.environ.get("FSMKV_TEST_TRANSPORTS", "").split()


def needs(transport):
    module = _MODULES[transport.partition("-")[0]]
    is_installed = find_spec(module) or find_spec(module.replace("cu12", "cu13"))
    return pytest.mark.skipif(not is_installed, reason=f"{module} is not installed; make extras gets it")


def each(*transports):
    return [pytest.param(transport, marks=needs(transport)) for transport in transports]
