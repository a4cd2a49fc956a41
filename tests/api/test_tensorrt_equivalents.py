"""The equivalents of TensorRT-LLM's calls that `docs/migrating.md` gives, on real engines."""

import select
import subprocess
import sys
from pathlib import Path

import pytest

from fsmkv import Error, Status
from support.contents import PATIENCE, eventually, outcome_of
from support.servers import Rank, addresses, server, transceivers


class Side:
    def __init__(self, make_engine, **shape):
        self.ranks = server(make_engine, **shape)
        self.groups = transceivers(self.ranks)

    def each(self):
        return zip(self.groups, self.ranks, strict=True)

    def offer(self, key="k", **options):
        return [group.offer(*rank.write().arguments(key), end=40, **options) for group, rank in self.each()]

    def pull(self, context, key="k"):
        arguments = Rank.arguments if key == "k" else Rank.apart
        return [group.pull(context.groups[0].ranks, *arguments(rank, key)) for group, rank in self.each()]


@pytest.fixture
def context(make_engine):
    return Side(make_engine, tp=2)


@pytest.fixture
def generation(make_engine):
    return Side(make_engine, pp=2)


def keys(outcomes):
    return [outcome.key for outcome in outcomes]


def test_send_and_receive_async_and_a_repeat_raises(context, generation):
    context.offer(aux=b"first token")
    with pytest.raises(Error, match="still open"):
        context.offer()
    generation.pull(context)
    for group in context.groups + generation.groups:
        assert select.select([group], [], [], PATIENCE)[0]
        assert [(outcome.ok, outcome.aux) for outcome in group.poll()] == [(True, b"first token")]
    assert all(rank.is_filled() for rank in generation.ranks)


def test_receive_sync(context, generation):
    context.offer()
    assert all(pull.wait(PATIENCE).ok for pull in generation.pull(context))
    assert [group.poll() for group in generation.groups] == [[], []]


def test_send_layer_wise(context, generation):
    offers, pulls = context.offer(ready=False), generation.pull(context)
    for offer in offers:
        offer.ready(layers=2)
    eventually(generation.ranks[0].is_filled)
    assert generation.ranks[1].is_blank()
    for offer in offers:
        offer.ready()
    assert all(outcome_of(operation).ok for operation in offers + pulls)


@pytest.mark.parametrize("checked", ["context", "generation"])
def test_at_least_request_num(context, generation, checked):
    leader, follower = (context if checked == "context" else generation).groups
    offers = {key: context.offer(key, ready=False) for key in "abc"}
    for key in offers:
        generation.pull(context, key)

    def finish(key):
        for offer in offers[key]:
            offer.ready()

    assert leader.poll() == []
    finish("c")
    assert keys(leader.poll(None, at_least=1)) == ["c"]
    finish("a"), finish("b")
    rest = keys(leader.poll(None, at_least=2))
    assert sorted(rest) == ["a", "b"]
    assert [keys(follower.poll(None, at_least=count, at_most=count)) for count in (0, 1, 2)] == [
        [],
        ["c"],
        rest,
    ]
    assert [
        rank.engine.stats()["open"] for rank in (context if checked == "context" else generation).ranks
    ] == [0, 0]


def test_cancel_request_on_any_rank(context, generation):
    offers, pulls = context.offer(ready=False), generation.pull(context)
    offers[1].cancel()
    assert {outcome_of(operation).status for operation in offers + pulls} == {Status.CANCELLED}


def test_prefix_reuse(context, generation):
    context.offer()
    pulls = [
        g.pull(addresses(context.ranks), "k", r.cache, r.blocks[2:], start=32) for g, r in generation.each()
    ]
    assert [(outcome_of(pull).ok, pull.outcome.start, pull.outcome.end) for pull in pulls] == [
        (True, 32, 40)
    ] * 2
    for rank in generation.ranks:
        rank.start, rank.blocks = 32, rank.blocks[2:]
        assert rank.is_filled()


def test_the_scheduler_loop_example_runs():
    example = Path(__file__).parents[2] / "examples" / "many_ranks.py"
    result = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, check=False, timeout=100
    )
    assert (result.returncode, result.stderr, result.stdout.count("tokens on all 4 ranks")) == (0, "", 6)
