"""What the tests of the GPU path share. They run on the double, or on a real GPU under `make test-gpu`."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from fsmkv.gpu import cuda
from fsmkv.gpu.memory import allocate_pinned
from support import contents
from support.double import machine, settle
from support.libraries import HAS_REAL_GPU, needs

IS_REAL = HAS_REAL_GPU
GPU = "cuda:0"

real_only = needs("gpu")
double_only = pytest.mark.skipif(IS_REAL, reason="it stages what only the double can: make test runs it")

_WAIT = """
extern "C" __global__ void wait_for(volatile int *flag) {
    for (long long began = clock64(); !*flag && clock64() - began < 40000000000LL;) {}
}
"""


def torch_with_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def refusal(status):
    """To stand for one of the double's calls."""

    def refuse(*_):
        raise machine.Refusal(status)

    return refuse


def on_host(cache):
    """A copy that the checks in `contents` can read."""
    layers = [layer if isinstance(layer, np.ndarray) else layer.get() for layer in cache.layers]
    return SimpleNamespace(layout=cache.layout, blocks=cache.blocks, layers=layers)


def write(layers, arrays):
    for layer, array in zip(layers, arrays, strict=True):
        if isinstance(layer, np.ndarray):
            layer[...] = array
        else:
            with cuda.on(layer.data.device_id):
                layer[...] = cuda.cupy().asarray(array)
                layer[:1, :1, :1, :1, :1].get()  # waits for the default stream


def scramble(cache, seed=0):
    write(cache.layers, contents.scramble(on_host(cache), seed).layers)
    return cache


def blank(cache):
    write(cache.layers, contents.blank(on_host(cache)).layers)
    return cache


def tokens(cache, *span):
    return contents.tokens(on_host(cache), *span)


def is_blank_outside(cache, *span):
    return contents.is_blank_outside(on_host(cache), *span)


def has_arrived(source, sent, target, received, *span):
    is_equal = np.array_equal(tokens(source, sent, *span), tokens(target, received, *span))
    return is_equal and is_blank_outside(target, received, *span)


class Model:
    """A caller's stream. Make it before anything is paused, since loading a kernel waits for the device."""

    def __init__(self):
        self._runtime, self._pauses = cuda.runtime(), []
        self._flags = allocate_pinned(0, 4096)
        self._flags.memory[:] = bytes(4096)
        with cuda.on(0):
            self.ptr = cuda.new_stream()
            self._wait = cuda.cupy().RawKernel(_WAIT, "wait_for").kernel

    def pause(self, stream=None):
        """Holds up the stream's later work. Returns what lets it go."""
        stream = stream or self
        if IS_REAL:
            if not self._pauses:
                settle()  # or an earlier test's memory, freed now, would stall every launch
            flag = self._flags.address + 4 * len(self._pauses)
            self._wait((1,), (1,), (flag,), stream=stream)
            self._pauses.append(lambda: ctypes.memset(flag, 1, 4))
        else:
            resumed = threading.Event()
            machine.streams[stream.ptr].enqueue(lambda: machine.wait(resumed))
            self._pauses.append(resumed.set)
        return self._pauses[-1]

    def copy(self, source, target):
        """All of one allocated cache to another."""
        addresses = (cache.layers[0].data.ptr for cache in (target, source))
        with cuda.on(0):
            size = source.blocks * source.layout.block_bytes
            self._runtime.memcpyAsync(*addresses, size, self._runtime.memcpyDefault, self.ptr)

    def record(self, event=None):
        with cuda.on(0):
            event = event or cuda.cupy().cuda.Event()
            self._runtime.eventRecord(event.ptr, self.ptr)
        return event

    def resume(self):
        for resume in self._pauses:
            resume()
