"""Every life of every rank leaves a trace, and each must replay."""

import contextlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fsmkv.cli.run import recording
from fsmkv.cli.run.plan import Options, PlanError
from fsmkv.cli.run.sides import Place, Role
from fsmkv.cli.workload import Request
from fsmkv.trace import NotATraceError, replay
from fsmkv.trace.format import closed
from fsmkv.trace.record import MAX_TRACE_BYTES, MIN_TRACE_BYTES, older_files

LINE_BYTES_A_TRANSFER = 2 << 10
LINE_BYTES_A_PIECE = 1 << 10
FLIGHTS_IN_A_TAIL = 20
"""Up to four may follow a round's process fault, and beside a large snapshot of remembered failures a trace
is sure to keep events for only a fifth of its limit."""


class Traces:
    """In the user's folder they are whole, and stay. In a temporary one, they are tails, which soon go."""

    def __init__(self, options: Options, requests: Sequence[Request], folder: Path | None) -> None:
        self.events = 0
        """How many have been replayed."""
        self.are_whole = folder is not None
        self._places = options.places(*Role)
        self._deaths: Counter[Place] = Counter()
        self._of_the_killed: list[Path] = []
        self._is_evidence = False
        self.limit = MAX_TRACE_BYTES if folder else _tail_bytes(options, requests)
        try:
            self.folder = folder or Path(tempfile.mkdtemp(prefix="fsmkv-traces-"))
        except OSError as problem:
            raise PlanError(f"--faults needs a folder for traces: {problem}. Name one by --record") from None

    def set_aside(self, place: Place) -> None:
        """That of a rank that was killed, as its successor will take the name."""
        self._deaths[place] += 1
        old = recording.trace_path(self.folder, place)
        new = recording.killed_path(old, self._deaths[place])
        for path in old, *older_files(old):
            with contextlib.suppress(FileNotFoundError):
                path.rename(path.with_name(path.name.replace(old.name, new.name)))
        self._of_the_killed.append(new)

    def find_fault(self, *, closed_by_now: bool) -> str | None:
        """Replay the living ranks' traces, with those of the ranks killed since the last time."""
        living = [recording.trace_path(self.folder, place) for place in self._places]
        try:
            result = replay([*living, *self._of_the_killed])
        except NotATraceError as problem:
            return str(problem)
        self.events += sum(process.events for process in result.processes)
        if fault := result.divergence or next(iter(result.breaches), None):
            return str(fault)
        for number, process in enumerate(result.processes):
            expected = closed(process.kind) if closed_by_now and number < len(living) else None
            if process.ending != expected:
                return f"the trace of {process.name} ends badly: {process.ending or 'it was never closed'}"
        return None

    def forget_the_killed(self) -> None:
        while self._of_the_killed:
            newest = self._of_the_killed.pop()
            for path in newest, *older_files(newest):
                path.unlink(missing_ok=True)

    def keep(self) -> None:
        self._is_evidence = True

    def close(self) -> None:
        if not (self.are_whole or self._is_evidence):
            shutil.rmtree(self.folder, ignore_errors=True)


def _tail_bytes(options: Options, requests: Sequence[Request]) -> int:
    """Enough that a round's process fault is still in every trace when the round ends."""
    tokens = sum(request.tokens for request in requests) / len(requests)
    chunks = 1 + tokens / options.chunk_tokens if options.chunk_tokens else 1
    pieces = chunks * (options.layout.layers if options.layerwise else 1)
    peers = max(options.side(role).ranks for role in Role)
    a_request = peers * (LINE_BYTES_A_TRANSFER + pieces * LINE_BYTES_A_PIECE)
    return min(MIN_TRACE_BYTES + round(FLIGHTS_IN_A_TAIL * options.in_flight * a_request), MAX_TRACE_BYTES)
