"""A router before one simulated prefill server and one decode server, which holds both to the rules."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn

from fsmkv.entities.limits import SILENCE_BEYOND_A_LEASE_SECONDS
from fsmkv.entities.outcome import Status
from fsmkv.errors import Error, shown
from fsmkv.layout.numbers import block_ids
from fsmkv.runtime.engine import Engine
from fsmkv.testing.breach import MisuseError
from fsmkv.testing.schedulers.adapter import Adapter, Ending, Model, Request
from fsmkv.testing.seeded import USUAL_SECONDS
from fsmkv.testing.simulation import SimulatedEngine, Simulation
from fsmkv.workload import requests as workload
from fsmkv.workload.contents import Prompt

QUICK_STEPS = 20  # after each sign of life, before time is let pass more quickly
PATIENCE_STEPS = 200
STEPS_A_PASS = 10  # on the GPU: long enough for a transfer that does not wait to overtake it
PATIENCE_SECONDS = 180.0  # with no sign of life, while an operation is open that may yet time out

Role = Literal["prefill", "decode"]
Fault = Literal["cut", "corrupt", "fail_copy", "pause", "stall", "partition", "restart", "replace"]
LASTING = "pause", "stall", "partition"

_BY_CHOICE = Status.OK, Status.CANCELLED, Status.DECLINED, Status.NOT_FOUND
_CROSSED_QUEUES = (
    " One side may have dropped it without a word. Or each has filled up with requests for which the other"
    " has no room, which cannot happen if your router is `sequential`."
)


class Server:
    """An engine and its scheduler. What the router sends waits while its Python does not run."""

    def __init__(self, role: Role, engine: SimulatedEngine, make: Callable[[Engine], Adapter]) -> None:
        self.role, self.engine, self.process, self.make = role, engine, engine._process, make
        self.scheduler = make(engine)
        for name in "add", "abort", "step", "free_blocks":
            if not callable(getattr(self.scheduler, name, None)):
                raise Error(f"{role}() must return an adapter, but {shown(self.scheduler)} lacks {name}()")
        self.pool = self.free_blocks()
        self.requests: set[Request] = set()  # that it has been given, and not told to abort
        self._inbox: deque[tuple[Callable[[Request], None], Request]] = deque()

    def add(self, request: Request) -> None:
        self.requests.add(request)
        self._inbox.append((self.scheduler.add, request))

    def abort(self, request: Request) -> None:
        if request in self.requests:
            self.requests.remove(request)
            self._inbox.append((self.scheduler.abort, request))

    def take_mail(self) -> bool:
        """Whether there was any."""
        had_any = bool(self._inbox) and self.process.runs_python
        while self._inbox and self.process.runs_python:
            call, request = self._inbox.popleft()
            call(request)
        return had_any

    def free_blocks(self) -> dict[str | None, Counter[int]]:
        """By the name of their cache, or under None if the caches share them."""
        free = self.scheduler.free_blocks()
        pools = free.items() if isinstance(free, Mapping) else [(None, free)]
        return {name: Counter(map(int, blocks)) for name, blocks in pools}

    def freed_wrongly(self) -> str | None:
        pools = self.free_blocks()
        for name, pool in pools.items():
            if len(pool) < pool.total():
                return f"On {self.role}, {_block(pool.most_common(1)[0][0], name)} was freed twice."
        for each in self.process.watch.open:
            for extent in (reach.extent for reach in each.reaches):
                name = extent.name if extent.name in pools or extent.cache.layout.shape else None
                if early := pools.get(name, {}).keys() & block_ids(extent.blocks):
                    holder = f"the {each.kind} of key {each.key!r} has no outcome yet"
                    return f"On {self.role}, {_block(min(early), name)} is free, although {holder}."
        return None

    def leaked(self) -> str | None:
        free = self.free_blocks()
        for name, pool in self.pool.items():
            if missing := pool.keys() - free.get(name, {}).keys():
                return (
                    f"On {self.role}, {_block(min(missing), name)} never came back, of {len(missing)} in all."
                )
        return None


class Router:
    """With `sequential`, decode is given each request only once prefill has offered it."""

    def __init__(
        self,
        simulation: Simulation,
        makers: Mapping[Role, Callable[[Engine], Adapter]],
        options: Mapping[str, Any],
        *,
        sequential: bool,
    ) -> None:
        self.simulation = simulation
        self.requests: list[Request] = []
        self._servers = {role: Server(role, simulation.engine(**options), makers[role]) for role in makers}
        self._model, self._is_sequential = Model(self._complain), sequential
        self._untroubled: set[Request] = set()  # that had both servers to themselves, and met no abort
        self._lease = self._servers["prefill"].process.options.settings.lease
        self._unoffered: dict[Request, bool] = {}  # with whether decode is still to be given it
        self._unanswered: dict[Request, None] = {}
        self._has_had_a_fault = self._has_lingered = False
        self._last_sign: object = None
        self._quiet_steps, self._quiet_since = 0, 0.0

    # What can happen.

    def add(self, asked: workload.Request, *, in_turn: bool = False, is_slow: bool = False) -> Request:
        """It goes to decode after prefill if `in_turn`. A slow one generates until the router settles."""
        prefill, decode = self._servers.values()
        number, addresses = len(self.requests), (prefill.engine.address, decode.engine.address)
        request = Request(f"request-{number}", Prompt.of(asked, number, 1), *addresses, self._model)
        request._is_slow = is_slow
        self._untroubled.difference_update(self._unanswered)
        if self._is_idle and not (self._unanswered or self._leak()):
            self._untroubled.add(request)
        self.requests.append(request)
        self._unanswered[request] = None
        self._unoffered[request] = in_turn or self._is_sequential
        prefill.add(request)
        if not self._unoffered[request]:
            decode.add(request)
        self._deliver()
        return request

    def abort(self, request: Request, only: Role | None = None) -> None:
        """A real router does not tell a prefill that has answered, and prefill may give up by itself."""
        self._untroubled.discard(request)
        if only != "prefill" or self._unoffered.get(request):
            request._end(Ending.ABORTED)
        for server in [self._servers[only]] if only else self._servers.values():
            server.abort(request)
        self._deliver()

    def strike(self, fault: Fault, role: Role, leases: float) -> None:
        """Those faults that last do so for that many `leases`."""
        self._has_had_a_fault, server = True, self._servers[role]
        lasts = [leases * self._lease] if fault in LASTING else []
        if successor := getattr(self.simulation, fault)(server.engine, *lasts):
            self._servers[role] = Server(role, successor, server.make)
            for request in self._unanswered:
                if request in server.requests and (role == "decode" or self._unoffered.get(request)):
                    request._end(Ending.LOST)

    # Time.

    def step(self, until: float = math.inf) -> None:
        """Each scheduler takes a turn. The longer nothing has happened, the more time then passes."""
        for server in self._servers.values():
            if server.process.runs_python:
                server.scheduler.step()
            self._deliver()
        seconds = min(
            USUAL_SECONDS * 2.0 ** min(max(0, self._quiet_steps - QUICK_STEPS), 30), self._lease / 4
        )
        self.simulation.run(max(0.0, min(seconds, until - self.simulation.now)))
        self._quiet_steps += 1
        if self._quiet_steps > STEPS_A_PASS:
            self._model.run_one()
        self._look()

    def run_until_copying(self) -> None:
        self._run(lambda: self._servers["decode"].process.jobs, self._lease / 10)

    def run_until_quiet(self) -> None:
        self._run(lambda: self._is_idle and self._quiet_steps > 2, self._lease / 10)

    def run_past_a_lease(self) -> None:
        self._has_lingered = True
        self.run_until(self.simulation.now + 1.5 * self._lease)

    def run_until(self, moment: float) -> None:
        while self.simulation.now < moment:
            self.step(moment)

    def _run(self, is_done: Callable[[], object], longest: float) -> None:
        moment = self.simulation.now + longest
        while self.simulation.now < moment and not is_done():
            self.step(moment)

    # The verdict.

    def settle(self) -> None:
        """With no more faults, every request ends, every block comes back, and a new request is served."""
        self.simulation.heal()
        for request in self.requests:
            request._is_slow = False
        self._drain()
        if self._has_had_a_fault:
            self.run_until(self.simulation.now + 2 * self._lease + SILENCE_BEYOND_A_LEASE_SECONDS)
        else:
            self._require_no_needless_failure()
        last = self.add(workload.Request(0, 1))
        self._drain()
        for request in [last] if self._has_had_a_fault else self.requests:
            if request in self._untroubled and request._ending is not Ending.SERVED:
                self._complain(f"The request with key {request.key!r} failed, with no fault, abort or rival.")
        self.simulation.check()

    def _drain(self) -> None:
        self._quiet_steps, self._quiet_since = 0, self.simulation.now
        while self._has_patience and (self._unanswered or self.simulation._unsettled() or self._leak()):
            self.step()
        self.simulation._require_settled()
        stuck = [f"The request with key {it.key!r} was neither served nor failed." for it in self._unanswered]
        if findings := [*stuck[:1], *filter(None, [self._leak()])]:
            self._complain(" ".join(findings))

    def _require_no_needless_failure(self) -> None:
        """A queue may outlast a timeout, which then explains all that became of its key."""
        outcomes = self.simulation._world.history.outcomes()
        excused = {it.key for it in outcomes if it.status is Status.TIMEOUT and self._has_lingered}
        for it in outcomes:
            if it.status not in _BY_CHOICE and it.key not in excused:
                hint = _CROSSED_QUEUES if it.status is Status.TIMEOUT and not self._is_sequential else ""
                ending = f"the {it.kind} of key {it.key!r} ended {it.status}"
                self._complain(f"With no fault, {ending}. {it.reason}{hint}")

    @property
    def _is_idle(self) -> bool:
        return not any(server.process.watch.open for server in self._servers.values())

    @property
    def _has_patience(self) -> bool:
        if self._is_idle:
            return self._quiet_steps < PATIENCE_STEPS
        return self.simulation.now < self._quiet_since + PATIENCE_SECONDS

    def _leak(self) -> str | None:
        return next(filter(None, map(Server.leaked, self._servers.values())), None)

    def _deliver(self) -> None:
        prefill, decode = self._servers.values()
        had_mail = prefill.take_mail()
        for request, is_owed in list(self._unoffered.items()):
            if request._ending:
                prefill.abort(request)
            elif request.key not in prefill.process.core.offers:
                continue
            elif is_owed:
                decode.add(request)
            del self._unoffered[request]
        if had_mail | prefill.take_mail() | decode.take_mail():
            self._last_sign = None
        self._look()

    def _look(self) -> None:
        """The free blocks are checked only after a sign of life, as a pool may be large."""
        self._unanswered = {request: None for request in self._unanswered if not request._ending}
        processes = [server.process for server in self._servers.values()]
        reaches = [[each.reaches for each in process.watch.open] for process in processes]
        uncollected = [len(process.completions.queues[""]) for process in processes]
        sign = len(self._unanswered), self._model.passes, reaches, uncollected
        if sign != self._last_sign:
            self._last_sign, self._quiet_steps, self._quiet_since = sign, 0, self.simulation.now
            for server in self._servers.values():
                if misuse := server.freed_wrongly():
                    self._complain(misuse)

    def _complain(self, misuse: str) -> NoReturn:
        """It is also kept, in case the scheduler swallows exceptions."""
        __tracebackhide__ = True
        self.simulation._world.misuses.append(misuse)
        raise MisuseError(f"{misuse} The seed was {self.simulation.seed}.")


def _block(number: int, cache: str | None) -> str:
    return f"block {number}" if cache is None else f"block {number} of {cache!r}"
