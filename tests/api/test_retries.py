"""What is left of one attempt, or of one receiver, must not decide another's outcome."""

import attrs
import pytest

from fsmkv import Status, Transceiver
from fsmkv.entities import limits
from fsmkv.testing import Faults, Simulation
from support import clock
from support.contents import LAYOUT, eventually, outcome_of
from support.pairs import ends, succeed
from support.resident import progress_held_up
from support.servers import server


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_cancelled_pull_never_ends_a_later_offer(prefill, decode, is_linked):
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)
    for number in range(300 if is_linked else 20):
        with clock.stopped():
            stale = decode.pull(prefill.address, f"k{number}", target, [0])
            stale.cancel()
            ends(stale, Status.CANCELLED)
            offer = prefill.offer(f"k{number}", source, [0])
            pull = decode.pull(prefill.address, f"k{number}", target, [0])
        succeed(pull, offer)
        if not is_linked:
            succeed(decode.unlink(prefill.address))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("ending", ["cancel", "timeout", "too few blocks"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_nor_does_any_other_failure_however_late_its_news(seed, ending, ranks):
    with Simulation(seed, Faults(delay=0.5, longest_delay=0.2)) as simulation:
        prefill, decodes = simulation.engine(), [simulation.engine() for _ in range(ranks)]
        caches = [e.allocate(attrs.evolve(LAYOUT, tp=ranks, tp_rank=n), 1) for n, e in enumerate(decodes)]

        def pull(**options):
            return [
                e.pull(prefill.address, "k", c, [0], **options) for e, c in zip(decodes, caches, strict=True)
            ]

        if seed % 2:
            succeed(*[decode.link(prefill.address) for decode in decodes])
        for stale in pull(
            **{"cancel": {}, "timeout": {"timeout": 1e-5}, "too few blocks": {"end": 99}}[ending]
        ):
            if ending == "cancel":
                stale.cancel()
            assert not outcome_of(stale).ok
        succeed(prefill.offer("k", prefill.allocate(LAYOUT, 1), [0]), *pull())


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_pull_cancelled_before_its_grant_ends_an_earlier_offer_without_waiting_for_it(is_linked):
    with Simulation() as simulation:
        prefill, decode = simulation.engine(), simulation.engine()
        if is_linked:
            succeed(decode.link(prefill.address))
        offer = prefill.offer("k", prefill.allocate(LAYOUT, 1), [0])
        simulation.pause(prefill, 12)
        pull = decode.pull(prefill.address, "k", decode.allocate(LAYOUT, 1), [0])
        pull.cancel()
        assert pull.wait(0).status is Status.CANCELLED
        assert offer.wait(12.5 + limits.GRACE_SECONDS).status is Status.CANCELLED


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("ranks", [(1, 1), (2, 2), (2, 1), (1, 2)], ids=str)
def test_the_retry_may_go_to_another_server(seed, ranks):
    with Simulation(seed, Faults(delay=0.5, longest_delay=0.2)) as simulation:
        (prefill,) = server(simulation.engine)
        first, second = (server(simulation.engine, tp=tp) for tp in ranks)
        succeed(*[rank.engine.link(prefill.address) for rank in first + second])
        stale = [rank.engine.pull(prefill.address, *rank.arguments()) for rank in first]
        simulation.run(seed % 2)
        for pull in stale:
            pull.cancel()
        offer = prefill.write().engine.offer(*prefill.arguments(), end=40)
        succeed(*[rank.engine.pull(prefill.address, *rank.arguments()) for rank in second], offer)
        assert all(rank.is_filled() for rank in second)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_push_to_two_servers_fails_and_the_one_left_out_is_told_why(
    prefill, make_engine, transport, is_late
):
    decodes = [make_engine(transport=transport) for _ in range(2)]
    early = decodes[0].expect("k", decodes[0].allocate(LAYOUT, 1), [0], ready=False)
    push = prefill.push([decode.address for decode in decodes], "k", prefill.allocate(LAYOUT, 1), [0])
    eventually(lambda: early.state == "MATCHED")
    if is_late:
        early.ready()
        outcome_of(push)
    late = decodes[1].expect("k", decodes[1].allocate(LAYOUT, 1), [0])
    early.ready()
    succeed(early)
    for operation in push, late:
        ends(operation, Status.INVALID, naming=[decodes[0].address, "keep=True"])
    assert push.outcome.peer == decodes[1].address


def test_a_kept_push_serves_several_servers(prefill, make_engine, transport):
    decodes = [make_engine(transport=transport) for _ in range(2)]
    prefill.push([decode.address for decode in decodes], "k", prefill.allocate(LAYOUT, 1), [0], keep=True)
    succeed(*[decode.expect("k", decode.allocate(LAYOUT, 1), [0]) for decode in decodes])


def test_a_push_that_another_reader_takes_has_not_succeeded(prefill, decode, make_engine, transport):
    other = make_engine(transport=transport)
    push = prefill.push(decode.address, "k", prefill.allocate(LAYOUT, 1), [0])
    succeed(other.pull(prefill.address, "k", other.allocate(LAYOUT, 1), [0]))
    for operation in push, decode.expect("k", decode.allocate(LAYOUT, 1), [0]):
        ends(operation, Status.INVALID, naming=other.address)


def test_a_push_succeeds_when_its_destination_pulls_by_another_name(prefill, decode):
    succeed(prefill.link(decode.address))
    push = prefill.push(decode.address, "k", prefill.allocate(LAYOUT, 1), [0])
    alias = prefill.address.replace("127.0.0.1", "localhost")
    succeed(decode.pull(alias, "k", decode.allocate(LAYOUT, 1), [0]), push)


def test_or_when_it_has_read_before_its_link_is_up(prefill, decode):
    succeed(decode.link(prefill.address))
    pull = decode.pull(prefill.address, "k", decode.allocate(LAYOUT, 1), [0])
    names = [decode.address.replace("127.0.0.1", name) for name in ("localhost", "LOCALHOST")]
    succeed(prefill.push(names, "k", prefill.allocate(LAYOUT, 1), [0]), pull)


@pytest.mark.parametrize("ending", ["close", "bug"])
def test_a_late_call_that_races_with_the_end_leaves_its_key_one_outcome(make_engine, caplog, ending):
    engines = [make_engine() for _ in range(2)]
    first, late = (Transceiver(engine, [each.address for each in engines]) for engine in engines)
    caches = [engine.allocate(LAYOUT, 1) for engine in engines]
    ends(first.expect("k", caches[0], [0], timeout=0.01), Status.TIMEOUT)
    eventually(lambda: engines[1].stats()["uncollected"])
    with progress_held_up(engines[1]) as later:
        if ending == "bug":
            later(engines[1]._service.abort, KeyError("a bug"))
        else:
            later(engines[1]._service._drain, None)
        operation = late.expect("k", caches[1], [0])
    engines[1].close()
    caplog.clear()
    assert operation.outcome.status is Status.TIMEOUT
    assert [(outcome.key, outcome.status) for outcome in late.poll()] == [("k", Status.TIMEOUT)]
