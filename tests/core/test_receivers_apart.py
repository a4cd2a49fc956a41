"""Whatever one receiver of an offer does or suffers, the others still get their turns."""

import random
from functools import partial

import pytest

from fsmkv import Status
from fsmkv.testing import Faults, Simulation
from support.pairs import succeed
from support.servers import addresses, server, transceivers

MISHAPS = "cancel", "withdraw", "decline", "ready", "cut", "partition", "stall"
PAUSES = 0, 0, 0.0002, 0.003, 0.05, 1.5
SEEDS_A_TEST = 60


def play(simulation, chance, way, shape):
    """One server receives once, among mishaps in any order. Then the other asks."""
    (source,), (other,) = (server(simulation.engine, layers=1) for _ in range(2))
    ranks = server(simulation.engine, tp=1 if shape == "one rank" else 2, layers=1)
    callers = transceivers(ranks) if shape == "group" else [rank.engine for rank in ranks]
    send = source.engine.offer if way == "pull" else partial(source.engine.push, addresses([*ranks, other]))

    def receive(rank, caller, **options):
        call = partial(caller.pull, source.address) if way == "pull" else caller.expect
        return call(*rank.arguments(), timeout=60, **options)

    steps = ["send", "receive", *chance.choices(MISHAPS, k=chance.randint(1, 4))]
    chance.shuffle(steps)
    operations = []
    for step in steps:
        at = chance.randrange(len(ranks))
        if step == "send":
            send(*source.write().arguments(), end=source.end, receivers=2)
        elif step == "receive":
            operations = list(map(partial(receive, ready=False), ranks, callers))
        elif step == "decline" and shape != "two ranks":  # Its plain decline is a whole server's.
            callers[at].decline(source.address, "k")
        elif step == "cut":
            simulation.cut(ranks[at].engine, source.engine)
        elif step == "partition":
            simulation.partition(ranks[at].engine, chance.choice([0.01, 4]))
        elif step == "stall":
            simulation.stall(source.engine, 0.02)
        elif step != "decline" and operations:
            getattr(operations[at], step)()
        simulation.run(chance.choice(PAUSES))
    simulation.run(chance.choice([0.1, 1.5, 6]))
    return receive(other, other.engine), other


@pytest.mark.parametrize("shape", ["one rank", "two ranks", "group"])
@pytest.mark.parametrize("way", ["pull", "push"])
def test_the_other_receiver_reads(way, shape):
    for seed in range(SEEDS_A_TEST):
        with Simulation(seed, Faults(delay=0.5, longest_delay=0.01)) as simulation:
            receiving, other = play(simulation, random.Random(seed), way, shape)
            succeed(receiving)
            assert other.is_filled()


def test_a_decline_that_crosses_its_groups_withdrawal_uses_one_turn_of_its_own():
    with Simulation(0) as simulation:
        (source,), (decliner,), (other,) = (server(simulation.engine, layers=1) for _ in range(3))
        ranks = server(simulation.engine, tp=2, layers=1)
        group = transceivers(ranks)
        source.engine.link(addresses([*ranks, decliner, other]))
        offer = source.engine.offer(*source.write().arguments(), end=source.end, receivers=3)
        withdrawn = group[0].pull(source.address, *ranks[0].arguments(), ready=False)
        simulation.run(0.1)
        decliner.engine.decline(source.address, "k")
        simulation.run(0.01)

        # The source is to hear of the decline, the withdrawal and the other's pull at once, in that order.
        simulation.stall(source.engine)
        simulation.stall(ranks[0].engine)
        withdrawn.withdraw()
        group[1].decline(source.address, "k")
        simulation.run(0.01)
        simulation.resume(ranks[0].engine)
        simulation.run(0.01)
        pull = other.engine.pull(source.address, *other.arguments())
        simulation.run(0.01)
        simulation.resume(source.engine)

        succeed(pull)
        assert other.is_filled()
        assert offer.wait(1).status is Status.DECLINED
