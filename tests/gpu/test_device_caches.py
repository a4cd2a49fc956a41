"""Allocating and registering device memory, and the errors for what cannot be."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import current_thread
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

import fsmkv
from fsmkv import Error
from fsmkv.gpu import cuda, tensors
from support import double, gpus, internals
from support.contents import LAYOUT, eventually
from support.double import machine
from support.gpus import GPU, double_only, has_arrived, real_only
from support.libraries import needs
from support.pairs import succeed

SHAPE = (4, 8, 2, 4, 16, 16)


@pytest.fixture
def engine(gpu, make_engine):
    with cuda.on(0):
        yield make_engine()


class Foreign:
    """Some other library's tensor: only DLPack, with a type that NumPy and CuPy may both lack."""

    def __init__(self, array, code, *, versioned=True, flags=0):
        self._array, self._code, self._versioned, self._flags = array, code, versioned, flags
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream=None, **newer):
        if newer and not self._versioned:
            raise TypeError("unexpected keyword argument 'max_version'")
        capsule = self._array.__dlpack__(stream=stream, **newer)
        address = tensors._contents_of(capsule, tensors._name_of(capsule))
        # By the offsets in dlpack.h, and not by the structures under test.
        ctypes.c_uint8.from_address(address + (32 if newer else 0) + 20).value = self._code
        if newer:
            ctypes.c_uint64.from_address(address + 24).value = self._flags
        return capsule


def assert_moves_both_ways(engine, cache):
    host, back = gpus.scramble(engine.allocate(cache.layout, 4)), gpus.blank(engine.allocate(cache.layout, 4))
    succeed(engine.copy("in", host, [3, 0], gpus.blank(cache), [5, 2]))
    assert has_arrived(host, [3, 0], cache, [5, 2])
    succeed(engine.copy("out", cache, [5, 2], back, [1, 2]))
    assert has_arrived(host, [3, 0], back, [1, 2])


@pytest.mark.parametrize(("order", "outer", "inner"), [("HND", 2, 3), ("NHD", 3, 2)])
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_an_allocated_cache_is_zeroed_cupy_arrays(gpu, engine, name, order, outer, inner):
    cache = engine.allocate(LAYOUT, 8, order=order, device=name)
    assert (cache.device, len(cache.layers)) == (GPU, 4)
    for layer in cache.layers:
        assert isinstance(layer, gpu.ndarray)
        assert (layer.shape, layer.dtype) == (SHAPE[1:], np.uint16)
        assert layer.strides[outer] > layer.strides[inner]
        assert not layer.get().any()
    assert_moves_both_ways(engine, cache)


def test_a_thread_can_run_its_own_kernels_after_the_engines(gpu, make_engine):
    """CuPy gives a thread a context at its first kernel, and never again. A copy does not go through it."""
    engine = make_engine()

    def write_after(step, contexts):
        cache = step()
        assert gpus.IS_REAL or machine.contexts() == contexts
        cache.layers[0][...] = 7
        assert (cache.layers[0].get() == 7).all()
        return cache

    with ThreadPoolExecutor(1) as thread:
        cache = thread.submit(write_after, lambda: engine.allocate(LAYOUT, 8, device=GPU), [0]).result()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(
            write_after, lambda: engine.copy("key", cache, [0], cache, [1]).wait() and cache, []
        ).result()


@double_only
def test_whoever_drops_a_cache_last_does_not_wait_for_it_to_be_freed(engine, monkeypatch):
    freed, free = {}, machine.free
    monkeypatch.setattr(machine, "free", lambda at: freed.update({at: current_thread().name}) or free(at))
    cache = engine.allocate(LAYOUT, 8, device=GPU)
    address = cache.layers[0].data.ptr
    cache.close()
    eventually(lambda: address in freed)
    assert freed[address] == "fsmkv-release"


def test_cupy_views_of_any_strides_inside_a_larger_block(gpu, engine):
    block = gpu.zeros(3 + 2 * int(np.prod(SHAPE)), "u2")
    stored = block[3:].reshape(2, 4, 8, 16, 4, 32).transpose(1, 2, 0, 4, 3, 5)[:, ::-1, :, :, :, :16]
    cache = engine.register(LAYOUT, stored)
    assert_moves_both_ways(engine, cache)
    assert np.array_equal(stored.get(), gpus.on_host(cache).layers)
    assert np.count_nonzero(block.get()) == np.count_nonzero(stored.get())


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize(
    ("dtype", "stored", "code"),
    [("bfloat16", "u2", 4), ("float8_e4m3fn", "u1", 10), ("float8_e5m2", "u1", 12), ("float32", "f4", 2)],
)
def test_dlpack_tensors(gpu, engine, dtype, stored, code, versioned):
    layers = [Foreign(gpu.zeros(SHAPE[1:], stored), code, versioned=versioned) for _ in range(4)]
    cache = engine.register(attrs.evolve(LAYOUT, dtype=dtype), layers)
    del layers
    double.settle()
    assert_moves_both_ways(engine, cache)


def test_views_that_overlap_can_only_be_a_source(gpu, engine):
    stored = gpu.zeros(SHAPE, "u2")
    windows = [gpu.ndarray(SHAPE[1:], "u2", layer.data, (2048, *layer.strides[1:])) for layer in stored]
    shifted = [stored[0][:7], stored[0][1:], stored[2][1:], stored[3][1:]]
    for layers, words in (windows, "overlaps itself"), (shifted, "layers share memory"):
        with pytest.raises(Error, match=f"cache cannot receive: .*{words}"):
            engine.expect("k", engine.register(LAYOUT, layers), [0])


def test_a_dlpack_tensor_that_has_moved_is_refused(gpu, engine):
    def exporting(array):
        return {"__dlpack__": array.__dlpack__, "__dlpack_device__": array.__dlpack_device__}

    layers = [SimpleNamespace(**exporting(layer)) for layer in gpu.zeros(SHAPE, "u2")]
    assert_moves_both_ways(engine, cache := engine.register(LAYOUT, layers))
    vars(layers[1]).update(exporting(gpu.zeros(SHAPE[1:], "u2")))
    with pytest.raises(Error, match=r"cache has lost its memory.*layers\[1\]"):
        engine.offer("k", cache, [0])


@real_only
@pytest.mark.parametrize("through_cupy", [False, True])
def test_a_pytorch_tensor_whose_storage_is_freed_is_refused(gpu, engine, through_cupy):
    torch = gpus.torch_with_cuda()
    stored = torch.zeros(SHAPE, dtype=torch.int16, device=GPU)
    cache = engine.register(LAYOUT, gpu.asarray(stored) if through_cupy else stored)
    stored.untyped_storage().resize_(0)
    with pytest.raises(Error, match="cache has lost its memory"):
        engine.offer("k", cache, [0])


@real_only
@pytest.mark.parametrize("through_dlpack", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16"])
def test_pytorch_tensors(engine, dtype, through_dlpack):
    torch = gpus.torch_with_cuda()
    stored = torch.zeros((2, 4, 8, 16, 4, 16), dtype=getattr(torch, dtype), device=GPU)
    layers = list(stored.permute(1, 2, 0, 4, 3, 5))
    if through_dlpack:
        layers = [
            SimpleNamespace(__dlpack__=t.__dlpack__, __dlpack_device__=t.__dlpack_device__) for t in layers
        ]
    cache = engine.register(attrs.evolve(LAYOUT, dtype=dtype), layers)
    assert_moves_both_ways(engine, cache)
    seen = stored.permute(1, 2, 0, 4, 3, 5).contiguous().view(torch.uint8).cpu().numpy()
    assert seen.tobytes() == np.array(gpus.on_host(cache).layers).tobytes()


@real_only
def test_memory_that_pytorch_has_pinned_needs_no_staging(engine):
    torch = gpus.torch_with_cuda()
    host = engine.register(LAYOUT, torch.zeros(SHAPE, dtype=torch.bfloat16, pin_memory=True))
    device = gpus.scramble(engine.allocate(LAYOUT, 8, device=GPU))
    succeed(engine.copy("out", device, [1], gpus.blank(host), [2]))
    assert has_arrived(device, [1], host, [2])
    assert not internals.copy_engine(engine).gpu.slots.spare


def test_a_read_only_tensor_can_only_be_a_source(gpu, engine):
    cache = engine.register(LAYOUT, [Foreign(layer, 4, flags=1) for layer in gpu.zeros(SHAPE, "u2")])
    other = engine.allocate(LAYOUT, 8, device=GPU)
    succeed(engine.copy("out", cache, [0], other, [0]))
    with pytest.raises(Error, match="read-only"):
        engine.copy("in", other, [0], cache, [0])


def test_mistakes(gpu, engine):
    layers = list(gpu.zeros(SHAPE, "u2"))
    for given, words in [
        (gpu.zeros(SHAPE, "f2"), "dtype float16, but the layout's is bfloat16"),
        ([Foreign(layer, 10) for layer in layers], "has dtype code 10"),
        (gpu.zeros(SHAPE, "u2")[..., :8], r"layers\[0\] has shape"),
        (gpu.zeros((4, 0, *SHAPE[2:]), "u2"), "from 1 to"),
        (
            [*layers[:3], np.zeros(SHAPE[1:], "u2")],
            r"layers\[3\] is on the host, but layers\[0\] is on cuda:0",
        ),
    ]:
        with pytest.raises(Error, match=words):
            engine.register(LAYOUT, given)
    with pytest.raises(Error, match="two of its layers share memory"):
        engine.pull(engine.address, "key", engine.register(LAYOUT, layers[:1] * 4), [0])
    with pytest.raises(Error, match="there is no cuda:99: CUDA sees"):
        engine.allocate(LAYOUT, 1, device="cuda:99")
    with pytest.raises(Error, match=r"needs .* MiB, and only .* is free on cuda:0"):
        engine.allocate(LAYOUT, 2**30, device=GPU)


@double_only
def test_a_closed_engine_leaves_nothing_with_cuda(gpu, make_model, transport):
    def holdings():
        double.settle()
        return len(machine.allocations), len(machine.streams), len(machine.events)

    model = make_model()
    before = holdings()
    with fsmkv.Engine(transport=transport) as prefill, fsmkv.Engine(transport=transport) as decode:
        source, target = (engine.allocate(LAYOUT, 8, device=GPU) for engine in (prefill, decode))
        host, resume = decode.allocate(LAYOUT, 8), model.pause()
        offer = prefill.offer("key", source, [1], after=model.record())
        resume()
        succeed(offer, decode.pull(prefill.address, "key", target, [2]))
        succeed(decode.copy("key", target, [2], host, [0]))
    del prefill, decode, source, target, host, offer
    assert holdings() == before


@pytest.mark.parametrize(
    ("prelude", "words"),
    [
        ("sys.modules['cupy'] = None", "a GPU needs CuPy (pip install '.[cuda12]'"),
        pytest.param(
            "os.environ['CUDA_VISIBLE_DEVICES'] = ''; import cupy", "CUDA finds no GPU", marks=needs("cupy")
        ),
    ],
)
def test_without_cupy_or_without_a_gpu_the_error_says_which(prelude, words, monkeypatch):
    without_the_double = [folder for folder in sys.path if not folder.endswith("on_path")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(without_the_double))
    program = f"""
import os, sys, fsmkv
with fsmkv.Engine() as engine:
    layout = fsmkv.Layout(1, 1, 8, "float16", 1)
    engine.copy("key", engine.allocate(layout, 1), [0], engine.allocate(layout, 1), [0]).wait()
    assert "cupy" not in sys.modules
    {prelude}
    engine.allocate(layout, 1, device="cuda:0")
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert words in ran.stderr.splitlines()[-1]
