"""The staging pool under a library that a test can stall and break."""

import asyncio
import itertools

import pytest

import fsmkv
from fsmkv import Status, transports
from fsmkv.transports import library, staging
from fsmkv.transports.library import Endpoint
from fsmkv.transports.staging import ChunkHeader, StagedTransport
from support.contents import LAYOUT, blank, eventually, is_blank_outside, outcome_of, scramble, tokens

BLOCKS = range(8)


class Fabric:
    """Chunks cross at once, unless the engine that sent them is stalled or broken."""

    def __init__(self):
        self.sent, self.filling, self.stalled, self.broken = {}, [], set(), set()
        self.numbers = itertools.count()


class FakeTransport(StagedTransport):
    name = "fake"
    fabric = None

    def __init__(self, context):
        super().__init__(context)
        self.address = b"%d" % next(self.fabric.numbers)

    def new_address(self):
        return self.address

    async def open_endpoint(self, ours, theirs):
        return FakeEndpoint(self.fabric, int(ours), int(theirs))

    def progress(self):
        pass

    def stop_library(self):
        pass


class FakeEndpoint(Endpoint):
    """It can abort nothing."""

    def __init__(self, fabric, ours, theirs):
        self.fabric, self.ours, self.theirs = fabric, ours, theirs

    def send(self, place, chunk):
        self.fabric.sent[self.ours, place] = chunk
        return lambda: True

    def receive(self, place, chunk):
        source = self.fabric.sent[self.theirs, place]
        self.fabric.filling.append(chunk)

        def has_ended():
            if self.theirs in self.fabric.broken:
                raise RuntimeError("the cable is out")
            if {self.ours, self.theirs} & self.fabric.stalled:
                return False
            chunk[:] = source
            return True

        return has_ended

    def close(self):
        pass


@pytest.fixture
def fabric(monkeypatch):
    monkeypatch.setattr(FakeTransport, "fabric", Fabric())
    monkeypatch.setitem(transports.TRANSPORTS, "fake", f"{__name__}:FakeTransport")
    monkeypatch.setattr(staging, "MIN_CHUNK_BYTES", 1)
    monkeypatch.setattr(staging, "QUARANTINE_SECONDS", 600)
    monkeypatch.setattr(staging, "LINGER_SECONDS", 0.05)
    return FakeTransport.fabric


@pytest.fixture
def new_side(fabric, make_engine):
    """The engines are numbered from 0, in the order in which they are made."""

    class Side:
        def __init__(self):
            self.engine = make_engine(transport="fake")
            self.source = scramble(self.engine.allocate(LAYOUT, len(BLOCKS)), seed=id(self))

        def start_pull(self, other, key="key", **options):
            target = blank(self.engine.allocate(LAYOUT, len(BLOCKS)))
            offer = other.engine.offer(key, other.source, BLOCKS)
            return offer, self.engine.pull(other.engine.address, key, target, BLOCKS, **options), target

        def pull(self, other, key="plain"):
            offer, pull, target = self.start_pull(other, key)
            assert (outcome_of(pull).status, outcome_of(offer).status) == (Status.OK, Status.OK)
            assert (tokens(target, BLOCKS) == tokens(other.source, BLOCKS)).all()

        def holds(self, in_use, quarantined=0):
            wanted = {"slots": 2 * library.MAX_SLOTS, "in_use": in_use, "quarantined": quarantined}
            eventually(lambda: self.engine.stats()["staging"] == wanted)

    return Side


def test_a_stalled_read_stops_at_once_and_its_slots_come_back_when_the_library_lets_go(fabric, new_side):
    prefill, decode = new_side(), new_side()
    fabric.stalled.add(0)
    offer, pull, target = decode.start_pull(prefill)
    decode.holds(staging.MAX_SLOTS_A_LINK)
    pull.cancel()
    assert (outcome_of(pull).status, outcome_of(offer).status) == (Status.CANCELLED, Status.CANCELLED)

    assert outcome_of(decode.engine.unlink(prefill.engine.address, force=True)).ok
    decode.holds(staging.MAX_SLOTS_A_LINK, quarantined=staging.MAX_SLOTS_A_LINK)
    prefill.holds(0)
    fabric.stalled.clear()
    decode.holds(0)
    assert is_blank_outside(target)
    decode.pull(prefill)


def test_slots_that_the_library_never_gives_up_are_replaced_up_to_a_limit(fabric, new_side, monkeypatch):
    monkeypatch.setattr(staging, "QUARANTINE_SECONDS", 0)
    monkeypatch.setattr(library, "MAX_RETIRED_SLOTS", staging.MAX_SLOTS_A_LINK + 1)
    decode, healthy = new_side(), new_side()
    for number, left in (2, 0), (3, staging.MAX_SLOTS_A_LINK - 1):
        fabric.stalled.add(number)
        decode.start_pull(stalled := new_side(), f"stalled-{number}")
        decode.holds(staging.MAX_SLOTS_A_LINK)
        assert outcome_of(decode.engine.unlink(stalled.engine.address, force=True)).ok
        decode.holds(left, quarantined=left)
    abandoned = {library.address_of(chunk) for chunk in fabric.filling}
    fabric.filling.clear()
    decode.pull(healthy)
    assert fabric.filling
    assert abandoned.isdisjoint(map(library.address_of, fabric.filling))


@pytest.mark.parametrize("when", ["posted", "polled"])
def test_the_slot_of_a_failed_request_is_quarantined(fabric, new_side, monkeypatch, when):
    prefill, decode, healthy = new_side(), new_side(), new_side()
    receive = FakeEndpoint.receive
    fabric.broken.add(0)
    with monkeypatch.context() as patch:
        if when == "posted":
            patch.setattr(FakeEndpoint, "receive", lambda *arguments: receive(*arguments)())
        assert outcome_of(decode.start_pull(prefill)[1]).status is Status.PEER_LOST
        eventually(lambda: decode.engine.stats()["links"] == 0)
    failed = {library.address_of(chunk) for chunk in fabric.filling}
    fabric.filling.clear()
    decode.pull(healthy)
    assert failed.isdisjoint(map(library.address_of, fabric.filling))
    decode.holds(len(failed), quarantined=len(failed))


@pytest.mark.parametrize("spares", [library.MAX_RETIRED_SLOTS, 0])
def test_a_failure_of_the_library_ends_both_sides_and_costs_no_slot(
    fabric, new_side, caplog, monkeypatch, spares
):
    monkeypatch.setattr(staging, "QUARANTINE_SECONDS", 0)
    monkeypatch.setattr(library, "MAX_RETIRED_SLOTS", spares)
    prefill, decode = new_side(), new_side()
    fabric.broken.add(0)
    offer, pull, _ = decode.start_pull(prefill)
    assert (outcome_of(pull).status, outcome_of(offer).status) == (Status.PEER_LOST, Status.PEER_LOST)
    assert "the cable is out" in caplog.text
    for side in prefill, decode:
        side.holds(0)
        eventually(lambda side=side: side.engine.stats()["links"] == 0)
    fabric.broken.clear()
    decode.pull(prefill)


@pytest.mark.parametrize("hub_is", ["source", "receiver"])
def test_sixteen_stalled_peers_leave_slots_for_a_healthy_one(fabric, new_side, hub_is):
    hub, healthy, *stalled = (new_side() for _ in range(18))
    fabric.stalled.update(range(2, 18))
    ways = [(peer, hub) if hub_is == "source" else (hub, peer) for peer in (*stalled, healthy)]
    held = 0
    pulls = []
    for number, (reader, source) in enumerate(ways[:-1]):
        pulls.append(reader.start_pull(source, f"stalled-{number}")[1])
        eventually(lambda held=held: hub.engine.stats()["staging"]["in_use"] > held)
        held = hub.engine.stats()["staging"]["in_use"]
    ways[-1][0].pull(ways[-1][1])
    assert not any(pull.outcome for pull in pulls)

    fabric.stalled.clear()
    assert all(outcome_of(pull).ok for pull in pulls)
    hub.holds(0)


def test_engines_that_all_send_to_each_other_share_one_slot_each_way(new_side, monkeypatch):
    monkeypatch.setattr(library, "MAX_SLOTS", 1)
    sides = [new_side() for _ in range(3)]
    started = [
        (source, reader.start_pull(source, f"{id(reader)}-{id(source)}-{number}"))
        for reader, source in itertools.permutations(sides, 2)
        for number in range(10)
    ]
    for source, (offer, pull, target) in started:
        assert outcome_of(pull).ok
        assert outcome_of(offer).ok
        assert (tokens(target, BLOCKS) == tokens(source.source, BLOCKS)).all()


def test_a_request_that_starts_as_a_stalled_one_ends_is_polled_once_a_turn(monkeypatch):
    polls = []
    monkeypatch.setattr(staging, "SPIN_SECONDS", 0)

    async def polls_in(turns):
        polled, has_ended = staging.PendingRequests(lambda: polls.append(1)), asyncio.Event()

        def start_another(_):
            monkeypatch.setattr(staging, "SPIN_SECONDS", 600)
            polled.add(lambda: False, print)
            has_ended.set()

        polled.add(lambda: len(polls) > 1, start_another)
        await has_ended.wait()
        polls.clear()
        for _ in range(turns):
            await asyncio.sleep(0)
        return len(polls)

    assert asyncio.run(polls_in(turns=10)) == 10


def test_a_chunk_that_overtakes_the_start_of_its_read_is_kept(new_side, monkeypatch):
    start = staging.StagedConnection._start

    def start_reads_late(self, job):
        asyncio.get_running_loop().call_later(0.2 if isinstance(job, staging._Read) else 0, start, self, job)

    monkeypatch.setattr(staging.StagedConnection, "_start", start_reads_late)
    new_side().pull(new_side())


@pytest.mark.parametrize("fault", [{"offset": 1 << 40}, {"length": library.SLOT_BYTES + 1}])
def test_a_header_that_does_not_fit_ends_the_link_and_writes_nothing(new_side, monkeypatch, caplog, fault):
    send = staging._Sender.send

    def mislabel(self, slot, header, release):
        self._connection.headers.send(ChunkHeader(**header._asdict() | fault))
        return send(self, slot, header, release)

    monkeypatch.setattr(staging._Sender, "send", mislabel)
    _, pull, target = new_side().start_pull(new_side())
    assert outcome_of(pull).status is Status.PEER_LOST
    assert "the peer sent" in caplog.text
    assert is_blank_outside(target)


def test_a_library_that_cannot_connect_fails_the_link_with_its_words(new_side, monkeypatch):
    connect = FakeTransport.open_endpoint

    async def refuse_at_the_listener(self, ours, theirs):
        if ours == b"0":
            raise RuntimeError("no route to that fabric")
        return await connect(self, ours, theirs)

    monkeypatch.setattr(FakeTransport, "open_endpoint", refuse_at_the_listener)
    listener, dialer = new_side(), new_side()
    outcome = outcome_of(dialer.engine.link(listener.engine.address, timeout=20))
    assert outcome.status is Status.INCOMPATIBLE
    assert "at the peer, no route to that fabric" in outcome.reason


def test_a_library_that_cannot_start_is_an_error_with_its_words(fabric, monkeypatch):
    monkeypatch.setattr(FakeTransport, "__init__", lambda *_, **__: 1 / 0)
    with pytest.raises(fsmkv.Error, match='transport="fake" cannot start: division by zero'):
        fsmkv.Engine(transport="fake")
