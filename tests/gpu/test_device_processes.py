"""Device caches in two processes: CUDA IPC, memory that it cannot export, and peers that die or pause."""

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.gpu import cuda
from support import double, gpus, internals
from support import gpu_resident as there
from support.contents import LAYOUT, eventually
from support.gpus import GPU, double_only, real_only
from support.nursery import Child, Nursery
from support.pairs import ends, succeed

SENT, RECEIVED = [7, 3, 1], [0, 5, 2]


@pytest.fixture(scope="module")
def nursery(_library):
    started = Nursery()
    yield started
    started.close()


@pytest.fixture
def peer(gpu, nursery):
    child = Child(nursery)
    yield child
    child.dispose()


@pytest.fixture
def handles(monkeypatch):
    """The addresses of all the handles that this process has opened, and of those that it has closed."""
    opened, closed, open_handle, close_handle = [], [], cuda.open_handle, cuda.close_handle
    double.settle()
    monkeypatch.setattr(cuda, "open_handle", lambda handle: opened.append(open_handle(handle)) or opened[-1])
    monkeypatch.setattr(cuda, "close_handle", lambda address: close_handle(address) or closed.append(address))
    return opened, closed


def assert_pulls(peer, address, engine, key="key", place=GPU):
    target = gpus.blank(engine.allocate(LAYOUT, 8, device=place))
    expected = peer.run(there.offer, key, SENT)
    succeed(engine.pull(address, key, target, RECEIVED))
    assert (gpus.tokens(target, RECEIVED) == expected).all()
    assert gpus.is_blank_outside(target, RECEIVED)


@pytest.mark.parametrize(
    ("kind", "can_be_exported"),
    [
        ("allocated", True),
        ("inside larger blocks", True),
        ("from a stream's pool", False),
        pytest.param("PyTorch's", True, marks=real_only),
    ],
)
def test_handles_are_opened_once_a_link_and_closed_with_it(peer, make_engine, handles, kind, can_be_exported):
    (opened, closed), address, engine = handles, peer.run(there.start, "shm", kind), make_engine()
    assert_pulls(peer, address, engine, "first")
    assert bool(opened) == can_be_exported
    assert len(set(opened)) == (count := len(opened))
    assert_pulls(peer, address, engine, "second")
    assert (len(opened), closed) == (count, [])
    succeed(engine.unlink(address))
    eventually(lambda: sorted(closed) == sorted(opened))


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("in pieces", marks=double_only),
        pytest.param("PyTorch's expandable segments", marks=real_only),
    ],
)
def test_memory_in_pieces_is_mapped_by_its_descriptors(peer, make_engine, handles, kind):
    address, engine = peer.run(there.start, "shm", kind), make_engine()
    assert_pulls(peer, address, engine)
    assert (engine.stats()["routes"], handles) == ({address: "cuda-ipc: on one GPU"}, ([], []))


@pytest.mark.parametrize("going", ["its cache is closed", "it is killed"])
def test_handles_are_closed_when_the_peers_memory_goes(peer, make_engine, handles, going):
    (opened, closed), address, engine = handles, peer.run(there.start, "shm"), make_engine()
    assert_pulls(peer, address, engine)
    peer.kill() if going == "it is killed" else peer.run(there.close_cache)
    eventually(lambda: closed == opened != [])


@pytest.mark.parametrize("going", ["its cache is closed", "it is killed"])
def test_memory_that_goes_under_the_kernel_costs_only_that_pull(
    peer, make_engine, make_model, handles, going
):
    model, address, engine = make_model(), peer.run(there.start, "shm"), make_engine()
    target, workers = engine.allocate(LAYOUT, 8, device=GPU), internals.copy_engine(engine).gpu.launcher
    peer.run(there.offer, "key", SENT)
    model.pause(workers.devices[0].ordinary.idle[-1])
    pull = engine.pull(address, "key", target, RECEIVED)
    eventually(lambda: workers._running)
    peer.kill() if going == "it is killed" else peer.run(there.close_cache)
    assert (pull.wait(0.1), handles[1]) == (None, [])
    model.resume()
    ends(pull, Status.PEER_LOST if going == "it is killed" else Status.CANCELLED)
    succeed(engine.copy("the device still works", target, [0], target, [1]))
    eventually(lambda: handles[1])


@pytest.mark.parametrize("place", [GPU, "cpu"])
def test_either_transport_reaches_either_memory(peer, make_engine, transport, place):
    assert_pulls(peer, peer.run(there.start, transport), make_engine(), place=place)


def test_a_paused_reader_holds_up_no_other(peer, make_engine):
    prefill, decode = make_engine(transport="tcp"), make_engine()
    layout = fsmkv.Layout(4, 8, 128, "bfloat16", 64)
    source, target = prefill.allocate(layout, 32, device=GPU), decode.allocate(layout, 1, device=GPU)
    peer.run(there.start, "tcp")
    peer.run(there.pull_and_stall, prefill.address, "stalled", layout, 32)
    stalled = prefill.offer("stalled", source, range(32))
    peer.await_pause()
    succeed(prefill.offer("key", source, [0]), decode.pull(prefill.address, "key", target, [0]))
    stalled.cancel()
    ends(stalled, Status.CANCELLED)


def test_a_forked_child_leaves_the_parents_device_alone(peer, make_engine):
    address = peer.run(there.start, "shm")
    assert peer.run(there.fork_and_exit) == 0
    assert_pulls(peer, address, make_engine())


@real_only
def test_a_real_fault_fails_operations_with_a_reason(peer):
    peer.run(there.start, "tcp")
    for status, reason in peer.run(there.outcomes_around_a_fault):
        assert status is Status.FAILED
        assert "ILLEGAL_ADDRESS" in reason or "IllegalAddress" in reason
