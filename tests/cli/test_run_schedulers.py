"""The two schedulers, on real engines in one process, where a test can step them and meddle in between."""

import select
import time

import numpy as np
import pytest

import fsmkv
from fsmkv.cli.run.blocks import Caches
from fsmkv.cli.run.messages import Serve
from fsmkv.cli.run.plan import Options, Place, Plan, Role
from fsmkv.cli.run.rank import Decode, Prefill
from fsmkv.workload.requests import Request

POOL_BLOCKS = 32
SHARED = Request(0, 600, (1, 2))
LONGER = Request(0, 700, (1, 3))


def caches_of(engine, options, role):
    return Caches(
        engine, Plan(options, POOL_BLOCKS, 60.0, slots=2 * bool(options.preset.state_bytes)), Place(role)
    )


class Pair:
    def __init__(self, sender, receiver, options):
        self.sender, self.receiver = sender, receiver
        sources, targets = caches_of(sender, options, Role.PREFILL), caches_of(receiver, options, Role.DECODE)
        self.source, self.target = sources.named["attention"], targets.named["attention"]
        self.prefill = Prefill(sender, sources, options, [receiver.address])
        self.decode = Decode(receiver, targets, options, [sender.address])
        self.targets = targets.named
        self.added = 0

    def add(self, *requests, to_prefill=True):
        for request in requests:
            if to_prefill:
                self.prefill.add(Serve(self.added, request))
            self.decode.add(Serve(self.added, request))
            self.added += 1

    def receive(self, count):
        reports = []
        while len(reports) < count:
            list(self.prefill.step())
            reports += self.decode.step()
            time.sleep(0.001)
        return reports


@pytest.fixture(params=[False, True], ids=["pull", "push"])
def pair(request):
    with fsmkv.Engine() as sender, fsmkv.Engine() as receiver:
        yield Pair(sender, receiver, Options(model="tiny", push=request.param))


def damage(cache):
    cache.layers[1].view(np.uint8)[:, 0, 5, 3, 0] ^= 1


def test_a_prefix_that_is_still_on_its_way_is_a_hit(pair):
    pair.add(SHARED, LONGER, SHARED)
    reports = pair.receive(3)
    assert [(it.failure, it.hit_tokens) for it in reports] == [(None, 0), (None, 512), (None, 600)]
    assert [it.nbytes for it in reports] == [600 * 512, 188 * 512, 0]


def test_every_request_has_its_operation_open_whether_or_not_it_has_blocks(pair):
    pair.add(*[Request(0, 200)] * 12)
    assert not list(pair.decode.step())
    assert pair.receiver.stats()["open"] == 12
    assert [report.failure for report in pair.receive(12)] == [None] * 12


def test_a_wrong_byte_fails_its_request_and_those_that_share_it_but_is_not_kept(pair):
    pair.add(SHARED, LONGER)
    list(pair.prefill.step())
    damage(pair.source)
    first, second = pair.receive(2)
    assert first.failure.startswith("wrong bytes in layer 1, K head 5, token 3 ")
    assert "shares a prefix" in second.failure

    pair.add(SHARED)
    assert [(it.failure, it.hit_tokens) for it in pair.receive(1)] == [(None, 0)]


def test_a_prefix_hit_is_checked_although_nothing_moved(pair):
    pair.add(SHARED)
    pair.receive(1)
    damage(pair.target)
    pair.add(SHARED)
    (report,) = pair.receive(1)
    assert report.nbytes == 0
    assert report.failure.startswith("wrong bytes")


@pytest.mark.parametrize("pair", [False], indirect=True)
def test_a_failed_transfer_is_reported_and_its_blocks_serve_again(pair):
    whole_pool = Request(0, POOL_BLOCKS * 64, (1, 2, 3, 4))
    pair.sender.refuse("request-0")
    pair.add(whole_pool, to_prefill=False)
    pair.add(whole_pool)
    pair.add(Request(0, POOL_BLOCKS * 64))
    first, _, last = pair.receive(3)
    assert first.failure.startswith("DECLINED on decode: ")
    assert last.failure is None


@pytest.mark.parametrize("scheduler_class", [Prefill, Decode])
def test_a_rank_that_lags_behind_its_sides_failure_reports_it_once(make_engine, scheduler_class):
    engines, options = [make_engine(), make_engine()], Options(model="tiny")
    ahead, behind = (fsmkv.Transceiver(engine, [it.address for it in engines]) for engine in engines)
    caches, other_side = [caches_of(engine, options, Role.DECODE) for engine in engines], make_engine()
    scheduler = scheduler_class(behind, caches[1], options, [other_side.address])
    for key in "request-0", "request-of-an-earlier-life":
        if scheduler_class is Prefill:
            ahead.offer(key, caches[0].named, {"attention": [0]}, timeout=0.01).wait()
        else:
            ahead.pull(other_side.address, key, caches[0].named, {"attention": [0]}, timeout=0.01).wait()
    scheduler.add(Serve(0, SHARED))
    assert select.select([behind], [], [], 60)[0]
    assert [(report.number, report.status) for report in scheduler.step()] == [(0, "TIMEOUT")]
    assert (scheduler.pool.in_use, engines[1].stats()["open"]) == (0, 0)


@pytest.mark.parametrize("pair", [False], indirect=True)
def test_what_moved_is_checked_although_its_prefix_was_lost(pair):
    pair.sender.refuse("request-0")
    pair.add(SHARED, to_prefill=False)
    pair.add(LONGER)
    list(pair.prefill.step())
    damage(pair.source)
    first, second = pair.receive(2)
    assert (first.status, first.wrong, second.status) == ("DECLINED", None, "OK")
    assert second.wrong.startswith("wrong bytes in layer 1, K head 5, token 515 ")


@pytest.mark.parametrize("name", ["attention", "compressed", "recurrent", "conv"])
def test_each_cache_of_a_hybrid_is_checked_and_requests_wait_for_a_slot(make_engine, name):
    pair = Pair(make_engine(), make_engine(), Options(model="hybrid"))
    pair.add(SHARED, LONGER, Request(0, 3, ()), SHARED)
    assert [report.failure for report in pair.receive(4)] == [None] * 4
    pair.add(Request(0, 3, ()))
    list(pair.decode.step())
    list(pair.prefill.step())
    assert select.select([pair.receiver], [], [], 60)[0]
    pair.targets[name].layers[1][...] = 0
    (report,) = pair.receive(1)
    assert report.wrong.startswith("wrong bytes in layer 1")
    assert name == "attention" or repr(name) in report.wrong
