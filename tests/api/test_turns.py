"""What a scheduler can ask of an offer: several receivers, a lease, a withdrawal, a look, and a quick miss.

Each test runs on real engines, and on simulated ones.
"""

import itertools
import random
from functools import partial

import pytest

from fsmkv import Error, Status, Transceiver
from fsmkv.entities import limits
from fsmkv.testing import Faults, Simulation
from support.contents import PATIENCE, outcome_of
from support.marks import USUAL_ROUTES
from support.pairs import ends, succeed
from support.resident import live_records
from support.servers import Rank, addresses, server, transceivers


@pytest.fixture(params=[*USUAL_ROUTES, "simulated"])
def transport(request):
    return request.param


@pytest.fixture
def new_engine(transport, make_engine):
    if transport == "simulated":
        with Simulation() as simulation:
            yield simulation.engine
    else:
        yield partial(make_engine, transport=transport)


@pytest.fixture
def new_rank(new_engine):
    return lambda **options: server(partial(new_engine, **options))[0]


@pytest.fixture
def source(new_rank):
    return new_rank().write()


def offer(rank, on=None, **options):
    return (on or rank.engine).offer(*rank.arguments(), **{"end": rank.end, "aux": b"aux"} | options)


def pull(rank, source, on=None, **options):
    return (on or rank.engine).pull(getattr(source, "address", source), *rank.arguments(), **options)


def send(way, source, receivers):
    if way == "pull":
        return offer(source, receivers=len(receivers))
    return source.engine.push(
        addresses(receivers), *source.arguments(), end=source.end, receivers=len(receivers)
    )


def receive(way, rank, source, **options):
    return (
        pull(rank, source, **options) if way == "pull" else rank.engine.expect(*rank.arguments(), **options)
    )


def until(operation, condition):
    """As `eventually`, but a simulation's time passes only in a wait."""
    for _ in range(int(PATIENCE / 0.002)):
        if condition():
            return operation
        assert operation.wait(0.002) is None or condition(), operation.outcome.reason
    pytest.fail(f"{operation} is still {operation.state}")


def matched(operation):
    return until(operation, lambda: operation.offered)


def with_readers(count, operation, rank):
    return until(operation, lambda: live_records(rank.engine).get("readers", 0) == count)


def stays_open(operation):
    return operation.wait(0.05) is None


# Several receivers.


@pytest.mark.parametrize("way", ["pull", "push"])
def test_blocks_are_held_until_every_receiver_has_finished(new_engine, source, way):
    servers = [server(new_engine, **shape) for shape in ({}, {"tp": 2}, {"tp": 2, "pp": 2})]
    everyone = [address for ranks in servers for address in addresses(ranks)]
    send = source.engine.offer if way == "pull" else partial(source.engine.push, everyone)
    sending = send(*source.arguments(), end=source.end, receivers=3)
    for ranks in servers:
        assert stays_open(sending)
        succeed(*(pull(r, source) if way == "pull" else r.engine.expect(*r.arguments()) for r in ranks))
        assert all(rank.is_filled() for rank in ranks)
    (outcome,) = succeed(sending)
    assert outcome.nbytes == sending.nbytes == 3 * source.end * source.layout.token_bytes


@pytest.mark.parametrize("status", [Status.CANCELLED, Status.DECLINED, Status.PEER_LOST, Status.INVALID])
def test_a_failure_uses_up_one_turn_and_disturbs_no_other(new_rank, source, status):
    sending = offer(source, receivers=3)
    early, failing, late = new_rank(), new_rank(), new_rank()
    reading = matched(pull(early, source, ready=False))
    if status is Status.DECLINED:
        failing.engine.decline(source.address, "k")
    elif status is Status.INVALID:
        ends(pull(failing, source, end=source.end + 1), status)
    else:
        doomed = matched(pull(failing, source, ready=False))
        doomed.cancel() if status is Status.CANCELLED else failing.engine.unlink(source.address, force=True)
    assert stays_open(sending)
    reading.ready()
    succeed(reading, pull(late, source))
    assert early.is_filled()
    assert late.is_filled()
    assert ends(sending, status).peer == failing.address


def test_a_decline_that_comes_before_the_offer_uses_only_its_own_turn(new_rank, source):
    decliner, reader = new_rank(), new_rank()
    decliner.engine.decline(source.address, "k")
    receiving = with_readers(1, pull(reader, source), source)
    assert stays_open(receiving)
    sending = offer(source, receivers=2)
    succeed(receiving)
    ends(sending, Status.DECLINED)


def test_ranks_with_no_transceiver_share_the_oldest_turn_that_lacks_them(new_engine, source):
    one, other = server(new_engine, tp=2), server(new_engine, tp=2)
    sending = offer(source, receivers=2)
    for rank in one[0], other[0], other[1]:
        succeed(pull(rank, source))
    assert stays_open(sending)
    succeed(pull(one[1], source), sending)


def test_a_transceiver_is_one_receiver_however_its_ranks_mix_with_anothers(new_engine, source):
    failing, sound = server(new_engine, tp=2), server(new_engine, tp=2)
    groups = dict(zip(failing + sound, transceivers(failing) + transceivers(sound), strict=True))
    sending = offer(source, receivers=2)
    order = failing[0], sound[1], sound[0], failing[1]
    pulls = {rank: matched(pull(rank, source, groups[rank], ready=False)) for rank in order}
    pulls[failing[0]].cancel()
    for rank in failing:
        ends(pulls[rank], Status.CANCELLED)
    for rank in sound:
        pulls[rank].ready()
    succeed(*(pulls[rank] for rank in sound))
    ends(sending, Status.CANCELLED)


def test_each_rank_of_a_transceiver_may_decline_and_they_use_one_turn(new_engine, new_rank, source):
    sending = offer(source, receivers=2)
    for group in transceivers(server(new_engine, tp=2)):
        group.decline(source.address, "k")
    assert stays_open(sending)
    succeed(pull(new_rank(), source))
    ends(sending, Status.DECLINED)


def test_a_source_of_several_ranks_hears_once_that_all_receivers_are_done(new_engine, new_rank):
    ranks = server(new_engine, tp=2)
    sending = [offer(r.write(), on, receivers=2) for r, on in zip(ranks, transceivers(ranks), strict=True)]
    for reader in new_rank(), new_rank():
        assert stays_open(sending[1])
        succeed(pull(reader, addresses(ranks)))
        assert reader.is_filled()
    succeed(*sending)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"receivers": 0}, "receivers must be from 1"),
        ({"receivers": limits.MAX_RECEIVERS + 1}, "receivers must be from 1"),
        ({"receivers": True}, "receivers must be"),
        ({"receivers": 2, "keep": True}, "takes no receivers"),
        ({"lease": 5, "keep": True}, "takes no lease"),
        ({"lease": 0}, "lease must be"),
        ({"lease": float("nan")}, "lease must be"),
    ],
)
@pytest.mark.parametrize("transport", ["simulated"])
def test_terms_that_make_no_sense_raise(source, options, words):
    with pytest.raises(Error, match=words):
        offer(source, **options)
    assert source.engine.stats()["open"] == 0


# An offer's own lease.


def test_a_lease_may_be_shorter_than_the_engines(source):
    ends(offer(source, lease=0.05), Status.EXPIRED, naming="lease of 0.05 s")


@pytest.mark.parametrize("transport", ["simulated"])
def test_a_lease_may_be_longer_and_the_timeout_follows_it(new_rank):
    source = new_rank(lease=1).write()
    sending = offer(source, lease=100)
    assert sending.wait(90) is None
    succeed(pull(new_rank(), source), sending)


@pytest.mark.parametrize("transport", ["simulated"])
def test_a_waiting_reader_renews_a_short_lease(new_rank, source):
    sending = offer(source, lease=0.5, timeout=600)
    receiving = matched(pull(new_rank(), source, ready=False))
    assert sending.wait(100) is None
    receiving.ready()
    succeed(receiving, sending)


# Withdrawing.


def test_a_withdrawal_leaves_the_offer_to_a_pull_that_was_waiting(new_rank, source):
    sending, first, second = offer(source), new_rank(), new_rank()
    queued = matched(pull(first, source, ready=False))
    waiting = with_readers(2, pull(second, source), source)
    assert waiting.offered is None
    queued.withdraw()
    ends(queued, Status.CANCELLED, naming="withdrew")
    assert succeed(waiting, sending)[1].peer == second.address
    assert first.is_blank()
    assert second.is_filled()


@pytest.mark.parametrize("when", ["at once", "while it waits", "part-way"])
def test_the_same_engine_can_pull_again_after_a_withdrawal(new_rank, source, when):
    reader = new_rank()
    sending = None if when == "while it waits" else offer(source, ready=False)
    receiving = pull(reader, source)
    if when == "part-way":
        sending.ready(layers=2)
        until(receiving, lambda: receiving.nbytes)
    elif when == "while it waits":
        with_readers(1, receiving, source)
    receiving.withdraw()
    ends(receiving, Status.CANCELLED)
    sending = sending or offer(source, ready=False)
    sending.ready()
    succeed(pull(reader, source), sending)
    assert reader.is_filled()


@pytest.mark.parametrize("transport", ["simulated"])
def test_a_withdrawal_starts_a_fresh_lease(new_rank, source):
    sending = offer(source, lease=10)
    receiving = matched(pull(new_rank(), source, ready=False))
    assert sending.wait(9) is None
    receiving.withdraw()
    assert sending.wait(9) is None
    assert sending.wait(2).status is Status.EXPIRED


def test_a_withdrawal_that_comes_too_late_changes_nothing(new_rank, source):
    sending, receiving = offer(source), pull(new_rank(), source)
    succeed(receiving)
    receiving.withdraw()
    succeed(receiving, sending)


@pytest.mark.parametrize("has_a_transceiver", [False, True])
def test_one_ranks_withdrawal_gives_back_its_servers_turn_at_every_source(
    new_engine, new_rank, has_a_transceiver
):
    sources, ranks = server(new_engine, pp=2), server(new_engine, tp=2)
    sending = [offer(rank.write()) for rank in sources]
    callers = transceivers(ranks) if has_a_transceiver else [None, None]
    pulls = [
        matched(pull(r, addresses(sources), on, ready=False)) for r, on in zip(ranks, callers, strict=True)
    ]
    pulls[1].withdraw()
    for each in pulls:
        ends(each, Status.CANCELLED)
    succeed(pull(heir := new_rank(), addresses(sources)), *sending)
    assert heir.is_filled()


def test_a_withdrawn_expect_leaves_the_push_to_be_pulled(new_rank, source):
    first = new_rank()
    sending = source.engine.push(first.address, *source.arguments(), end=source.end)
    matched(first.engine.expect(*first.arguments(), ready=False)).withdraw()
    succeed(pull(new_rank(), source), sending)


@pytest.mark.parametrize("transport", ["simulated"])
def test_only_a_receiver_can_withdraw(source):
    with pytest.raises(Error, match=r"end this offer with cancel\(\)"):
        offer(source, lease=0.1).withdraw()


# Looking before allocating.


def test_a_pull_with_no_blocks_learns_how_many_it_needs(new_rank, source):
    reader = new_rank()
    receiving = reader.engine.pull(source.address, "k", reader.cache, [], ready=False)
    assert (receiving.offered, receiving.nbytes) == (None, 0)
    sending = offer(source)
    offered = matched(receiving).offered
    assert (offered.start, offered.end, offered.aux, receiving.nbytes) == (0, source.end, b"aux", 0)
    receiving.ready(blocks=reader.blocks)
    outcome, _ = succeed(receiving, sending)
    assert (receiving.offered, receiving.nbytes, sending.offered) == (offered, outcome.nbytes, None)


def test_offered_and_nbytes_follow_a_source_that_is_still_writing(new_rank, source):
    sending = source.engine.offer(*source.arguments(), ready=False)
    receiving = matched(pull(new_rank(), source))
    assert (receiving.offered.end, receiving.offered.aux) == (None, b"")
    sending.ready(layers=1, end=32)
    until(receiving, lambda: receiving.nbytes == 32 * source.layout.token_bytes // source.layout.layers)
    sending.ready(end=source.end, last=True, aux=b"last")
    succeed(receiving)
    assert (receiving.offered.end, receiving.offered.aux) == (source.end, b"last")
    assert receiving.nbytes == source.end * source.layout.token_bytes


# Failing at once.


def test_a_pull_that_does_not_wait_misses_at_once_and_leaves_no_mark(new_rank, source):
    reader = new_rank()
    ends(pull(reader, source, wait=False), Status.NOT_FOUND, naming="not on offer")
    assert live_records(source.engine) == {}
    sending = offer(source)
    succeed(pull(reader, source, wait=False), sending)
    ends(pull(reader, source, wait=False), Status.NOT_FOUND)


@pytest.mark.parametrize("mishap", [Status.NOT_FOUND, Status.PEER_LOST])
def test_a_miss_or_a_stale_identity_at_one_source_harms_no_offer_at_another(new_engine, new_rank, mishap):
    sources, ranks = server(new_engine, pp=2), server(new_engine, tp=2)
    sending, listed = [offer(sources[0].write())], [rank.engine.identity for rank in sources]
    if mishap is Status.PEER_LOST:
        listed[1] = f"{sources[1].address}/0123456789abcdef"
    for each in [pull(r, listed, on, wait=False) for r, on in zip(ranks, transceivers(ranks), strict=True)]:
        ends(each, mishap)
    sending.append(offer(sources[1].write()))
    assert sending[0].wait(1.2 * limits.GRACE_SECONDS) is None
    succeed(pull(new_rank(), addresses(sources)), *sending)


def test_an_identity_is_taken_wherever_an_address_is(new_rank, source):
    reader, identity = new_rank(), source.engine.identity
    assert identity.startswith(source.address)
    assert succeed(reader.engine.link(identity))[0].peers == {identity: Status.OK}
    assert succeed(offer(source), *[pull(reader, identity)])[1].peer == source.address
    pushing = source.engine.push(reader.engine.identity, *source.arguments(), end=source.end)
    succeed(reader.engine.expect(*reader.arguments()), pushing)
    sending = offer(source)
    reader.engine.decline(identity, "k")
    ends(sending, Status.DECLINED)
    succeed(reader.engine.unlink(identity))
    assert reader.engine.stats()["links"] == 0


@pytest.mark.parametrize("is_linked_anew", [False, True])
def test_an_identity_from_before_a_restart_fails_at_once_and_touches_nothing(
    new_rank, source, is_linked_anew
):
    reader, stale = new_rank(), source.engine.identity
    succeed(reader.engine.link(stale))
    source.engine.close()
    heir = new_rank(listen=source.address).write()
    sending = until(offer(heir), lambda: reader.engine.stats()["links"] == 0)
    if is_linked_anew:
        succeed(reader.engine.link(heir.engine.identity))
    spare = Rank(reader.engine, reader.layout)
    for operation in pull(reader, stale), reader.engine.push(stale, *spare.arguments("other")):
        ends(operation, Status.PEER_LOST, naming="another engine now has that address")
    ends(reader.engine.link(stale, timeout=2 * PATIENCE), Status.PEER_LOST)
    reader.engine.decline(stale, "k")
    assert stays_open(sending)
    succeed(pull(reader, heir.engine.identity), sending)
    assert outcome_of(sending).peer == reader.address


# Servers of several ranks, at every order of their messages that some seeds give.

over_seeds = pytest.mark.parametrize("seed", range(12))


@over_seeds
def test_a_failed_turn_at_a_transceiver_disturbs_no_other_receiver(seed):
    with Simulation(seed, Faults(delay=0.5, longest_delay=0.01)) as simulation:
        ranks, (decliner,), (reader,) = (server(simulation.engine, tp=tp) for tp in (2, 1, 1))
        sending = [
            offer(r.write(), on, receivers=2) for r, on in zip(ranks, transceivers(ranks), strict=True)
        ]
        decliner.engine.decline(addresses(ranks)[: 1 + seed % 2], "k")
        succeed(pull(reader, addresses(ranks)))
        assert [each.wait(1).status for each in sending] == [Status.DECLINED] * 2


@pytest.mark.parametrize("way", ["pull", "push"])
@pytest.mark.parametrize("steps", list(itertools.permutations(["send", "receive", "decline"])), ids=" ".join)
def test_a_pull_that_crosses_its_own_engines_decline_takes_no_other_turn(way, steps):
    for seed in range(20):
        with Simulation(seed, Faults(delay=0.5, longest_delay=0.01)) as simulation:
            (source,), (leaver,), (reader,) = (server(simulation.engine) for _ in range(3))
            calls = {
                "send": partial(send, way, source.write(), [leaver, reader]),
                "receive": partial(receive, way, leaver, source, ready=False),
                "decline": partial(leaver.engine.decline, source.address, "k"),
            }
            chance = random.Random(seed)
            for step in steps:
                calls[step]()
                simulation.run(chance.choice([0, 0.0002, 0.003]))
            simulation.run(0.1)
            succeed(receive(way, reader, source))


@over_seeds
def test_of_two_servers_that_race_for_one_turn_at_several_sources_one_wins(seed):
    with Simulation(seed, Faults(delay=0.5, longest_delay=0.01)) as simulation:
        ranks, rivals = server(simulation.engine, tp=2), [server(simulation.engine)[0] for _ in range(2)]
        sending = [offer(rank.write()) for rank in ranks]
        pulls = [pull(rival, addresses(ranks)) for rival in rivals]
        assert sorted(each.wait(5).status for each in pulls) == [Status.EXPIRED, Status.OK]
        succeed(*sending)


def test_a_stale_identity_among_a_transceivers_ranks_harms_no_offer(new_engine, new_rank, source):
    ranks, sending = server(new_engine, tp=2), offer(source)
    group = Transceiver(ranks[0].engine, [ranks[0].address, f"{ranks[1].address}/0123456789abcdef"])
    ends(pull(ranks[0], source, group, ready=False), Status.PEER_LOST)
    succeed(pull(new_rank(), source), sending)


@pytest.mark.parametrize("transport", ["simulated"])
def test_a_rank_that_withdraws_before_it_has_a_link_gives_back_its_servers_turn(new_engine, source):
    first, heir, sending = server(new_engine, tp=2), server(new_engine, tp=2), offer(source)
    succeed(pull(first[0], source))
    pull(first[1], source).withdraw()
    assert stays_open(sending)
    succeed(*(pull(rank, source) for rank in heir), sending)


def test_a_decline_beside_an_open_pull_uses_that_pulls_turn(new_rank, source):
    sending, decliner = offer(source, receivers=2), new_rank()
    queued = matched(pull(decliner, source, ready=False))
    decliner.engine.decline(source.address, "k")
    ends(queued, Status.DECLINED)
    succeed(pull(new_rank(), source))
    ends(sending, Status.DECLINED)


@pytest.mark.parametrize("way", ["pull", "push"])
@pytest.mark.parametrize("first", ["cancel", "cancel at once", "decline", "decline early", "succeed"])
def test_a_decline_after_its_own_turn_uses_no_other(new_rank, source, way, first):
    leaver, reader = new_rank(), new_rank()
    succeed(source.engine.link([leaver.address, reader.address]))
    if first == "decline early":
        leaver.engine.decline(source.address, "k")
        source.engine.poll(0.05)
    sending = send(way, source, [leaver, reader])
    if first == "cancel":
        matched(receive(way, leaver, source, ready=False)).cancel()
    elif first == "cancel at once":
        receive(way, leaver, source, ready=False).cancel()
    elif first == "decline":
        leaver.engine.decline(source.address, "k")
    elif first == "succeed":
        succeed(receive(way, leaver, source))
    leaver.engine.decline(source.address, "k")
    assert stays_open(sending)
    succeed(receive(way, reader, source))
    assert reader.is_filled()
    assert outcome_of(sending).ok == (first == "succeed")


@pytest.mark.parametrize("decliner", ["has read", "was dismissed"])
def test_any_rank_that_has_been_in_a_turn_declines_that_one(new_engine, new_rank, source, decliner):
    sending, (one, other) = offer(source, receivers=2), server(new_engine, tp=2)
    queued = matched(pull(other, source, ready=False))
    if decliner == "has read":
        succeed(pull(one, source))
    else:
        dismissed = matched(pull(one, source, ready=False))
        queued.cancel()
        ends(dismissed, Status.CANCELLED)
    one.engine.decline(source.address, "k")
    status = Status.DECLINED if decliner == "has read" else Status.CANCELLED
    ends(queued, status)
    assert stays_open(sending)
    succeed(pull(new_rank(), source))
    ends(sending, status)


@pytest.mark.parametrize("first", ["decline early", "cancel", "cancel at once", "succeed"])
def test_a_pull_after_its_own_engines_decline_is_turned_away(new_rank, source, first):
    leaver = new_rank()
    succeed(leaver.engine.link(source.address))
    if first == "decline early":
        leaver.engine.decline(source.address, "k")
        ends(pull(leaver, source), Status.DECLINED)
    sending = offer(source, receivers=2)
    if first != "decline early":
        earlier = pull(leaver, source, ready=first == "succeed")
        if first != "succeed":
            (matched(earlier) if first == "cancel" else earlier).cancel()
        outcome_of(earlier)
        leaver.engine.decline(source.address, "k")
    assert stays_open(sending)
    ends(pull(leaver, source), Status.DECLINED)
    succeed(pull(new_rank(), source))
    assert outcome_of(sending).ok == (first == "succeed")


def test_a_decline_ends_its_engines_wait_for_a_turn(new_rank, source):
    sending, latecomer = offer(source, receivers=2), new_rank()
    holders = [matched(pull(new_rank(), source, ready=False)) for _ in range(2)]
    waiting = with_readers(3, pull(latecomer, source), source)
    latecomer.engine.decline(source.address, "k")
    ends(waiting, Status.DECLINED)
    for holder in holders:
        holder.ready()
    succeed(*holders, sending)


def test_a_rank_that_came_to_a_failed_turn_declines_no_other(new_engine, new_rank, source):
    sending, (late, early) = offer(source, receivers=2), server(new_engine, tp=2)
    matched(pull(early, source, ready=False)).cancel()
    assert stays_open(sending)
    ends(pull(late, source), Status.CANCELLED)
    late.engine.decline(source.address, "k")
    assert stays_open(sending)
    succeed(pull(new_rank(), source))


def test_an_engine_has_one_turn_under_any_of_its_names(make_engine):
    (source,), (leaver,), (reader,) = (server(make_engine) for _ in range(3))
    succeed(leaver.engine.link(source.address))
    names = [leaver.address.replace("127.0.0.1", "localhost"), reader.address]
    sending = source.engine.push(names, *source.write().arguments(), end=source.end, receivers=2)
    matched(leaver.engine.expect(*leaver.arguments(), ready=False)).cancel()
    leaver.engine.decline(source.address, "k")
    assert stays_open(sending)
    succeed(reader.engine.expect(*reader.arguments()))


def test_a_pull_whose_grant_was_lost_with_its_link_takes_no_second_turn():
    with Simulation() as simulation:
        (source,), (unlucky,), (reader,) = (server(simulation.engine) for _ in range(3))
        waiting = with_readers(1, pull(unlucky, source.write()), source)
        sending = offer(source, receivers=2)
        simulation.cut(unlucky.engine, source.engine)
        ends(waiting, Status.PEER_LOST)
        succeed(pull(reader, source))
        assert ends(sending, Status.PEER_LOST).peer == unlucky.address


def test_a_decline_after_a_withdrawal_uses_a_turn(new_rank, source):
    sending, leaver = offer(source, receivers=2), new_rank()
    matched(pull(leaver, source, ready=False)).withdraw()
    leaver.engine.decline(source.address, "k")
    succeed(pull(new_rank(), source))
    ends(sending, Status.DECLINED)


@pytest.mark.parametrize("transport", ["simulated"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_refusal_holds_for_everyone_beside_an_early_decline(new_rank, source, order):
    decliner = new_rank()
    for step in (partial(decliner.engine.decline, source.address), source.engine.refuse)[::order]:
        step("k")
        source.engine.poll(0.05)
    ends(pull(new_rank(), source), Status.DECLINED, naming="refused")
