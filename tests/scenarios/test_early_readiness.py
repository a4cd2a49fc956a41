"""Nothing is read before it is declared written, and nothing is reported before it has arrived."""

import pytest

from fsmkv import Status
from fsmkv.entities import messages
from support import clock, contents, resident
from support.contents import PATIENCE, eventually
from support.frames import DELIMITER_BYTES
from support.marks import every_route, every_route_and_some_pushes, pull_only, tcp_only
from support.pairs import LARGE_BLOCKS, RECEIVED, SENT, ends, succeed


@every_route_and_some_pushes
def test_nothing_is_read_before_the_source_is_declared_written(pair):
    sending, receiving = pair.send("unwritten", ready=False), pair.receive("unwritten")
    receiving.await_state("MATCHED")
    pair.assert_works()  # by its end, a read that had begun would have landed
    assert pair.target.is_blank_outside()
    pair.source.scramble(2)
    sending.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


def written_layers(cache):
    return [bool((view.view("u1") != contents.UNTOUCHED).any()) for view in cache.layers]


def write_layer(cache, layer):
    contents.bits(cache.layers[layer])[...] ^= 0x1234


@every_route
@pull_only
def test_each_layer_is_read_only_once_it_is_declared(pair):
    sending, receiving = pair.send("layered", ready=False), pair.receive("layered")
    for layer in range(4):
        pair.prefill.apply(write_layer, pair.source, layer)
        sending.ready(layers=layer + 1)
        eventually(lambda layer=layer: pair.decode.apply(written_layers, pair.target)[layer])
        receiving.await_state("MATCHED")
        assert pair.decode.apply(written_layers, pair.target) == [index <= layer for index in range(4)]
    sending.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


def test_nothing_is_written_before_the_receiver_declares_room(pair):
    sending, receiving = pair.matched("queued", received=[])
    receiving.ready(blocks=RECEIVED, layers=1)
    eventually(lambda: pair.decode.apply(written_layers, pair.target)[0])
    pair.assert_works()
    assert pair.decode.apply(written_layers, pair.target) == [True, False, False, False]
    assert sending.outcome is None
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


def test_a_signal_that_never_comes_is_a_timeout_on_both_sides(pair):
    pair.link()
    with clock.stopped(pair.prefill):
        receiving, sending = pair.receive("unwritten"), pair.send("unwritten", ready=False, timeout=0.2)
        receiving.await_state("MATCHED")
    for operation in (sending, receiving):
        ends(operation, Status.TIMEOUT, naming="ready()")
    assert pair.target.is_blank_outside()


@pull_only
def test_declaring_does_not_wait_for_a_paused_reader(pair):
    sending, receiving = pair.send("layered", ready=False), pair.receive("layered")
    receiving.await_state("MATCHED")
    pair.decode.pause()
    for layers in range(1, 5):
        sending.ready(layers=layers)
    sending.ready(aux=bytes(4 << 20))  # more than the socket holds
    assert sending.outcome is None
    pair.decode.resume()
    assert len(succeed(sending, receiving)[1].aux) == 4 << 20
    assert pair.has_arrived()


def is_complete_at_success(operation, cache):
    assert resident.wait(operation, PATIENCE).ok
    layers = [contents.bits(view) for view in cache.layers[::-1]]  # the last to be written comes first
    at_success = [layer.copy(order="K") for layer in layers]
    resident.here.engine.close()
    return all((then == now).all() for then, now in zip(at_success, layers, strict=True))


@every_route
@pull_only
def test_every_byte_is_in_place_the_moment_that_the_receiver_reports_success(pair):
    sending, receiving = pair.large_transfer("slow")
    receiving.ready()
    assert pair.decode.apply(is_complete_at_success, receiving, pair.target)
    succeed(sending)
    assert pair.has_arrived(range(LARGE_BLOCKS), range(LARGE_BLOCKS))


@tcp_only
@pytest.mark.parametrize("missing", [1, 20_000], ids=["one-byte", "most"])
@pull_only
def test_bytes_that_are_sent_but_not_delivered_are_no_success_on_either_side(new_proxied_pair, missing):
    pair, proxy = new_proxied_pair()
    sending, receiving = pair.matched("in the pipe")
    proxy.stall_data_after(2 * DELIMITER_BYTES + len(SENT) * contents.LAYOUT.block_bytes - missing)
    receiving.ready()
    proxy.await_stall()
    succeed(pair.send("empty", []), pair.receive("empty", []))  # the control connection has caught up
    assert (sending.outcome, receiving.state) == (None, "COPYING")
    proxy.release()
    succeed(sending, receiving)
    assert pair.has_arrived()


@pull_only
def test_a_complete_copy_is_no_success_until_the_source_has_confirmed_it(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    proxy.stall_at(messages.Confirm)
    sending, receiving = pair.send("copied"), pair.receive("copied")
    proxy.await_stall()
    assert pair.has_arrived()
    assert sending.outcome is receiving.outcome is None
    proxy.release()
    succeed(sending, receiving)


def test_sending_more_than_the_receiver_reserved_is_a_failure_at_the_source(pair):
    sending, receiving = pair.send("too long", SENT), pair.receive("too long", RECEIVED[:2])
    assert ends(sending, Status.INVALID, naming=["at the receiver", "too few blocks"]).nbytes == 0
    ends(receiving, Status.INVALID)
    assert pair.target.is_blank_outside()


@pull_only
def test_a_chunk_that_outgrows_what_the_receiver_reserved_fails_both_sides(pair):
    sending, receiving = pair.send("too long", ready=False), pair.receive("too long", RECEIVED[:2])
    sending.ready(end=32)
    eventually(lambda: pair.has_arrived(SENT[:2], RECEIVED[:2]))
    sending.ready(end=33)
    for operation in (sending, receiving):
        ends(operation, Status.INVALID, naming="too few blocks")
    assert pair.target.is_blank_outside(RECEIVED[:2])


def test_a_push_that_nobody_expects_is_a_failure_at_the_source(new_node):
    prefill, decode = new_node(lease=0.1), new_node()
    target = decode.target()
    succeed(prefill.link(decode.address, timeout=PATIENCE))
    pushing = prefill.push(decode.address, "uninvited", prefill.source(), SENT)
    ends(pushing, Status.EXPIRED, naming=["nobody expected", decode.address])
    assert target.is_blank_outside()
    assert decode.poll() == []
