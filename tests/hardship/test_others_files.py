"""Traces and shared memory that belong to another user."""

import os

import pytest

from fsmkv import Engine, Error
from fsmkv.node import Worker
from fsmkv.node.segment import Segment
from fsmkv.node.signals import LayerQueue
from fsmkv.trace import NotATraceError, replay
from support import shortages

ANOTHER = 65533

pytestmark = pytest.mark.usefixtures("other_users")


def replay_here():
    result = replay(".")
    return [process.name for process in result.processes], result.notes


def test_a_trace_is_closed_to_others_and_stops_no_replay_of_theirs(new_child, tmp_path):
    tmp_path.chmod(0o755)
    child = new_child()
    child.run(os.chdir, tmp_path)
    child.run(shortages.become, ANOTHER)
    Engine(record=tmp_path / "roots.jsonl").close()
    with pytest.raises(NotATraceError, match=r"holds no trace\. roots\.jsonl .* Permission denied"):
        child.run(replay_here)
    Engine(record=tmp_path / "own.jsonl").close()
    os.chown(tmp_path / "own.jsonl", ANOTHER, ANOTHER)
    note = "roots.jsonl was left out, as it cannot be read: Permission denied."
    assert child.run(replay_here) == (["own"], [note])


def test_a_daemon_does_not_serve_from_a_segment_that_another_user_made(daemon):
    daemon.daemon.kill()
    os.chown(daemon.path, ANOTHER, ANOTHER)
    with pytest.raises(Error, match=f"belongs to user {ANOTHER}"):
        Segment.claim(daemon.name)


@pytest.mark.parametrize("which", [0, 1], ids=["segment", "pool"])
def test_a_worker_keeps_its_cache_out_of_another_users_memory(daemon, which):
    os.chown(daemon.files()[which], ANOTHER, ANOTHER)
    with Worker(name=daemon.name) as worker, pytest.raises(Error, match=f"belongs to user {ANOTHER}"):
        worker.pool()


def test_a_queue_that_another_user_made_is_refused_whoever_it_was_given_to(new_child, tmp_path):
    sysv_ipc = pytest.importorskip("sysv_ipc", reason="the queue needs the sysv extra")
    queue, child = LayerQueue(path=tmp_path), new_child()
    child.run(exec, "import sysv_ipc")
    child.run(shortages.become, ANOTHER)
    child.run(exec, f"import sysv_ipc; sysv_ipc.MessageQueue({queue.key}, sysv_ipc.IPC_CREX).uid = 0")
    try:
        with pytest.raises(Error, match=f"belongs to user {ANOTHER}"):
            queue.producer()
    finally:
        sysv_ipc.MessageQueue(queue.key).remove()
