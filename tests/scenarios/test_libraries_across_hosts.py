"""UCX and NIXL between hosts of the same name, where they must take the network and not shared memory."""

import os

import pytest

from fsmkv import Status
from fsmkv.transports import by_name
from support import hosts
from support.contents import eventually
from support.libraries import needs
from support.pairs import Pair, ends, succeed
from support.wire import BLOCKS, LAYOUT, assert_receiver_stops_alone

pytestmark = pytest.mark.parametrize("library", [pytest.param(it, marks=needs(it)) for it in ("ucx", "nixl")])


@pytest.fixture
def route():
    return "tcp"


@pytest.fixture
def new_pair(two_hosts, new_node_on, library):
    """It takes the options of prefill, and those of decode."""
    nodes = []

    def make(*options):
        for host, own in zip(two_hosts, options, strict=True):
            host.take_own_boot_id()
            nodes.append(new_node_on(host, **{"transport": library} | own))
        pair = Pair(*nodes)
        pair.source, pair.target = pair.prefill.source(32, LAYOUT), pair.decode.target(32, LAYOUT)
        return pair

    yield make
    for node in nodes:
        node.close()
        node.kill()  # The audit would count the threads and descriptors that a library keeps for good.


@pytest.fixture
def pair(wire, new_pair):
    return new_pair({}, {})


@pytest.mark.parametrize("secret", [hosts.SECRET, False], ids=["a secret", "secret=False"])
def test_a_decode_that_listens_on_loopback_reaches_another_host(two_hosts, new_pair, library, secret):
    hosts.join_by_veth(*two_hosts)
    transport = "nixl-direct" if library == "nixl" and secret else library
    pair = new_pair({"secret": secret}, {"secret": secret, "listen": "127.0.0.1:0", "transport": transport})
    succeed(pair.send("key", BLOCKS), pair.receive("key", BLOCKS))
    assert pair.has_arrived(BLOCKS, BLOCKS)


def test_a_decode_with_no_secret_is_told_what_keeps_it_from_another_host(two_hosts, new_pair, library):
    hosts.join_by_veth(*two_hosts)
    pair = new_pair({"secret": False}, {"secret": None, "listen": "127.0.0.1:0"})
    naming = f"an engine with no secret keeps {library} to loopback", "secret=False"
    ends(pair.receive("key", BLOCKS), Status.INCOMPATIBLE, naming=naming)


def test_every_byte_arrives_through_loss_and_delay(pair, wire, library):
    pair.link()
    wire.degrade(loss=0.03, delay=0.005, jitter=0.003)
    succeed(pair.send("key", BLOCKS), pair.receive("key", BLOCKS))
    assert pair.has_arrived(BLOCKS, BLOCKS)
    assert wire.dropped
    assert pair.decode.stats()["transports"] == {pair.prefill.address: library}
    assert pair.decode.stats()["routes"] == {pair.prefill.address: "tcp: staged, by tcp/eth0"}


@pytest.mark.long
def test_a_receiver_stops_alone_in_a_partition_and_nothing_lands_afterwards(pair, wire):
    assert_receiver_stops_alone(pair, wire)


def link_once_let_through(engine, address, library, gate):
    connect = by_name(library).open_endpoint

    async def wait_and_connect(*arguments):
        os.mkfifo(gate)
        gate.read_bytes()
        return await connect(*arguments)

    by_name(library).open_endpoint = wait_and_connect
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
