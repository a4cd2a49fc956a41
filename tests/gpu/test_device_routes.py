"""Every way between host and device memory, through the public API, and what a stop or a fault does to it."""

import errno
import itertools
import select
import socket
import time
from contextlib import closing

import attrs
import numpy as np
import pytest

import fsmkv
from fsmkv import Status, native
from fsmkv.gpu import cuda, launcher, router
from fsmkv.gpu.sharing import _exported_here
from fsmkv.transports import nixl
from support import gpus, internals
from support.contents import LAYOUT, PATIENCE, eventually
from support.double import machine
from support.frames import frame
from support.gpus import GPU, double_only, has_arrived, real_only
from support.hybrids import Rank, Server
from support.libraries import needs
from support.pairs import ends, succeed

SENT, RECEIVED = [7, 3, 9], [0, 5, 2, 11, 8]
FINER = attrs.evolve(LAYOUT, block_tokens=10)
PLACES = [pair for pair in itertools.product([GPU, "cpu", "pageable"], repeat=2) if GPU in pair]

pytestmark = pytest.mark.usefixtures("gpu")


def new_cache(engine, place, layout=LAYOUT, blocks=12, order="HND"):
    if place != "pageable":
        return engine.allocate(layout, blocks, order=order, device=place)
    with fsmkv.Engine(transport="tcp") as lender:
        return engine.register(layout, lender.allocate(layout, blocks, order=order).layers)


@pytest.fixture
def small_slots(monkeypatch):
    """So that windows begin at odd places, and outnumber the slots."""
    monkeypatch.setattr(router, "SLOT_BYTES", 4099)


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize(("here", "there"), PLACES)
def test_a_copy(make_engine, here, there):
    engine = make_engine()
    source = gpus.scramble(new_cache(engine, here))
    target = gpus.blank(new_cache(engine, there, FINER, order="NHD"))
    succeed(engine.copy("key", source, SENT, target, RECEIVED, start=3, end=45))
    assert has_arrived(source, SENT, target, RECEIVED, 3, 45)
    assert bool(internals.copy_engine(engine).gpu.slots.spare) == ("pageable" in (here, there))


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize(("here", "there"), PLACES)
def test_a_pull(prefill, decode, here, there):
    source = gpus.scramble(new_cache(prefill, here))
    target = gpus.blank(new_cache(decode, there, FINER, order="NHD"))
    offer = prefill.offer("key", source, SENT, end=45)
    succeed(offer, decode.pull(prefill.address, "key", target, RECEIVED, start=3))
    assert has_arrived(source, SENT, target, RECEIVED, 3, 45)


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize(("here", "there"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
def test_a_hybrid_model_is_dealt_anew(prefill, decode, here, there):
    source, target = (
        Rank(prefill, Server(1, 1, 1, 1, 5), 0, here),
        Rank(decode, Server(2, 1, 3, 2, 4), 4, there),
    )
    source.write(41)
    prefill.offer("key", source.caches, source.blocks(0, 41), end=41, keep=True)
    pull = decode.pull(prefill.address, "key", target.caches, target.blocks(3, 41), start=3)
    succeed(pull)
    assert pull.nbytes == target.check(3, 41)


@pytest.mark.usefixtures("small_slots")
@pytest.mark.parametrize("way", ["copy", "pull"])
def test_one_operation_may_mix_host_and_device_caches(prefill, decode, way):
    pairs = [*PLACES, ("cpu", "cpu")] if way == "copy" else [(GPU, GPU), ("cpu", "cpu"), ("cpu", GPU)]
    owner = decode if way == "copy" else prefill
    sources = [gpus.scramble(new_cache(owner, here), seed) for seed, (here, _) in enumerate(pairs)]
    targets = [gpus.blank(new_cache(decode, there)) for _, there in pairs]
    sent, received = [SENT] * len(pairs), [RECEIVED[:3]] * len(pairs)
    if way == "copy":
        succeed(decode.copy("key", sources, sent, targets, received))
    else:
        succeed(prefill.offer("key", sources, sent), decode.pull(prefill.address, "key", targets, received))
    assert all(map(has_arrived, sources, sent, targets, received))


def test_resharding_from_two_ranks_to_one(make_engine, transport):
    ranks = [make_engine(transport=transport) for _ in range(3)]
    halves = [attrs.evolve(LAYOUT, tp=2, tp_rank=rank) for rank in range(2)]
    sources = [gpus.scramble(new_cache(ranks[n], GPU, halves[n], order="NHD"), n) for n in range(2)]
    target = gpus.blank(new_cache(ranks[2], GPU, FINER))
    offers = [engine.offer("key", source, SENT) for engine, source in zip(ranks, sources, strict=False)]
    succeed(ranks[2].pull([engine.address for engine in ranks[:2]], "key", target, RECEIVED), *offers)
    whole = np.concatenate([gpus.tokens(source, SENT) for source in sources], axis=2)
    assert np.array_equal(gpus.tokens(target, RECEIVED, 0, 48), whole)


@pytest.mark.long
@needs("nixl")
@pytest.mark.parametrize("here", [GPU, "cpu"])
def test_nixl_reads_into_a_device_slot_only_from_another(make_engine, monkeypatch, here):
    if not gpus.IS_REAL:
        monkeypatch.setattr(nixl.NixlTransport, "takes_device_memory", lambda _: True)
        monkeypatch.setattr(nixl.pieces, "DEVICE_MEMORY", nixl.pieces.HOST_MEMORY)
    chunks, receive = [], nixl.transport.NixlEndpoint.receive
    monkeypatch.setattr(
        nixl.transport.NixlEndpoint, "receive", lambda *given: chunks.append(given[2]) or receive(*given)
    )
    prefill, decode = (make_engine(transport="nixl", checksum=False) for _ in range(2))
    source, target = gpus.scramble(new_cache(prefill, here)), gpus.blank(new_cache(decode, GPU))
    if not internals.transport(decode).pool.device_memory:
        pytest.skip("this build of NIXL is not CUDA-aware")
    succeed(prefill.offer("key", source, SENT), decode.pull(prefill.address, "key", target, SENT))
    assert has_arrived(source, SENT, target, SENT)
    assert {isinstance(chunk, memoryview) for chunk in chunks} == {here == "cpu"}


@pytest.mark.long
@needs("nixl")
def test_nixl_direct_reads_one_gpu_cache_after_another_in_the_same_memory(make_engine, monkeypatch):
    if not gpus.IS_REAL:
        monkeypatch.setattr(nixl.pieces, "DEVICE_MEMORY", nixl.pieces.HOST_MEMORY)
    prefill, decode = (make_engine(transport="nixl-direct") for _ in range(2))
    stored, target = new_cache(make_engine(), GPU), new_cache(decode, GPU)
    for seed in range(3):
        source, twin = (prefill.register(stored.layout, stored.layers) for _ in range(2))
        gpus.scramble(stored, seed)
        for cache in source, twin:
            succeed(
                prefill.offer("key", cache, SENT),
                decode.pull(prefill.address, "key", gpus.blank(target), SENT),
            )
            assert has_arrived(stored, SENT, target, SENT)
            assert "direct" in decode.stats()["routes"][prefill.address]
            cache.close()
    assert decode.stats()["nixl_restarts"] == 0


@pytest.mark.long
@needs("nixl")
@pytest.mark.parametrize("order", [1, -1], ids=["the whole first", "the whole last"])
def test_nixl_direct_reads_gpu_caches_that_lie_within_each_other(make_engine, monkeypatch, order):
    """As a hybrid model's do."""
    if not gpus.IS_REAL:
        monkeypatch.setattr(nixl.pieces, "DEVICE_MEMORY", nixl.pieces.HOST_MEMORY)
    prefill, decode = (make_engine(transport="nixl-direct") for _ in range(2))
    stored, room = gpus.scramble(new_cache(make_engine(), GPU)), new_cache(make_engine(), GPU)
    one_head = attrs.evolve(LAYOUT, kv_heads=1)
    parts = [(LAYOUT, np.s_[:]), (one_head, np.s_[2:6, :, 1:2]), (one_head, np.s_[4:9, :, :1])][::order]
    sources, targets = (
        [engine.register(layout, [layer[part] for layer in cache.layers]) for layout, part in parts]
        for engine, cache in ((prefill, stored), (decode, room))
    )
    for source, target in zip(sources, targets, strict=True):
        blocks = range(source.blocks)
        gpus.blank(room)
        offer = prefill.offer("key", source, blocks, start=1)
        succeed(offer, decode.pull(prefill.address, "key", target, blocks, start=1))
        assert has_arrived(source, blocks, target, blocks, 1)
        assert "direct" in decode.stats()["routes"][prefill.address]
        source.close()
        target.close()
    assert decode.stats()["nixl_restarts"] == 0


def test_a_plan_may_outgrow_its_table(make_engine):
    engine, layout, blocks = make_engine(), fsmkv.Layout(1, 1, 8, "float16", 1), 20_000
    source, target = (
        gpus.scramble(new_cache(engine, GPU, layout, blocks)),
        new_cache(engine, GPU, layout, blocks),
    )
    order = np.random.default_rng(0).permutation(blocks).tolist()
    succeed(engine.copy("key", source, order, target, range(blocks)))
    assert has_arrived(source, order, target, range(blocks))


@double_only
def test_several_caches_take_one_launch(make_engine):
    engine = make_engine()
    sources, targets = ([new_cache(engine, GPU, layout) for _ in range(3)] for layout in (LAYOUT, FINER))
    succeed(engine.copy("key", sources, [SENT] * 3, targets, [RECEIVED] * 3))
    assert machine.launches == [0]


@double_only
@pytest.mark.parametrize("way", ["copy", "within a process", "ipc"])
@pytest.mark.parametrize("has_peer_access", [True, False])
def test_across_two_devices(make_engine, monkeypatch, way, has_peer_access):
    machine.has_peer_access = has_peer_access
    if way == "ipc":
        monkeypatch.setattr(_exported_here, "get", lambda token: None)
    decode = make_engine()
    prefill = decode if way == "copy" else make_engine()
    source, target = gpus.scramble(new_cache(prefill, "cuda:0")), gpus.blank(new_cache(decode, "cuda:1"))
    if way == "copy":
        succeed(decode.copy("key", source, SENT, target, SENT))
    else:
        succeed(prefill.offer("key", source, SENT), decode.pull(prefill.address, "key", target, SENT))
    assert has_arrived(source, SENT, target, SENT)
    assert machine.launches[0] == (1 if has_peer_access else 0)
    assert (machine.launches == [1]) == has_peer_access


def pause_copies(model, engine, count):
    """Holds up the next streams on which the engine will copy."""
    for stream in internals.copy_engine(engine).gpu.launcher.devices[0].ordinary.idle[-count:]:
        model.pause(stream)


@pytest.mark.parametrize("way", ["copy", "pull"])
def test_a_cancelled_operation_ends_only_once_its_kernel_has(prefill, decode, make_model, way):
    model = make_model()
    source = gpus.scramble(new_cache(decode if way == "copy" else prefill, GPU))
    target = gpus.blank(new_cache(decode, GPU))
    pause_copies(model, decode, 1)
    if way == "copy":
        operation = decode.copy("key", source, SENT, target, SENT)
    else:
        prefill.offer("key", source, SENT)
        operation = decode.pull(prefill.address, "key", target, SENT)
    eventually(lambda: internals.copy_engine(decode).gpu.launcher._running)
    operation.cancel()
    assert operation.wait(0.1) is None
    model.resume()
    ends(operation, Status.CANCELLED)
    gpus.blank(target)
    cuda.runtime().deviceSynchronize()
    assert gpus.is_blank_outside(target)


def test_a_copy_that_waits_for_a_stream_is_cancelled_at_once(make_engine, make_model):
    engine, model = make_engine(), make_model()
    source, target, spared = (gpus.blank(new_cache(engine, GPU)) for _ in range(3))
    gpus.scramble(source)
    pause_copies(model, engine, launcher.MAX_COPY_STREAMS)
    running = [engine.copy(f"{n}", source, [n], target, [n]) for n in range(launcher.MAX_COPY_STREAMS + 1)]
    queued = engine.copy("queued", source, [0], spared, [0])
    queued.cancel()
    ends(queued, Status.CANCELLED)
    model.resume()
    succeed(*running)
    assert gpus.is_blank_outside(spared)


def test_the_engine_neither_waits_for_the_model_nor_spins(prefill, decode, make_model):
    model = make_model()
    source, target = gpus.scramble(new_cache(prefill, GPU)), gpus.blank(new_cache(decode, GPU))
    model.pause()
    succeed(prefill.offer("key", source, SENT), decode.pull(prefill.address, "key", target, SENT))
    written = model.record()
    assert cuda.runtime().eventQuery(written.ptr) != 0
    waiting, began = prefill.offer("later", source, SENT, after=written), time.process_time()
    assert waiting.wait(0.3) is None
    assert time.process_time() - began < 0.15
    model.resume()


@real_only
def test_transfers_go_on_while_the_caller_captures_a_graph(gpu, prefill, decode, make_model):
    model, stream = make_model(), gpu.cuda.Stream(non_blocking=True)
    source, target = gpus.scramble(new_cache(prefill, GPU)), gpus.blank(new_cache(decode, GPU))
    resume, written = model.pause(), model.record()
    stream.begin_capture(gpu.cuda.runtime.streamCaptureModeGlobal)
    try:
        offer = prefill.offer("key", source, SENT, after=written)
        resume()
        succeed(offer, decode.pull(prefill.address, "key", target, SENT))
    finally:
        stream.end_capture()  # raises if the capture was spoiled
    assert has_arrived(source, SENT, target, SENT)


@double_only
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_cuda_error_fails_every_operation_with_its_reason(prefill, decode, transport, when):
    source, target = new_cache(prefill, GPU), new_cache(decode, GPU)
    hosts = new_cache(decode, "pageable"), new_cache(decode, "pageable")
    spares = [decode.allocate(target.layout, 20, device=device) for device in (GPU, "cpu")]
    machine.running.clear()
    machine.status = machine.ILLEGAL_ADDRESS if when == "before" else 0
    offer, pull = prefill.offer("key", source, SENT), decode.pull(prefill.address, "key", target, SENT)
    copies = [decode.copy(f"{n}", target, [1], spares[n % 2], [n]) for n in range(20)]
    eventually(lambda: machine.status or pull.state == "COPYING")
    machine.status = machine.ILLEGAL_ADDRESS
    for operation in offer, pull, *copies:
        ends(operation, Status.FAILED, naming="CUDA failed with CUDA_ERROR_700")
    succeed(decode.copy("host memory still works", hosts[0], [0], hosts[1], [0]))


def test_frames_that_find_no_buffer_wait_and_none_is_lost():
    """Frames of two jobs, cut at any byte and shuffled, through buffers far smaller than they are."""
    buffers, size, random = bytearray(2 << 19), 3_000_001, np.random.default_rng(0)
    sent = {job: random.bytes(size) for job in (1, 3)}
    cuts = sorted({0, size, *random.integers(0, size, 12).tolist()})
    frames = [
        frame(job, start, sent[job][start:stop]) for job in sent for start, stop in itertools.pairwise(cuts)
    ]
    unsent = memoryview(b"".join(frames[index] for index in random.permutation(len(frames))))
    received, ended = {job: bytearray(size) for job in sent}, []
    near, far = socket.socketpair()
    with near, far, closing(native.Workers(1)) as workers:
        far.setblocking(False)
        workers.set_receive_buffers(buffers)
        stream = workers.open_stream(0, [near.fileno()])
        for job in sent:
            workers.receive_buffered(job, stream, size)
        while len(ended) < 2:
            readable, writable, _ = select.select([workers], [far] if unsent else [], [], PATIENCE)
            assert readable or writable
            if writable:
                unsent = unsent[far.send(unsent) :]
                continue
            ended += workers.finished()
            for job, offset, length, place in workers.filled_buffers():
                assert place % 16 == offset % 16
                received[job][offset : offset + length] = buffers[place : place + length]
                workers.release_buffer(place)
        assert (received, sorted(ended)) == (sent, [(1, 0), (3, 0)])
        with pytest.raises(ValueError, match="not handed over"):
            workers.release_buffer(0)
        workers.receive_buffered(5, stream, 10)
        far.send(frame(5, 8, b"abc"))
        assert select.select([workers], [], [], PATIENCE)[0]
        assert (5, errno.EPROTO) in workers.finished()
