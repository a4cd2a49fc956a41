"""`fsmkv run` from the outside: real processes, its output and its exit status."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess

import pytest

from support.runs import (
    COMMAND,
    ENDLESS,
    TINY,
    is_running,
    ranks_of,
    read_proc,
    result_of,
    run,
    started,
    wait_until,
    with_startup_code,
    write_trace,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "manner"),
    [
        ("shm", ""),
        ("tcp", ""),
        ("tcp", "--push"),
        ("shm", "--layerwise --layer-seconds 0.0005"),
        ("tcp", "--chunk-tokens 100"),
        ("shm", "--push --layerwise --chunk-tokens 333 --layer-seconds 0.0001"),
        ("tcp", "--push --layerwise --chunk-tokens 333 --layer-seconds 0.0001"),
    ],
)
def test_a_small_pool_serves_every_byte_in_every_manner(transport, manner):
    result = result_of(
        *TINY, "--requests=80", "--pool-tokens=4096", "--transport", transport, *manner.split()
    )
    assert (result["requests"], result["token_bytes"], result["transport"]) == (80, 512, transport)
    assert result["hit_tokens"] > 0
    assert result["prompt_tokens"] > 5 * result["pool_tokens"]
    assert result["peak_in_flight"] >= 8
    assert result["bytes_per_second"] > 0
    assert result["latency_seconds"]["p50"] > 0
    assert list(result["latency_seconds"].values()) == sorted(result["latency_seconds"].values())


@pytest.mark.slow
def test_equal_hash_ids_are_hits_while_the_pool_holds_them(tmp_path):
    rows = (0, 1100, [1, 2, 3]), (0, 1100, [1, 2, 3]), (0, 600, [1, 4]), (0, 1280, []), (0, 600, [1, 4])
    trace = write_trace(tmp_path, *rows)
    assert result_of(trace, *TINY)["hit_tokens"] == 1100 + 512 + 600
    assert result_of(trace, *TINY, "--pool-tokens=1280")["hit_tokens"] == 1100 + 512


@pytest.mark.slow
def test_a_recorded_run_is_a_workload_with_the_same_lengths_and_hits(tmp_path):
    recorded = result_of(*TINY, "--requests=60", "--decode=tp=2", "--record", tmp_path)
    again = result_of(tmp_path, *TINY, "--record", tmp_path, "--speed=10")
    counts = "requests", "prompt_tokens", "hit_tokens"
    assert [again[name] for name in counts] == [recorded[name] for name in counts]
    assert recorded["hit_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "hit"), [(["--model=tiny"], 64), (["--model=gpt2", "--decode=cp=2"], 96)]
)
def test_hashes_finer_than_a_block_give_hits_of_whole_blocks(tmp_path, options, hit):
    rows = [
        {"chat_id": n, "timestamp": n, "input_length": 140, "hash_ids": [*range(7), n, n]} for n in (8, 9)
    ]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert result_of(path, *options)["hit_tokens"] == hit


@pytest.mark.slow
@pytest.mark.parametrize("manner", ["--push", "--layerwise"])
def test_each_of_several_receivers_gets_every_request(manner):
    result = result_of(*TINY, "--requests=30", "--decode=tp=2,receivers=2", manner)
    assert (result["replicas"], result["decode"]) == (2, {"tp": 2, "pp": 1, "receivers": 2})


def test_a_spreadsheets_table_is_served_as_far_as_asked(tmp_path):
    rows = "".join(f"25.03.2024 10:{minute:02}:00;{minute + 1};7\r\n" for minute in range(60))
    table = tmp_path / "saved.txt"
    table.write_bytes(f"March\r\n\r\ntimestamp;contexttokens;generatedtokens\r\n{rows}".encode("utf-16"))
    result = result_of(table, "--requests=10")
    assert (result["requests"], result["prompt_tokens"], result["bytes"]) == (10, 55, 55 * 128 * 1024)


@pytest.mark.slow
def test_paced_requests_are_not_sent_before_they_arrive(tmp_path):
    trace = write_trace(tmp_path, (0, 10, []), (30_000, 10, []))
    assert result_of(trace, *TINY, "--speed=100")["seconds"] >= 0.3


@pytest.mark.slow
def test_a_terminal_shows_the_result_and_a_files_name_as_plain_text(tmp_path):
    trace = write_trace(tmp_path, (0, 10, [])).rename(tmp_path / "[bold]\x1b[2J")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, trace], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
    assert rb"[bold]\x1b[2J" in screen
    assert b"\x1b[2J" not in screen
    assert b"1 ok, 0 failed" in screen
    assert b"every byte was right" in screen


def test_a_wrong_byte_gives_exit_status_1(tmp_path):
    environment = with_startup_code(
        tmp_path,
        "from fsmkv.workload.contents import Contents\n"
        "write = Contents.write\n"
        "Contents.write = lambda self, prompt, blocks, layers, tokens: (\n"
        "    write(self, prompt, blocks, layers, tokens[:-1] if prompt.tokens == 99 else tokens))\n",
    )
    trace = write_trace(tmp_path, (0, 10, []), (0, 99, []), (0, 10, []))
    done = run(trace, *TINY, "--json", env=environment)
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["failed"]) == (1, 2, 1)
    assert "1 of 3 requests failed" in done.stderr
    assert result["failures"][0].startswith("request 1: wrong bytes in layer 0, K head 0, token 98")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv", "absent.csv: No such file"),
        (".", "the folder '.' holds no trace"),
        ("trace.jsonl", "trace.jsonl: line 2: input_length is '\\x1b[2J'"),
        ("trace.jsonl --requests 1", "a pool of 119,209.3 TiB for the longest prompt"),
        ("--requests 0", "--requests"),
        ("--model huge", "'huge' is not one of tiny, gpt2, llama3-8b"),
        ("--transport pigeon", "'pigeon' is not one of auto, shm, tcp"),
        ("--prefill receivers=2", "receivers=N is for --decode"),
        ("--prefill 4", "'4' is not of the form tp=N"),
        ("--prefill tp=2,tp=2", "tp is given twice"),
        ("--decode tp=0", "makes 0 ranks"),
        ("--decode tp=3", "--decode tp=3,pp=1 does not fit: tp must divide the 8 KV heads of llama3-8b"),
        ("--prefill pp=5 --model tiny", "pp cannot exceed the 4 layers of tiny"),
        ("--side decode", "--listen on one and --peer on the other"),
        ("--side decode --peer localhost", "--peer must be an address"),
        ("--layer-seconds nan", "--layer-seconds"),
        ("--pool-tokens 5", "cannot hold the longest prompt"),
    ],
)
def test_unusable_input_gives_exit_status_2_and_the_cause(tmp_path, arguments, message):
    write_trace(tmp_path, (0, 10**12, []), (0, "\x1b[2J", []))
    done = run(*arguments.split(), "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


class BusyRun:
    """A run with minutes of work ahead of it, caught once bytes are moving."""

    def __init__(self, process):
        self.process = process
        self.ranks = {}
        self.segments = set()
        wait_until(self.is_serving)

    def is_serving(self):
        assert self.process.poll() is None, self.process.communicate()
        self.ranks = ranks_of(self.process)
        # Decode maps prefill's pool beside its own when the first transfer starts.
        self.segments = set(
            re.findall(r"(\d+) +/memfd:fsmkv-cache", read_proc(self.ranks.get("decode"), "maps"))
        )
        return len(self.segments) > 1

    def finish(self):
        stdout, stderr = self.process.communicate()
        wait_until(lambda: not any(map(is_running, self.ranks.values())))
        assert "Traceback" not in stderr
        return self.process.returncode, stdout, stderr


@pytest.fixture
def busy_run():
    with started(*ENDLESS) as process:
        yield BusyRun(process)


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_process_or_segment_behind(busy_run, signal_number, status):
    os.killpg(busy_run.process.pid, signal_number)
    assert busy_run.finish()[:2] == (status, "")


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_ranks_death_ends_the_run_and_says_so(busy_run, role):
    os.kill(busy_run.ranks[role], signal.SIGKILL)
    status, stdout, stderr = busy_run.finish()
    result = json.loads(stdout)
    assert (status, result["ok"] + result["failed"]) == (1, 20_000)
    assert result["error"].startswith(f"the {role} process (pid {busy_run.ranks[role]}) died of signal 9")
    assert result["error"] in stderr
