"""Descriptors, memory, threads and shared memory run out, at each step of what a user does in turn."""

import os
import secrets
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from fsmkv import Error, Layout, Status
from fsmkv.node.segment import Segment
from fsmkv.transports import room
from support import hosts, resident, shortages
from support.contents import PATIENCE
from support.libraries import each
from support.nodes import Node
from support.pairs import RECEIVED, SENT, Pair, succeed


@pytest.fixture(params=["shm", "tcp", "worker", "signals"])
def activity(request):
    if request.param == "worker":
        daemon = request.getfixturevalue("daemon")
        for path in daemon.files():
            path.chmod(0o666)
        return partial(shortages.take_a_turn, daemon.name)
    if request.param == "signals":
        return shortages.signal_layers
    return partial(shortages.transfer, request.param, "localhost" if request.param == "tcp" else "127.0.0.1")


@pytest.fixture
def obstacles(new_child, activity):
    """What stands in the activity's way with each amount left, up to the first that is enough."""

    def meet(shortage, amounts, prepare=None):
        met = []
        for left in amounts:
            child = new_child()
            child.run(resident.patch, "fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.0)
            if prepare:
                child.run(prepare)
            if (obstacle := child.run(shortages.attempt, activity, shortage, left)) is None:
                break
            met.append(obstacle)
            child.kill()
        return met

    return meet


@pytest.mark.slow
def test_too_few_descriptors(obstacles):
    met = obstacles(shortages.descriptors, range(40))
    assert "open" in met[0]
    assert [words for words in met if not ("open" in words or "link" in words)] == []


@pytest.mark.parametrize("library", each("ucx", "nixl"))
def test_a_library_with_too_few_descriptors_for_a_link(new_child, library):
    """Over TCP, an endpoint needs sockets of its own."""
    prefill, decode = nodes = [new_child(Node, library) for _ in range(2)]
    for node in nodes:
        node.run(os.putenv, "UCX_TLS", "tcp")
        node.start().patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.0)
    target = decode.target()
    for left in range(16):
        decode.run(shortages.suffer, shortages.descriptors, left)
        outcome = decode.pull(prefill.address, "absent", target, [0], wait=False).wait(PATIENCE)
        decode.run(shortages.relieve)
        if outcome.status is Status.NOT_FOUND:
            break
        assert (outcome.status, "too many open files" in outcome.reason) == (Status.PEER_LOST, True), outcome
    assert (left > 0, outcome.status) == (True, Status.NOT_FOUND)


@pytest.mark.not_under_sanitizers
def test_a_low_cap_on_memory(obstacles):
    met = obstacles(shortages.address_space, [0, *range(1, 80, 8)])
    assert met
    assert [words for words in met if not any(cause in words for cause in ("memory", "thread", "link"))] == []


@pytest.mark.not_under_sanitizers
def test_a_thread_that_has_room_for_its_stack_and_no_more(obstacles):
    met = obstacles(shortages.room_for_a_bare_stack, range(8))
    assert met
    assert [words for words in met if "too little memory for a new thread" not in words] == []


@pytest.mark.slow
def test_a_low_cap_on_threads(other_users, obstacles):
    met = obstacles(shortages.threads, range(16), shortages.become_a_user_with_no_other_process)
    assert "thread" in met[0]
    assert [words for words in met if not ("thread" in words or "link" in words)] == []


@pytest.mark.parametrize("activity", ["signals"], indirect=True)
def test_a_full_shared_memory_folder(obstacles):
    hosts.require_namespaces()
    met = obstacles(shortages.shared_memory, [0, 4, 8, 40], shortages.have_own_shared_memory)
    assert met
    assert all("shared memory" in words and "No space left" in words for words in met)


@pytest.mark.parametrize("options", ["size=4k", "nr_inodes=1", "ro"])
@pytest.mark.parametrize("route", ["shm", "shm-registered", "tcp"])
def test_an_engine_needs_no_shared_memory_folder(new_child, route, options):
    hosts.require_namespaces()
    prefill = new_child(Node, route)
    prefill.run(shortages.have_own_shared_memory, options)
    pair = Pair(prefill.start(), new_child(Node, route).start())
    succeed(pair.send("key"), pair.receive("key"))
    assert pair.has_arrived()


def test_an_allocation_stops_when_others_take_the_memory_meanwhile(make_engine, transport, monkeypatch):
    engine, free = make_engine(transport=transport), iter([1 << 30, 1 << 30, 1 << 20])
    monkeypatch.setattr(room, "free_memory", lambda: room.Room(next(free), "left"))
    before = resident.holdings().segments
    with pytest.raises(Error, match=r"needs 256\.0 MiB, and only 65\.0 MiB of memory is left"):
        engine.allocate(Layout(1, 8, 128, "bfloat16", 256), 256)
    assert resident.holdings().segments <= before


@pytest.mark.not_under_sanitizers
def test_a_reader_with_no_room_to_map_its_sources_cache_is_sent_the_bytes(new_child):
    pair = Pair(new_child(Node, "shm").start(), new_child(Node, "shm").start())
    pair.assert_works()
    layout = Layout(layers=1, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=256)  # 1 MiB a block
    source, target = pair.prefill.source(32, layout), pair.decode.target(8, layout)
    mapped = pair.decode.holdings().segments
    pair.decode.run(shortages.suffer, shortages.address_space, 16)
    succeed(pair.send("key", cache=source), pair.receive("key", cache=target))
    assert pair.decode.holdings().segments <= mapped
    pair.decode.run(shortages.relieve)
    assert target.digest(RECEIVED) == source.digest(SENT)


def test_a_daemon_that_is_short_of_descriptors_leaves_no_draft(new_child):
    child, name = new_child(), f"fsmkv-test-{secrets.token_hex(6)}"
    child.run(shortages.suffer, shortages.descriptors, 1)
    with pytest.raises(Error, match="open"):
        child.run(Segment.claim, f"/{name}")
    assert list(Path("/dev/shm").glob(f"{name}*")) == []


@pytest.mark.long
def test_the_daemon_says_that_the_shared_memory_folder_is_full():
    hosts.require_namespaces()
    script = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$0" -m fsmkv daemon --host-memory'
    ran = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, sys.executable],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert ran.returncode in (1, 2)
    assert "shared memory" in ran.stderr or "/dev/shm" in ran.stderr, ran.stderr
    assert "Traceback" not in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ('ulimit -n 7 && exec "$0" -m fsmkv bench -w C -c memcpy-1', "Too many open files"),
        ('exec "$0" -m fsmkv diagram pull --json >/dev/full', "No space left on device"),
    ],
    ids=["descriptors", "disk"],
)
def test_a_command_names_a_shortage_wherever_it_strikes(script, cause):
    ran = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True, timeout=100)
    last_line = ran.stderr.splitlines()[-1]
    assert (ran.returncode, last_line.startswith("Error: "), cause in last_line) == (1, True, True), (
        ran.stderr
    )
    assert "Traceback" not in ran.stderr
