"""Reading a peer's device cache in place: by handle or by descriptor, and what is said if neither works.

The engines share a process, and pass for two.
"""

import errno
import logging
import os
import resource
import sys
import threading
import time

import msgspec
import numpy as np
import pytest

import fsmkv
from fsmkv import Error, Status
from fsmkv.gpu import cuda, sharing
from fsmkv.gpu.obstacles import Obstacle
from fsmkv.transports import descriptors, loans, shm, unix
from support import double, gpus, internals
from support.contents import LAYOUT, eventually
from support.double import library, machine, pieces
from support.gpus import GPU, double_only, has_arrived
from support.pairs import ends, succeed

SHAPE = (4, 8, 2, 4, 16, 16)  # each layer is two pieces long
BLOCKS = [7, 3, 0, 4]

pytestmark = [double_only, pytest.mark.usefixtures("gpu")]


@pytest.fixture
def transport():
    return "shm"


@pytest.fixture(autouse=True)
def _pass_for_two_processes(monkeypatch):
    monkeypatch.setattr(sharing._exported_here, "get", lambda token: None)


@pytest.fixture
def warnings(caplog):
    return lambda: [
        text for name, level, text in caplog.record_tuples if (name, level) == ("fsmkv.gpu", logging.WARNING)
    ]


@pytest.fixture
def may_map(monkeypatch):
    """Mappings wait for it. List it after the engines."""
    allowed, map_for = threading.Event(), sharing.Import.map
    monkeypatch.setattr(sharing.Import, "map", lambda *given: allowed.wait() and map_for(*given))
    yield allowed
    allowed.set()


def in_pieces(engine, segment=None):
    """Its layers begin and end inside pieces."""
    segment = segment or pieces.Segment(12)
    return gpus.scramble(engine.register(LAYOUT, segment.array(SHAPE, "u2", pieces.GRANULARITY + 48)))


def by_handle(engine):
    return gpus.scramble(engine.allocate(LAYOUT, 8, device=GPU))


def route_of_a_pull(prefill, source, decode, place=GPU, key="key"):
    target = gpus.blank(decode.allocate(LAYOUT, 8, device=place))
    succeed(prefill.offer(key, source, BLOCKS), decode.pull(prefill.address, key, target, BLOCKS))
    assert has_arrived(source, BLOCKS, target, BLOCKS)
    return decode.stats()["routes"][prefill.address]


SENT = "shm: sent by the source, through pinned memory"


@pytest.mark.parametrize("new_source", [by_handle, in_pieces])
def test_each_device_maps_the_cache_and_the_route_says_so(prefill, decode, warnings, monkeypatch, new_source):
    monkeypatch.setattr(loans, "_DESCRIPTORS_A_MESSAGE", 4)
    source = new_source(prefill)
    routes = [route_of_a_pull(prefill, source, decode, place, place) for place in ("cuda:0", "cuda:1", "cpu")]
    assert routes == ["cuda-ipc: on one GPU", "cuda-ipc: between GPUs", SENT]
    assert warnings() == []


def test_the_routes_of_bytes_that_come_from_the_host(make_engine):
    for transport, route in (
        ("shm", "shm: mapped, through pinned memory"),
        ("tcp", "tcp: through pinned memory"),
    ):
        prefill = make_engine(transport=transport)
        assert route_of_a_pull(prefill, gpus.scramble(prefill.allocate(LAYOUT, 8)), make_engine()) == route


def test_layers_may_lie_in_both_kinds_of_memory_and_with_gaps(gpu, prefill, decode):
    segment, nbytes = pieces.Segment(12), 2 * pieces.GRANULARITY
    layers = [segment.array(SHAPE[1:], "u2", at)[::-1] for at in (4 * nbytes + 16, 0, nbytes)]
    source = gpus.scramble(prefill.register(LAYOUT, [*layers, gpu.zeros(SHAPE[1:], "u2")]))
    assert route_of_a_pull(prefill, source, decode) == "cuda-ipc: on one GPU"
    (shareable,) = internals.copy_engine(prefill).gpu.device_caches.values()
    assert (len(shareable.export.regions), shareable.export.pieces) == (4, 7)


def test_pieces_leave_nothing_behind():
    def holdings():
        double.settle()
        return len(machine.pieces), len(machine.reservations), len(os.listdir("/proc/self/fd"))

    segment = pieces.Segment(12)
    before = holdings()
    with fsmkv.Engine() as prefill, fsmkv.Engine() as decode:
        source = in_pieces(prefill, segment)
        assert route_of_a_pull(prefill, source, decode) == "cuda-ipc: on one GPU"
        assert len(machine.pieces) == before[0] + 9
        source.close()
        eventually(lambda: len(machine.pieces) == before[0])
    del prefill, decode, source
    assert holdings() == before


@pytest.mark.parametrize("new_source", [by_handle, in_pieces])
def test_without_peer_access_the_source_sends_and_the_receiver_warns_once(
    prefill, decode, warnings, new_source
):
    machine.has_peer_access = False
    for key in "ab":
        assert route_of_a_pull(prefill, new_source(prefill), decode, "cuda:1", key) == SENT
    (warning,) = warnings()
    assert "cuda:1 cannot map the source's cache (CUDA_ERROR_" in warning
    assert "nvidia-smi topo" in warning


def test_a_local_copy_without_peer_access_warns_too(decode, warnings):
    machine.has_peer_access = False
    source, target = by_handle(decode), decode.allocate(LAYOUT, 8, device="cuda:1")
    succeed(*(decode.copy(f"{block}", source, [block], target, [block]) for block in range(2)))
    (warning,) = warnings()
    assert "cuda:1 has no peer access to cuda:0" in warning


def test_a_handle_that_is_refused_names_the_namespaces(prefill, decode, warnings, monkeypatch):
    monkeypatch.setattr(library.Driver, "cuIpcOpenMemHandle_v2", gpus.refusal(machine.INVALID_CONTEXT))
    assert route_of_a_pull(prefill, by_handle(prefill), decode) == SENT
    (warning,) = warnings()
    assert ("CUDA_ERROR_201" in warning, "--pid host" in warning) == (True, True)


def test_pieces_that_cannot_be_exported_are_sent(prefill, decode, warnings):
    assert (
        route_of_a_pull(prefill, in_pieces(prefill, pieces.Segment(12, can_be_exported=False)), decode)
        == SENT
    )
    (warning,) = warnings()
    assert ("the source's memory cannot be shared" in warning, "cudaMalloc" in warning) == (True, True)


@pytest.mark.parametrize("who", ["source", "receiver"])
def test_pieces_never_take_the_last_descriptors(prefill, decode, warnings, monkeypatch, who):
    source = in_pieces(prefill) if who == "receiver" else None
    monkeypatch.setattr(resource, "getrlimit", lambda _: (20, 20))
    assert route_of_a_pull(prefill, source or in_pieces(prefill), decode) == SENT
    (warning,) = warnings()
    assert f"the {who} is short of descriptors (9 pieces need a limit of" in warning
    assert "ulimit -n" in warning


def test_descriptors_that_cannot_be_sent_are_named_as_the_cause(prefill, decode, warnings, monkeypatch):
    def send_unless_any_are_attached(socket, message, numbers):
        if numbers:
            raise OSError(errno.ETOOMANYREFS, os.strerror(errno.ETOOMANYREFS))
        send(socket, message, numbers)

    send = unix.send
    succeed(decode.link(prefill.address))
    monkeypatch.setattr(unix, "send", send_unless_any_are_attached)
    assert route_of_a_pull(prefill, by_handle(prefill), decode) == SENT
    (warning,) = warnings()
    assert "the source is short of descriptors (Too many references" in warning


def test_the_longest_export_fits_in_an_exposure_and_a_longer_one_is_sent(
    prefill, decode, warnings, monkeypatch
):
    around = shm.Exposure(2**64 - 1, "HND", b"", shm.Mark(2**64 - 1, bytes(32)))
    assert len(msgspec.msgpack.encode(around)) + sharing.MAX_EXPORT_BYTES <= unix.MAX_EXPOSURE_BYTES
    monkeypatch.setattr(sharing, "MAX_EXPORT_BYTES", 100)
    assert route_of_a_pull(prefill, in_pieces(prefill), decode) == SENT
    (warning,) = warnings()
    assert "its 9 pieces are too many" in warning


def test_the_gil_is_not_given_up_for_each_descriptor():
    """The watcher runs only when this thread lets it, and must never find the work half done."""
    files, seen, is_over, interval = loans._new_files(), set(), threading.Event(), sys.getswitchinterval()

    def watch():
        while not is_over.is_set():
            seen.add(len(files.listed))
            time.sleep(0)

    ours, theirs = descriptors.socket_pair()
    with ours, theirs, open(os.devnull) as piece:
        unix.send(ours, b"p", [piece.fileno()] * 200)
        (watcher := threading.Thread(target=watch)).start()
        sys.setswitchinterval(60)
        try:
            seen.clear()
            eventually(lambda: seen)  # from here on, the watcher goes by the new interval
            loans._receive_pieces(theirs, files, 200)
            assert len(files.listed) == 200
            files.close()
        finally:
            sys.setswitchinterval(interval)
            is_over.set()
            watcher.join()
    assert seen <= {0, 200}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_no_piece_and_no_receipt(prefill):
    _source = in_pieces(prefill)
    (loan,) = internals.transport(prefill)._loans.values()
    held = loan._pieces.listed + loan._receipt.listed + loan._returns.listed
    if not (child := os.fork()):
        os._exit(sum(os.path.exists(f"/proc/self/fd/{number}") for number in held))
    assert (len(held), os.waitpid(child, 0)[1]) == (11, 0)


@pytest.mark.long
@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4096, reason="it needs a ulimit -n of 4096"
)
def test_a_cache_may_have_more_pieces_than_one_message_takes(prefill, decode):
    segment = pieces.Segment(300)
    layers = [segment.array(SHAPE[1:], "u2", 2 * n * pieces.GRANULARITY) for n in range(4)]
    spread = (40 * pieces.GRANULARITY, *layers[0].strides[1:])
    layers = [type(layer)(SHAPE[1:], "u2", layer.data, spread) for layer in layers]
    source = gpus.scramble(prefill.register(LAYOUT, layers))
    assert route_of_a_pull(prefill, source, decode) == "cuda-ipc: on one GPU"
    assert internals.copy_engine(prefill).gpu.device_caches[source._geometry.id].export.pieces > 253


def test_a_host_cache_that_cannot_be_pinned_is_staged_with_a_warning(decode, warnings, monkeypatch):
    monkeypatch.setattr(cuda.runtime(), "hostRegister", library.raising(gpus.refusal(machine.OUT_OF_MEMORY)))
    source, target = by_handle(decode), gpus.blank(decode.allocate(LAYOUT, 8))
    succeed(decode.copy("key", source, BLOCKS, target, BLOCKS))
    assert has_arrived(source, BLOCKS, target, BLOCKS)
    assert ["cannot be pinned" in warning for warning in warnings()] == [True]


def test_memory_that_has_slept_is_refused_unless_no_peer_could_have_mapped_it(prefill, decode, make_engine):
    segment, sender = pieces.Segment(12), make_engine(transport="tcp")
    shared, sent = in_pieces(prefill, segment), in_pieces(sender, segment)
    for change, cause in (segment.sleep, "CUDA_ERROR_1"), (segment.wake, "other memory is in its place"):
        change()
        with pytest.raises(Error, match=f"cache has lost the memory that it shared.*{cause}.*sleeps"):
            prefill.offer("key", shared, BLOCKS)
    route_of_a_pull(sender, gpus.scramble(sent, 1), make_engine())
    shared.close()
    assert route_of_a_pull(prefill, in_pieces(prefill, segment), decode) == "cuda-ipc: on one GPU"


def test_a_cache_is_mapped_when_it_is_linked_and_before_any_pull(prefill, decode):
    _target = decode.allocate(LAYOUT, 8, device=GPU)
    prefill.offer("key", by_handle(prefill), BLOCKS)
    succeed(decode.link(prefill.address))
    eventually(lambda: ("cuIpcOpenMemHandle_v2", "fsmkv-map") in list(machine.calls))


@pytest.mark.parametrize("ending", ["mapped", "refused", "cancelled", "unlinked", "closed"])
def test_a_pull_that_waits_for_its_mapping(prefill, decode, may_map, ending):
    machine.has_peer_access = ending != "refused"
    source, target = by_handle(prefill), gpus.blank(decode.allocate(LAYOUT, 8, device="cuda:1"))
    offer, pull = prefill.offer("key", source, BLOCKS), decode.pull(prefill.address, "key", target, BLOCKS)
    eventually(lambda: pull.state == "COPYING")
    interrupt = {
        "cancelled": pull.cancel,
        "unlinked": lambda: prefill.unlink(decode.address, force=True),
        "closed": decode.close,
    }.get(ending)
    if interrupt:
        interrupt()
        ends(pull, Status.CANCELLED, Status.PEER_LOST)
    may_map.set()
    double.settle()
    if interrupt:
        assert (machine.launches, gpus.is_blank_outside(target)) == ([], True)
    else:
        succeed(offer, pull)
        assert has_arrived(source, BLOCKS, target, BLOCKS)


def test_a_source_frees_its_memory_only_once_the_reader_has_unmapped_it(prefill, decode, monkeypatch):
    is_closing, may_close, close = threading.Event(), threading.Event(), library.Driver.cuIpcCloseMemHandle
    source = by_handle(prefill)
    address = source.layers[0].data.ptr
    route_of_a_pull(prefill, source, decode)
    double.settle()
    monkeypatch.setattr(
        library.Driver, "cuIpcCloseMemHandle", lambda at: is_closing.set() or (may_close.wait() and close(at))
    )
    try:
        source.close()
        eventually(is_closing.is_set)
        assert address in machine.allocations
    finally:
        may_close.set()
    eventually(lambda: address not in machine.allocations)


def test_a_reader_that_never_unmaps_holds_the_memory_only_so_long(prefill, monkeypatch):
    monkeypatch.setattr(loans, "MAX_SECONDS_FOR_RECEIPTS", 0)
    source = by_handle(prefill)
    (loan,), address = internals.transport(prefill)._loans.values(), source.layers[0].data.ptr
    receipts = []
    loan.lend(lambda _, attached: receipts.append(os.dup(attached[0])))
    with open(receipts[0], "wb"):
        del loan
        source.close()
        eventually(lambda: address not in machine.allocations)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"indexes": [0, 0, 0, 1]}, "names a region that it lacks"),
        ({"indexes": [0]}, "does not describe each layer"),
        ({"regions": [b"short"]}, "broken region"),
        ({"regions": [[]]}, "broken region"),
        ({"regions": [[pieces.GRANULARITY]]}, "pieces are missing"),
        ({"rows": np.full(24, 1 << 40, "u8").tobytes()}, "starts outside"),
        ({"rows": np.full(24, 1 << 16, "u8").tobytes()}, "reaches outside"),
    ],
)
def test_an_export_that_is_unsound_never_reaches_a_kernel(prefill, change, words):
    _source = by_handle(prefill)
    (shareable,) = internals.copy_engine(prefill).gpu.device_caches.values()
    exported = msgspec.structs.replace(shareable.export, **change)
    found = sharing.Import(exported, SHAPE[1:], 2, 4, sharing.Files(), sharing.Files()).map(0)
    double.settle()
    assert isinstance(found, Obstacle)
    assert words in found.detail
