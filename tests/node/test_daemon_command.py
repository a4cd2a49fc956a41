"""`fsmkv daemon`: its start, its end, its restart, its status and its trace."""

import json
import os
import re
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fsmkv.cli.main import app
from fsmkv.node.daemon import Daemon
from fsmkv.trace import replay
from support import daemons
from support.contents import PATIENCE, eventually
from support.daemons import HELD, WELL_PAST_THE_TIMEOUT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(bare):
    """Runs a form of the command that ends by itself."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield lambda *words, name=bare.name: CliRunner().invoke(
        app, ["daemon", *words], env={"VLLM_VNPU_SHM_NAME": name}
    )
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_with_no_options_it_serves_host_memory_until_sigterm(bare, command):
    environment = os.environ | {"VLLM_VNPU_SHM_NAME": bare.name, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([sys.executable, "-m", "fsmkv", "daemon"], env=environment, stdout=-1) as daemon:
        try:
            assert daemon.stdout.readline().startswith(f"{bare.name}: daemon {daemon.pid}".encode())
            bare.map()
            pool = bare.worker().pool()
            assert (bare.path.stat().st_size, bare.path.stat().st_mode & 0o777) == (8192, 0o600)
            assert struct.unpack_from("32Q", bare.memory) == (pool.memory.nbytes, pool.handle, *[0] * 30)
            second = command()
            assert (second.exit_code, second.stderr) == (
                2,
                f"Error: another daemon already serves {bare.name}\n",
            )
            assert bare.plain().do("register") == 1
        finally:
            daemon.terminate()
    assert (daemon.returncode, bare.files()) == (0, [])


def test_the_segment_appears_only_once_its_pool_is_published(bare, command):
    stop_at_the_pool = "import os, signal; from fsmkv.node import pools; publish = pools._publish\n"
    stop_at_the_pool += (
        "pools._publish = lambda *a, **k: (signal.raise_signal(signal.SIGSTOP), publish(*a, **k))"
    )
    first = bare.child()
    first.run(exec, stop_at_the_pool, {})
    first.begin(daemons.serve, bare.name, ["--host-memory", "--pool-size", "8KiB"])
    eventually(lambda: ") T " in Path(f"/proc/{first.pid}/stat").read_text())
    assert not bare.path.exists()
    assert "another daemon already serves" in command().stderr
    first.kill()
    node = bare.start("--pool-size", "8KiB")
    assert (node.word(0), node.stop(), node.files()) == (8192, None, [])


@pytest.mark.parametrize(
    ("words", "name", "complaint"),
    [
        ([], "no-slash", "VLLM_VNPU_SHM_NAME must begin with a slash"),
        (["--name", "/a/b"], None, "a slash and then a printable file name"),
        (["--name", "/" + "a" * 300], None, "the limit is 240"),
        (["--pool-size", "0"], None, "above 0"),
        (["--pool-size", "lots"], None, "not 'lots'"),
        (["--host-memory", "--pool-size", "900TiB"], None, "does not fit"),
        (["--patience", "nan"], None, "--patience must be at least 0.02"),
        (["--evict-after", "0"], None, "--evict-after must be at least 0.02"),
        (["--host-memory", "--record", "/dev/null/trace"], None, "cannot be written"),
    ],
)
def test_unusable_input_is_named_and_leaves_nothing(bare, command, words, name, complaint):
    result = command(*words, name=name or bare.name)
    assert (result.exit_code, complaint in result.stderr, bare.files()) == (2, True, [])


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [(b"x" * 9000, "something else's"), (bytes(4288) + b"fsmkv\0\2\0".ljust(3904, b"\0"), "is of version 2")],
    ids=["too large", "newer"],
)
def test_a_segment_that_is_not_for_it_is_left_alone(bare, command, contents, complaint):
    bare.path.write_bytes(contents)
    result = command()
    assert (result.exit_code, complaint in result.stderr, bare.path.read_bytes()) == (2, True, contents)


def test_a_restarted_daemon_keeps_the_living_and_clears_the_dead(node):
    ours, dead_ours, plain, dead_plain, asking = (
        node.remote(),
        node.remote(),
        *(node.plain() for _ in range(3)),
    )
    plain.do("register", "lock")
    dead_plain.do("register")
    dead_plain.do("lock", number=1)
    handle = node.word(8)
    node.daemon.kill()
    dead_ours.kill()
    dead_plain.kill()
    plain.pause()
    asking.do("claim", "fill", "submit")
    node.start("--patience", "0.3")
    eventually(
        lambda: set(node.slots.values()) == {ours.pid, plain.pid, asking.pid} and node.word(264) < HELD
    )
    time.sleep(WELL_PAST_THE_TIMEOUT)
    assert (node.lock, node.word(8), len(node.files())) == (HELD | plain.pid, handle, 2)
    plain.kill()
    assert ours.run(daemons.lock) == (0,)
    assert (node.stop(), node.files()) == (None, [])


def test_it_takes_over_another_daemons_leavings(bare):
    younger_than_the_heartbeat = bare.child().pid
    stale = bytearray(b"\xee" * 8192)
    for slot in range(60):
        struct.pack_into("Qi", stale, 448 + 64 * slot, 1, younger_than_the_heartbeat if slot % 2 else 2**30)
    bare.path.write_bytes(stale)
    node = bare.start("--pool-size", "8KiB", "--patience", "0.3")
    assert (node.plain().do("register"), node.worker().slot, node.word(16)) == (0, 1, 0)
    eventually(lambda: all(node.word(256 + 8 * device) < HELD for device in range(16)))


def test_it_does_not_clean_up_after_its_successor(node):
    first = node.daemon
    node.path.unlink()
    node.start()
    os.kill(first.pid, signal.SIGTERM)
    first.result()
    assert node.worker().pool().nbytes == node.word(0)


def test_a_log_that_nobody_reads_does_not_stop_it(bare):
    full_pipe = "import os, fcntl; r, w = os.pipe()\n"
    full_pipe += "os.write(w, bytes(fcntl.fcntl(w, fcntl.F_GETPIPE_SZ))); os.dup2(w, 2)"
    node = bare.start("--pool-size", "8KiB", "--patience", "0.02", prelude=full_pipe)
    node.memory[384] = 1
    eventually(lambda: node.mailbox == 0)


def test_status_shows_workers_holders_and_ages(node, command):
    holder, waiter = node.plain(), node.remote()
    holder.do("register", "lock")
    holder.pause()
    waiter.begin(daemons.lock)

    def settled():
        shown = json.loads(command("status", "--json").stdout)
        return shown["devices"][0]["waiting"] and shown["devices"][0]["held_seconds"] > 0.1 and shown

    shown = eventually(settled)
    assert (shown["daemon"]["pid"], shown["free_slots"], shown["mailbox"]) == (node.daemon.pid, 58, "idle")
    assert (shown["devices"][0]["holder"], shown["devices"][0]["waiting"]) == (holder.pid, [0])
    assert [(each["tgid"], each["plain"]) for each in shown["workers"]] == [
        (waiter.pid, False),
        (holder.pid, True),
    ]
    assert (
        0.02 < shown["workers"][1]["heartbeat_age_seconds"] <= shown["workers"][1]["age_seconds"] < PATIENCE
    )
    text = command("--name", node.name, "status", name="/elsewhere")
    assert text.exit_code == 0
    assert re.search(
        rf"held by {holder.pid} for .*; slots waiting: 0\n(.*\n)+ +1 +{holder.pid} +plain +0 +suspect",
        text.stdout,
    )


def test_status_says_when_there_is_no_daemon(node, command):
    node.daemon.kill()
    for name in node.name, node.name + "-absent":
        result = command("status", name=name)
        assert (result.exit_code, "no fsmkv daemon is running" in result.stdout) == (1, True)
        assert json.loads(command("status", "--json", name=name).stdout)["daemon"]["running"] is False


def test_the_traces_of_a_daemon_and_a_worker_replay(bare, tmp_path):
    node = bare.start("--pool-size", "8KiB", "--record", tmp_path / "daemon.jsonl")
    plain, worker = node.plain(), node.worker(record=tmp_path / "worker.jsonl", record_limit=64 << 10)
    plain.do("register", "lock")
    plain.kill()
    for _ in range(300):  # enough to rotate the worker's, so that it replays from a snapshot
        with worker.lock():
            pass
    worker.close()
    node.stop()
    result = replay(tmp_path, key=str(plain.pid))
    assert (result.ok, sorted(process.kind for process in result.processes)) == (True, ["daemon", "worker"])
    assert [story.states[0].state for story in result.stories] == ["ALIVE"]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert CliRunner().invoke(app, ["replay", str(tmp_path), "--key", "mailbox"]).exit_code == 0
    trace = tmp_path / "daemon.jsonl"
    trace.write_text(trace.read_text().replace('"Assign","slot":1', '"Assign","slot":0'))
    assert replay(trace).divergence


def test_the_trace_of_a_daemon_that_stops_on_a_bug_says_so(bare, tmp_path):
    daemon = Daemon(bare.name, pool_size=8192, host=True, record=tmp_path / "daemon.jsonl")
    with pytest.raises(ZeroDivisionError):
        daemon.serve(lambda: 1 / 0)
    (process,) = replay(tmp_path).processes
    assert process.ending == "the daemon stopped on ZeroDivisionError('division by zero')"


def test_sixty_workers_come_and_go_under_kills_and_pauses():
    command = [sys.executable, "-m", "support.churn", "--kills", "30"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout[:17]) == (0, "Never two holders"), result.stderr


def test_the_example_restores_only_when_it_must():
    result = subprocess.run(
        [sys.executable, ROOT / "examples/taking_turns.py"], capture_output=True, text=True, check=False
    )
    (printed,) = re.findall(r"taking_turns.py\n(.*?)```", (ROOT / "docs/node.md").read_text(), re.S)
    assert (result.stdout, result.stderr) == (printed, "")
