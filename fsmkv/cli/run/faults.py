"""`fsmkv run --faults`: the run harms its own ranks, and holds the engine to its promises meanwhile.

The seed alone divides the workload into `rounds`, each with one kill or pause and some lesser faults.
After each round comes an audit of what the ranks hold, and a replay of their traces. A rank's own part in
this is in `agent`.
"""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import socket
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import msgspec

from fsmkv.cli import children, output
from fsmkv.cli.run.agent import LONGEST_THROTTLE_SECONDS
from fsmkv.cli.run.launch import Invocation
from fsmkv.cli.run.messages import (
    Addresses,
    BeBusy,
    CancelOne,
    CutLink,
    CutManner,
    HostOptions,
    Leftovers,
    SoakCheck,
    SoakReport,
    Strike,
    Summary,
    UnlinkAll,
    Usage,
)
from fsmkv.cli.run.plan import Options, Place, Plan, PlanError, Role, killed_path, trace_path
from fsmkv.cli.run.report import Totals, show_progress
from fsmkv.cli.run.router import (
    EXIT_GRACE_SECONDS,
    OutcomeError,
    Rank,
    RankLostError,
    RankProcess,
    Router,
    Served,
    ask_all,
    make_ready,
    rejoin,
    start_one,
    stop_all,
)
from fsmkv.entities.limits import LAST_WORDS_SECONDS, MAX_REMEMBERED_KEYS, MEMORY_OF_A_FAILURE_SECONDS
from fsmkv.runtime import addresses
from fsmkv.trace import NotATraceError, replay
from fsmkv.trace.format import closed
from fsmkv.trace.record import MAX_TRACE_BYTES, MIN_TRACE_BYTES, older_files
from fsmkv.transports.copy_engine import MAX_WORKER_THREADS
from fsmkv.workload.requests import Request

WARM_UP_SHARE = 0.05
LAST_CALM_SHARE = 0.1
REQUESTS_A_CANCEL = 200
REQUESTS_A_CUT = 1000
SHARE_AIMED_AT_PAYLOADS = 0.5
SHORTEST_ABSENCE_SECONDS = 0.01
LONGEST_DEATH_SECONDS = 4.0  # longer than a transfer redials
LONGEST_PAUSE_SECONDS = 10.0  # longer than a peer may be silent
LONGEST_BUSY_SECONDS = 0.5  # too short to fail a request

MEMORY_SLACK_BYTES = 8 << 20
BYTES_A_REMEMBERED_FAILURE = 5 << 10
SETTLE_SECONDS = 10.0
STEADY_SECONDS = 0.25

LINE_BYTES_A_TRANSFER = 2 << 10
LINE_BYTES_A_PIECE = 1 << 10
FLIGHTS_IN_A_TAIL = 20
"""Up to four may follow a round's process fault, and beside a large snapshot of remembered failures a trace
is sure to keep events for only a fifth of its limit."""

LEAST_OK_SHARE = 0.9

TIMEOUTS_IN_LEASES = (0.75, 0.75, 1.25)
"""Taken in turn while faults strike, so that both kinds of deadline come to end an offer."""

SECONDS_A_CUT_LINGERS = LONGEST_THROTTLE_SECONDS + 4 * LAST_WORDS_SECONDS
"""Stray bytes wait for their place, and a link outlives a broken data connection for a moment."""


@attrs.frozen
class Kill:
    place: Place
    seconds: float
    """Until it is started again."""


@attrs.frozen
class Pause:
    place: Place
    seconds: float


@attrs.frozen
class Cut:
    place: Place
    choice: int
    """Of the connection or peer, among those that the rank then has."""
    manner: CutManner


@attrs.frozen
class Cancel:
    place: Place
    choice: int
    """Of the operation, among those that the rank then has open."""


@attrs.frozen
class Busy:
    place: Place
    seconds: float


Fault = Kill | Pause | Cut | Cancel | Busy


class ScheduledFault(NamedTuple):
    after: int
    """How many requests the ranks have been given by then."""
    fault: Fault


@attrs.frozen
class Round:
    """Once the requests before `calm_from` have ended, the rest, up to `stop`, must all succeed."""

    faults: Sequence[ScheduledFault]
    calm_from: int
    stop: int


def rounds(options: Options, requests: int) -> Iterator[Round]:
    """One with no fault comes first, and one last."""
    chance = random.Random(f"faults {options.seed}")
    first, last = round(requests * WARM_UP_SHARE), round(requests * (1 - LAST_CALM_SHARE))
    bounds = [first + (last - first) * number // options.faults for number in range(options.faults + 1)]
    yield Round((), 0, first)
    for (start, stop), fault in zip(
        itertools.pairwise(bounds), _process_faults(options, chance), strict=False
    ):
        # The process fault is last, so that it is still in every rank's trace when the round ends.
        calm_from = stop - min(2 * options.in_flight, (stop - start) // 4)
        process_fault_at = calm_from - chance.randint(0, (stop - calm_from) // 2)
        lesser = _lesser_faults(options, chance, stop - start)
        scheduled = sorted(
            (ScheduledFault(chance.randrange(start + 1, process_fault_at), it) for it in lesser),
            key=lambda it: it.after,
        )
        yield Round([*scheduled, ScheduledFault(process_fault_at, fault)], calm_from, stop)
    yield Round((), last, requests)


def _process_faults(options: Options, chance: random.Random) -> Iterator[Kill | Pause]:
    """They take turns. A side of several ranks has one that is never killed, in which a leak can build up."""
    everyone = options.places(*Role)
    spared = [chance.choice(options.places(role)) for role in Role if options.side(role).ranks > 1]
    killable = [place for place in everyone if place not in spared]
    while True:
        yield Kill(chance.choice(killable), _absence(chance, LONGEST_DEATH_SECONDS))
        yield Pause(chance.choice(everyone), _absence(chance, LONGEST_PAUSE_SECONDS))


def _absence(chance: random.Random, longest: float) -> float:
    """Each order of magnitude is as likely as the next."""
    return float(SHORTEST_ABSENCE_SECONDS * (longest / SHORTEST_ABSENCE_SECONDS) ** chance.random())


def _lesser_faults(options: Options, chance: random.Random, requests: int) -> Iterator[Cut | Cancel | Busy]:
    everyone, senders = options.places(*Role), options.places(Role.PREFILL)
    for _ in range(-(-requests // REQUESTS_A_CUT)):
        place, choice, manner = (
            chance.choice(everyone),
            chance.getrandbits(16),
            chance.choice(list(CutManner)),
        )
        if manner is CutManner.CORRUPT and chance.random() < SHARE_AIMED_AT_PAYLOADS:
            place = chance.choice(senders)
        yield Cut(place, choice, manner)
        yield Busy(chance.choice(everyone), _absence(chance, LONGEST_BUSY_SECONDS))
    for _ in range(-(-requests // REQUESTS_A_CANCEL)):
        yield Cancel(chance.choice(everyone), chance.getrandbits(16))


class _RestartableRanks:
    """Ranks that can be paused, and killed and started again at the same address. None outlives `stack`."""

    def __init__(self, plan: Plan, host_options: HostOptions, stack: contextlib.ExitStack) -> None:
        self._plan = plan
        self._ranks: dict[Place, Rank] = {}
        self._processes: dict[Place, RankProcess] = {}
        self._host_options = {
            place: msgspec.structs.replace(host_options, listen=stack.enter_context(_reserved_address()))
            for place in plan.options.places(*Role)
        }
        stack.callback(self.dismiss)
        for place in self._host_options:
            self._processes[place], connection = start_one(place, self._host_options[place])
            self._ranks[place] = Rank(place, connection, self._processes[place])

    @property
    def all(self) -> Sequence[Rank]:
        return list(self._ranks.values())

    @property
    def pids(self) -> dict[Place, int]:
        return {place: process.child.pid for place, process in self._processes.items()}

    def __getitem__(self, place: Place) -> Rank:
        return self._ranks[place]

    def make_ready(self) -> set[str]:
        return make_ready(self._plan, self.all)

    @contextlib.contextmanager
    def paused(self, *places: Place) -> Iterator[None]:
        try:
            for place in places:
                self._processes[place].child.send_signal(signal.SIGSTOP)
            yield
        finally:
            for place in places:
                self._processes[place].child.send_signal(signal.SIGCONT)

    def kill(self, place: Place) -> None:
        """Raises `RankLostError` if it had died by itself."""
        process = self._processes[place]
        had_ended = process.child.poll() is not None
        children.stop([process.child])
        if had_ended or process.child.returncode != -signal.SIGKILL:
            raise RankLostError(process.describe_end())
        process.dismiss()

    def restart(self, place: Place) -> None:
        """Raises `RankLostError`."""
        rank, options = self._ranks[place], self._plan.options
        rank.connection.close()
        sides = ([self._host_options[it].listen for it in options.places(role)] for role in Role)
        try:
            self._processes[place], rank.connection = start_one(place, self._host_options[place])
            rank.home = self._processes[place]
            rejoin(self._plan, rank, Addresses(*sides))
        except PlanError as error:
            raise RankLostError(str(error)) from None

    def dismiss(self, grace: float = EXIT_GRACE_SECONDS) -> list[RankProcess]:
        """End them all, and give those that did not leave in good order."""
        stop_all(list(self._processes.values()), grace)
        for rank in self._ranks.values():
            rank.connection.close()
        return [process for process in self._processes.values() if process.has_crashed]


@contextlib.contextmanager
def _reserved_address() -> Iterator[str]:
    """While its rank is dead the port refuses calls, and the system gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield addresses.join(*holder.getsockname())


class MemoryBudget:
    """How far a rank's memory may grow: by some slack, and by the failures that its engine must remember."""

    def __init__(self) -> None:
        self.nbytes = MEMORY_SLACK_BYTES
        self._failed_at: deque[float] = deque(maxlen=MAX_REMEMBERED_KEYS)

    def note_failure(self, now: float) -> None:
        self._failed_at.append(now)
        while self._failed_at[0] < now - MEMORY_OF_A_FAILURE_SECONDS:
            self._failed_at.popleft()
        # It never shrinks, as an allocator seldom gives memory back.
        self.nbytes = max(self.nbytes, MEMORY_SLACK_BYTES + len(self._failed_at) * BYTES_A_REMEMBERED_FAILURE)


class _Auditor:
    """Between rounds nothing may be held, and each rank must be the size that it was after the warm-up."""

    def __init__(self, plan: Plan, ranks: _RestartableRanks) -> None:
        self.growth = Usage(0, 0, 0, 0)
        """The most that any rank has shown."""
        self.memory_budget = MemoryBudget()
        self._plan = plan
        self._ranks = ranks
        self._baselines: dict[Place, Usage] = {}
        self._struck: dict[RankProcess | str, Counter[Strike]] = {}

    @property
    def struck(self) -> dict[Strike, int]:
        """By the ranks' own counts, so without the last round of one that was killed."""
        return {strike: sum(counts[strike] for counts in self._struck.values()) for strike in Strike}

    def audit(self) -> Iterator[tuple[SoakCheck, str]]:
        """The breaches. No request may be in flight. Raises `RankLostError`."""
        # Memory is measured while the links stand, as what one of them has gathered would go with it.
        memory = {place: self._usage(place).memory_bytes for place in self._ranks.pids}
        for rank, leftovers in ask_all(self._plan, self._ranks.all, UnlinkAll(), Leftovers).items():
            self._struck[rank.home] = Counter(leftovers.struck)
            held = {"operation": leftovers.operations, "block": leftovers.blocks, "link": leftovers.links}
            for noun, count in held.items():
                if count:
                    yield SoakCheck.HELD, f"{rank.place} is left with {output.count(count, noun)}"
        if not self._baselines:
            for place, usage in self._steady_usages().items():
                self._baselines[place] = msgspec.structs.replace(usage, memory_bytes=memory[place])
            return
        for place, baseline in self._baselines.items():
            usage = msgspec.structs.replace(self._settled_usage(place), memory_bytes=memory[place])
            yield from self._compare(place, baseline, usage)

    def _compare(self, place: Place, baseline: Usage, usage: Usage) -> Iterator[tuple[SoakCheck, str]]:
        for name in Usage.__struct_fields__:
            before, now = getattr(baseline, name), getattr(usage, name)
            setattr(self.growth, name, max(getattr(self.growth, name), now - before))
            check = SoakCheck(name.removesuffix("_bytes"))
            if check is SoakCheck.MEMORY and now - before > self.memory_budget.nbytes:
                yield check, f"{place} grew from {output.size(before)} to {output.size(now)}"
            elif check is not SoakCheck.MEMORY and now > before:
                yield check, f"{place} went from {before} {name} to {now}"

    def _steady_usages(self) -> dict[Place, Usage]:
        """A link's last descriptors close a moment after its unlink has ended."""
        earlier = None
        while True:
            usages = {place: self._usage(place) for place in self._ranks.pids}
            counts = [_counts(usage) for usage in usages.values()]
            if counts == earlier:
                return usages
            earlier = counts
            time.sleep(STEADY_SECONDS)

    def _settled_usage(self, place: Place) -> Usage:
        deadline, limits = time.monotonic() + SETTLE_SECONDS, _counts(self._baselines[place])
        while True:
            usage = self._usage(place)
            is_flat = all(count <= limit for count, limit in zip(_counts(usage), limits, strict=True))
            if is_flat or time.monotonic() > deadline:
                return usage
            time.sleep(0.01)

    def _usage(self, place: Place) -> Usage:
        try:
            return _usage_of(self._ranks.pids[place])
        except (OSError, KeyError):  # A process that has just died has a status, but no memory in it.
            raise RankLostError(self._ranks[place].describe_end()) from None


def _usage_of(pid: int) -> Usage:
    """By the kernel's account, and not the process's own.

    An engine starts its workers only when it needs them, so they count only beyond its limit for each kind.
    """
    folder = Path(f"/proc/{pid}")
    status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
    threads = Counter(_thread_names(folder))
    limit = min(len(os.sched_getaffinity(pid)), MAX_WORKER_THREADS)
    workers = sum(min(threads[name], limit) for name in ("fsmkv-copy", "fsmkv-socket"))
    return Usage(
        memory_bytes=(int(status["RssAnon"]) + int(status["VmSwap"])) << 10,
        descriptors=len(os.listdir(folder / "fd")),
        threads=threads.total() - workers,
        segments=len(re.findall(rb"(?m)^\S+ ...s .* /(?:dev/|memfd:|SYSV)", (folder / "maps").read_bytes())),
    )


def _thread_names(process: Path) -> Iterator[str]:
    for thread in (process / "task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            yield (thread / "comm").read_text().strip()


def _counts(usage: Usage) -> tuple[int, int, int]:
    return usage.descriptors, usage.threads, usage.segments


class Traces:
    """Every life of every rank leaves a trace, and each must replay.

    In the user's folder they are whole, and stay. In a temporary one, they are tails, which soon go.
    """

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
        old = trace_path(self.folder, place)
        new = killed_path(old, self._deaths[place])
        for path in old, *older_files(old):
            with contextlib.suppress(FileNotFoundError):
                path.rename(path.with_name(path.name.replace(old.name, new.name)))
        self._of_the_killed.append(new)

    def find_problem(self, *, closed_by_now: bool) -> str | None:
        """Replay the living ranks' traces, with those of the ranks killed since the last time."""
        living = [trace_path(self.folder, place) for place in self._places]
        try:
            result = replay([*living, *self._of_the_killed])
        except NotATraceError as problem:
            return str(problem)
        self.events += sum(process.events for process in result.processes)
        if wrong := result.divergence or next(iter(result.breaches), None):
            return str(wrong)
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
    pieces = chunks * (options.preset.layers if options.layerwise else 1)
    peers = max(options.side(role).ranks for role in Role)
    a_request = peers * (LINE_BYTES_A_TRANSFER + pieces * LINE_BYTES_A_PIECE)
    return min(MIN_TRACE_BYTES + round(FLIGHTS_IN_A_TAIL * options.in_flight * a_request), MAX_TRACE_BYTES)


class BreachError(Exception):
    """The run stops at once, while its traces still show why."""


class SoakChecker:
    """How the requests ended, and the first breach of each check."""

    def __init__(self) -> None:
        self.breaches: dict[SoakCheck, str] = {}
        self.statuses: Counter[str] = Counter()
        self.calm_requests = self.corrupted_requests = 0

    def note(self, check: SoakCheck, breach: str) -> None:
        self.breaches.setdefault(check, breach)

    def judge(self, served: Served, *, is_calm: bool) -> None:
        """Raises `BreachError`."""
        number, failure = served.received.number, served.failure
        self.statuses[served.status] += 1
        self.calm_requests += is_calm
        self.corrupted_requests += "corrupted in transit" in f"{failure} {served.sent.failure}"
        if served.received.wrong:
            self.note(SoakCheck.BYTES, f"request {number}: {served.received.wrong}")
        elif failure and is_calm:
            self.note(SoakCheck.RECOVERY, f"request {number} failed with no fault about: {failure}")
        self.stop_if_breached()

    def judge_the_whole(self) -> None:
        ok, served = self.statuses["OK"], self.statuses.total()
        if ok < served * LEAST_OK_SHARE:
            self.note(SoakCheck.SUCCESS, f"only {ok:,} of {served:,} requests were OK")

    def stop_if_breached(self) -> None:
        if self.breaches:
            raise BreachError


def soak(invocation: Invocation) -> Summary:
    """Raises `PlanError`."""
    plan, requests = invocation.prepare(invocation.options.places(*Role), *Role)
    totals = Totals(plan, requests)
    with contextlib.ExitStack() as stack:
        traces = stack.enter_context(contextlib.closing(Traces(plan.options, requests, invocation.record)))
        host_options = msgspec.structs.replace(
            invocation.host_options(), record=os.fsencode(traces.folder), record_limit=traces.limit
        )
        ranks = _RestartableRanks(plan, host_options, stack)
        update = stack.enter_context(show_progress(totals, len(requests)))
        return _Soak(plan, requests, ranks, traces, totals, update).run()


class _Soak:
    """Serves the workload round by round, injects each fault when it is due, and has each round audited."""

    def __init__(
        self,
        plan: Plan,
        requests: Sequence[Request],
        ranks: _RestartableRanks,
        traces: Traces,
        totals: Totals,
        update: Callable[[], None],
    ) -> None:
        self._plan, self._requests = plan, requests
        self._ranks, self._traces = ranks, traces
        self._totals, self._update = totals, update
        self._auditor, self._checker = _Auditor(plan, ranks), SoakChecker()
        self._timeouts = itertools.cycle(plan.lease * leases for leases in TIMEOUTS_IN_LEASES)
        self._injected: Counter[type[Fault]] = Counter()
        self._audits = 0
        self._calm_at = 0.0
        # A cut link fails requests as fast as they come, and a short run cannot afford many.
        # Half of what it can afford comes request by request, to pay for the faults that are yet to strike.
        affordable = (len(requests) - plan.options.fewest_requests) * (1 - LEAST_OK_SHARE)
        self._spare_failures = affordable / 2
        self._spare_per_request = affordable / 2 / len(requests)

    def run(self) -> Summary:
        error = None
        try:
            self._totals.transport = "+".join(sorted(self._ranks.make_ready()))
            self._totals.start_clock()
            router = Router(self._plan, self._ranks.all, self._requests)
            for next_round in rounds(self._plan.options, len(self._requests)):
                self._serve_round(router, next_round)
                self._audit()
            self._finish()
        except OutcomeError as breach:
            self._checker.note(SoakCheck.OUTCOMES, str(breach))
        except RankLostError as loss:
            error = str(loss)
        except BreachError:
            pass
        return msgspec.structs.replace(self._totals.summary(error), faults=self._report(error))

    def _serve_round(self, router: Router, this_round: Round) -> None:
        for after, fault in this_round.faults:
            self._count(router.dispatch(after, next(self._timeouts)))
            self._inject(router, fault)
            self._injected[type(fault)] += 1
        self._count(router.serve(this_round.calm_from, next(self._timeouts)))
        self._wait_out_a_cut()
        self._count(router.serve(this_round.stop), is_calm=True)

    def _wait_out_a_cut(self) -> None:
        time.sleep(max(0.0, self._calm_at - time.monotonic()))

    def _inject(self, router: Router, fault: Fault) -> None:
        """Every request needs every rank, so the router has nothing to do until that one is back."""
        rank = self._ranks[fault.place]
        match fault:
            case Kill(place, seconds):
                self._ranks.kill(place)
                self._traces.set_aside(place)
                self._count(router.write_off(rank))
                time.sleep(seconds)
                self._ranks.restart(place)
            case Pause(place, seconds):
                with self._ranks.paused(place):
                    time.sleep(seconds)
            case Busy(_, seconds):
                rank.send(BeBusy(seconds))
            case Cut(_, choice, manner):
                rank.send(CutLink(choice, manner))
                self._calm_at = time.monotonic() + SECONDS_A_CUT_LINGERS
            case Cancel(_, choice):
                rank.send(CancelOne(choice))

    def _count(self, ended: Iterable[Served], *, is_calm: bool = False) -> None:
        for served in ended:
            self._totals.add(served)
            self._update()
            self._spare_failures += self._spare_per_request
            if served.failure:
                self._auditor.memory_budget.note_failure(time.monotonic())
                self._spare_failures -= 1
                if self._spare_failures < 0:
                    self._wait_out_a_cut()
            self._checker.judge(served, is_calm=is_calm)

    def _audit(self) -> None:
        self._audits += 1
        for check, breach in self._auditor.audit():
            self._checker.note(check, breach)
        if not self._traces.are_whole:
            with self._ranks.paused(*self._ranks.pids):  # so that none of them changes files meanwhile
                self._replay(closed_by_now=False)
        self._checker.stop_if_breached()
        if not self._traces.are_whole:
            self._traces.forget_the_killed()

    def _finish(self) -> None:
        self._checker.judge_the_whole()
        for process in self._ranks.dismiss(grace=self._plan.timeout):
            self._checker.note(SoakCheck.HELD, f"it did not close in good order: {process.describe_end()}")
        self._replay(closed_by_now=True)

    def _replay(self, *, closed_by_now: bool) -> None:
        if problem := self._traces.find_problem(closed_by_now=closed_by_now):
            self._checker.note(SoakCheck.TRACES, problem)

    def _report(self, error: str | None) -> SoakReport:
        checker = self._checker
        if has_failed := bool(error or checker.breaches):
            self._traces.keep()
        return SoakReport(
            kills=self._injected[Kill],
            pauses=self._injected[Pause],
            cuts=self._injected[Cut],
            cancels=self._injected[Cancel],
            busy_spells=self._injected[Busy],
            struck=self._auditor.struck,
            corrupted_requests=checker.corrupted_requests,
            statuses=dict(checker.statuses.most_common()),
            calm_requests=checker.calm_requests,
            audits=self._audits,
            growth=self._auditor.growth,
            replayed_events=self._traces.events,
            traces=str(self._traces.folder) if has_failed or self._traces.are_whole else None,
            breaches=checker.breaches,
        )
