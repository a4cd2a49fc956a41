"""Whether a trace of small transfers at full load replays faster than it was recorded."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import NamedTuple

import attrs
import msgspec
import numpy as np

import fsmkv
from fsmkv.cli import children
from fsmkv.cli.bench import pools
from fsmkv.cli.bench.contenders import Contender
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.reporting import figures
from fsmkv.cli.bench.trials import replayer
from fsmkv.cli.bench.workloads import KIB, Transfer, Workload

GOAL = 1.0
_BLOCK_BYTES = 4 * KIB


class Turn(NamedTuple):
    recording_seconds: float
    trace_bytes: int
    replayed: replayer.Replayed


@attrs.frozen
class ReplayTrial:
    """Each turn has engines and traces of its own. A transfer is one block."""

    contender: Contender
    transfers: int = 20_000
    in_flight: int = 256

    @property
    def pool_bytes(self) -> int:
        return 2 * self.transfers * _BLOCK_BYTES

    def prefill(self, decode: Connection) -> None:
        while True:
            self._serve(decode, *decode.recv())
            decode.send("closed")

    def decode(self, prefill: Connection) -> Generator[Turn, None, None]:
        yield self._take_turn(prefill, min(self.in_flight, self.transfers))  # enough to warm up
        while True:
            yield self._take_turn(prefill, self.transfers)

    def summarise(self, samples: list[Turn]) -> figures.Replaying:
        ratio = median(turn.replayed.alone_seconds / turn.recording_seconds for turn in samples)
        return figures.Replaying(
            contender=self.contender.name,
            transfers=self.transfers,
            in_flight=self.in_flight,
            events=max(turn.replayed.events for turn in samples),
            trace_bytes=max(turn.trace_bytes for turn in samples),
            recording_seconds=median(turn.recording_seconds for turn in samples),
            replay_seconds=median(turn.replayed.alone_seconds for turn in samples),
            joined_seconds=median(turn.replayed.seconds for turn in samples),
            idle_memory_bytes=max(turn.replayed.idle_memory_bytes for turn in samples),
            peak_memory_bytes=max(turn.replayed.peak_memory_bytes for turn in samples),
            ratio=ratio,
            goal=GOAL,
            met=ratio < GOAL,
        )

    def _serve(self, decode: Connection, folder: Path, count: int) -> None:
        with fsmkv.Engine(transport=self.contender.medium, record=folder / "prefill.jsonl") as source:
            cache = engine.allocate(source, self._shape)
            pools.fill(engine.pool_of(cache))
            decode.send(source.address)
            decode.recv()
            self._keep_busy(source, count, lambda block: source.offer(f"r-{block}", cache, [block]))
            decode.recv()

    def _take_turn(self, prefill: Connection, count: int) -> Turn:
        with tempfile.TemporaryDirectory(prefix="fsmkv-bench-") as name:
            folder = Path(name)
            prefill.send((folder, count))
            seconds = self._pull_all(prefill, folder, count)
            prefill.send("pulled")
            prefill.recv()
            size = sum(path.stat().st_size for path in folder.iterdir())
            return Turn(seconds, size, _replay(folder, count))

    def _pull_all(self, prefill: Connection, folder: Path, count: int) -> float:
        with fsmkv.Engine(transport=self.contender.medium, record=folder / "decode.jsonl") as puller:
            cache = engine.allocate(puller, self._shape)
            pools.wipe(engine.pool_of(cache))
            source = prefill.recv()
            engine.require_success([puller.link([source]).wait()])
            puller.poll()
            prefill.send("linked")
            started = time.perf_counter()
            self._keep_busy(puller, count, lambda block: puller.pull(source, f"r-{block}", cache, [block]))
            seconds = time.perf_counter() - started
            pools.check_and_wipe(engine.pool_of(cache), Transfer("r", np.arange(count), np.arange(count)))
            return seconds

    def _keep_busy(self, side: fsmkv.Engine, count: int, start: Callable[[int], object]) -> None:
        engine.keep_busy(side, count, self.in_flight, start)
        engine.require_recording(side)

    @property
    def _shape(self) -> Workload:
        size = self.transfers * _BLOCK_BYTES
        return Workload(name="replay", layers=1, blocks=1, piece_bytes=_BLOCK_BYTES, pool_bytes=size)


def _replay(folder: Path, count: int) -> replayer.Replayed:
    done = subprocess.run([*children.python(replayer.__name__), folder], capture_output=True, text=True)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise TrialError(f"the replay failed: {last_words}")
    replayed = msgspec.json.decode(done.stdout, type=replayer.Replayed)
    if replayed.paired != count:
        raise TrialError(f"the replay found both sides of {replayed.paired} transfers, not {count}")
    return replayed
