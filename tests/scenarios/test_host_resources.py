"""Segments, mappings, descriptors and ports: what a departed process leaves, and what two contend for."""

import os
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fsmkv import Error, Status
from support import resident
from support.contents import LAYOUT, PATIENCE, eventually
from support.marks import built_in_only, pull_only
from support.nodes import FOREVER
from support.pairs import RECEIVED, SENT, Pair, ends, succeed


@pull_only
@pytest.mark.parametrize("departure", ["kill", "close", "unlink"])
def test_a_departed_sources_memory_is_let_go_with_no_further_call(pair, departure):
    succeed(pair.send("only"), pair.receive("only"))
    expected = pair.source.digest(SENT)
    linked, own = pair.decode.holdings(), int(pair.decode.route == "shm")
    assert linked.segments == 2 * own
    if departure == "unlink":
        pair.prefill.unlink(pair.decode.address).wait(PATIENCE)
    else:
        getattr(pair.prefill, departure)()
    eventually(lambda: pair.decode.holdings().segments == own)
    of_a_link = 3 if pair.decode.route in ("shm", "tcp") else 2
    eventually(lambda: pair.decode.holdings().descriptors <= linked.descriptors - of_a_link)
    assert pair.decode.stats()["links"] == 0
    assert pair.target.digest(RECEIVED) == expected


@pull_only
def test_a_cache_that_the_source_closes_is_let_go_while_the_link_stays(pair):
    succeed(pair.send("first"), pair.receive("first"))
    before = pair.prefill.holdings(), pair.decode.holdings()
    for _ in range(30):
        pair.assert_works()
    eventually(lambda: (pair.prefill.holdings(), pair.decode.holdings()) == before)
    assert pair.decode.stats()["links"] == 1


@pytest.mark.slow
@pytest.mark.not_under_sanitizers
@pytest.mark.parametrize(("survivor", "cycles"), [("decode", 100), ("prefill", 30)])
def test_memory_and_descriptors_stay_flat_as_peers_come_and_go(new_node, survivor, cycles):
    node = new_node()
    cache = node.target() if survivor == "decode" else node.source()

    def cycle(number):
        visitor = new_node()
        source, target = (
            (visitor.source(seed=number), cache) if survivor == "decode" else (cache, visitor.target())
        )
        succeed(
            source.node.offer("visit", source, SENT),
            target.node.pull(source.node.address, "visit", target, RECEIVED),
        )
        assert target.digest(RECEIVED) == source.digest(SENT)
        if number % 4 == 3:
            visitor.close()
        visitor.dispose()
        node.await_links(0)

    def descriptors_at_rest():
        return node.holdings().descriptors <= settled.descriptors

    for number in range(4):
        cycle(number)
    settled, memory = node.holdings(), node.run(resident.resident_bytes)
    for number in range(cycles):
        cycle(number)
    eventually(descriptors_at_rest)
    assert node.holdings().threads == settled.threads
    assert node.holdings().segments <= settled.segments
    assert node.run(resident.resident_bytes) - memory < 8 << 20


def segments_of(node):
    """The inodes of the segments that it has mapped."""
    lines = Path(f"/proc/{node.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:fsmkv-cache" in line}


def test_ten_kills_beside_a_live_neighbour_leave_no_segment_and_touch_none_of_its_memory(
    new_node, reserved_address, route
):
    neighbour = new_node()
    cache = neighbour.source(seed=7)
    contents, kept = cache.digest(), neighbour.offer("kept", cache, SENT, keep=True)
    seen = set()
    for _ in range(10):
        victim = new_node(listen=reserved_address)
        target = victim.target()
        succeed(victim.pull(neighbour.address, "kept", target, RECEIVED))
        assert target.digest(RECEIVED) == cache.digest(SENT)
        victim.offer("open at its death", target, RECEIVED)
        seen |= segments_of(victim)
        victim.kill()
    assert len(seen) == (11 if route == "shm" else 0)
    neighbour.await_links(0)
    assert len(segments_of(neighbour)) == (route == "shm")
    assert cache.digest() == contents
    kept.cancel()
    ends(kept, Status.CANCELLED)


def test_sixteen_processes_started_at_once_all_report_addresses_that_work(new_process, new_node):
    nodes = [new_process() for _ in range(16)]
    together = threading.Barrier(len(nodes), timeout=PATIENCE)

    def start(node):
        together.wait()
        return node.start()

    with ThreadPoolExecutor(len(nodes)) as threads:
        addresses = [node.address for node in threads.map(start, nodes)]
    assert len(set(addresses)) == 16
    decode = new_node()
    target = decode.target()
    for block, node in enumerate(nodes):
        source = node.source(1, seed=block)
        succeed(node.offer("mine", source, [0]), decode.pull(node.address, "mine", target, [block]))
        assert target.digest([block]) == source.digest()


def test_sixteen_engines_started_at_once_in_one_process_all_come_up(make_engine, transport):
    with ThreadPoolExecutor(16) as threads:
        engines = list(threads.map(lambda _: make_engine(transport=transport), range(16)))
    addresses = {engine.address for engine in engines}
    linked = make_engine(transport=transport).link(addresses, timeout=PATIENCE).wait(2 * PATIENCE)
    assert list(linked.peers.values()) == [Status.OK] * 16


@pull_only
def test_a_port_that_is_taken_raises_at_the_start_and_harms_nobody(pair, new_process):
    sending, receiving = pair.matched("bystander")
    latecomer = new_process()
    before = latecomer.holdings()
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        for taken in (pair.prefill.address, f"127.0.0.1:{other_program.getsockname()[1]}"):
            with pytest.raises(Error, match=f"{taken}.*in use"):
                latecomer.start(listen=taken)
    assert latecomer.holdings() == before
    receiving.ready()
    succeed(sending, receiving)
    Pair(pair.prefill, latecomer.start()).assert_works()


def leave_descriptors(count):
    """Uses up all but so many of those that this process may open."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    resident.here.ballast = []
    try:
        while True:
            resident.here.ballast.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        for _ in range(count):
            os.close(resident.here.ballast.pop())


def free_descriptors():
    while resident.here.ballast:
        os.close(resident.here.ballast.pop())


@pull_only
@built_in_only
@pytest.mark.parametrize("starved", ["prefill", "decode"])
def test_running_out_of_descriptors_at_any_step_of_a_link_is_named_and_survived(pair, starved):
    node = getattr(pair, starved)
    pair.decode.patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.0)
    who = "the peer" if starved == "prefill" else "this process"
    for left in range(8):
        node.run(leave_descriptors, left)
        key = f"starved-{left}"
        sending, receiving = pair.send(key), pair.receive(key)
        outcome = ends(receiving, Status.OK, Status.PEER_LOST)
        assert outcome.ok or f"{who} has run out of descriptors" in outcome.reason, (left, outcome.reason)
        assert not outcome.ok or pair.has_arrived()
        node.run(free_descriptors)
        sending.cancel()
        sending.wait(PATIENCE)
        pair.target.blank()
        succeed(pair.decode.unlink(pair.prefill.address, force=True))
        pair.prefill.await_links(0)
    pair.assert_works()


@pytest.mark.slow
@built_in_only
@pytest.mark.parametrize("hub_dials", [False, True])
def test_256_peers_link_under_the_usual_limit_or_are_told_why_not(
    many_descriptors, new_node, make_engine, monkeypatch, hub_dials
):
    hub = new_node()
    hub.run(resource.setrlimit, resource.RLIMIT_NOFILE, (1024, 1024))
    for patch in hub.patch, monkeypatch.setattr:
        patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.0)
    target, outcomes = hub.target(), []
    for peer in (make_engine(lease=FOREVER) for _ in range(256)):
        if hub_dials:
            outcomes.append(hub.pull(peer.address, "absent", target, [0], wait=False).wait(PATIENCE))
        else:
            cache = peer.allocate(LAYOUT, 1)
            outcomes.append(peer.pull(hub.address, "absent", cache, [0], wait=False).wait(PATIENCE))
    refused = [outcome.reason for outcome in outcomes if outcome.status is not Status.NOT_FOUND]
    assert [reason for reason in refused if "has run out of descriptors" not in reason] == []
    assert hub.stats()["links"] == 256 - len(refused) >= (256 if hub.route == "tcp" else 248)


@pull_only
@built_in_only
@pytest.mark.parametrize("starved", ["prefill", "decode"])
def test_a_link_that_is_up_needs_no_more_descriptors(pair, starved):
    pair.link()
    getattr(pair, starved).run(leave_descriptors, 0)
    succeed(pair.send("starved"), pair.receive("starved"))
    getattr(pair, starved).run(free_descriptors)
    assert pair.has_arrived()
    pair.assert_works()
