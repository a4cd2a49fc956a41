"""The network between two hosts loses, delays and reorders packets, or falls silent."""

import time

import pytest

from fsmkv import Status
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from support import clock
from support.marks import pull_only
from support.pairs import Pair, ends, succeed
from support.wire import BLOCKS, LAYOUT, assert_receiver_stops_alone, cut_mid_copy

pytestmark = pytest.mark.slow

# Long enough for a loaded machine to keep its links up, and short enough to wait for.
SHORT_LEASE = 1.0


@pytest.fixture
def route():
    return "tcp"


@pytest.fixture
def new_pair(two_hosts, wire, new_node_on, way):
    def make(**options):
        pair = Pair(*(new_node_on(host, **options) for host in two_hosts), way)
        pair.source, pair.target = pair.prefill.source(32, LAYOUT), pair.decode.target(32, LAYOUT)
        return pair

    return make


def test_every_byte_arrives_through_loss_delay_and_reordering(pair, wire):
    pair.link()
    wire.degrade(loss=0.03, delay=0.005, jitter=0.003)
    halves = {"first": BLOCKS[:16], "second": BLOCKS[16:]}
    succeed(*(move(key, blocks) for key, blocks in halves.items() for move in (pair.receive, pair.send)))
    assert pair.has_arrived(BLOCKS, BLOCKS)
    assert wire.dropped


@pull_only
def test_a_link_comes_up_and_layers_stream_over_a_long_path(pair, wire):
    wire.degrade(delay=0.02)
    sending, receiving = pair.send("far", ready=False), pair.receive("far")
    for layers in 1, 2, 3:
        sending.ready(layers=layers)
    sending.ready(aux=b"token")
    assert succeed(sending, receiving)[1].aux == b"token"
    assert pair.has_arrived()


def test_a_copy_outlasts_a_short_partition(pair, wire):
    sending, receiving = cut_mid_copy(pair, wire)
    assert not pair.has_arrived(BLOCKS, BLOCKS)
    assert (sending.outcome, receiving.outcome) == (None, None)
    wire.heal()
    succeed(sending, receiving)
    assert pair.has_arrived(BLOCKS, BLOCKS)


@pytest.mark.parametrize(("way", "one_way"), [("pull", False), ("push", False), ("pull", True)])
def test_a_long_partition_ends_both_sides_and_nothing_lands_afterwards(new_pair, wire, two_hosts, one_way):
    pair = new_pair(lease=SHORT_LEASE)
    for node in pair.prefill, pair.decode:
        node.patch("fsmkv.entities.limits.SILENCE_BEYOND_A_LEASE_SECONDS", 0.5)
    with clock.stopped(pair.prefill, pair.decode):
        sending, receiving = cut_mid_copy(pair, wire, only_from=two_hosts[0] if one_way else None)
    ends(receiving, Status.PEER_LOST)
    ends(sending, Status.EXPIRED, Status.PEER_LOST)
    pair.target.blank()
    for node in pair.prefill, pair.decode:
        node.await_links(0)
    wire.heal()
    pair.assert_works()
    assert pair.target.is_blank_outside()


@pull_only
def test_blocks_taken_back_in_a_partition_are_never_a_success(pair, wire):
    sending, receiving = cut_mid_copy(pair, wire)
    sending.cancel()
    ends(sending, Status.CANCELLED)
    pair.source.scramble(seed=2)
    wire.heal()
    ends(receiving, Status.CANCELLED)
    pair.assert_works()


@pull_only
def test_a_receiver_stops_alone_at_its_deadline(pair, wire):
    assert_receiver_stops_alone(pair, wire)


@pull_only
def test_a_host_that_restarts_unheard_is_found_out_and_linked_anew(pair, wire, two_hosts, new_node_on):
    _, receiving = cut_mid_copy(pair, wire)
    pair.prefill.kill()
    successor = new_node_on(two_hosts[0], listen=pair.prefill.address)
    assert receiving.outcome is None
    wire.heal()
    ends(receiving, Status.PEER_LOST)
    Pair(successor, pair.decode).assert_works()


@pull_only
def test_neither_a_dial_nor_a_close_waits_for_a_host_that_says_nothing(pair, wire):
    wire.cut()
    ends(pair.decode.link(pair.prefill.address, timeout=0.1), Status.TIMEOUT)
    receiving = pair.receive("key")
    began = time.monotonic()
    pair.decode.close()
    assert time.monotonic() - began < HANDSHAKE_SECONDS / 2
    ends(receiving, Status.CANCELLED)


def test_a_partition_of_two_thirds_of_the_lease_only_delays(new_pair, wire):
    """TCP sends again after 3 s, and then not until 6.2 s."""
    lease = 6.0
    pair = new_pair(lease=lease)
    sending, receiving = pair.matched("queued")
    time.sleep(0.2 * lease)  # the worst time is just before a heartbeat is due
    wire.cut()
    time.sleep(0.64 * lease)
    wire.heal()
    assert sending.wait(0.5 * lease) is None
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


@pull_only
def test_the_first_pull_finds_a_host_that_restarted_unheard(pair, wire, two_hosts, new_node_on):
    pair.assert_works()
    wire.cut()
    pair.prefill.kill()
    successor = new_node_on(two_hosts[0], listen=pair.prefill.address)
    wire.heal()
    Pair(successor, pair.decode).assert_works()
