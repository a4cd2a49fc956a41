"""The double imitates only what CuPy and the driver really have, and its streams really are asynchronous."""

import ctypes
import inspect
import re
import subprocess
import threading
from pathlib import Path

import pytest

from fsmkv import native
from fsmkv.gpu import cuda
from support.double import library, machine
from support.gpus import double_only, real_only
from support.libraries import needs

# A parameter's shape is its size, and whether it is a pointer. `SYMBOL` follows the header's renaming.
PRELUDE = """
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#define TEXT(name) #name
#define SYMBOL(name) TEXT(name)
using Shapes = std::array<int, 12>;
template <class Result, class... Each> constexpr Shapes shapes(Result (*)(Each...)) {
    static_assert(sizeof(Result) == sizeof(int));
    return {(std::is_pointer_v<Each> ? -1 : int(sizeof(Each)))...};
}
"""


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
    assert hasattr(real.cuda.Function, "ptr")  # of what `RawKernel.kernel` gives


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
def test_the_drivers_calls_structures_and_numbers_are_those_of_cudas_header():
    """The compiler judges them, as ctypes has them and as `cuda_wait.c` does."""
    nvidia = pytest.importorskip("nvidia", reason="it needs nvidia-cuda-runtime, for cuda.h")
    headers = [header for folder in nvidia.__path__ for header in Path(folder).glob("*/include/cuda.h")]
    if not headers:
        pytest.skip("it needs nvidia-cuda-runtime, for cuda.h")
    calls = cuda.QUICK_CALLS | cuda.SLOW_CALLS
    in_c = re.search(
        r"typedef struct {[^}]*} Driver;", (Path(native.__file__).parent / "cuda_wait.c").read_text()
    )[0]
    renamed = calls.keys() - {"cuDeviceGetUuid_v2"}  # which CUDA 12 declares beside the first version
    claims = [
        *(f'std::string_view(SYMBOL({name.removesuffix("_v2")})) == "{name}"' for name in renamed),
        *(f"shapes({name}) == Shapes{{{', '.join(map(shape_of, types))}}}" for name, types in calls.items()),
        *(
            f"shapes({name}) == shapes(decltype(Driver::{field})())"
            for name, field in zip(cuda.WAITER_CALLS, re.findall(r"\(\*(\w+)\)", in_c), strict=True)
        ),
        f"sizeof(CUmemAccessDesc) == {ctypes.sizeof(cuda.Access)}",
        f"offsetof(CUmemAccessDesc, location.type) == {cuda.Access.location_type.offset}",
        f"offsetof(CUmemAccessDesc, location.id) == {cuda.Access.location.offset}",
        f"offsetof(CUmemAccessDesc, flags) == {cuda.Access.flags.offset}",
        f"sizeof(CUuuid) == {cuda._UUID_BYTES}",
        f"CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR == {cuda.BY_DESCRIPTOR}",
        f"CU_MEM_LOCATION_TYPE_DEVICE == {cuda.ON_A_DEVICE}",
        f"CU_MEM_ACCESS_FLAGS_PROT_READ == {cuda.READ_ONLY}",
        f"CU_STREAM_CAPTURE_MODE_RELAXED == {cuda._RELAXED_CAPTURE_MODE}",
        f"CUDA_ERROR_NOT_READY == {cuda.NOT_READY}",
        f"CUDA_ERROR_CAPTURED_EVENT == {machine.CAPTURED_EVENT}",
    ]
    program = PRELUDE + in_c + "".join(f"\nstatic_assert({claim});" for claim in claims)
    for header in headers:
        command = ["c++", "-std=c++20", "-fsyntax-only", "-include", header, "-x", "c++", "-"]
        compiled = subprocess.run(command, input=program, capture_output=True, text=True)
        assert (compiled.returncode, compiled.stderr) == (0, "")


def shape_of(kind):
    return "-1" if kind is ctypes.c_void_p or hasattr(kind, "contents") else str(ctypes.sizeof(kind))


@real_only
def test_the_driver_has_each_call(gpu):
    assert all(map(cuda._function, cuda.QUICK_CALLS | cuda.SLOW_CALLS))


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
