"""Replays a folder for the benchmark, in a process whose peak memory is the replay's alone."""

import re
import sys
import time
from pathlib import Path

import msgspec

from fsmkv.trace import Replay, replay


class Replayed(msgspec.Struct, frozen=True):
    seconds: float
    alone_seconds: float  # For the slowest trace by itself.
    events: int
    paired: int
    idle_memory_bytes: int
    peak_memory_bytes: int


def main(folder: str) -> None:
    idle = _peak_memory()
    seconds, result = _timed(Path(folder))
    alone = max(_timed(trace)[0] for trace in Path(folder).glob("*.jsonl"))
    events = sum(process.events for process in result.processes)
    replayed = Replayed(seconds, alone, events, result.paired, idle, _peak_memory())
    sys.stdout.buffer.write(msgspec.json.encode(replayed))


def _timed(path: Path) -> tuple[float, Replay]:
    started = time.perf_counter()
    result = replay(path)
    if not result.ok:
        sys.exit(str(result.divergence or result.breaches[0]))
    return time.perf_counter() - started, result


def _peak_memory() -> int:
    # `getrusage` would count the process from which this one was forked.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


if __name__ == "__main__":
    main(sys.argv[1])
