"""UCX and NIXL between hosts of the same name, where they must take the network and not shared memory."""

import os

import pytest

from fsmkv import Status
from fsmkv.transports import library_of
from support.contents import eventually
from support.libraries import needs
from support.pairs import Pair, ends, succeed
from support.wire import BLOCKS, LAYOUT, assert_receiver_stops_alone

pytestmark = pytest.mark.parametrize("library", [pytest.param(it, marks=needs(it)) for it in ("ucx", "nixl")])


@pytest.fixture
def route():
    return "tcp"


@pytest.fixture
def pair(two_hosts, wire, new_node_on, library):
    for host in two_hosts:
        host.take_own_boot_id()
    pair = Pair(*(new_node_on(host, transport=library) for host in two_hosts))
    pair.source, pair.target = pair.prefill.source(32, LAYOUT), pair.decode.target(32, LAYOUT)
    yield pair
    for node in pair.prefill, pair.decode:
        node.close()
        node.kill()  # The audit would count the threads and descriptors that a library keeps for good.


def test_every_byte_arrives_through_loss_and_delay(pair, wire, library):
    pair.link()
    wire.degrade(loss=0.03, delay=0.005, jitter=0.003)
    succeed(pair.send("key", BLOCKS), pair.receive("key", BLOCKS))
    assert pair.has_arrived(BLOCKS, BLOCKS)
    assert wire.dropped
    assert pair.decode.stats()["transports"] == {pair.prefill.address: library}


@pytest.mark.long
def test_a_receiver_stops_alone_in_a_partition_and_nothing_lands_afterwards(pair, wire):
    assert_receiver_stops_alone(pair, wire)


def link_once_let_through(engine, address, library, gate):
    connect = library_of(library).connect

    async def wait_and_connect(*arguments):
        os.mkfifo(gate)
        gate.read_bytes()
        return await connect(*arguments)

    library_of(library).connect = wait_and_connect
    return engine.link(address, timeout=5)


@pytest.mark.long
def test_a_library_whose_calls_are_dropped_does_not_hold_up_the_engine(pair, wire, library, tmp_path):
    """As behind a firewall that lets through only the engine's own port."""
    gate = tmp_path / "gate"
    linking = pair.decode.with_engine(link_once_let_through, pair.prefill.address, library, gate)
    eventually(gate.exists)
    wire.cut()
    gate.write_bytes(b"")
    ends(linking, Status.TIMEOUT)
