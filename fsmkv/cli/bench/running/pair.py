"""The two processes of one trial, as the benchmark sees them."""

import contextlib
import os
import signal
import subprocess
import tempfile
from multiprocessing import Pipe
from typing import Generic, cast

from fsmkv.cli import children
from fsmkv.cli.bench.contenders import mpiexec
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.running import isolation
from fsmkv.cli.bench.trials.trial import Sample, Trial

_TURN_SECONDS = 120.0  # Longer than the engine's own timeout, whose outcome says more.
_EXIT_SECONDS = 10.0


class Pair(Generic[Sample]):
    """Runs a trial a turn at a time, in a process group of its own that `close` always ends."""

    def __init__(self, trial: Trial[Sample]) -> None:
        self.trial = trial
        contender = trial.contender
        launcher = isolation.launcher() if contender.isolated else ()

        # A peer's threads may spin while it is idle, on a core that the contender being timed needs.
        self._pause_between_turns = contender.package is not None
        self._mid_turn = False
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._connection, theirs = Pipe()
        self._connection.send(trial)
        inherited = [theirs]
        if contender.medium == "mpi":
            launcher = mpiexec()
            inherited += Pipe()  # Two ranks cannot make one between them, as a process that forks can.
        with contextlib.ExitStack() as given_away:
            descriptors = [given_away.enter_context(end).fileno() for end in inherited]
            self._process = subprocess.Popen(
                [*launcher, *children.python(f"{__package__}.worker"), *map(str, descriptors)],
                pass_fds=descriptors,
                # NumPy would start a thread for each core, and the worker is about to fork.
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **contender.environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                process_group=0,
            )

    def take_turn(self) -> Sample:
        """Return the turn's sample, or raise `TrialError` or `UnavailableError`."""
        self._mid_turn = True
        self._signal(signal.SIGCONT)
        try:
            self._connection.send(True)
            if not self._connection.poll(_TURN_SECONDS):
                raise TrialError(f"a turn took over {_TURN_SECONDS:.0f} s{self._last_words()}")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise TrialError(f"the decode process died{self._last_words()}") from None
        if isinstance(answer, Exception):
            raise answer
        if self._pause_between_turns:
            self._signal(signal.SIGSTOP)
        self._mid_turn = False
        return cast(Sample, answer)

    def close(self) -> None:
        """Give both processes time to tidy up, then kill whatever is left."""
        if self._connection.closed:
            return
        try:
            if self._mid_turn:
                self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
            with contextlib.suppress(ConnectionError):
                self._connection.send(False)
            # Both processes hold the other end, so it closes when the last of them has gone.
            with contextlib.suppress(EOFError, ConnectionError):
                while self._connection.poll(_EXIT_SECONDS):
                    self._connection.recv_bytes()
        finally:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._output.close()

    def _signal(self, number: signal.Signals) -> None:
        # The group's id cannot pass to a stranger, because its leader is reaped only after the last signal.
        os.killpg(self._process.pid, number)

    def _last_words(self) -> str:
        self._output.seek(0)
        lines = self._output.read().strip().splitlines()
        return f"; its last output was: {lines[-1]}" if lines else ""
