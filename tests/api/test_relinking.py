"""Transfers outlast what befalls a link before their grant. The simulator's clock makes each wait exact."""

import pytest

from fsmkv import Status, Transceiver
from fsmkv.entities import limits
from fsmkv.testing import Simulation
from fsmkv.trace import replay
from support.contents import LAYOUT, scramble, tokens
from support.pairs import ends, succeed

FEW_SECONDS = 3.0


@pytest.fixture
def simulation(tmp_path):
    with Simulation() as simulation:
        yield simulation
        simulation.write_traces(tmp_path)
        assert replay(tmp_path).ok


class Pair:
    def __init__(self, simulation, transport="tcp", **options):
        self.prefill, self.decode = (simulation.engine(transport=transport, **options) for _ in range(2))
        self.target = self.decode.allocate(LAYOUT, 1)

    def link(self):
        succeed(self.decode.link(self.prefill.address))
        return self

    def offer(self, **options):
        self.source = scramble(self.prefill.allocate(LAYOUT, 1))
        return self.prefill.offer("k", self.source, [0], **options)

    def pull(self, **options):
        return self.decode.pull(self.prefill.address, "k", self.target, [0], **options)

    def has_arrived(self):
        return (tokens(self.target, [0]) == tokens(self.source, [0])).all()


@pytest.mark.parametrize("options", [{}, {"lease": 3600}, {"max_links": 1}], ids=str)
@pytest.mark.parametrize("pulls_first", [False, True])
def test_the_first_pull_finds_a_host_that_has_silently_taken_the_address(simulation, pulls_first, options):
    pair = Pair(simulation, **options).link()
    pull = pair.pull() if pulls_first else None
    simulation.run(5)
    pair.prefill = simulation.replace(pair.prefill)
    offer, pull = pair.offer(), pull or pair.pull()
    assert pull.wait(FEW_SECONDS).ok
    assert succeed(offer)
    assert pair.has_arrived()
    simulation.run(FEW_SECONDS)
    assert pair.decode.stats()["links"] == 1


def test_a_pull_finds_the_new_host_when_the_old_one_had_made_the_link(simulation):
    pair = Pair(simulation)
    succeed(pair.prefill.link(pair.decode.address))
    pair.prefill = simulation.replace(pair.prefill)
    pair.offer()
    assert pair.pull().wait(FEW_SECONDS).ok


def test_so_does_the_first_push(simulation):
    pair = Pair(simulation).link()
    simulation.run(1)
    decode = simulation.replace(pair.decode)
    expect = decode.expect("k", decode.allocate(LAYOUT, 1), [0])
    pair.prefill.push(decode.address, "k", pair.prefill.allocate(LAYOUT, 1), [0])
    assert expect.wait(FEW_SECONDS).ok


@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("frozen_for", [15, 50])
def test_a_pull_waits_for_a_frozen_source_up_to_its_timeout(simulation, is_linked, frozen_for):
    pair = Pair(simulation).link() if is_linked else Pair(simulation)
    simulation.pause(pair.prefill, frozen_for)
    pull = pair.pull(timeout=60)
    assert pull.wait(frozen_for + 1) is None
    succeed(pair.offer(), pull)
    simulation.run(FEW_SECONDS)
    assert len(pair.decode._process.core.links) == 1


@pytest.mark.parametrize("ready", [True, False])
def test_the_search_for_a_silent_source_ends_with_the_timeout(simulation, ready):
    pair = Pair(simulation)
    simulation.pause(pair.prefill)
    outcome = pair.pull(timeout=25, ready=ready).wait(60)
    assert outcome.status is Status.PEER_LOST
    assert 25 <= outcome.seconds <= 25 + limits.HANDSHAKE_SECONDS


@pytest.mark.parametrize("rank_0_calls_after", [0, 0.5, 5])
def test_a_group_follows_a_host_that_has_silently_taken_rank_0s_address(simulation, rank_0_calls_after):
    engines = [simulation.engine() for _ in range(3)]
    ranks = [each.address for each in engines]
    groups = [Transceiver(engine, ranks) for engine in engines]

    def copy(rank, key):
        cache = engines[rank].allocate(LAYOUT, 2)
        return groups[rank].copy(key, cache, [0], cache, [1])

    orphan = copy(1, "of the old rank 0")
    simulation.run(10)
    engines[0] = simulation.replace(engines[0])
    groups[0], copies = Transceiver(engines[0], ranks), [copy(1, "k"), copy(2, "k")]
    simulation.run(rank_0_calls_after)
    assert copy(0, "k").wait(FEW_SECONDS).ok
    succeed(*copies)
    assert orphan.outcome.status is Status.PEER_LOST


def test_a_group_waits_for_a_frozen_rank(simulation):
    engines = [simulation.engine() for _ in range(2)]
    simulation.pause(engines[0], 15)
    caches = [engine.allocate(LAYOUT, 2) for engine in engines]
    groups = [Transceiver(engine, [each.address for each in engines]) for engine in engines]
    succeed(*[group.copy("k", cache, [0], cache, [1]) for group, cache in zip(groups, caches, strict=True)])


@pytest.mark.parametrize("is_linked", [False, True])
def test_an_address_at_which_nobody_listens_is_soon_reported(simulation, is_linked):
    pair = Pair(simulation)
    pull = pair.link().pull() if is_linked else None
    simulation.crash(pair.prefill)
    outcome = (pull or pair.pull()).wait(limits.TRANSFER_REDIAL_SECONDS * 1.1)
    assert outcome.status is Status.PEER_LOST
    assert "connection refused" in outcome.reason
    assert ("the link was lost" in outcome.reason) == is_linked


def test_a_loss_that_a_data_connection_reports_first_still_names_its_own_cause(simulation):
    pair = Pair(simulation).link()
    pull = pair.pull()
    simulation.run(0.1)
    for end in pair.decode._process.ends.values():
        end.break_data_connection()
    simulation.crash(pair.prefill)
    reason = pull.wait().reason
    assert "a data connection failed: its connection broke; then the connection was closed" in reason


@pytest.mark.parametrize("ending", ["close", "unlink here", "unlink there", "unlink, and lose the link"])
def test_an_unlink_or_a_close_ends_the_pull(simulation, ending):
    pair = Pair(simulation).link()
    pull = pair.pull()
    simulation.run(0.1)
    if ending == "close":
        pair.prefill.close()
    elif ending == "unlink there":
        pair.prefill.unlink(pair.decode.address, force=True)
    else:
        pair.decode.unlink(pair.prefill.address, force=ending == "unlink here")
        simulation.cut(pair.decode)
    assert pull.wait(0.01).status is Status.PEER_LOST


def test_link_dials_again_when_a_link_is_lost_in_its_greeting(simulation):
    pair = Pair(simulation)
    linking = pair.decode.link(pair.prefill.address)
    simulation._world.run(1, until=lambda: pair.decode._process.ends)
    simulation.cut(pair.decode)
    succeed(linking)


@pytest.mark.slow
@pytest.mark.parametrize("lease", [3, 20, 30, 60, 300])
@pytest.mark.parametrize("begins_at", [0.0, 0.13, 0.24], ids="{:.0%} of a lease in".format)
@pytest.mark.parametrize("way", ["pull", "push", "pull on the source's link"])
def test_a_partition_of_two_thirds_of_the_lease_only_delays(simulation, lease, begins_at, way):
    pair = Pair(simulation, lease=lease, timeout=20 * lease)
    if way != "pull":
        succeed(pair.prefill.link(pair.decode.address))
    if way == "push":
        sending = pair.prefill.push(pair.decode.address, "k", pair.prefill.allocate(LAYOUT, 1), [0])
        receiving = pair.decode.expect("k", pair.target, [0], ready=False)
    else:
        sending, receiving = pair.offer(), pair.pull(ready=False)
    simulation.run(0.01 + begins_at * lease)
    for _ in range(3):
        simulation.partition(pair.prefill, 2 / 3 * lease)
        simulation.run(2 * lease)
    receiving.ready()
    succeed(receiving, sending)
    simulation.run(FEW_SECONDS)
    assert len(pair.decode._process.core.links) == len(pair.prefill._process.core.links) == 1


def test_a_partition_of_a_whole_lease_frees_the_blocks(simulation):
    pair = Pair(simulation)
    offer, _ = pair.offer(), pair.pull(ready=False)
    simulation.run(5)
    simulation.partition(pair.prefill)
    assert offer.wait(33).status is Status.EXPIRED


@pytest.mark.parametrize("was_heard", [False, True])
def test_a_pull_that_moves_to_a_new_link_keeps_its_place_in_the_offer(simulation, was_heard):
    pair = Pair(simulation).link()
    if not was_heard:
        simulation.partition(pair.prefill, 15)
    pull = pair.pull()
    simulation.run(0.01)
    simulation.partition(pair.prefill, 15)
    offer = pair.offer()
    assert pull.wait(17).ok
    assert succeed(offer)


@pytest.mark.parametrize(
    "expects_after", [0, 16, 28], ids=["at once", "on the new link", "after the old link"]
)
def test_so_does_a_push_whose_first_invitation_comes_late(simulation, expects_after):
    pair = Pair(simulation).link()
    simulation.partition(pair.prefill, 15)
    push = pair.prefill.push(pair.decode.address, "k", pair.prefill.allocate(LAYOUT, 1), [0])
    simulation.run(expects_after)
    succeed(pair.decode.expect("k", pair.target, [0]), push)


@pytest.mark.parametrize("checksums", [(True, True), (True, False), (False, True), (False, False)], ids=str)
def test_a_flipped_bit_is_caught_unless_both_ends_turn_the_checksum_off(simulation, checksums):
    pair = Pair(simulation)
    pair.prefill, pair.decode = (simulation.engine(transport="tcp", checksum=each) for each in checksums)
    pair.target = pair.decode.allocate(LAYOUT, 1)
    simulation.corrupt(pair.decode)
    transfer = pair.offer(), pair.pull()
    if any(checksums):
        for operation in transfer:
            ends(operation, Status.PEER_LOST, naming="checksum")
        succeed(pair.offer(), pair.pull())
    else:
        succeed(*transfer)
    assert pair.has_arrived() == any(checksums)
