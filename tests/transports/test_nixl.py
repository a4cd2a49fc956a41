"""NIXL's direct reads on one host. `tests/rdma` has them between two, where bytes can really be late."""

import asyncio
import ctypes.util
import logging
import mmap
import sys
import types
import weakref
from functools import partial

import attrs
import numpy as np
import pytest

import fsmkv
from fsmkv import Status, native
from fsmkv.runtime import negotiation
from fsmkv.transports.nixl import agent, connection, pieces, reader
from fsmkv.transports.nixl.agent import Agent
from support import internals, resident
from support.contents import blank, eventually, is_blank_outside, scramble, tokens
from support.libraries import needs, needs_cma
from support.pairs import ends, succeed

LAYOUT = fsmkv.Layout(4, 8, 128, "uint16", 16)  # in pieces of 64 KiB
BLOCKS = range(4)  # too much to be read at once
DIRECT, STAGED = "shm: direct, by cma/memory", "shm: staged, by cma/memory"


class Pair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.reader = internals.transport(decode).reader

    def caches(self, layout=LAYOUT, blocks=BLOCKS.stop, seed=0):
        return scramble(self.prefill.allocate(layout, blocks), seed), blank(
            self.decode.allocate(layout, blocks)
        )

    def start(self, source, target, key="key", blocks=BLOCKS):
        offer = self.prefill.offer(key, source, blocks)
        return offer, self.decode.pull(self.prefill.address, key, target, blocks)

    def move(self, source, target, blocks=BLOCKS):
        """Returns the route."""
        succeed(*self.start(source, blank(target), blocks=blocks))
        assert (tokens(source, blocks) == tokens(target, blocks)).all()
        return self.decode.stats()["routes"][self.prefill.address]

    @property
    def restarts(self):
        return self.decode.stats()["nixl_restarts"]


@pytest.fixture
def pair(make_engine):
    return Pair(make_engine(transport="nixl"), make_engine(transport="nixl"))


@pytest.fixture
def fabric(pair, monkeypatch):
    """Once the two are connected, it can hold back or fail the reads of the agent that is then alive."""
    assert pair.move(*pair.caches()) == DIRECT
    state = types.SimpleNamespace(
        held=set(), holds=False, failures=0, agent=weakref.ref(pair.reader._agent._nixl.agent)
    )
    has_ended = Agent.has_ended

    def interfere(self, read):
        if self is pair.reader._agent and any(peer.posted for peer in pair.reader._peers):
            if state.failures:
                state.failures -= 1
                raise ConnectionError("the cable is out")
            if state.holds and state.agent():
                state.held.add(read)
                return False
        return has_ended(self, read)

    monkeypatch.setattr(Agent, "has_ended", interfere)
    return state


def registered(engine, memory=None):
    shape = LAYOUT.layers, len(BLOCKS), 2, 8, 16, 128
    memory = memory or mmap.mmap(-1, len(BLOCKS) * LAYOUT.block_bytes)
    return engine.register(LAYOUT, list(np.frombuffer(memory, np.uint16).reshape(shape)))


@needs("nixl")
@needs_cma
def test_nixl_reads_allocated_caches_directly_unless_their_pieces_are_many_and_small(pair):
    small = attrs.evolve(LAYOUT, head_dim=2)
    assert pair.move(*pair.caches(small), blocks=BLOCKS) == DIRECT
    assert pair.move(*pair.caches(small, 64), blocks=range(64)) == STAGED
    source, target = pair.caches()
    assert pair.move(source, target) == DIRECT
    assert pair.move(scramble(registered(pair.prefill)), target) == STAGED
    assert pair.move(source, registered(pair.decode)) == STAGED


@needs("nixl")
@needs_cma
def test_nixl_direct_reads_registered_caches_too_wherever_earlier_ones_lay(make_engine, monkeypatch):
    monkeypatch.setattr(reader, "MAX_STALE_KEYS", 2)
    monkeypatch.setattr(connection.NixlConnection, "_is_safe", resident.always)  # as between hosts
    pair = Pair(make_engine(transport="nixl-direct"), make_engine(transport="nixl-direct"))
    here, there = (mmap.mmap(-1, len(BLOCKS) * LAYOUT.block_bytes) for _ in range(2))
    twin = registered(pair.decode, here)
    for seed in range(5):
        source, target = scramble(registered(pair.prefill, there), seed), registered(pair.decode, here)
        twin.close()
        assert pair.move(source, target) == DIRECT
        source.close()
        twin = target
    (peer,) = pair.reader._peers
    assert (peer.stale_keys < 2, pair.restarts) == (True, 0)


@needs("nixl")
@pytest.mark.parametrize("blocks", [BLOCKS, [1]], ids=["as a job", "at once"])
@needs_cma
def test_a_direct_read_needs_no_python_at_the_source(pair, blocks):
    source, target = pair.caches()
    pair.move(source, target)
    offer = pair.prefill.offer("key", source, blocks)
    with resident.progress_held_up(pair.prefill):
        succeed(pair.decode.pull(pair.prefill.address, "key", blank(target), blocks))
    succeed(offer)
    assert (tokens(source, blocks) == tokens(target, blocks)).all()


@needs("nixl")
@needs_cma
def test_whole_pieces_go_by_lists_that_are_prepared_once_and_ragged_ones_beside_them(pair, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_WINDOW_BYTES", 700_000)
    monkeypatch.setattr(connection, "MIN_PIECE_BYTES_WITHIN_A_HOST", 1)
    nixl, calls = type(pair.reader._agent._nixl), []

    def count(name):
        real = getattr(nixl, name)
        monkeypatch.setattr(nixl, name, lambda *given: calls.append(name) or real(*given))

    for name in "prep_xfer_dlist", "make_prepped_xfer", "initialize_xfer":
        count(name)
    source, target = pair.caches(blocks=16)
    for is_first, sent, received in (
        (True, [9, 2, 7, 4, 0], [1, 15, 3, 8, 6]),
        (False, [3, 5, 1, 8, 6], [0, 2, 9, 4, 7]),
    ):
        calls.clear()
        offer = pair.prefill.offer("key", source, sent, start=3, end=75)
        succeed(offer, pair.decode.pull(pair.prefill.address, "key", blank(target), received, start=3))
        assert (tokens(source, sent, 3, 75) == tokens(target, received, 3, 75)).all()
        assert is_blank_outside(target, received, 3, 75)
        assert {"make_prepped_xfer", "initialize_xfer"} <= set(calls)
        assert ("prep_xfer_dlist" in calls) == is_first


@needs("nixl")
@needs_cma
def test_a_stopped_read_is_waited_for(pair, fabric, monkeypatch):
    monkeypatch.setattr(reader, "MAX_STOPPING_SECONDS", 600)
    fabric.holds = True
    _, pull = pair.start(*pair.caches())
    eventually(lambda: fabric.held)
    pull.cancel()
    assert pull.wait(0.1) is None
    fabric.holds = False
    ends(pull, Status.CANCELLED)
    assert fabric.agent()


@needs("nixl")
@needs_cma
def test_one_that_takes_too_long_costs_the_agent_and_no_other_transfer(pair, fabric, monkeypatch):
    monkeypatch.setattr(reader, "MAX_STOPPING_SECONDS", 0)
    fabric.holds = True
    source, target = pair.caches(seed=1)
    others, (_, pull) = pair.start(source, target, "other"), pair.start(*pair.caches())
    eventually(lambda: len(fabric.held) == 2)
    blank(target)  # as if its bytes had not come
    pull.cancel()
    ends(pull, Status.CANCELLED)
    assert not fabric.agent()
    succeed(*others)
    assert (tokens(source, BLOCKS) == tokens(target, BLOCKS)).all()
    assert pair.restarts == 1


@needs("nixl")
@needs_cma
def test_a_failed_read_has_a_second_try_and_no_third(pair, fabric, caplog):
    fabric.failures = 1
    assert pair.move(*pair.caches()) == DIRECT
    assert not fabric.agent()
    fabric.failures = 2
    for operation in pair.start(*pair.caches()):
        ends(operation, Status.PEER_LOST)
    assert "transport has failed: the cable is out" in caplog.text
    eventually(lambda: pair.decode.stats()["links"] == 0)
    assert pair.move(*pair.caches()) == DIRECT
    assert pair.restarts == 3


@needs("nixl")
@needs_cma
def test_an_engine_that_stops_on_a_bug_destroys_the_agent_before_it_says_so(pair, fabric, caplog):
    caplog.set_level(logging.CRITICAL + 1, "fsmkv.runtime")
    fabric.holds = True
    _, pull = pair.start(*pair.caches())
    eventually(lambda: fabric.held)
    pair.decode._service.abort(KeyError("a bug"))
    ends(pull, Status.FAILED)
    assert not fabric.agent()


@needs("nixl")
@needs_cma
def test_a_read_at_once_that_does_not_end_is_stopped_and_made_a_job(pair, fabric, monkeypatch):
    monkeypatch.setattr(reader, "MAX_POLLS_AT_ONCE", 0)
    assert pair.move(*pair.caches(), blocks=[2]) == DIRECT
    assert not fabric.agent()


@needs("nixl")
@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
@needs_cma
def test_memory_that_is_partly_unmapped_fails_its_pull_within_a_host(make_engine, side):
    """Had UCX read it directly, it would have called that a success."""
    pair = Pair(make_engine(transport="nixl-direct"), make_engine(transport="nixl-direct"))
    caches = list(pair.caches())
    caches[side] = registered((pair.prefill, pair.decode)[side])
    resident.make_unreadable(caches[side], -1)
    for operation in pair.start(*caches):
        ends(operation, Status.FAILED, naming="registered memory")
    assert pair.move(*pair.caches()) == DIRECT


@needs("nixl")
@needs_cma
def test_a_small_read_is_a_job_while_another_links_windows_would_take_its_polls(pair, fabric, make_engine):
    other = Pair(make_engine(transport="nixl"), pair.decode)
    other.move(*(caches := other.caches()))
    fabric.holds = True
    large = pair.start(*pair.caches())
    eventually(lambda: fabric.held)
    small = other.start(*caches, "small", blocks=[1])
    eventually(lambda: len(fabric.held) == 2)
    fabric.holds = False
    succeed(*large, *small)
    assert pair.restarts == 0


@needs("nixl")
@needs_cma
def test_closed_endpoints_pile_up_only_so_far_and_other_links_go_on(pair, fabric, make_engine, monkeypatch):
    monkeypatch.setattr(reader, "MAX_REMOVED_PEERS", 3)
    other = make_engine(transport="nixl")
    for removed in range(3):
        eventually(lambda removed=removed: pair.reader._agent.removed_peers == removed)
        succeed(pair.decode.link(other.address))
        succeed(pair.decode.unlink(other.address))
    eventually(lambda: not fabric.agent())
    assert (pair.move(*pair.caches()), pair.restarts) == (DIRECT, 1)


@needs("nixl")
@needs_cma
def test_the_smallest_pieces_too_are_read_without_the_source(pair):
    """Were UCX to emulate such a READ, it would not end at once, and would cost the agent."""
    for head_dim in 1, 32:
        assert pair.move(*pair.caches(fsmkv.Layout(2, 1, head_dim, "uint8", 1)), blocks=[0, 2]) == DIRECT
    assert pair.restarts == 0


@needs("nixl")
@needs_cma
def test_a_link_works_though_its_first_socket_is_slow_to_join(pair, monkeypatch):
    """It is held back until a second has overtaken it, if the dialer opens one meanwhile."""
    join, held = negotiation.Acceptor._join, []

    def hold_the_first(acceptor, *arguments):
        held.append(partial(join, acceptor, *arguments))
        if len(held) == 1:
            asyncio.get_running_loop().call_later(0.2, held[0])
            return True
        return held[-1]()

    monkeypatch.setattr(negotiation.Acceptor, "_join", hold_the_first)
    assert pair.move(scramble(registered(pair.prefill)), registered(pair.decode)) == STAGED
    assert pair.move(*pair.caches()) == DIRECT


@needs("nixl")
@needs_cma
def test_keys_that_nixl_refuses_cost_one_pull_and_their_cache_is_then_staged(pair, monkeypatch, caplog):
    others = pair.caches()
    pair.move(*others)
    with monkeypatch.context() as patch:
        patch.setattr(Agent, "keys_to", lambda *_: b"nonsense")
        source, target = pair.caches()
    for operation in pair.start(source, target):
        ends(operation, Status.PEER_LOST)
    assert "cannot read a peer's cache directly" in caplog.text
    assert (pair.move(source, target), pair.move(*others), pair.restarts) == (STAGED, DIRECT, 0)


@needs("nixl")
@needs_cma
def test_a_cache_that_nixl_refuses_is_staged_with_a_warning(pair, monkeypatch, caplog):
    monkeypatch.setattr(Agent, "register", resident.not_permitted)
    assert pair.move(*pair.caches()) == STAGED
    assert "NIXL will stage a cache: the test forbids this" in caplog.text


@needs("nixl")
def test_a_cache_that_close_overtakes_inside_nixl_is_refused(make_engine, caplog):
    engine = make_engine(transport="nixl")
    library = internals.transport(engine).agent
    register = library.register
    library.register = lambda area: (register(area), engine.close())
    with pytest.raises(fsmkv.Error, match="the engine is closed"):
        engine.allocate(LAYOUT, 1)
    assert not caplog.text


@needs("nixl")
def test_the_back_end_can_be_chosen(monkeypatch):
    monkeypatch.setenv("FSMKV_NIXL_BACKEND", "CARRIER_PIGEON")
    with pytest.raises(fsmkv.Error, match="only UCX can be kept to loopback: give the engine a secret"):
        fsmkv.Engine(transport="nixl")
    with pytest.raises(fsmkv.Error, match=r"is 'CARRIER_PIGEON', and NIXL has only .*LIBFABRIC"):
        fsmkv.Engine(transport="nixl", secret="any")


@needs("nixl")
@pytest.mark.skipif(ctypes.util.find_library("fabric") is not None, reason="this host has libfabric")
def test_a_back_end_that_lacks_its_library_is_named(monkeypatch):
    monkeypatch.setenv("FSMKV_NIXL_BACKEND", "LIBFABRIC")
    with pytest.raises(fsmkv.Error, match="cannot load its LIBFABRIC back end: install"):
        fsmkv.Engine(transport="nixl", secret="any")


@needs("nixl")
@pytest.mark.parametrize(("transport", "way"), [("nixl", "staged"), ("nixl-direct", "direct")])
def test_only_nixl_direct_reads_directly_over_a_fabric_of_which_nothing_is_known(
    make_engine, monkeypatch, transport, way
):
    monkeypatch.setattr(agent, "_its_ucx", lambda: None)
    pair = Pair(make_engine(transport=transport), make_engine(transport=transport))
    assert pair.move(*pair.caches()) == f"unknown: {way}"


@pytest.mark.parametrize(
    ("loaded", "installed", "chosen"),
    [
        (["nixl_cu13"], ["nixl", "nixl_cu12"], "nixl_cu13"),
        ([], ["nixl", "nixl_cu12", "nixl_cu13"], "nixl"),
        ([], ["nixl_cu13"], "nixl_cu13"),
    ],
)
def test_the_build_that_is_loaded_comes_first_and_then_nixls_own_choice(
    monkeypatch, tmp_path, loaded, installed, chosen
):
    for name in installed:
        (tmp_path / f"{name}.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in "nixl", "nixl_cu12", "nixl_cu13":
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))  # so that each is put back as it was
        if name not in loaded:
            del sys.modules[name]
    assert agent.load_nixl().__name__ == chosen


def test_a_grid_numbers_only_the_pieces_that_lie_on_it():
    grid = pieces.grid_of(pieces.Area("DRAM", 7, [(1000, 250), (2000, 50), (3000, 200)]), 100)
    assert grid.descriptors.tolist() == [[1000, 100, 7, 100, 2], [3000, 100, 7, 100, 2]]
    ragged = [
        (1000, 1000, 99),
        (1000, 1050, 100),
        *((at, 1000, 100) for at in (0, 900, 1050, 1200, 2000, 3200)),
    ]
    listed = [(1100, 3100, 100), *ragged, (3000, 1000, 100)]
    packed = b"".join(pieces.PIECE.pack(*piece) for piece in listed)
    *numbers, rest = native.number_pieces(packed, 100, grid.runs, grid.runs)
    assert [np.frombuffer(side, np.int32).tolist() for side in numbers] == [[1, 2], [3, 0]]
    assert list(pieces.PIECE.iter_unpack(rest)) == ragged


@pytest.mark.parametrize(
    ("device", "regions"), [(None, [(0, 200), (300, 104)]), (0, [(0, 100), (100, 100), (300, 104)])]
)
def test_layers_that_only_touch_are_one_region_on_the_host_and_two_on_a_gpu(device, regions):
    rows = b"".join(pieces.ROW.pack(address, 0, 0, 0, 0, 1) for address in (100, 0, 300, 304))
    assert pieces.area_of(5, device, (1, 1, 1, 1, 100), 1, rows, []).regions == regions


def test_on_a_gpu_a_cache_shares_the_regions_that_it_overlaps_and_pieces_are_cut_where_they_meet():
    first = pieces.Area("VRAM", 0, [(80, 30), (130, 20), (150, 10), (200, 5)])
    elsewhere = pieces.Area("VRAM", 1, [(100, 70)]), pieces.Area("DRAM", 0, [(100, 70)])
    rows = pieces.ROW.pack(100, 0, 0, 0, 0, 1)
    area = pieces.area_of(5, 0, (1, 1, 1, 1, 100), 1, rows, [first, first, *elsewhere])
    assert area.regions == [(80, 30), (110, 20), (130, 20), (150, 10), (160, 40)]
    listed = pieces.PIECE.pack(100, 1000, 45) + pieces.PIECE.pack(160, 1045, 40)
    parts = pieces.within_regions(listed, area, pieces.Area("VRAM", 0, [(1000, 15), (1015, 900)])).tolist()
    assert sorted(parts) == [
        [100, 1000, 10],
        [110, 1010, 5],
        [115, 1015, 15],
        [130, 1030, 15],
        [160, 1045, 40],
    ]
