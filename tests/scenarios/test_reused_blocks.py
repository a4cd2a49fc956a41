"""Blocks are reused the moment that an outcome allows it, and no sooner."""

import gc
import mmap

import numpy as np
import pytest

from fsmkv import Error, Status
from support import clock, contents, resident
from support.contents import LAYOUT, PATIENCE
from support.marks import every_route, every_route_and_some_pushes, pull_only, tcp_only
from support.pairs import LARGE_BLOCKS, RECEIVED, SENT, ends, succeed

NEXT_TENANT = 0x5A


def cancel_and_reuse(operation, cache):
    operation.cancel()
    assert resident.wait(operation, PATIENCE)
    contents.blank(cache)


def close_and_reuse(operation, cache):
    resident.here.engine.close()
    assert operation.outcome
    contents.blank(cache)


@every_route_and_some_pushes
def test_nothing_lands_in_blocks_after_a_cancel_mid_copy_has_handed_them_back(pair):
    sending, receiving = pair.interrupted_mid_copy("aborted", cancel_and_reuse)
    ends(receiving, Status.CANCELLED)
    ends(sending, Status.CANCELLED, naming="at the receiver")
    pair.assert_works()
    assert pair.target.is_blank_outside()


@every_route
@pull_only
def test_nothing_lands_in_blocks_after_closing_the_engine_mid_copy(pair):
    sending, receiving = pair.interrupted_mid_copy("aborted", close_and_reuse)
    ends(receiving, Status.CANCELLED, naming="closed")
    ends(sending, Status.CANCELLED, Status.PEER_LOST)
    assert pair.target.is_blank_outside()


@every_route
@pull_only
def test_a_source_paused_mid_copy_changes_no_byte_when_it_resumes_after_a_cancel(pair):
    sending, receiving = pair.paused_mid_copy("aborted")
    pair.prefill.pause()
    pair.resume_decode()
    receiving.cancel()
    ends(receiving, Status.CANCELLED)
    pair.target.blank()
    pair.prefill.resume()
    ends(sending, Status.CANCELLED, Status.OK)
    pair.assert_works()
    assert pair.target.is_blank_outside()


@tcp_only
@pytest.mark.parametrize("delivered", [0, 10, 64, 5001], ids=["none", "half-a-header", "a-header", "some"])
@pull_only
def test_a_stalled_write_does_not_land_in_the_request_that_took_over_its_blocks(new_proxied_pair, delivered):
    pair, proxy = new_proxied_pair()
    pair.link()
    proxy.stall_data_after(delivered)
    sending, receiving = pair.send("first"), pair.receive("first")
    proxy.await_stall()
    receiving.cancel()
    ends(receiving, Status.CANCELLED)
    ends(sending, Status.CANCELLED)

    pair.target.blank()
    second = pair.send("second", [1, 2]), pair.receive("second", RECEIVED[1:])
    second[1].await_state("COPYING", "CONFIRMING", "ENDED")
    proxy.release()
    succeed(*second)
    pair.assert_works()
    assert pair.has_arrived([1, 2], RECEIVED[1:])
    assert pair.target.is_blank_outside(RECEIVED[1:])


@tcp_only
@pull_only
def test_a_stalled_write_does_not_land_after_a_timeout(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    sending, receiving = pair.matched("late", timeout=0.5)
    with clock.stopped(pair.decode):
        proxy.stall_data_after(5001)
        receiving.ready()
        proxy.await_stall()
    ends(receiving, Status.TIMEOUT, naming="the copy did not finish")
    pair.target.blank()
    proxy.release()
    ends(sending, Status.CANCELLED)
    pair.assert_works()
    assert pair.target.is_blank_outside()


@tcp_only
@pull_only
def test_a_source_sends_nothing_that_was_written_after_its_outcome(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    blocks = range(2048)  # far more than the sockets' buffers hold
    source, target = pair.prefill.target(len(blocks)), pair.decode.target(len(blocks))
    sending = pair.send("aborted", blocks, cache=source)
    pair.link()
    proxy.stall_data_after(5001)
    receiving = pair.receive("aborted", blocks, cache=target)
    proxy.await_stall()
    sending.cancel()
    ends(sending, Status.CANCELLED)
    ends(receiving, Status.CANCELLED)
    pair.prefill.apply(fill, source, NEXT_TENANT)
    proxy.release()
    for _ in range(4):  # so that something follows the open frame on each data connection
        pair.assert_works()
    assert bytes([NEXT_TENANT]) * 64 not in proxy.data_traffic


def fill(cache, byte):
    for view in cache.layers:
        view.view("u1")[...] = byte


@every_route
@pull_only
def test_a_send_queued_behind_a_slow_one_keeps_its_blocks(pair):
    queued = pair.prefill.apply(offer_memory_that_nothing_else_holds, pair.way, pair.dialled)
    expected = pair.prefill.source(seed=5).digest(SENT)
    target = pair.decode.target()
    queued_receiving = pair.receive("queued", cache=target, ready=False)
    slow = pair.paused_mid_copy("slow")
    with pytest.raises(Error, match="in use"):
        pair.source.close()
    pair.prefill.run(churn_memory)
    pair.resume_decode()
    queued_receiving.ready()
    succeed(*slow, queued, queued_receiving)
    assert target.digest(RECEIVED) == expected
    assert pair.has_arrived(range(LARGE_BLOCKS), range(LARGE_BLOCKS))


def offer_memory_that_nothing_else_holds(way, destination):
    engine, cache = resident.here.engine, resident.new_cache(LAYOUT, 16, registered=True, seed=5)
    if way == "pull":
        return engine.offer("queued", cache, SENT)
    return engine.push(destination, "queued", cache, SENT)


def churn_memory():
    """Whatever had been freed would be handed out again here, and overwritten."""
    gc.collect()
    resident.here.ballast = [np.frombuffer(mmap.mmap(-1, 16 * LAYOUT.block_bytes), "u1") for _ in range(8)]
    for array in resident.here.ballast:
        array[:] = 0xAB


@pull_only
def test_evicting_a_queued_send_fails_its_receiver_and_no_other(pair):
    evicted = pair.matched("evicted", [1], [1])
    spared = pair.matched("spared", [1, 2], [3, 4])
    evicted[0].cancel()
    ends(evicted[0], Status.CANCELLED)
    ends(evicted[1], Status.CANCELLED, naming="at the source")
    with pytest.raises(Error, match="in use"):
        pair.source.close()
    spared[1].ready()
    succeed(*spared)
    assert pair.has_arrived([1, 2], [3, 4])
    assert pair.target.is_blank_outside([3, 4])


@pull_only
def test_a_target_cannot_be_closed_under_its_pull(pair):
    sending, receiving = pair.matched("held")
    with pytest.raises(Error, match="in use"):
        pair.target.close()
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()
