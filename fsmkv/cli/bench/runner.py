"""A run on the host: from the names on the command line to trials, their processes, and the report."""

import contextlib
import ctypes
import os
import platform
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import metadata
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar, cast, get_args

import attrs
import numpy as np
from msgspec import Struct

from fsmkv.cli import children, output
from fsmkv.cli.bench import scheduler
from fsmkv.cli.bench.contenders import (
    CONTENDERS,
    FSMKV_RECORDED,
    FSMKV_SHM,
    FSMKV_TCP,
    CacheContender,
    Medium,
    UnavailableError,
    family_of,
    start_mpi,
)
from fsmkv.cli.bench.scale import ScaleTrial, Scaling
from fsmkv.cli.bench.trials import (
    Daemon,
    DaemonTrial,
    Layerwise,
    LayerwiseTrial,
    Replaying,
    ReplayTrial,
    Sample,
    Speed,
    SpeedTrial,
    Spread,
    Trial,
    median_and_spread,
)
from fsmkv.cli.bench.workloads import DEALT, MIB, SWEEP, A, B, C, D, TrialError, Workload
from fsmkv.errors import Error
from fsmkv.transports import room

_Figures = TypeVar("_Figures")

_ROUND_SECONDS = 120.0  # Longer than the engine's own timeout, whose outcome says more.
_EXIT_SECONDS = 10.0
_PAIR_BYTES = 384 * MIB  # What two interpreters and a library take beyond the pools.
_PR_SET_PDEATHSIG = 1


@attrs.frozen
class Measurement:
    """What the name of a workload stands for: a trial for each contender that can run it."""

    trials: Sequence[Trial[Any]]
    rounds: int = 5


@attrs.frozen
class Suite:
    """All that a run can measure."""

    measurements: Mapping[str, Measurement]
    elsewhere: str = ""  # Added to the error for a name that it lacks.

    def plan(
        self, workloads: Sequence[str], contenders: Sequence[str], rounds: int | None = None
    ) -> "list[Comparison]":
        """One comparison for each workload and medium. Naming none of a kind chooses them all."""
        workload_choices = {name: [name] for name in self.measurements} | {"sweep": list(SWEEP)}
        chosen_workloads = choose("workload", workloads, workload_choices, self.elsewhere)
        chosen_contenders = choose("contender", contenders, self._contender_choices(), self.elsewhere)

        comparisons = []
        for name in chosen_workloads:
            measurement = self.measurements[name]
            chosen = [trial for trial in measurement.trials if trial.contender.name in chosen_contenders]
            if workloads and not chosen:
                needed = " or ".join(trial.contender.name for trial in measurement.trials)
                raise Error(f"workload {name} needs {needed} among the contenders")
            for medium in get_args(Medium):
                if trials := [trial for trial in chosen if trial.contender.medium == medium]:
                    comparisons.append(Comparison(name, trials, rounds or measurement.rounds))
        return comparisons

    def _contender_choices(self) -> dict[str, list[str]]:
        names = (trial.contender.name for each in self.measurements.values() for trial in each.trials)
        choices: dict[str, list[str]] = {}
        for name in dict.fromkeys(names):
            choices.setdefault(family_of(name), []).append(name)
            choices[name] = [name]
        return choices


def speed_trials(workload: Workload, contenders: Iterable[CacheContender]) -> list[Trial[Any]]:
    return [SpeedTrial(contender, workload) for contender in contenders]


def _on_built_in(trial: Callable[[CacheContender], Trial[Any]], rounds: int = 5) -> Measurement:
    return Measurement([trial(FSMKV_SHM), trial(FSMKV_TCP)], rounds)


# Those that need no library, and record nothing.
_PLAIN = [each for each in CONTENDERS if each.package is None and each is not FSMKV_RECORDED]
SUITE = Suite(
    {
        **{each.name: Measurement(speed_trials(each, CONTENDERS)) for each in (A, B, C, D)},
        **{each.name: Measurement(speed_trials(each, _PLAIN)) for each in (DEALT, *SWEEP.values())},
        "calls": Measurement([scheduler.CallsTrial(FSMKV_SHM)]),
        "flight": _on_built_in(scheduler.FlightTrial),
        "server": _on_built_in(scheduler.ServerTrial, rounds=11),
        "gil": _on_built_in(scheduler.GilTrial),
        "tail": _on_built_in(scheduler.TailTrial),
        "scale": _on_built_in(ScaleTrial.of_time, rounds=3),
        "memory": _on_built_in(ScaleTrial.of_memory, rounds=1),
        "idle": _on_built_in(scheduler.IdleTrial, rounds=3),
        "import": Measurement([scheduler.ImportTrial(FSMKV_SHM)]),
        "layerwise": _on_built_in(LayerwiseTrial),
        "replay": Measurement([ReplayTrial(FSMKV_RECORDED)], rounds=1),
        "daemon": Measurement([DaemonTrial(FSMKV_SHM)]),
    },
    elsewhere=". To measure other libraries, or the workload delay, run `make bench` in a checkout of fsmkv",
)


def choose(kind: str, lists: Iterable[str], choices: Mapping[str, list[str]], advice: str = "") -> list[str]:
    """What the words of comma-separated lists stand for, in any letter case, and each once."""
    meanings = {word.casefold(): names for word, names in choices.items()}
    words = [word.strip() for listed in lists for word in listed.split(",")] or list(choices)
    for word in words:
        if word.casefold() not in meanings:
            raise Error(f"there is no {kind} {word!r}; choose from {', '.join(choices)}{advice}")
    return list(dict.fromkeys(name for word in words for name in meanings[word.casefold()]))


class Ratio(Struct, frozen=True, kw_only=True):
    """How many times as fast as another contender fsmkv was: the median of the rounds' ratios."""

    workload: str
    contender: str
    against: str
    ratio: float
    spread: Spread


class Absence(Struct, frozen=True, kw_only=True):
    """Why a contender has no figures for a workload."""

    workload: str
    contender: str
    reason: str


class Machine(Struct, frozen=True, kw_only=True):
    processor: str
    cores: int
    kernel: str
    python: str


class Report(Struct, frozen=True, kw_only=True):
    ok: bool  # Every transfer succeeded and every byte was right.
    machine: Machine
    other_work: float  # Cores that other processes kept busy, on average.
    versions: dict[str, str]
    rounds: dict[str, int]  # By workload.
    speed: list[Speed]
    ratios: list[Ratio]
    timings: list[scheduler.Timings]
    scaling: list[Scaling]
    layerwise: list[Layerwise]
    replay: list[Replaying]
    daemon: list[Daemon]
    skipped: list[Absence]
    failed: list[Absence]


def run(planned: "list[Comparison]", progress: Callable[[str], None]) -> Report:
    """Raises `fsmkv.Error`, before anything starts, if a comparison cannot fit in memory."""
    results = Results()
    comparisons = [runnable for each in planned if (runnable := each.without_unavailable(results)).trials]
    for each in comparisons:
        each.require_room()

    other_work = _watch_other_work()
    for number, each in enumerate(comparisons, start=1):
        names = ", ".join(trial.contender.name for trial in each.trials)
        progress(f"[{number}/{len(comparisons)}] {each.workload}: {names}")
        each.run(results)

    packages = (trial.contender.package for each in comparisons for trial in each.trials)
    distributions = ["fsmkv", *sorted({package.require() for package in packages if package})]
    return Report(
        ok=not results.failed,
        machine=describe_machine(),
        other_work=other_work(),
        versions={name: metadata.version(name) for name in distributions},
        rounds={each.workload: each.rounds for each in comparisons},
        speed=results.of_type(Speed),
        ratios=list(ratios_of(results.of_type(Speed))),
        timings=results.of_type(scheduler.Timings),
        scaling=results.of_type(Scaling),
        layerwise=results.of_type(Layerwise),
        replay=results.of_type(Replaying),
        daemon=results.of_type(Daemon),
        skipped=results.skipped,
        failed=results.failed,
    )


def ratios_of(speeds: list[Speed]) -> Iterator[Ratio]:
    """Set each of fsmkv's figures against the best contender of each kind that it alternated with."""
    for own in speeds:
        best: dict[str, Speed] = {}
        for other in filter(partial(_is_compared, own), speeds):
            kind = kind_of(other.contender)
            best[kind] = min(best.get(kind, other), other, key=lambda speed: speed.median_seconds)
        for other in best.values():
            ratio, spread = median_and_spread(np.divide(other.round_seconds, own.round_seconds))
            yield Ratio(
                workload=own.workload,
                contender=own.contender,
                against=other.contender,
                ratio=ratio,
                spread=spread,
            )


def _is_compared(own: Speed, other: Speed) -> bool:
    if (own.workload, own.medium) != (other.workload, other.medium):
        return False
    if own.contender == FSMKV_RECORDED.name:  # What matters of recording is what it adds.
        return other.contender == FSMKV_SHM.name
    return family_of(own.contender) == "fsmkv" != family_of(other.contender)


def kind_of(contender: str) -> str:
    """Its name without the last word, which tells apart settings of the same thing."""
    return contender.rpartition("-")[0]


def describe_machine() -> Machine:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return Machine(
        processor=next(models, platform.machine()),
        cores=len(os.sched_getaffinity(0)),
        kernel=platform.release(),
        python=platform.python_version(),
    )


def _watch_other_work() -> Callable[[], float]:
    """Gives a call that says how many of our cores other processes have kept busy since, on average."""
    started, spent = time.monotonic(), _others_seconds()
    return lambda: max(0.0, _others_seconds() - spent) / (time.monotonic() - started)


def _others_seconds() -> float:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    busy_ticks = sum(int(ticks) for name, *fields in lines if name in ours for ticks in fields[:3])
    return busy_ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


@attrs.define
class Results:
    figures: list[Struct] = attrs.field(factory=list)
    skipped: list[Absence] = attrs.field(factory=list)
    failed: list[Absence] = attrs.field(factory=list)

    def note_absence(self, workload: str, trial: Trial[Any], error: TrialError | UnavailableError) -> None:
        absences = self.failed if isinstance(error, TrialError) else self.skipped
        absences.append(Absence(workload=workload, contender=trial.contender.name, reason=str(error)))

    def of_type(self, kind: type[_Figures]) -> list[_Figures]:
        return [each for each in self.figures if isinstance(each, kind)]


@attrs.frozen
class Comparison:
    """Trials of one workload that alternate, so that a change in the machine's speed falls on all alike.

    Only one comparison's pools exist at a time.
    """

    workload: str
    trials: list[Trial[Any]]
    rounds: int

    def without_unavailable(self, results: Results) -> "Comparison":
        available = []
        for trial in self.trials:
            try:
                trial.contender.require()
                available.append(trial)
            except UnavailableError as error:
                results.note_absence(self.workload, trial, error)
        return attrs.evolve(self, trials=available)

    def require_room(self) -> None:
        needs = {trial.contender.name: trial.pool_bytes + _PAIR_BYTES for trial in self.trials}
        if (total := sum(needs.values())) > (free := room.free_memory()).size:
            shares = ", ".join(f"{output.size(size)} for {name}" for name, size in needs.items())
            raise Error(
                f"workload {self.workload} needs {output.size(total)} ({shares}), "
                f"but {output.size(free.size)} is {free.source}; "
                "make room, or leave some out with --contenders"
            )

    def run(self, results: Results) -> None:
        """One round warms up, and the others are timed. A trial that fails drops out; the rest go on."""
        order = random.Random(0)
        with contextlib.ExitStack() as pairs:
            samples: dict[Pair[Any], list[Any]] = {
                pairs.enter_context(contextlib.closing(Pair(trial))): [] for trial in self.trials
            }
            for _ in range(1 + self.rounds):
                for pair in order.sample(list(samples), len(samples)):
                    try:
                        samples[pair].append(pair.run_round())
                    except (TrialError, UnavailableError) as error:
                        results.note_absence(self.workload, pair.trial, error)
                        pair.close()
                        del samples[pair]
        results.figures += [pair.trial.summarise(timed) for pair, (_warm_up, *timed) in samples.items()]


class Pair(Generic[Sample]):
    """The two processes of one trial, in a process group of their own that `close` always ends.

    They are sent the trial, then `True` for each round and `False` at the end. A round is answered with its
    sample, or by either process with the error that ended it.
    """

    def __init__(self, trial: Trial[Sample]) -> None:
        self.trial = trial
        contender = trial.contender
        command = [*contender.launcher.command(), *children.python(__name__)]

        # A library's threads may spin while it is idle, on a core that the contender being timed needs.
        self._pause_between_rounds = contender.package is not None
        self._mid_round = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = Pipe()
        self._connection.send(trial)
        # Two ranks cannot make a connection between them, as a process that forks can.
        between_ranks = Pipe() if contender.medium == "mpi" else ()
        self._child = children.Child(
            command,
            connections=[theirs, *between_ranks],
            variables=contender.environment,
            stdout=self._output,
            stderr=self._output,
        )

    def run_round(self) -> Sample:
        """Return the round's sample, or raise `TrialError` or `UnavailableError`."""
        self._mid_round = True
        self._child.signal_group(signal.SIGCONT)
        try:
            self._connection.send(True)
            if not self._connection.poll(_ROUND_SECONDS):
                raise TrialError(f"a round took over {_ROUND_SECONDS:.0f} s{self._last_words()}")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise TrialError(f"the decode process died{self._last_words()}") from None
        if isinstance(answer, Exception):
            raise answer
        if self._pause_between_rounds:
            self._child.signal_group(signal.SIGSTOP)
        self._mid_round = False
        return cast(Sample, answer)

    def close(self) -> None:
        """Give both processes time to tidy up, then kill whatever is left."""
        if self._connection.closed:
            return
        try:
            if self._mid_round:
                self._child.signal_group(signal.SIGTERM)
            self._child.signal_group(signal.SIGCONT)
            with contextlib.suppress(ConnectionError):
                self._connection.send(False)
            # Both processes hold the other end, so it closes when the last of them has gone.
            with contextlib.suppress(EOFError, ConnectionError):
                while self._connection.poll(_EXIT_SECONDS):
                    self._connection.recv_bytes()
        finally:
            children.stop([self._child])
            self._connection.close()
            self._output.close()

    def _last_words(self) -> str:
        words = children.last_words(self._output)
        return f"; its last output was: {words}" if words else ""


def _run_pair(runner: Connection, *between_ranks: Connection) -> NoReturn:
    """Become the decode process, and fork the prefill process. Under `mpiexec`, rank 0 decodes."""
    # If the runner is killed while this process is paused, wake up, find it gone, and leave.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    if between_ranks:
        _as_a_rank(runner, *between_ranks)
    else:
        _fork(runner)
    os._exit(0)  # The libraries' destructors can hang or crash, and have nothing to save.


def _fork(runner: Connection) -> None:
    trial: Trial[object] = runner.recv()
    trial.contender.launcher.prepare()

    to_prefill, to_decode = Pipe()
    if prefill := os.fork():
        to_decode.close()
        with to_prefill:
            _decode(trial, runner, to_prefill)
        with _reporting(runner):
            _wait_for(prefill)
    else:
        to_prefill.close()
        with _reporting(runner):
            trial.prefill(to_decode)


def _as_a_rank(runner: Connection, to_prefill: Connection, to_decode: Connection) -> None:
    if os.environ["PMI_RANK"] == "0":
        to_prefill.send(trial := runner.recv())
        _decode(trial, runner, to_prefill)
    else:
        with _reporting(runner):
            to_decode.recv().prefill(to_decode)
    # The launcher holds both ends open, so closing one would tell the other rank nothing.
    children.hang_up(to_prefill)
    start_mpi().Finalize()  # Or MPICH leaves a file in /dev/shm.


def _decode(trial: Trial[object], runner: Connection, prefill: Connection) -> None:
    with _reporting(runner), contextlib.closing(trial.decode(prefill)) as rounds:
        while runner.recv():
            runner.send(next(rounds))


def _wait_for(prefill: int) -> None:
    os.kill(prefill, signal.SIGCONT)
    if status := os.waitstatus_to_exitcode(os.waitpid(prefill, 0)[1]):
        raise TrialError(f"the prefill process ended with status {status}")


@contextlib.contextmanager
def _reporting(runner: Connection) -> Iterator[None]:
    """Send the runner whatever goes wrong inside."""
    try:
        yield
    except (SystemExit, EOFError, BrokenPipeError, ConnectionResetError):
        pass  # Told to stop, or another process has left and will say why.
    except Exception as error:
        expected = isinstance(error, TrialError | UnavailableError)
        with contextlib.suppress(OSError):
            runner.send(error if expected else TrialError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _run_pair(*children.inherited())
