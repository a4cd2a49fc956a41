"""Layer signals from real CUDA streams."""

import ctypes
from types import SimpleNamespace

import pytest

import fsmkv
from fsmkv.node.signals import LayerQueue
from fsmkv.node.signals.producer import CUDA_DRIVER
from support.contents import LAYOUT, PATIENCE
from support.gpus import real_only, torch_with_cuda
from support.signals import Declarations, fresh_words, read_words

SLOW_WRITE = """
extern "C" __global__ void slow_write(int *written, int layers) {
    for (long long began = clock64(); clock64() - began < 100000000LL;) {}
    *written = layers;
}
"""


words = pytest.fixture(fresh_words, name="words")


pytestmark = real_only


@pytest.fixture
def cupy(gpu):
    return gpu


@pytest.fixture(params=["CuPy", "CuPy's null stream", "PyTorch"])
def queues(request, cupy):
    """The stream as the producer is given it, and as CuPy launches on it."""
    if request.param == "PyTorch":
        torch = torch_with_cuda()
        stream = torch.cuda.Stream()
        return stream, SimpleNamespace(ptr=stream.cuda_stream)
    stream = cupy.cuda.Stream(non_blocking=True) if request.param == "CuPy" else cupy.cuda.Stream.null
    return stream, stream


class Model:
    """Each layer takes tens of milliseconds, and then counts itself in memory that the host can see."""

    def __init__(self, cupy, stream):
        self._memory = cupy.cuda.alloc_pinned_memory(4)
        self._kernel, self._stream, self._cupy = cupy.RawKernel(SLOW_WRITE, "slow_write"), stream, cupy
        self.written = ctypes.c_int32.from_address(self._memory.ptr)
        self.written.value = 0

    def run(self, layer):
        arguments = self._cupy.uint64(self._memory.ptr), self._cupy.int32(layer + 1)
        self._kernel((1,), (1,), arguments, stream=self._stream)


class Witness(Declarations):
    def __init__(self, model):
        super().__init__()
        self._model, self.was_early = model, False

    def ready(self, *, layers, end=None, last=False):
        super().ready(layers=layers, end=end, last=last)
        self.was_early |= self._model.written.value < layers


def test_layers_are_declared_as_the_stream_writes_them(cupy, queues, words):
    given, stream = queues
    model = Model(cupy, stream)
    request = Witness(model)
    with words.relay(LAYOUT) as relay, words.producer() as producer:
        written = relay.follow(request, producer.begin_step())
        for layer in range(LAYOUT.layers):
            model.run(layer)
            producer.layer_done(layer, given)
        producer.begin_step()  # far ahead of the stream
        written.result(PATIENCE)
    assert (request.was_early, request.calls[-1]) == (False, (LAYOUT.layers, None, True))


def test_the_callback_runs_while_python_holds_the_gil(cupy, words):
    stream = cupy.cuda.Stream(non_blocking=True)
    model = Model(cupy, stream)
    with words.producer() as producer:
        step = producer.begin_step()
        model.run(0)
        producer.layer_done(0, stream)
        assert ctypes.PyDLL(CUDA_DRIVER).cuStreamSynchronize(ctypes.c_void_p(stream.ptr)) == 0
        assert read_words(words) == (step, 0)


def test_a_full_queue_does_not_stall_the_stream(cupy, tmp_path):
    pytest.importorskip("sysv_ipc", reason="the queue needs the sysv extra")
    queue, stream = LayerQueue(path=tmp_path), cupy.cuda.Stream(non_blocking=True)
    model = Model(cupy, stream)
    request = Witness(model)
    try:
        with queue.producer() as producer:
            since = producer.claim(0)
            producer.begin_step([(0, 0, 32)])
            for layer in range(LAYOUT.layers):
                model.run(layer)
                producer.layer_done(layer, stream)
            stream.synchronize()
            with queue.relay(LAYOUT) as relay:
                relay.follow(request, 0, since=since, end=32).result(PATIENCE)
    finally:
        queue.unlink()
    assert request.calls[-1] == (LAYOUT.layers, 32, True)


def test_a_stream_that_is_being_captured_is_refused(cupy, words):
    stream = cupy.cuda.Stream(non_blocking=True)
    with words.producer() as producer:
        producer.begin_step()
        stream.begin_capture()
        try:
            with pytest.raises(fsmkv.Error, match="CUDA graph"):
                producer.layer_done(0, stream)
        finally:
            stream.end_capture()
