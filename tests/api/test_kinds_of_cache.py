"""Named caches, recurrent state, compressed rows and context parallelism, through the public calls."""

import contextlib
import itertools

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsmkv
from fsmkv import Error, Layout, Status
from fsmkv.entities import limits
from fsmkv.testing import Faults, Simulation
from support.contents import PATIENCE
from support.hybrids import Rank, Server

PAGES = Layout(2, 2, 4, "int32", 4)
STATE = Layout.state(2, 2, (3, 4), "int32")
ROWS = Layout(1, 1, 4, "int32", 8, kv=1, tokens_per_row=4)


@pytest.fixture(params=["shm", "tcp"])
def make_engine(request):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(fsmkv.Engine(transport=request.param, **options))


@pytest.fixture
def sim():
    with Simulation(seed=1) as simulation:
        yield simulation


def filled(engine, layout, value=0, blocks=8):
    cache = engine.allocate(layout, blocks)
    for layer in cache.layers:
        layer[...] = value
    return cache


def hybrid(engine, value=0):
    return {"attention": filled(engine, PAGES, value), "state": filled(engine, STATE, value)}


def ended(operation):
    return operation.wait(PATIENCE)


# Whole servers.


@st.composite
def servers(draw):
    cp = draw(st.sampled_from([1, 2, 3, 4]))
    interleave = draw(st.sampled_from([1, 2, 4, 6]))
    tp, pp = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (1, 3), (2, 2), (4, 1)][: 6 if cp < 3 else 3]))
    return Server(tp, pp, cp, interleave, interleave * draw(st.integers(1, 3)))


def transfer(make_engine, source, target, start, end, *, chunk=None, pushes=False, in_groups=False):
    senders = [Rank(make_engine(), source, rank) for rank in range(source.ranks)]
    receivers = [Rank(make_engine(), target, rank) for rank in range(target.ranks)]
    calls = {}
    for ranks in senders, receivers:
        addresses = [rank.engine.address for rank in ranks]
        calls |= {
            rank: fsmkv.Transceiver(rank.engine, addresses) if in_groups else rank.engine for rank in ranks
        }
    sources, targets = ([rank.engine.address for rank in ranks] for ranks in (senders, receivers))
    offers, pulls = [], []
    for rank in senders:
        if not chunk:
            rank.write(end)
        call = ("push", targets) if pushes else ("offer",)
        send = getattr(calls[rank], call[0])
        offers.append(send(*call[1:], "key", rank.caches, rank.blocks(0, end), end=end, ready=not chunk))
    for rank in receivers:
        call = ("expect",) if pushes else ("pull", sources)
        pulls.append(
            getattr(calls[rank], call[0])(*call[1:], "key", rank.caches, rank.blocks(start, end), start=start)
        )
    for upto in [*range(chunk, end, chunk), end] if chunk else ():
        for rank, offer in zip(senders, offers, strict=True):
            for layers in range(1, rank.most_layers + 1):
                rank.write(upto, layers)
                offer.ready(layers=layers, end=upto)
        pulls[0].wait(0.001)
    for offer in offers if chunk else ():
        offer.ready()
    for rank, pull in zip(receivers, pulls, strict=True):
        outcome = pull.outcome or ended(pull)
        assert outcome.ok, outcome.reason
        assert outcome.nbytes == rank.check(start, end)
        assert outcome.ranges == ((start, end),) * len(rank.caches)
    assert [ended(offer).status for offer in offers] == [Status.OK] * len(offers)


@settings(max_examples=40, deadline=None)
@given(servers(), servers(), st.data())
def test_any_hybrid_server_fills_any_other(source, target, data):
    start, end = sorted(data.draw(st.lists(st.integers(0, 70), min_size=2, max_size=2)))
    ways = {"chunk": st.none() | st.integers(9, 40), "pushes": st.booleans(), "in_groups": st.booleans()}
    with Simulation(
        data.draw(st.integers(0, 99)), Faults(delay=0.2, slow_copy=0.3, longest_delay=0.01)
    ) as simulation:
        transfer(simulation.engine, source, target, start, end + 1, **data.draw(st.fixed_dictionaries(ways)))


@pytest.mark.parametrize("chunk", [None, 13])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Server(1, 1, 1, 1, 16), Server(1, 1, 4, 1, 4)),
        (Server(2, 1, 2, 4, 8), Server(1, 3, 1, 1, 3)),
        (Server(1, 1, 3, 2, 6), Server(1, 2, 2, 6, 6)),
    ],
)
def test_real_engines_reshard_every_kind_at_once(make_engine, source, target, chunk):
    transfer(make_engine, source, target, 7, 61, chunk=chunk, in_groups=bool(chunk))


def test_more_patterns_than_one_fetch_takes(make_engine):
    tokens = 16 * limits.MAX_PLANS_A_FETCH
    wide = Layout(1, 1, 1, "int32", tokens, kv=1, cp=2, interleave=tokens)
    fine = Layout(1, 1, 1, "int32", 64, kv=1, cp=2, interleave=2)
    source, target = make_engine(), make_engine()
    held, wanted = source.allocate(wide, 1), target.allocate(fine, tokens // 128)
    held.layers[0][0, 0, 0, :, 0] = range(tokens)
    other = make_engine()
    other.offer(
        "key",
        other.allocate(Layout(1, 1, 1, "int32", tokens, kv=1, cp=2, cp_rank=1, interleave=tokens), 1),
        [0],
        end=tokens,
    )
    source.offer("key", held, [0], end=tokens)
    assert ended(target.pull([source.address, other.address], "key", wanted, range(tokens // 128))).ok
    assert wanted.layers[0].ravel().tolist() == [token for token in range(tokens) if token % 4 < 2]


def test_a_missing_rank_of_context_is_named_unless_it_is_not_needed(sim):
    source, target = sim.engine(), sim.engine()
    half = Layout(1, 1, 4, "int32", 4, cp=2)
    source.offer("key", filled(source, half, 7), [0], keep=True)
    whole = ended(target.pull(source.address, "key", filled(target, Layout(1, 1, 4, "int32", 4)), [0, 1]))
    assert (whole.status, "tokens of cp_rank 1" in whole.reason) == (Status.INVALID, True)
    quarter = filled(target, Layout(1, 1, 4, "int32", 2, cp=4, cp_rank=2))
    assert ended(target.pull(source.address, "key", quarter, [3])).ok
    assert quarter.layers[0][3].min() == 7


def test_a_copy_deals_tokens_and_moves_state(sim):
    engine = sim.engine()
    whole, dealt = Rank(engine, Server(1, 1, 1, 1, 5), 0), Rank(engine, Server(2, 1, 2, 2, 4), 3)
    whole.write(37)
    to_caches = dict(reversed(dealt.caches.items()))
    copy = engine.copy("key", whole.caches, whole.blocks(0, 37), to_caches, dealt.blocks(0, 37), end=37)
    assert ended(copy).nbytes == dealt.check(0, 37)


# Names.


def test_caches_pair_by_name_and_a_receiver_may_take_some(make_engine):
    source, target = make_engine(), make_engine()
    held = {"a": filled(source, PAGES, 1), "é": filled(source, PAGES, 2), "c": filled(source, STATE, 3)}
    wanted = {"é": filled(target, PAGES), "a": filled(target, PAGES)}
    offer = source.offer(
        "key", held, {"c": [0], "a": [1, 2], "é": [3]}, start={"é": 4}, end={"a": 7, "é": 7, "c": 7}
    )
    pull = target.pull(source.address, "key", wanted, {"a": [0, 1], "é": [5]}, start={"é": 4})
    assert ended(pull).ranges == pull.offered.ranges == ((4, 7), (0, 7))
    assert (wanted["a"].layers[0][0].max(), wanted["é"].layers[1][5].max()) == (1, 2)
    assert ended(offer).ok


@pytest.mark.parametrize(
    ("offered", "pulled", "status", "words"),
    [
        (
            {"a": PAGES},
            {"a": PAGES, "indexer": PAGES},
            Status.INVALID,
            "no source has a cache named 'indexer'",
        ),
        ([PAGES], {"a": PAGES}, Status.INVALID, "named 'a': theirs have no names"),
        ({"a": PAGES}, [PAGES], Status.INCOMPATIBLE, "have names"),
        (
            {"a": PAGES},
            {"a": STATE},
            Status.INCOMPATIBLE,
            "in cache 'a', it holds tokens at the source and state",
        ),
        ([STATE], [Layout.state(2, 2, (4, 3), "int32")], Status.INCOMPATIBLE, "shape (4, 3) at the receiver"),
        ([ROWS], [Layout(1, 1, 4, "int32", 8, kv=1)], Status.INCOMPATIBLE, "tokens_per_row is 4"),
    ],
)
def test_caches_that_do_not_pair_say_why(sim, offered, pulled, status, words):
    def listed(engine, layouts):
        if isinstance(layouts, list):
            return [filled(engine, each) for each in layouts], [[0]] * len(layouts)
        return {name: filled(engine, each) for name, each in layouts.items()}, {name: [0] for name in layouts}

    source, target = sim.engine(), sim.engine()
    source.offer("key", *listed(source, offered))
    outcome = ended(target.pull(source.address, "key", *listed(target, pulled)))
    assert outcome.status is status
    assert words in outcome.reason


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"blocks": [[0], [0]]}, "blocks must be a dict"),
        ({"blocks": {"attention": [0]}}, "no entry for the cache 'state'"),
        ({"blocks": {"attention": [0], "state": [0], "typo": []}}, "entry for 'typo'"),
        ({"blocks": {"attention": [8], "state": [0]}}, r"blocks\['attention'\] lists block 8"),
        ({"blocks": {"attention": [0], "state": []}}, "of 'state' must list one slot of state, not 0"),
        ({"blocks": {"attention": [0], "state": [0, 1]}}, "one slot of state, not 2"),
        ({"end": [4, 4]}, "end must be one value or a dict"),
        ({"end": 5}, "past the blocks of 'attention'"),
        ({"start": {"typo": 0}}, "entry for 'typo'"),
        ({"cache": {}}, "from 1 to 256"),
        ({"cache": {"": None}}, "is empty"),
        ({"cache": {1: None}}, "must be a string"),
        ({"cache": {"é" * 129: None}}, "258 bytes"),
        ({"cache": {"a": None}}, "must be a Cache"),
    ],
)
def test_a_mistake_with_names_raises(sim, changes, words):
    engine = sim.engine()
    with pytest.raises(Error, match=words):
        engine.offer("key", **{"cache": hybrid(engine), "blocks": {"attention": [0], "state": [0]}} | changes)


@pytest.mark.parametrize("declared", [{"layers": {"attention": 2}}, {"end": {"attention": 8}}])
def test_a_cache_that_ready_leaves_out_is_not_read(sim, declared):
    source, target = sim.engine(), sim.engine()
    wanted, blocks = hybrid(target), {"attention": [0, 1], "state": [0]}
    source.offer("key", hybrid(source, 1), blocks, end=8, ready=False).ready(**declared)
    assert target.pull(source.address, "key", wanted, blocks).wait(1) is None
    assert [cache.layers[1][0].max() for cache in wanted.values()] == [1, 0]


def test_a_count_of_layers_by_name_is_held_to_its_own_cache(sim):
    engine = sim.engine()
    offer = engine.offer("key", {"a": filled(engine, PAGES), "b": filled(engine, ROWS)}, {}, ready=False)
    with pytest.raises(Error, match="layers must be from 0 to 1, not 2"):
        offer.ready(layers={"b": 2})


def test_a_copy_may_take_some_names(sim):
    engine = sim.engine()
    blocks, end, wanted = (
        {"attention": [0], "state": [0]},
        {"attention": 3, "state": 3},
        filled(engine, STATE),
    )
    assert ended(engine.copy("key", hybrid(engine, 1), blocks, {"state": wanted}, {"state": [2]}, end=end)).ok
    assert wanted.layers[1][2].min() == 1


# State.


@pytest.mark.parametrize(("offered", "pulled"), [(7, 6), (7, 8), (None, 7)])
def test_state_is_valid_only_at_the_offers_end(sim, offered, pulled):
    source, target = sim.engine(), sim.engine()
    blocks = {"attention": [0, 1], "state": [0]}
    source.offer("key", hybrid(source), blocks, end={"state": offered})
    outcome = ended(target.pull(source.address, "key", hybrid(target), blocks, end=pulled))
    assert outcome.status is Status.INVALID
    assert f"in cache 'state', the state is valid for exactly {offered or 8} tokens" in outcome.reason


@pytest.mark.parametrize(("end", "slots"), [(None, [2]), (8, [2]), (8, [])])
def test_state_moves_after_a_full_prefix_hit_if_it_has_a_slot(sim, end, slots):
    source, target = sim.engine(), sim.engine()
    source.offer("key", hybrid(source, 1), {"attention": [0, 1], "state": [0]}, aux=b"aux")
    wanted = hybrid(target)
    outcome = ended(
        target.pull(source.address, "key", wanted, {"attention": [], "state": slots}, start=8, end=end)
    )
    assert (outcome.aux, outcome.nbytes) == (b"aux", STATE.block_bytes * len(slots))
    assert wanted["state"].layers[1][2].min() == len(slots)


def test_state_alone_needs_no_range(make_engine):
    source, target = make_engine(), make_engine()
    held, wanted = source.allocate(STATE, 4), target.allocate(STATE, 2)
    held.layers[1][3] = np.arange(24).reshape(2, 3, 4)
    source.offer("key", held, [3])
    assert ended(target.pull(source.address, "key", wanted, [1], start=5)).nbytes == STATE.block_bytes == 192
    assert np.array_equal(wanted.layers[1][1], held.layers[1][3])


@pytest.mark.parametrize("first_end", [None, 4, 12])
@pytest.mark.parametrize("says_the_end", [False, True])
def test_the_state_of_an_earlier_chunk_never_stands(sim, first_end, says_the_end):
    source, target = sim.engine(), sim.engine()
    held, wanted = hybrid(source), hybrid(target)
    offer = source.offer("key", held, {"attention": [], "state": [0]}, end=first_end, ready=False)
    pull = target.pull(source.address, "key", wanted, {"attention": [0, 1, 2], "state": [0]})
    for chunk, layer in itertools.product(range(3), range(2)):
        held["state"].layers[layer][0] = chunk + 1
        end = 4 * chunk + 4 if says_the_end or first_end == 4 else None
        offer.ready(blocks={"attention": [] if layer else [chunk]}, layers=layer + 1, end=end)
        assert pull.wait(0.5) is None
    assert wanted["state"].layers[1][0].max() == (3 if first_end else 0)
    offer.ready()
    assert ended(pull).nbytes == 3 * PAGES.block_bytes + STATE.block_bytes
    assert [set(layer[0].flat) for layer in wanted["state"].layers] == [{3}, {3}]


def test_state_grows_with_the_tokens_when_only_they_are_named(sim):
    source, target = sim.engine(), sim.engine()
    held, wanted = hybrid(source, 1), hybrid(target)
    offer = source.offer("key", held, {"attention": [0], "state": [0]}, end=4, ready=False)
    pull = target.pull(source.address, "key", wanted, {"attention": [0, 1], "state": [0]})
    offer.ready(end=4)
    assert pull.wait(1) is None
    held["state"].layers[0][0] = 2
    offer.ready(blocks={"attention": [1]}, end={"attention": 6})
    offer.ready()
    assert (ended(pull).ranges, wanted["state"].layers[0][0].min()) == (((0, 6), (0, 6)), 2)


@pytest.mark.parametrize(
    ("names", "declared", "end"),
    [(["state"], 6, 6), (["attention", "state"], 6, 6), (["attention", "state"], 4, 8)],
)
def test_state_ends_with_the_last_chunk_that_was_declared(sim, names, declared, end):
    source, target = sim.engine(), sim.engine()
    blocks = {name: [0] if name == "state" else [0, 1] for name in names}
    held, wanted = ({name: hybrid(engine)[name] for name in names} for engine in (source, target))
    offer = source.offer("key", held, blocks, ready=False)
    offer.ready(end=declared)
    offer.ready()
    assert ended(target.pull(source.address, "key", wanted, blocks)).ranges[-1] == (0, end)


@pytest.mark.parametrize("end", [None, 8])
def test_a_stage_with_only_state_may_not_know_the_end(sim, end):
    stages, target, blocks = [sim.engine(), sim.engine()], sim.engine(), {"attention": [0, 1], "state": [0]}
    for stage, engine in enumerate(stages):
        held = {"state": filled(engine, attrs.evolve(STATE, pp=2, pp_rank=stage, own_layers=[stage]), 1)}
        held |= {"attention": filled(engine, attrs.evolve(PAGES, pp=2, pp_rank=1))} if stage else {}
        engine.offer("key", held, {name: blocks[name] for name in held})
    outcome = ended(
        target.pull([engine.address for engine in stages], "key", hybrid(target), blocks, end=end)
    )
    assert (
        "the offer gave no end" in outcome.reason
        if end
        else (outcome.ok, outcome.ranges) == (True, ((0, 8), (0, 8)))
    )


@pytest.mark.parametrize("names", [["state"], ["attention", "state"]])
def test_a_receiver_may_make_room_for_state_layer_by_layer(sim, names):
    source, target = sim.engine(), sim.engine()
    source.offer("key", hybrid(source, 1), blocks := {"attention": [0, 1], "state": [0]}, end=7)
    wanted = {name: hybrid(target)[name] for name in names}
    pull = target.pull(source.address, "key", wanted, {name: blocks[name] for name in names}, ready=False)
    pull.ready(layers=1)
    assert pull.wait(1) is None
    assert [layer[0].min() for layer in wanted["state"].layers] == [1, 0]
    pull.ready(layers=2)
    assert ended(pull).ok


def test_one_cache_may_give_a_slot_under_one_name_and_none_under_another(sim):
    source, target = sim.engine(), sim.engine()
    source.offer("key", dict.fromkeys("ab", filled(source, STATE)), {"a": [0], "b": [1]}, end=5, keep=True)
    wanted, blocks = dict.fromkeys("ab", filled(target, STATE)), {"a": [0], "b": []}
    assert (
        ended(target.pull(source.address, "key", wanted, blocks, start=5, end=5)).nbytes == STATE.block_bytes
    )
    beyond = {"a": 5, "b": 6}
    assert (
        ended(target.pull(source.address, "key", wanted, blocks, start=beyond, end=beyond)).status
        is Status.INVALID
    )


def test_state_waits_for_the_receivers_slot_and_leave(sim):
    source, target = sim.engine(), sim.engine()
    wanted = hybrid(target)
    source.offer("key", hybrid(source, 1), {"attention": [0, 1], "state": [0]})
    pull = target.pull(source.address, "key", wanted, {}, ready=False)
    pull.ready(blocks={"attention": [0], "state": [4]}, end=4)
    assert pull.wait(1) is None
    assert [cache.layers[0].max() for cache in wanted.values()] == [1, 0]
    pull.ready(blocks={"attention": [1]})
    assert ended(pull).ok
    assert wanted["state"].layers[0][4].min() == 1


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(("tp", "to_tp"), [(1, 4), (4, 2), (2, 1)])
def test_conv_state_reshards_by_its_sections(sim, tp, to_tp, channels_first):
    sections = {"x": (4, 3), "B": (2, 5), "C": (2, 5)}  # heads or groups, and the channels of each

    def rank(tp, tp_rank, channels_first):
        layouts = {
            name: Layout.state(1, heads, (3, width), "int32", tp=tp, tp_rank=tp_rank)
            for name, (heads, width) in sections.items()
        }
        rows = [
            1000 * number + 100 * head + 10 * channel + np.arange(3)
            for number, layout in enumerate(layouts.values())
            for head, channel in itertools.product(layout.own_heads, range(layout.shape[1]))
        ]
        right = np.array(rows, np.int32).T
        conv = (
            np.zeros((2, *right.T.shape), np.int32).swapaxes(1, 2)
            if channels_first
            else np.stack([0 * right] * 2)
        )
        engine, caches, at = sim.engine(), {}, 0
        for name, layout in layouts.items():
            section = conv[:, :, at : (at := at + len(layout.own_heads) * layout.shape[1])]
            view = section.reshape(2, 3, len(layout.own_heads), -1).swapaxes(1, 2)
            caches[name] = engine.register(layout, [view])
        return engine, caches, conv, right

    sources = [rank(tp, each, channels_first=False) for each in range(tp)]
    for engine, caches, conv, right in sources:
        conv[0] = right
        engine.offer("key", caches, {name: [0] for name in caches}, end=9)
    for engine, caches, conv, right in (rank(to_tp, each, channels_first) for each in range(to_tp)):
        addresses = [source[0].address for source in sources]
        assert ended(engine.pull(addresses, "key", caches, {name: [1] for name in caches}, end=9)).ok
        assert np.array_equal(conv, [0 * right, right])


# Rows.


def test_a_row_moves_once_it_is_full_or_the_offer_has_ended(sim):
    source, target = sim.engine(), sim.engine()
    held, wanted = filled(source, ROWS, 1), filled(target, ROWS)
    offer = source.offer("key", held, [0, 1], ready=False)
    pull = target.pull(source.address, "key", wanted, [0, 1], start=2)
    offer.ready(end=6)
    assert pull.wait(1) is None
    assert wanted.layers[0][:2, 0, 0, :, 0].ravel().tolist() == [1, 0, 0, 0]
    held.layers[0][0, :, :, 1] = held.layers[0][1] = 2
    offer.ready(end=9, last=True)
    assert (ended(pull).ranges, pull.nbytes) == (((2, 9),), 48)
    assert wanted.layers[0][:2, 0, 0, :, 0].ravel().tolist() == [1, 2, 2, 0]


@pytest.mark.parametrize(
    ("layout", "first", "second", "clashes"),
    [
        (ROWS, (0, 2), (2, 4), True),
        (ROWS, (0, 4), (4, 5), False),
        (STATE, (0, 1), (5, 6), True),
        (Layout(1, 1, 4, "int32", 4, cp=2, cp_rank=1), (0, 5), (5, 8), False),
        (Layout(1, 1, 4, "int32", 4, cp=2, cp_rank=1), (0, 6), (5, 8), True),
        (Layout(1, 1, 4, "int32", 4, cp=2), (0, 6), (5, 8), False),
    ],
)
def test_two_pulls_clash_just_if_they_write_one_row(sim, layout, first, second, clashes):
    engine, address = sim.engine(), sim.engine().address
    cache = filled(engine, layout)
    engine.pull(address, "first", cache, [0], start=first[0], end=first[1])
    with pytest.raises(Error, match="'first'") if clashes else contextlib.nullcontext():
        engine.pull(address, "second", cache, [0], start=second[0], end=second[1])


# Layouts.


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Layout(1, 1, 1, "int8", 6, tokens_per_row=4), "tokens_per_row=4 must divide"),
        (lambda: Layout(1, 1, 1, "int8", 6, cp=2, interleave=4), "interleave=4 must divide"),
        (lambda: Layout(1, 1, 1, "int8", 8, cp=2, tokens_per_row=4), "a multiple of tokens_per_row=4"),
        (lambda: Layout(1, 1, 1, "int8", 8, cp=2, cp_rank=2), "cp_rank must be from 0 to 1"),
        (lambda: Layout(1, 1, 1, "int8", 8, tp=1024, cp=128), "cp must be from 1 to 64"),
        (lambda: Layout(1, 1, 1, "int8", 8, pp=2), "own_layers is needed"),
        (lambda: Layout(1, 1, 1, "int8", 8, shape=(1,)), "Layout.state"),
        (lambda: Layout(1, 1, 1, np.dtype(">f4"), 8), "dtype must be"),
        (lambda: Layout(1, 1, 1, float, 8), "dtype must be"),
        (lambda: Layout.state(1, 1, (), "int8"), "one or two sizes"),
        (lambda: Layout.state(1, 1, 4, "int8"), "one or two sizes"),
        (lambda: Layout.state(1, 1, (1, 2, 3), "int8"), "3 sizes"),
        (lambda: Layout.state(1, 1, (0,), "int8"), "each of shape"),
        (lambda: Layout.state(1, 3, (1,), "int8", tp=2), "divide heads=3"),
    ],
)
def test_an_impossible_layout_says_why(make, words):
    with pytest.raises(Error, match=words):
        make()


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), np.half])
def test_dtype_takes_numpys_types(dtype):
    assert Layout(1, 1, 1, dtype, 1) == Layout(1, 1, 1, "float16", 1)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["bfloat16", "float32", "float8_e4m3fn", "bool", "int64", "complex64"])
def test_dtype_takes_pytorchs_types(sim, name):
    torch, engine = pytest.importorskip("torch"), sim.engine()
    layout = Layout.state(1, 2, (3,), getattr(torch, name))
    tensor = torch.tensor([[[1.0] * 3] * 2, [[0.0] * 3] * 2]).to(getattr(torch, name))
    cache = engine.register(layout, [tensor])
    assert ended(engine.copy("key", cache, [0], cache, [1])).ok
    assert (layout.dtype, bool((tensor.to(torch.complex64) == 1).all())) == (name, True)


def test_state_of_the_wrong_shape_is_refused(sim):
    with pytest.raises(Error, match=r"\[slot, head, \*shape\] is \(5, 2, 3, 4\)"):
        sim.engine().register(STATE, np.zeros((2, 5, 2, 4, 3), np.int32))
