"""A source's board serves what is on offer with no help from its Python, and settles every race with it."""

import ctypes
import os
import random
import time
from collections import Counter

import pytest

from fsmkv import Status
from support import contents, resident
from support.contents import LAYOUT, PATIENCE
from support.marks import every_route_and_some_pushes
from support.pairs import RECEIVED, SENT, Pair, ends, succeed

RACES = 400


def hold_the_gil(fifo):
    """From when the test has opened the pipe, until it closes it."""
    libc = ctypes.PyDLL(None)
    libc.read(descriptor := libc.open(os.fsencode(fifo), os.O_RDONLY), ctypes.create_string_buffer(1), 1)
    libc.close(descriptor)


@pytest.fixture
def stall(tmp_path, cleanup):
    """Stops a node's Python, until the function that it returns is called."""

    def begin(node):
        os.mkfifo(fifo := tmp_path / str(node.pid))
        node.begin(hold_the_gil, fifo)
        writer = cleanup.enter_context(fifo.open("wb"))
        return lambda: (writer.close(), node.result())

    return begin


built_in_routes = pytest.mark.parametrize("route", ["shm", "shm-registered", "shm-unreadable", "tcp"])


@built_in_routes
def test_a_source_that_never_lets_go_of_the_gil_serves_a_whole_transfer(pair, stall):
    pair.link()
    sending, expected = pair.send("stalled", aux=b"aux"), pair.source.digest(SENT)
    resume = stall(pair.prefill)
    assert succeed(pair.receive("stalled"))[0].aux == b"aux"
    assert pair.target.digest(RECEIVED) == expected
    resume()
    succeed(sending)


@built_in_routes
def test_it_serves_the_layers_that_were_declared_and_no_more(pair, stall):
    pair.link()
    sending = pair.send("layers", ready=False)
    sending.ready(layers=1)
    resume = stall(pair.prefill)
    receiving, layer_bytes = pair.receive("layers"), len(SENT) * LAYOUT.block_bytes // LAYOUT.layers
    contents.eventually(lambda: pair.decode.apply(getattr, receiving, "nbytes") == layer_bytes)
    assert receiving.wait(0.05) is None
    resume()
    sending.ready()
    succeed(receiving, sending)
    assert pair.has_arrived()


@pytest.mark.parametrize("route", ["shm", "tcp"])
def test_a_commit_stands_though_the_lease_has_run_out_by_the_time_that_the_core_hears(new_node, stall):
    pair = Pair(new_node(), new_node())
    pair.link()
    sending = pair.send("late", lease=1)
    resume = stall(pair.prefill)
    receiving = pair.receive("late")
    received = ends(receiving, Status.OK, Status.EXPIRED)
    time.sleep(1.1)
    resume()
    ends(sending, received.status)


def offer_then_cancel_and_overwrite(engine, source, way, destination):
    """Returns each offer's status. The pause follows the moment of the commit, at any speed."""
    chance, pause, statuses = random.Random(0), 0.001, []
    for number in range(RACES):
        key, contents_of_the_race = str(number), number + 1
        for view in source.layers:
            contents.bits(view)[...] = contents_of_the_race
        offer = (
            engine.offer(key, source, SENT) if way == "pull" else engine.push(destination, key, source, SENT)
        )
        while offer.state == "OFFERED":
            time.sleep(0)
        until = time.perf_counter() + pause * chance.random()
        while time.perf_counter() < until:
            pass
        offer.cancel()
        outcome = offer.wait(PATIENCE)
        for view in source.layers:
            contents.bits(view)[...] = 0
        statuses.append(outcome.status)
        pause = min(pause * (0.8 if outcome.ok else 1.25), 0.02)
    return statuses


def pull_each(engine, target, way, source):
    statuses = []
    for number in range(RACES):
        key = str(number)
        pull = (
            engine.pull(source, key, target, RECEIVED)
            if way == "pull"
            else engine.expect(key, target, RECEIVED)
        )
        outcome = pull.wait(PATIENCE)
        assert not outcome.ok or (contents.tokens(target, RECEIVED) == number + 1).all(), outcome.reason
        statuses.append(outcome.status)
    return statuses


@pytest.mark.slow
@every_route_and_some_pushes
def test_a_cancel_and_an_overwrite_that_race_with_the_commit_give_no_wrong_ok_and_both_sides_agree(pair):
    pair.link()
    racer = offer_then_cancel_and_overwrite
    pair.prefill.begin(
        resident.apply, resident.with_engine, racer, pair.source, pair.way, pair.decode.address
    )
    received = pair.decode.with_engine(pull_each, pair.target, pair.way, pair.prefill.address)
    assert pair.prefill.result() == received
    assert Counter(received).keys() == {Status.OK, Status.CANCELLED}
    for node in pair.prefill, pair.decode:
        assert node.records() == {}
        node.kill()  # Its ledger has not seen these operations.
