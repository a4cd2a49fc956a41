"""Every life of every rank leaves a trace, and each must replay."""

import contextlib
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from fsmkv.cli.run import recording
from fsmkv.cli.run.plan import Options, PlanError
from fsmkv.cli.run.sides import Place, Role
from fsmkv.trace import NotATraceError, replay
from fsmkv.trace.format import closed
from fsmkv.trace.recorder import MAX_TRACE_BYTES
from fsmkv.trace.writer import earlier_part

TAIL_BYTES_A_TRANSFER = 24 << 10
"""For each request in flight and each peer: enough that a round's process fault stays in the trace."""


class Traces:
    """In the user's folder they are whole, and stay. In a temporary one, they are tails, which soon go."""

    def __init__(self, options: Options, folder: Path | None) -> None:
        self.events = 0
        """How many have been replayed."""
        self.are_whole = folder is not None
        self._places = options.places(*Role)
        self._deaths: Counter[Place] = Counter()
        self._of_the_killed: list[Path] = []
        self._is_evidence = False
        peers = len(self._places) - 1
        self.limit = MAX_TRACE_BYTES if folder else TAIL_BYTES_A_TRANSFER * max(options.in_flight, 4) * peers
        try:
            self.folder = folder or Path(tempfile.mkdtemp(prefix="fsmkv-traces-"))
        except OSError as problem:
            raise PlanError(f"--faults needs a folder for traces: {problem}. Name one by --record") from None

    def set_aside(self, place: Place) -> None:
        """That of a rank that was killed, as its successor will take the name."""
        self._deaths[place] += 1
        old = recording.trace_path(self.folder, place)
        new = recording.killed_path(old, self._deaths[place])
        for source, target in (old, new), (earlier_part(old), earlier_part(new)):
            with contextlib.suppress(FileNotFoundError):
                os.rename(source, target)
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
            path = self._of_the_killed.pop()
            path.unlink(missing_ok=True)
            earlier_part(path).unlink(missing_ok=True)

    def keep(self) -> None:
        self._is_evidence = True

    def close(self) -> None:
        if not (self.are_whole or self._is_evidence):
            shutil.rmtree(self.folder, ignore_errors=True)
