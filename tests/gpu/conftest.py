import pytest

from fsmkv import Error
from fsmkv.gpu import cuda
from support import double, gpus
from support.double import machine


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="module")
def _library(builds):
    if gpus.IS_REAL:
        try:
            yield cuda.cupy()
        except Error as problem:
            pytest.skip(str(problem))
    else:
        with double.installed(builds) as cupy:
            yield cupy


@pytest.fixture
def gpu(_library):
    """CuPy, or its double, which must have seen nothing amiss. List it before the engines."""
    yield _library
    if not gpus.IS_REAL:
        seen, machine.violations = machine.violations, []
        machine.recover()
        cuda.can_read.cache_clear()
        assert seen == []


@pytest.fixture
def make_model(gpu):
    models = []
    yield lambda: models.append(gpus.Model()) or models[-1]
    for model in models:
        model.resume()
    gpu.cuda.runtime.deviceSynchronize()
