"""The optional libraries, for tests that need one."""

from importlib.util import find_spec

import pytest

_MODULES = {"ucx": "ucxx", "nixl": "nixl_cu12", "mpi": "mpi4py"}


def needs(transport):
    module = _MODULES[transport.partition("-")[0]]
    return pytest.mark.skipif(not find_spec(module), reason=f"{module} is not installed; make extras gets it")


def each(*transports):
    return [pytest.param(transport, marks=needs(transport)) for transport in transports]
