"""Peers go by name, through the C library's own resolver, whose name server may never answer."""

import socket
import threading

import pytest

from fsmkv import Status
from support import clock, hosts
from support.contents import eventually
from support.pairs import RECEIVED, Pair, ends, succeed

_name_server = None


@pytest.fixture
def route():
    return "tcp"


def open_a_silent_name_server():
    global _name_server
    _name_server = socket.socket(type=socket.SOCK_DGRAM)
    _name_server.bind(("127.0.0.1", 53))


def refuse_queries():
    def serve():
        while True:
            query, asker = _name_server.recvfrom(512)
            _name_server.sendto(query[:2] + b"\x81\x83" + query[4:], asker)  # "There is no such name."

    threading.Thread(target=serve, daemon=True).start()


def lookups():
    return sum(thread.name == "fsmkv-resolve" for thread in threading.enumerate())


@pytest.fixture
def name_server(two_hosts, new_process):
    """Decode's. It takes queries, and answers none until it is told to."""
    server = new_process()
    server.run(hosts.enter, two_hosts[1].pid)
    server.run(open_a_silent_name_server)
    return server


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_engines_listen_advertise_and_dial_by_name(two_hosts, wire, new_node_on, way, family):
    names = dict(zip(["prefill.test", "decode.test"], two_hosts, strict=True))
    for host in two_hosts:
        host.know_names({name: [getattr(named, family)] for name, named in names.items()})
    nodes = [new_node_on(host, listen=f"{name}:7000", advertise=name) for name, host in names.items()]
    assert [node.address for node in nodes] == ["prefill.test:7000", "decode.test:7000"]
    Pair(*nodes, way).assert_works()


@pytest.mark.parametrize("first", ["2001:db8::1", "2001:db8::99"], ids=["refuses", "says nothing"])
def test_a_names_other_address_is_tried_if_its_first_fails(two_hosts, wire, new_node_on, first):
    one, other = two_hosts
    other.know_names({"prefill.test": [first, one.ipv4]})
    prefill, decode = new_node_on(one, listen=f"{one.ipv4}:7000"), new_node_on(other)
    found = decode.run(socket.getaddrinfo, "prefill.test", 0, type=socket.SOCK_STREAM)
    assert [endpoint[0] for *_, endpoint in found] == [first, one.ipv4]
    Pair(prefill, decode, via="prefill.test:7000").assert_works()


def test_a_peer_that_comes_back_elsewhere_under_its_name_is_found(two_hosts, wire, new_node_on):
    decode = new_node_on(two_hosts[1])
    for host in two_hosts:
        two_hosts[1].know_names({"prefill.test": [host.ipv4]})
        prefill = new_node_on(host, listen=f"{host.ipv4}:7000", advertise="prefill.test")
        Pair(prefill, decode).assert_works()
        prefill.kill()
        decode.await_links(0)


def test_a_name_that_does_not_exist_fails_and_is_named(two_hosts, wire, new_node_on, name_server):
    name_server.run(refuse_queries)
    decode = new_node_on(two_hosts[1])
    decode.patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.0)
    receiving = decode.pull("nobody.test:7000", "key", decode.target(), RECEIVED)
    ends(receiving, Status.PEER_LOST, naming="the name nobody.test was not resolved")


def test_a_silent_name_server_holds_up_no_call_peer_or_close(two_hosts, wire, new_node_on, name_server):
    pair = Pair(*map(new_node_on, two_hosts))
    decode = pair.decode
    stuck = decode.pull("slow.test:7000", "stuck", pair.target, RECEIVED)
    ends(decode.pull("slow.test:7000", "hasty", pair.target, [1], timeout=0.05), Status.TIMEOUT)
    pair.assert_works()
    decode.close()
    ends(stuck, Status.CANCELLED)
    assert decode.run(lookups) == 1  # All of that happened while the resolver waited.
    name_server.run(refuse_queries)


def test_look_ups_take_a_bounded_number_of_threads(two_hosts, wire, new_node_on, name_server):
    one, other = two_hosts
    other.know_names({"prefill.test": [one.ipv4]})
    prefill, decode = new_node_on(one, listen=f"{one.ipv4}:7000"), new_node_on(other)
    decode.patch("fsmkv.runtime.addresses.MAX_LOOKUPS", 4)
    decode.patch("fsmkv.runtime.addresses.LOOKUP_SECONDS", 0.01)

    with clock.stopped(decode):
        redialled = decode.link([f"slow.test:{port}" for port in range(7000, 7020)], timeout=0.3)
        eventually(lambda: decode.run(lookups))
    assert not redialled.wait(60).ok
    assert decode.run(lookups) == 1
    with clock.stopped(decode):
        crowded = decode.link([f"slow-{number}.test:7000" for number in range(20)], timeout=0.3)
        eventually(lambda: decode.run(lookups) >= 4)
    crowded.wait(60)
    assert decode.run(lookups) == 4
    succeed(decode.link(prefill.address, timeout=60))  # A number needs no look-up.

    decode.patch("fsmkv.runtime.addresses.LOOKUP_SECONDS", 9.0)
    queued = decode.link("prefill.test:7000", timeout=60)
    name_server.run(refuse_queries)
    succeed(queued)
