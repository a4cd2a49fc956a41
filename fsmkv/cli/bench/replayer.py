"""Replays a folder for the benchmark, in a process whose peak memory is the replay's alone."""

import re
import sys
import time
from pathlib import Path

import msgspec

from fsmkv.trace import replay


class Replayed(msgspec.Struct, frozen=True):
    seconds: float
    events: int
    paired: int
    idle_memory_bytes: int
    peak_memory_bytes: int


def main(folder: str) -> None:
    idle, started = _peak_memory(), time.perf_counter()
    result = replay(folder)
    seconds = time.perf_counter() - started
    if not result.ok:
        sys.exit(str(result.divergence or result.breaches[0]))
    events = sum(process.events for process in result.processes)
    sys.stdout.buffer.write(
        msgspec.json.encode(Replayed(seconds, events, result.paired, idle, _peak_memory()))
    )


def _peak_memory() -> int:
    # `getrusage` would count the process from which this one was forked.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


if __name__ == "__main__":
    main(sys.argv[1])
