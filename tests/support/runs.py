"""`fsmkv run` as a user meets it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from fsmkv.cli.run.models import PRESETS

COMMAND = [sys.executable, "-m", "fsmkv", "run"]
TINY = ["--model", "tiny"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
# Minutes of work, most of it waiting.
ENDLESS = [*TINY, "--requests=20000", "--pool-tokens=8192", "--layerwise", "--layer-seconds=0.1", "--json"]


def run(*arguments, under=(), **options):
    return subprocess.run([*under, *COMMAND, *map(str, arguments)], **PIPES, **options)


@contextlib.contextmanager
def started(*arguments, under=(), **options):
    command = [*under, *COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, start_new_session=True, **PIPES, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    stdout, stderr = process.communicate()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def result_of(*arguments, **options):
    return success(run(*arguments, "--json", **options))


def success(done):
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    result = json.loads(done.stdout)
    assert (result["ok"], result["failed"]) == (result["requests"], 0)
    moved = result["prompt_tokens"] - result["hit_tokens"]
    of_tokens = moved * result["token_bytes"] * result["replicas"]
    assert (
        result["bytes"] > of_tokens if PRESETS[result["model"]].state_bytes else result["bytes"] == of_tokens
    )
    return result


def write_trace(folder, *rows):
    names = "timestamp", "input_length", "hash_ids"
    path = folder / "trace.jsonl"
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    return path


def with_startup_code(folder, code):
    """An environment in which every Python process runs this first."""
    (folder / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_proc(pid, name):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text()
    return ""


def is_running(pid):
    return re.search(r"State:\s+[^ZX\s]", read_proc(pid, "status")) is not None


def children_of(parent):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if f"PPid:\t{parent}\n" in read_proc(pid, "status")]


def ranks_of(process):
    """The pid of each of its ranks, by the name that `ps` shows."""
    found = {
        pid: re.search(r"run\.rank\0([^\0]+)", read_proc(pid, "cmdline")) for pid in children_of(process.pid)
    }
    return {match[1]: pid for pid, match in found.items() if match}


def await_serving(process, trace):
    """Until the rank that records to `trace` has been given a request."""

    def is_serving():
        assert process.poll() is None, process.communicate()
        return trace.exists() and b"request-0" in trace.read_bytes()

    wait_until(is_serving)
