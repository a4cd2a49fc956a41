"""Pools on a GPU, and the scheduler's events, on the test double of CuPy."""

import numpy as np
import pytest
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from shells import paired

from fsmkv.gpu import cuda
from support import double, gpus
from support.contents import eventually
from support.double import machine


@pytest.fixture
def gpu(tmp_path):
    with double.installed(tmp_path) as cupy:
        yield cupy
        assert machine.violations == []


@pytest.fixture
def arrays(gpu, monkeypatch):
    """Prefill's keys and values, and then decode's."""
    arrays = []

    def on_the_gpu(pool):
        _, sizes, item_sizes = on_the_host(pool)
        with cuda.on(0):
            new = [gpu.asarray(np.full(size, not arrays, np.uint8)) for size in sizes]
        arrays.append(new)
        return [array.data.ptr for array in new], sizes, item_sizes

    on_the_host = MHATokenToKVPool.get_contiguous_buf_infos
    monkeypatch.setattr(MHATokenToKVPool, "get_contiguous_buf_infos", on_the_gpu)
    return arrays


@pytest.fixture
def begun(arrays, make_shell):
    prefill, decode = (make_shell(mode, late={"device": "cuda"}) for mode in ("prefill", "decode"))
    sending, receiving = paired(prefill, decode, tokens=64)
    receiving.allocate()
    return sending.begin(), receiving


def test_a_chunk_is_read_only_after_the_schedulers_event(arrays, begun):
    sending, receiving = begun
    (sender,), pull, model = sending.transfers, receiving.transfers[0]._pages, gpus.Model()

    sending.compute(16)
    first = eventually(lambda: pull.nbytes)
    resume = model.pause()
    sender._next_send_wait_event = model.record()
    sending.compute()
    assert sender._next_send_wait_event is None
    assert pull.wait(0.1) is None
    assert pull.nbytes == first
    resume()
    receiving.reaches(KVPoll.Success)
    for array in arrays[1]:
        with cuda.on(0):
            pages = array.get().reshape(65, -1)
        assert sorted(np.flatnonzero(pages.all(axis=1))) == sorted(receiving.place.pages)


def test_dropping_a_request_does_not_wait_for_the_model(begun):
    (sending, receiving), model = begun, gpus.Model()
    resume = model.pause()
    try:
        sending.transfers[0]._next_send_wait_event = model.record()
        sending.compute().clear()
        assert sending.poll() == KVPoll.Failed
        assert "fsmkv CANCELLED" in receiving.reason()
    finally:
        resume()
