"""Kills, pauses and lost links in the middle of a transfer, and the bytes that come late."""

import pytest

import fsmkv
from fsmkv import Status
from support import clock, resident
from support.contents import eventually
from support.pairs import ends, succeed
from support.rdma import inside

LAYOUT = fsmkv.Layout(layers=2, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16)
BLOCKS = range(8)  # 1 MiB, in pieces of 64 KiB
DIRECT = "rdma: direct, by rc_verbs/rxe0:1"

# "nixl" stages a registered cache.
every_way = pytest.mark.parametrize("way", ["tcp", "ucx", "nixl", "staged nixl"])


@pytest.fixture
def new_linked_pair(new_pair):
    def make(way, **variables):
        pair = new_pair(way.split()[-1], **variables)
        is_registered = way in ("staged nixl", "nixl-direct")
        pair.source = pair.prefill.apply(
            resident.new_cache, LAYOUT, len(BLOCKS), registered=is_registered, seed=1
        )
        pair.target = pair.decode.apply(resident.new_cache, LAYOUT, len(BLOCKS), registered=is_registered)
        succeed(pair.send("first", BLOCKS), pair.receive("first", BLOCKS))
        assert (pair.decode.stats()["routes"][pair.prefill.address] == DIRECT) == way.startswith("nixl")
        pair.target.blank()
        return pair

    return make


def held_mid_copy(guests, pair, key="key", **options):
    """The source's card has answered, and the answers wait on their way. On `tcp`, they are lost."""
    sending, receiving = pair.matched(key, BLOCKS, BLOCKS, **options)
    is_tcp = pair.prefill.route == "tcp"
    guests[0].run(inside.lose_every_packet if is_tcp else inside.hold_rdma_packets)
    receiving.ready()
    receiving.await_state("COPYING")
    if not is_tcp:
        eventually(lambda: guests[0].run(inside.held_bytes))
    return sending, receiving


def has_late_bytes(guests, pair):
    pair.target.blank()
    if pair.prefill.route != "tcp":
        guests[0].run(inside.release_rdma_packets, guests[1].address)
    guests[0].run(inside.heal)
    return not pair.target.is_blank_outside()


@every_way
def test_a_killed_source_ends_the_pull_and_another_takes_its_place(guests, new_linked_pair, new_node, way):
    pair = new_linked_pair(way)
    _, receiving = held_mid_copy(guests, pair)
    pair.prefill.kill()
    if way == "tcp":
        guests[0].run(inside.heal)
    ends(receiving, Status.PEER_LOST)
    assert not has_late_bytes(guests, pair)
    type(pair)(new_node(guests[0], pair.prefill.route), pair.decode).assert_works()


@every_way
def test_a_killed_receiver_ends_the_offer_and_another_takes_its_place(guests, new_linked_pair, new_node, way):
    pair = new_linked_pair(way)
    sending, _ = held_mid_copy(guests, pair)
    pair.decode.kill()
    guests[0].run(inside.heal)
    ends(sending, Status.PEER_LOST)
    type(pair)(pair.prefill, new_node(guests[1], pair.decode.route)).assert_works()


@every_way
def test_a_paused_source_holds_up_no_cancel_and_serves_again_when_it_resumes(guests, new_linked_pair, way):
    pair = new_linked_pair(way)
    _, cancelled = pair.matched("cancelled", BLOCKS, BLOCKS)
    pair.prefill.pause()
    cancelled.ready()
    cancelled.cancel()
    ends(cancelled, Status.CANCELLED)
    pair.target.blank()
    pair.prefill.resume()
    pair.assert_works()
    assert pair.target.is_blank_outside()


@every_way
def test_both_processes_outlive_a_link_that_goes_down(guests, new_linked_pair, way):
    pair = new_linked_pair(way)
    # UCX aborts if a datagram queue is in use just then, which no test could time.
    assert guests[0].run(inside.queue_pair_types) - {"GSI"} == (set() if way == "tcp" else {"RC"})
    with clock.stopped(pair.decode):
        sending, receiving = held_mid_copy(guests, pair, timeout=10.0)
        guests[0].run(inside.set_link, "down")
    ends(receiving, Status.TIMEOUT, Status.PEER_LOST)
    pair.target.blank()
    guests[0].run(inside.heal)
    ends(sending, Status.TIMEOUT, Status.CANCELLED, Status.PEER_LOST)
    for node, other in (pair.decode, pair.prefill), (pair.prefill, pair.decode):
        succeed(node.unlink(other.address, force=True))
    pair.assert_works()
    assert pair.target.is_blank_outside()


@pytest.mark.parametrize("way", ["nixl", "nixl-direct"])
def test_a_direct_read_needs_nothing_of_a_stopped_source(guests, new_linked_pair, way):
    pair = new_linked_pair(way)
    sending, receiving = pair.matched("key", BLOCKS, BLOCKS)
    expected, before = pair.source.digest(), guests[1].run(inside.rdma_packets)
    pair.prefill.pause()
    receiving.ready()
    receiving.await_state("CONFIRMING")
    assert pair.target.digest() == expected
    assert guests[1].run(inside.rdma_packets) - before >= len(BLOCKS) * LAYOUT.block_bytes // 4096
    pair.prefill.resume()
    succeed(sending, receiving)


ENDINGS = {
    "cancel": (Status.CANCELLED, lambda pair, sending, receiving: receiving.cancel()),
    "the offer's cancel": (Status.CANCELLED, lambda pair, sending, receiving: sending.cancel()),
    "timeout": (Status.TIMEOUT, lambda pair, *_: pair.decode.run(clock.shift, 31.0)),
    "unlink": (Status.PEER_LOST, lambda pair, *_: pair.decode.unlink(pair.prefill.address, force=True)),
    "close": (Status.CANCELLED, lambda pair, *_: pair.decode.close()),
    "a bug": (Status.FAILED, lambda pair, *_: pair.decode.with_engine(inside.stop_on_a_bug)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_byte_of_a_direct_read_lands_after_its_outcome(guests, new_linked_pair, ending):
    """Soft-RoCE tries such a READ for ever, so each outcome here also shows that the bound is fsmkv's own."""
    pair, (status, end) = new_linked_pair("nixl"), ENDINGS[ending]
    end(pair, *(operations := held_mid_copy(guests, pair, timeout=30.0)))
    ends(operations[1], status)
    assert not has_late_bytes(guests, pair)


def test_bytes_do_land_late_if_the_agent_is_spared(guests, new_linked_pair):
    """So the tests above can fail."""
    pair = new_linked_pair("nixl")
    pair.decode.patch("fsmkv.transports.nixl.agent.Agent.destroy", inside.spare)
    _, receiving = held_mid_copy(guests, pair)
    receiving.cancel()
    ends(receiving, Status.CANCELLED)
    assert has_late_bytes(guests, pair)


def test_a_read_that_ends_in_time_is_only_waited_for(guests, new_linked_pair):
    pair = new_linked_pair("nixl")
    pair.decode.patch("fsmkv.transports.nixl.reader.MAX_STOPPING_SECONDS", 600)
    _, receiving = held_mid_copy(guests, pair)
    receiving.cancel()
    receiving.await_state("DRAINING")
    guests[0].run(inside.release_rdma_packets, guests[1].address)
    ends(receiving, Status.CANCELLED)
    assert pair.decode.stats()["nixl_restarts"] == 0


def test_a_read_that_the_card_gives_up_ends_its_link(guests, new_linked_pair):
    pair = new_linked_pair("nixl", UCX_RC_RETRY_COUNT="2")
    ends(held_mid_copy(guests, pair)[1], Status.PEER_LOST)
    assert not has_late_bytes(guests, pair)
    pair.assert_works()


@pytest.mark.parametrize("upset", ["its READ is stopped", "its cache is closed"])
def test_one_pulls_end_costs_another_on_its_link_nothing(guests, new_linked_pair, upset):
    pair = new_linked_pair("nixl", UCX_RCACHE_ENABLE="n")  # or UCX would keep the closed cache registered
    source, target = pair.prefill.source(len(BLOCKS), LAYOUT, seed=2), pair.decode.target(len(BLOCKS), LAYOUT)
    others = (
        pair.send("other", BLOCKS, cache=source),
        pair.receive("other", BLOCKS, cache=target, ready=False),
    )
    sending, receiving = pair.matched("key", BLOCKS, BLOCKS)
    others[1].await_state("MATCHED")
    holder, other_guest = guests if upset == "its READ is stopped" else reversed(guests)
    pair.decode.patch("fsmkv.transports.nixl.reader.MAX_STOPPING_SECONDS", 0 if holder is guests[0] else 600)
    holder.run(inside.hold_rdma_packets)
    for pull in receiving, others[1]:
        pull.ready()
    eventually(lambda: holder.run(inside.held_bytes))
    sending.cancel()
    ends(sending, Status.CANCELLED)
    if holder is guests[0]:
        ends(receiving, Status.CANCELLED)
    else:
        pair.source.close()  # before its card has had the request
    holder.run(inside.release_rdma_packets, other_guest.address)
    ends(receiving, Status.CANCELLED)
    succeed(*others)
    assert target.digest() == source.digest()
    assert pair.decode.stats()["nixl_restarts"] == 1
