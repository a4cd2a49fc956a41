"""Any two servers, drawn by Hypothesis, on the simulator: no byte is wrong, missing or written twice."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsmkv import Status
from fsmkv.entities import effects, messages
from fsmkv.testing import Faults, Simulation
from fsmkv.testing.world import End
from support.servers import Rank, addresses, layouts, server, transceivers


@st.composite
def shapes(draw, model):
    heads, layers = model["kv_heads"], draw(st.permutations(range(model["layers"])))
    tp = draw(st.sampled_from([tp for tp in (1, 2, 3, 4, 6) if heads % tp == 0 or tp % heads == 0]))
    cuts = sorted(draw(st.sets(st.integers(1, len(layers)), max_size=2)) | {0, len(layers)})
    stages = [layers[first:last] for first, last in itertools.pairwise(cuts)]
    return layouts(**model, tp=tp, pp=len(stages), stages=stages, block_tokens=draw(st.integers(1, 7)))


@st.composite
def servers(draw):
    model = {
        "layers": draw(st.integers(1, 5)),
        "kv_heads": draw(st.sampled_from([1, 2, 3, 6, 12])),
        "kv": draw(st.integers(1, 2)),
        "head_dim": draw(st.integers(1, 2)),
    }
    return draw(shapes(model)), draw(shapes(model))


def effects_of(simulation, kind):
    """With the address of the engine that caused each."""
    for header, entries in simulation._world.history.traces:
        yield from ((header.address, e) for entry in entries for e in entry.effects if type(e) is kind)


def times_written(simulation):
    written = Counter()
    for address, read in effects_of(simulation, effects.Read):
        for each in read.targets:
            heads, tokens = range(each.head, each.head + each.heads), range(each.start, each.end)
            written.update(itertools.product([address], each.views, heads, tokens))
    return written


def declare_in_steps(simulation, sources, offers, chance):
    steps = []
    for source, offer in zip(sources, offers, strict=True):
        middle = chance.randint(source.start, source.end)
        layers = range(1, len(source.layout.own_layers) + 1)
        steps.append([(source, offer, count, end) for end in (middle, source.end) for count in layers])
    while steps := [each for each in steps if each]:
        source, offer, count, end = chance.choice(steps).pop(0)
        source.write(count, end)
        offer.ready(layers=count, end=end)
        simulation.run(chance.choice([0, 0.001]))
    for offer in offers:
        offer.ready()


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(servers(), st.lists(st.integers(0, 15), min_size=4, max_size=4).map(sorted), st.integers(0, 1 << 30))
def test_every_byte_arrives_once_and_every_source_is_released(sides, tokens, seed):
    first, start, end, last = tokens
    with Simulation(seed, Faults(delay=0.2, slow_copy=0.2, longest_delay=0.002)) as simulation:
        chance = simulation._world.random
        transport = chance.choice(["shm", "tcp"])
        is_pushed, is_layered = chance.random() < 0.4, chance.random() < 0.5

        def rank(layout, **span):
            return Rank(
                simulation.engine(transport=transport), layout, order=chance.choice(["HND", "NHD"]), **span
            )

        sources = [rank(layout, start=first, end=last) for layout in sides[0]]
        targets = [rank(layout, start=start, end=end) for layout in sides[1]]
        offers, pulls = [], []
        for target in targets:
            listed = chance.sample(addresses(sources), len(sources))
            arguments = target.arguments() if is_pushed else (listed, *target.arguments())
            receive = target.engine.expect if is_pushed else target.engine.pull
            pulls.append(receive(*arguments, start=start, end=end))
        for source in sources:
            arguments = (addresses(targets), *source.arguments()) if is_pushed else source.arguments()
            send = source.engine.push if is_pushed else source.engine.offer
            aux = b"stage %d" % source.layout.pp_rank
            if not is_layered:
                source.write()
            offers.append(send(*arguments, start=first, end=last, aux=aux, ready=not is_layered))
            simulation.run(chance.choice([0, 0.001]))
        if is_layered:
            declare_in_steps(simulation, sources, offers, chance)

        assert [operation.wait().status for operation in offers + pulls] == [Status.OK] * len(offers + pulls)
        assert all(target.is_filled() for target in targets)
        assert set(times_written(simulation).values()) <= {1}
        assert {pull.outcome.aux for pull in pulls} == {b"stage %d" % (sides[0][0].pp - 1)}
        assert sum(offer.outcome.nbytes for offer in offers) == sum(pull.outcome.nbytes for pull in pulls)


def bytes_sent_by_each(sources, targets, key):
    offers = [source.write().engine.offer(*source.arguments(key), end=source.end) for source in sources]
    for target in targets:
        target.engine.pull(addresses(sources), *target.arguments(key))
    return [offer.wait().nbytes for offer in offers]


@pytest.mark.parametrize(
    ("heads", "receiver"), [(1, {"tp": 4}), (1, {"tp": 2, "pp": 2}), (2, {"tp": 2, "pp": 2}), (2, {"tp": 8})]
)
def test_readers_spread_evenly_over_the_ranks_that_hold_a_head(heads, receiver):
    with Simulation() as simulation:
        sources = server(simulation.engine, tp=4, kv_heads=heads)
        targets = server(simulation.engine, kv_heads=heads, **receiver)
        (sent,) = set(bytes_sent_by_each(sources, targets, "k"))
        assert sent > 0


def test_a_lone_readers_requests_spread_over_them_too():
    with Simulation() as simulation:
        sources, targets = server(simulation.engine, tp=4, kv_heads=1), server(simulation.engine, kv_heads=1)
        senders = Counter()
        for number in range(40):
            sent = bytes_sent_by_each(sources, targets, f"request-{number}")
            senders.update(rank for rank, nbytes in enumerate(sent) if nbytes)
            targets[0].engine.poll(None)
        assert (senders.total(), len(senders), min(senders.values()) >= 5) == (40, 4, True)


@pytest.fixture
def counts(monkeypatch):
    """Of the messages about transfers between each two engines, whether from a core or a board."""
    counts, about_links = Counter(), (messages.Beat, messages.Welcome, messages.Describe, messages.Membership)
    send = End.send

    def count_and_send(end, message):
        pair = frozenset([end.process.address, end.other.process.address])
        counts[pair] += not isinstance(message, about_links)
        send(end, message)

    monkeypatch.setattr(End, "send", count_and_send)
    return counts


@pytest.mark.slow
def test_sixty_four_ranks_a_side_take_the_messages_that_the_docs_count(counts):
    with Simulation() as simulation:
        model = {"layers": 8, "kv_heads": 8, "head_dim": 1, "end": 4}
        sources = server(simulation.engine, tp=8, pp=8, **model)
        targets = server(simulation.engine, tp=16, pp=4, **model)
        senders, receivers = transceivers(sources), transceivers(targets)
        simulation.run(0.01)
        operations = [
            group.offer(*source.write().arguments(), end=4)
            for group, source in zip(senders, sources, strict=True)
        ] + [
            group.pull(addresses(sources), *target.arguments())
            for group, target in zip(receivers, targets, strict=True)
        ]
        assert all(operation.wait().ok for operation in operations)
        assert all(target.is_filled() for target in targets)
        assert (Counter(counts.values()), counts.total()) == ({4: 64 * 64, 2: 2 * 63}, 16_636)


@pytest.mark.parametrize("steps", [1, 30])
def test_a_pair_that_exchanges_no_data_hears_nothing_of_the_layers(counts, steps):
    with Simulation() as simulation:
        sources, targets = server(simulation.engine, tp=2), server(simulation.engine, tp=2)
        offers = [source.write().engine.offer(*source.arguments(), end=40, ready=False) for source in sources]
        pulls = [target.engine.pull(addresses(sources), *target.arguments()) for target in targets]
        for end, offer in itertools.product(range(1, steps + 1), offers):
            simulation.run(0.01)
            offer.ready(end=end)
        for offer in offers:
            offer.ready()
        assert all(operation.wait().ok for operation in offers + pulls)
        assert [counts[frozenset(addresses([sources[0], target]))] for target in targets] == [6 + steps, 5]
