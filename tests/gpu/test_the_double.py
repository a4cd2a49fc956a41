"""The double imitates only what CuPy and the driver really have, and its streams really are asynchronous."""

import inspect
import re
import threading
from pathlib import Path

import pytest

from fsmkv.gpu import cuda
from support.double import library, machine
from support.gpus import double_only, real_only
from support.libraries import needs


@pytest.fixture
def real():
    import cupy

    return cupy


def imitations(fake, real, path="cupy"):
    for name, value in vars(fake).items():
        if not name.startswith("_") or name.startswith(("__dlpack", "__cuda")):
            assert hasattr(real, name), f"{path}.{name}"
            yield f"{path}.{name}", value, getattr(real, name)
            if isinstance(value, type | library.SimpleNamespace):
                yield from imitations(value, getattr(real, name), f"{path}.{name}")


@needs("cupy")
def test_each_name_is_cupys_with_its_value_or_its_parameters(real):
    assert real is not library.cupy
    compared = 0
    for path, fake, true in imitations(library.cupy, real):
        if isinstance(fake, int):
            assert fake == true, path
        elif ".runtime." in path and not isinstance(fake, type):
            # Cython puts the signature in the first line, as in `malloc(size_t size) -> intptr_t`.
            listed = re.match(r"\w+\((.*?)\)", true.__doc__)[1].split(",")
            wanted = [(part.split("=")[0].split()[-1], "=" in part) for part in listed if part]
            given = inspect.signature(fake).parameters.values()
            assert [(each.name, each.default is not each.empty) for each in given] == wanted, path
            compared += 1
    assert compared > 25


@needs("cupy")
def test_its_errors_are_caught_and_read_as_cupys_are(real):
    assert issubclass(real.cuda.driver.CUDADriverError, cuda.CudaError)
    error = real.cuda.runtime.CUDARuntimeError(machine.ILLEGAL_ADDRESS)
    assert isinstance(error, cuda.CudaError)
    assert (error.status, "IllegalAddress" in str(error)) == (machine.ILLEGAL_ADDRESS, True)
    assert "PeerAccessAlreadyEnabled" in str(type(error)(cuda._PEER_ACCESS_ALREADY_ENABLED))
    assert real.cuda.runtime.cudaIpcMemLazyEnablePeerAccess == cuda._LAZY_PEER_ACCESS
    assert real.cuda.runtime.streamCaptureModeRelaxed == cuda._RELAXED_CAPTURE_MODE


@needs("cupy")
def test_each_driver_call_is_declared_in_cudas_header():
    nvidia = pytest.importorskip("nvidia", reason="it needs nvidia-cuda-runtime, for cuda.h")
    headers = [header for folder in nvidia.__path__ for header in Path(folder).glob("*/include/cuda.h")]
    if not headers:
        pytest.skip("it needs nvidia-cuda-runtime, for cuda.h")
    header = headers[0].read_text()
    for symbol, types in (cuda.QUICK_CALLS | cuda.SLOW_CALLS).items():
        name = symbol.removesuffix("_v2")
        assert bool(re.search(rf"#define {name} +{name}_v2\n", header)) == (name != symbol), symbol
        parameters = re.search(rf"CUresult CUDAAPI {name}\((.*)\);", header)[1].split(",")
        assert ["*" in each for each in parameters] == [hasattr(each, "contents") for each in types], symbol


@real_only
def test_the_driver_has_each_call(gpu):
    assert all(cuda._addresses((*cuda.QUICK_CALLS, *cuda.SLOW_CALLS)))


@double_only
def test_a_stream_runs_later_on_another_thread_and_beside_the_others(gpu, make_model):
    paused, other, ran_on = make_model(), make_model(), []
    resume = paused.pause()
    machine.streams[paused.ptr].enqueue(lambda: ran_on.append(threading.current_thread()))
    with cuda.on(0):
        gpu.cuda.runtime.streamSynchronize(other.ptr)
        assert ran_on == []
        resume()
        gpu.cuda.runtime.streamSynchronize(paused.ptr)
    assert ran_on not in ([], [threading.current_thread()])


@double_only
def test_it_notices_the_default_stream_and_a_missing_context(gpu):
    with pytest.raises(cuda.CudaError), cuda.on(0):
        gpu.cuda.runtime.streamSynchronize(0)
    with pytest.raises(cuda.CudaError):
        gpu.cuda.runtime.malloc(1)
    assert len(machine.violations) == 2
    machine.violations.clear()
