"""Two engines, and one bit flipped between them."""

import contextlib

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.transports import staging
from fsmkv.transports.nixl import connection
from fsmkv.transports.nixl.reader import Reader
from support import internals
from support.contents import blank, eventually, scramble, tokens
from support.flipping import FlippingRelay
from support.libraries import each, needs, needs_cma
from support.pairs import ends, succeed

LAYOUT = fsmkv.Layout(4, 8, 128, "bfloat16", 16)  # 64 KiB in each layer of a block
ONE_FRAME = 64 + LAYOUT.block_bytes + 64
WORDS = "checksum", "corrupted in transit"
HEADER_BYTES = 40

pytestmark = pytest.mark.usefixtures("ucx_before_mpi")


class Relayed:
    def __init__(self, prefill, decode, way):
        self.prefill, self.decode, self.way = prefill, decode, way
        self.source, self.target = scramble(prefill.allocate(LAYOUT, 8)), blank(decode.allocate(LAYOUT, 8))
        self.relay = FlippingRelay((prefill if way == "pull" else decode).address)
        self.receiver, self.sender = ("dialer", "listener") if way == "pull" else ("listener", "dialer")
        succeed((decode if way == "pull" else prefill).link(self.relay.address))

    def start(self, key, blocks, **options):
        if self.way == "pull":
            sending = self.prefill.offer(key, self.source, blocks, **options)
            return sending, self.decode.pull(self.relay.address, key, self.target, blocks)
        sending = self.prefill.push(self.relay.address, key, self.source, blocks, **options)
        return sending, self.decode.expect(key, self.target, blocks)

    def fails_and_recovers(self, *operations):
        for operation in operations:
            ends(operation, Status.PEER_LOST, naming=WORDS)
        eventually(lambda: self.prefill.stats()["links"] == self.decode.stats()["links"] == 0)
        blank(self.target)
        succeed(*self.start("later", range(8)))
        assert self.has_arrived(range(8))

    def has_arrived(self, blocks):
        return (tokens(self.source, blocks) == tokens(self.target, blocks)).all()


@pytest.fixture
def relayed(make_engine):
    def make(way="pull", transport="tcp", unchecked=0):
        """The first `unchecked` of the two engines turn the checksum off."""
        options = [{"checksum": False}] * unchecked + [{}] * (2 - unchecked)
        pair = Relayed(*(make_engine(transport=transport, timeout=600, **more) for more in options), way)
        cleanup.callback(pair.relay.close)
        return pair

    with contextlib.ExitStack() as cleanup:
        yield make


@pytest.mark.parametrize("way", ["pull", "push"])
@pytest.mark.parametrize(
    ("blocks", "offset"),
    [(1, 0), (1, 18), (1, 40), (1, 5000), (1, ONE_FRAME - 1), (8, 1_500_001)],
    ids=["tag", "length", "zeros", "payload", "trailer", "one frame of several"],
)
def test_a_flipped_bit_fails_both_sides_and_a_new_link_works(relayed, way, blocks, offset):
    pair = relayed(way)
    pair.relay.flip(offset, towards=pair.receiver)
    pair.fails_and_recovers(*pair.start("key", range(blocks)))


def test_a_flip_in_an_early_layer_fails_both_sides_before_the_last_is_written(relayed):
    pair = relayed()
    pair.relay.flip(70_000, towards=pair.receiver)
    sending, receiving = pair.start("key", [0], ready=False)
    sending.ready(layers=1)
    eventually(lambda: (tokens(pair.target, [0])[0] == tokens(pair.source, [0])[0]).all())
    sending.ready(layers=2)
    pair.fails_and_recovers(sending, receiving)


@pytest.mark.parametrize(("unchecked", "offset"), [(1, 5000), (2, 9)], ids=["one end", "a header"])
def test_what_is_still_checked_with_the_checksum_off(relayed, unchecked, offset):
    pair = relayed(unchecked=unchecked)
    pair.relay.flip(offset, towards=pair.receiver)
    pair.fails_and_recovers(*pair.start("key", [0]))


def test_a_payload_is_not_checked_if_both_ends_say_so(relayed):
    pair = relayed(unchecked=2)
    pair.relay.flip(5000, towards=pair.receiver)
    succeed(*pair.start("key", [0]))
    assert (tokens(pair.source, [0]) != tokens(pair.target, [0])).sum() == 1


@pytest.fixture
def staged():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection.NixlConnection, "_stretches", lambda *_: [])
        yield


@pytest.mark.usefixtures("staged")
@pytest.mark.parametrize("library", each("ucx", "nixl", "mpi"))
def test_a_flipped_bit_in_a_chunk(relayed, monkeypatch, library):
    send = staging._Sender.send

    def spoil_once(self, slot, header, release):
        monkeypatch.undo()
        slot.memory[header.length - 1] ^= 0x80
        return send(self, slot, header, release)

    pair = relayed(transport=library)
    monkeypatch.setattr(staging._Sender, "send", spoil_once)
    pair.fails_and_recovers(*pair.start("key", range(8)))


@pytest.mark.parametrize(
    ("library", "unchecked"),
    [pytest.param(name, unchecked, marks=needs(name)) for name, unchecked in [("ucx", 0), ("nixl", 2)]],
)
@pytest.mark.parametrize("offset", [0, 17, HEADER_BYTES - 1], ids=["place", "offset", "crc"])
def test_a_flipped_bit_in_a_chunks_header(relayed, monkeypatch, library, unchecked, offset):
    monkeypatch.setattr(connection._NoteSocket, "send", lambda *_: None)  # so that only headers cross
    monkeypatch.setattr(Reader, "connect", lambda *_: None)
    pair = relayed(transport=library, unchecked=unchecked)
    pair.relay.flip(offset, towards=pair.receiver)
    pair.fails_and_recovers(*pair.start("key", [0]))


@needs("nixl")
@pytest.mark.parametrize("offset", [1, 40], ids=["length", "addresses"])
@needs_cma
def test_a_flipped_bit_in_the_exposure_of_a_cache(relayed, caplog, offset):
    pair = relayed(transport="nixl")
    succeed(*pair.start("first", [0]))
    eventually(lambda: not internals.transport(pair.prefill).reader._busy)
    pair.source = scramble(pair.prefill.allocate(LAYOUT, 8), seed=1)
    pair.relay.flip(offset, towards=pair.receiver)
    pair.prefill.offer("key", pair.source, [0])
    eventually(lambda: pair.decode.stats()["links"] == 0)
    assert WORDS[1] in caplog.text
    pair.fails_and_recovers()


@needs("ucx")
def test_a_flipped_bit_in_an_answering_header_is_explained_to_the_receiver_too(relayed, monkeypatch):
    monkeypatch.setattr(staging, "CHUNKS_A_JOB", 8)  # more than may be unanswered
    monkeypatch.setattr(staging, "MIN_CHUNK_BYTES", 1)
    pair = relayed(transport="ucx")
    pair.relay.flip(3, towards=pair.sender)
    pair.fails_and_recovers(*pair.start("key", [0]))
