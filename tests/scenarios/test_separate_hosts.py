"""Prefill and decode on hosts of their own, or in containers that share only a network."""

import socket

import pytest

from fsmkv import Status
from support import hosts
from support.hosts import IPC, MOUNT, PID, SECRET
from support.marks import pull_only
from support.pairs import Pair, ends, succeed


@pytest.fixture
def route():
    return "shm"  # allocated caches, which a peer on the same host would map


@pytest.fixture
def joined(two_hosts):
    hosts.join_by_veth(*two_hosts)
    return two_hosts


def transports_of(*nodes):
    return {name for node in nodes for name in node.stats()["transports"].values()}


@pytest.mark.parametrize("listen", ["{0.ipv4}:0", "[{0.ipv6}]:0"], ids=["IPv4", "IPv6"])
def test_auto_takes_tcp_between_hosts_of_the_same_name(joined, new_node_on, way, listen):
    prefill, decode = (new_node_on(host, listen=listen.format(host)) for host in joined)
    assert prefill.run(socket.gethostname) == decode.run(socket.gethostname)
    Pair(prefill, decode, way).assert_works()
    assert transports_of(prefill, decode) == {"tcp"}


@pull_only
def test_auto_takes_shm_for_a_neighbour_and_tcp_for_the_rest(joined, new_node_on, way):
    prefill, near, far = (new_node_on(joined[number]) for number in (0, 0, 1))
    for decode in near, far:
        Pair(prefill, decode, way).assert_works()
    assert prefill.stats()["transports"] == {near.address: "shm", far.address: "tcp"}


def test_shm_alone_is_refused_between_hosts_with_the_cause(joined, new_node_on):
    prefill, decode = (new_node_on(host, transport="shm") for host in joined)
    ends(decode.link(prefill.address, timeout=60), Status.INCOMPATIBLE, naming="one host")


def test_a_wildcard_listener_takes_both_families(joined, new_node_on):
    one, other = joined
    prefill = new_node_on(one, listen="[::]:7000", advertise=one.ipv4)
    assert prefill.address == f"{one.ipv4}:7000"
    for address in prefill.address, f"[{one.ipv6}]:7000":
        Pair(prefill, new_node_on(other), via=address).assert_works()


def test_a_link_local_address_works_with_its_scope(joined, new_node_on):
    for number, host in enumerate(joined, 1):
        host.ip(f"address add fe80::{number}/64 dev {hosts.DEVICE} nodad")
    prefill = new_node_on(joined[0], listen=f"[fe80::1%{hosts.DEVICE}]:0")
    assert prefill.address.startswith(f"[fe80::1%{hosts.DEVICE}]:")
    Pair(prefill, new_node_on(joined[1])).assert_works()


def test_a_reader_that_listens_only_on_loopback_is_not_taken_for_a_neighbour(joined, new_node_on):
    prefill = new_node_on(joined[0])
    near, far = (new_node_on(host, listen="127.0.0.1:7000") for host in joined)
    for decode in far, near, far:
        Pair(prefill, decode).assert_works()
    assert prefill.stats()["links"] == 2


@pytest.mark.parametrize("secret", ["another", False])
def test_a_host_without_the_secret_is_denied_and_the_offer_stands(joined, new_node_on, secret):
    pair = Pair(*map(new_node_on, joined))
    stranger = Pair(pair.prefill, new_node_on(joined[1], secret=secret))
    sending = pair.send("key")
    ends(stranger.receive("key"), Status.DENIED)
    assert stranger.target.is_blank_outside()
    succeed(pair.receive("key"), sending)
    assert pair.has_arrived()


def test_the_secret_never_crosses_the_wire(two_hosts, wire, new_node_on):
    Pair(*map(new_node_on, two_hosts)).assert_works("a key in plain text")
    assert wire.has_carried(b"a key in plain text")
    assert not wire.has_carried(SECRET.encode())


@pytest.mark.parametrize("route", ["shm", "shm-registered"])
@pytest.mark.parametrize(
    ("prefill_has", "decode_has"),
    [(MOUNT, 0), (IPC, 0), (PID, 0), (0, PID), (MOUNT | IPC | PID, MOUNT | IPC | PID)],
    ids=["mount", "IPC", "PID for prefill", "PID for decode", "all for both"],
)
def test_containers_that_share_only_a_network_still_use_shm(new_process, prefill_has, decode_has):
    hosts.require_namespaces()
    prefill, decode = new_process(), new_process()
    for node, namespaces in (prefill, prefill_has), (decode, decode_has):
        node.run(hosts.contain, namespaces)
        node.start(transport="auto")
    Pair(prefill, decode).assert_works()
    assert transports_of(prefill, decode) == {"shm"}
