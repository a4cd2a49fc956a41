"""One rank: an engine, a pool, its side's scheduler, and a loop that sleeps until there is something to do.

It lives only as long as both the router and its parent do, even if they end by SIGKILL.
"""

import contextlib
import os
import selectors
import signal
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

import attrs
import numpy as np

import fsmkv
from fsmkv.cli import children
from fsmkv.cli.run.agent import FaultAgent, Interrupts, keep_python_busy
from fsmkv.cli.run.blocks import Allocation, BlockPool, Caches
from fsmkv.cli.run.messages import (
    Addresses,
    Assignment,
    BeBusy,
    CancelOne,
    Clock,
    CutLink,
    HostOptions,
    Listening,
    Message,
    Ready,
    Received,
    Sent,
    Serve,
    Start,
    Stopped,
    Strike,
    UnlinkAll,
    narrow,
    receive,
    send,
)
from fsmkv.cli.run.plan import Options, Place, Plan, Role, trace_path
from fsmkv.gpu import cuda
from fsmkv.runtime.arguments import device
from fsmkv.workload.contents import Prompt

Mover = fsmkv.Engine | fsmkv.Transceiver
"""What a scheduler makes its transfer calls on."""

MAX_REMEMBERED_OUTCOMES = 256
INTERRUPTS_AT_A_CANCEL_SECONDS = 0.005  # as a busy spell seldom meets one

LOST_PREFIX = "it shares a prefix with an earlier request, which failed"


class SurplusOutcomeError(Exception):
    """An outcome came that no open operation was owed."""


class OpenOperations:
    """A rank's operations, kept so as to show that none gets a second outcome. Interrupts strike here."""

    def __init__(self, mover: Mover) -> None:
        self.struck: Counter[Strike] = Counter()
        self.interrupts = Interrupts(self.struck)
        self._mover = mover
        self._open: dict[str, fsmkv.Operation] = {}
        self._ended: OrderedDict[str, fsmkv.Outcome] = OrderedDict()

    def start(self, call: Callable[..., fsmkv.Operation], *arguments: Any, **options: Any) -> fsmkv.Operation:
        operation = self.interrupts.start(call.__name__, lambda: call(*arguments, **options))
        self._open[operation.key] = operation
        return operation

    def ready(self, operation: fsmkv.Operation, **progress: Any) -> None:
        self.interrupts.repeat("ready", lambda: operation.ready(**progress))

    def withdraw(self, operation: fsmkv.Operation) -> None:
        self.interrupts.repeat("withdraw", operation.withdraw)

    def cancel_one(self, choice: int) -> None:
        if unended := [operation for operation in self._open.values() if not operation.outcome]:
            self.interrupts.repeat("cancel", unended[choice % len(unended)].cancel)
            self.struck[Strike.CANCEL] += 1

    def collect(self) -> Iterator[fsmkv.Outcome]:
        """The outcomes of keys that are now not open. Raises `SurplusOutcomeError`.

        A group also reports the failure of a request that this rank has not begun, or has long finished.
        """
        for outcome in self.interrupts.poll(self._mover.poll):
            key = outcome.key
            if key in self._open and self._open[key].outcome is outcome:
                del self._open[key]
                self._ended[key] = outcome
                if len(self._ended) > MAX_REMEMBERED_OUTCOMES:
                    self._ended.popitem(last=False)
            elif outcome.ok or isinstance(self._mover, fsmkv.Engine) or self._ended.get(key) is outcome:
                raise SurplusOutcomeError(f"{key} got one outcome too many ({outcome.status.name})")
            if key not in self._open:
                yield outcome


class Scheduler(Protocol):
    """One side's policy. None of its calls waits."""

    operations: OpenOperations
    pool: BlockPool

    def add(self, order: Serve) -> None:
        """Queue a request."""

    def idle_seconds(self) -> float | None:
        """How long there is nothing to do, unless a request or an outcome comes. `None` is for ever."""

    def step(self) -> Iterator[Message]:
        """Collect outcomes, do a bounded amount of work, and report the requests that are over."""


@attrs.define(eq=False)
class _PrefillTask:
    order: Serve
    allocation: Allocation
    first_written_at: float = 0.0
    last_written_at: float = 0.0


@attrs.define(eq=False)
class _Computation:
    """A prefill in progress. Advancing `steps` does the work that is `due`, and gives the next one's time."""

    steps: Iterator[float]
    due: float


class Prefill:
    """Admitted requests compute side by side, as in one batch, each on its own simulated clock."""

    def __init__(self, mover: Mover, caches: Caches, options: Options, destinations: list[str]) -> None:
        self._mover = mover
        self._caches = caches
        self._options = options
        self._destinations = destinations
        self.operations = OpenOperations(mover)
        self.pool = caches.pool
        self._queue: dict[str, Serve] = {}
        self._admitted: dict[str, _PrefillTask] = {}
        self._computing: dict[str, _Computation] = {}

    def add(self, order: Serve) -> None:
        self._queue[order.key] = order

    def idle_seconds(self) -> float | None:
        due = min((computation.due for computation in self._computing.values()), default=None)
        return None if due is None else max(0.0, due - time.monotonic())

    def step(self) -> Iterator[Sent]:
        yield from filter(None, map(self._retire, self.operations.collect()))
        self._admit()
        self._compute()

    def _retire(self, outcome: fsmkv.Outcome) -> Sent | None:
        status = outcome.status.name
        failure = None if outcome.ok else f"{status} on prefill: {outcome.reason}"
        if order := self._queue.pop(outcome.key, None):  # Another rank was ahead, and has failed it.
            return Sent(order.number, failure, 0.0, 0.0, status)
        if task := self._admitted.pop(outcome.key, None):
            self._computing.pop(outcome.key, None)  # A transfer can fail before its prefill ends.
            self.pool.release(task.allocation)
            return Sent(task.order.number, failure, task.first_written_at, task.last_written_at, status)
        return None

    def _admit(self) -> None:
        # Both sides admit strictly in order of arrival, so their pools cannot wait on each other.
        while self._queue:
            order = next(iter(self._queue.values()))
            allocation = self.pool.allocate(-(-order.request.tokens // self._caches.block_tokens))
            if allocation is None:
                return
            task = _PrefillTask(self._queue.pop(order.key), allocation)
            steps = self._prefill(task)
            self._admitted[task.order.key] = task
            self._computing[task.order.key] = _Computation(steps, time.monotonic() + next(steps))

    def _compute(self) -> None:
        """Do one step at most, so that outcomes and new requests never wait long."""
        if self.idle_seconds() == 0:
            key, computation = min(self._computing.items(), key=lambda item: item[1].due)
            seconds = next(computation.steps, None)
            if seconds is None:
                del self._computing[key]
            else:
                computation.due += seconds

    def _prefill(self, task: _PrefillTask) -> Iterator[float]:
        """One request's prefill, which yields the seconds that a model would take before each write."""
        caches, options = self._caches, self._options
        prompt = Prompt.of(task.order.request, task.order.number, caches.block_tokens)
        own = range(caches.depths[0], caches.depths[-1] + 1)
        stream = self._send(task, ready=False) if options.streamed else None

        if own.start:
            yield own.start * options.layer_seconds  # Earlier stages have the prompt first.
        for chunk in _split(range(prompt.tokens), options.chunk_tokens):
            for layers in _split(own, 1 if options.layerwise else None):
                yield len(layers) * options.layer_seconds
                written = caches.write(prompt, task.allocation, layers, chunk)
                task.last_written_at = time.monotonic()
                task.first_written_at = task.first_written_at or task.last_written_at
                if stream is not None and (chunk.stop, layers.stop) != (prompt.tokens, own.stop):
                    so_far = caches.layers_above(layers.stop)
                    self.operations.ready(stream, layers=so_far, end=chunk.stop, after=written)

        is_last_stage = own.stop == options.preset.layers  # No other samples a token.
        aux = prompt.first_token() if is_last_stage else b""
        if stream is not None:
            self.operations.ready(stream, aux=aux, after=written)
        else:
            self._send(task, ready=True, aux=aux, after=written)

    def _send(
        self, task: _PrefillTask, *, ready: bool, aux: bytes = b"", after: object = None
    ) -> fsmkv.Operation:
        order, mover = task.order, self._mover
        call = (mover.push, self._destinations) if self._options.push else (mover.offer,)
        return self.operations.start(
            *call,
            order.key,
            self._caches.named,
            self._caches.blocks(task.allocation),
            end=order.request.tokens,
            aux=aux,
            ready=ready,
            after=after,
            receivers=self._options.decode.receivers,
            timeout=order.timeout,
        )


def _split(whole: range, size: int | None) -> Iterator[range]:
    """In pieces of `size`, or in one."""
    size = size or len(whole)
    return (whole[start : start + size] for start in range(0, len(whole), size))


class _Collected(NamedTuple):
    outcome: fsmkv.Outcome
    at: float


@attrs.define(eq=False)
class _DecodeTask:
    order: Serve
    prompt: Prompt
    block_names: list[int]
    operation: fsmkv.Operation | None = None
    opened_at: float = 0.0
    asked_at: float = 0.0
    hit_tokens: int = 0
    missing: dict[str, list[int]] | None = None  # the blocks to fill, once it has any
    pulls: int = 0
    collected: _Collected | None = None


class Decode:
    """Requests are admitted and retired in order of arrival.

    One may therefore count on a prefix that an earlier one is still fetching: that has landed, or is known
    to have failed, by the time the later one is checked. And all ranks find the same hits, with no word
    to each other.
    """

    def __init__(self, mover: Mover, caches: Caches, options: Options, sources: list[str]) -> None:
        self._mover = mover
        self._caches = caches
        self._options = options
        self._sources = sources
        self.operations = OpenOperations(mover)
        self.pool = caches.pool
        self._queue: deque[_DecodeTask] = deque()
        self._admitted: deque[tuple[_DecodeTask, Allocation]] = deque()
        self._awaited: dict[str, _DecodeTask] = {}
        self._to_withdraw: list[fsmkv.Operation] = []

    def add(self, order: Serve) -> None:
        prompt = Prompt.of(order.request, order.number, self._caches.block_tokens)
        self._queue.append(_DecodeTask(order, prompt, prompt.block_names()))

    def idle_seconds(self) -> float | None:
        return 0.0 if self._admitted and self._admitted[0][0].collected else None

    def step(self) -> Iterator[Received]:
        """Check one request at most, so that the next transfers start without delay."""
        while self._to_withdraw:  # a step after the call, so that it may have got anywhere
            self.operations.withdraw(self._to_withdraw.pop())
        self._admit()  # First, so that a request's call is made before its group's outcome is collected.
        for outcome in self.operations.collect():
            if not (task := self._awaited.pop(outcome.key, None)):
                continue
            if task.order.withdraws and task.pulls == 1 and outcome.status is fsmkv.Status.CANCELLED:
                self.operations.struck[Strike.WITHDRAWAL] += 1
                self._open(task)
            else:
                task.collected = _Collected(outcome, time.monotonic())
        if self._admitted and (collected := self._admitted[0][0].collected):
            yield self._retire(*self._admitted.popleft(), collected)
            self._admit()

    def _admit(self) -> None:
        while self._queue:
            task = self._queue[0]
            allocation = self.pool.allocate(len(task.block_names), task.block_names)
            if allocation is None:
                break
            self._admitted.append((self._queue.popleft(), allocation))
            task.hit_tokens = min(allocation.hits * task.prompt.block_tokens, task.prompt.tokens)
            task.asked_at = time.monotonic()
            task.missing = self._caches.blocks(allocation, allocation.hits)
            if task.operation is None:
                self._open(task)
            else:
                self.operations.ready(task.operation, blocks=task.missing, start=task.hit_tokens)

        # A request that waits for blocks must hold its lease, or prefill would take its own back.
        for task in self._queue:
            if task.operation is None:
                self._open(task)

    def _open(self, task: _DecodeTask) -> None:
        """An expect that was withdrawn is not invited again."""
        order, mover, is_first = task.order, self._mover, not task.pulls
        call = (mover.expect,) if self._options.push and is_first else (mover.pull, self._sources)
        operation = self.operations.start(
            *call,
            order.key,
            self._caches.named,
            task.missing or {},
            start=task.hit_tokens,
            ready=task.missing is not None,
            timeout=order.timeout,
        )
        task.operation, task.opened_at = operation, time.monotonic()
        task.pulls += 1
        self._awaited[order.key] = task
        if order.withdraws and is_first:
            self._to_withdraw.append(operation)

    def _retire(self, task: _DecodeTask, allocation: Allocation, collected: _Collected) -> Received:
        outcome, lost_prefix = collected.outcome, self.pool.lost_prefix(allocation)
        status, wrong = outcome.status.name, None
        if not outcome.ok:
            failure: str | None = f"{status} on decode: {outcome.reason}"
            self.pool.forget(allocation.blocks[allocation.hits :])
        else:
            wrong = self._check(task, allocation, outcome, task.hit_tokens if lost_prefix else 0)
            failure = wrong or (LOST_PREFIX if lost_prefix else None)
            if wrong:
                self.pool.forget(allocation.blocks)
        self.pool.release(allocation)
        # Neither is too early. The second is far too late if this loop was busy checking at the time.
        landed_at = min(task.opened_at + outcome.seconds, collected.at)
        times = task.asked_at, landed_at, outcome.copying + outcome.confirming
        return Received(task.order.number, failure, task.hit_tokens, outcome.nbytes, *times, status, wrong)

    def _check(
        self, task: _DecodeTask, allocation: Allocation, outcome: fsmkv.Outcome, start: int
    ) -> str | None:
        expected = self._caches.nbytes(range(task.hit_tokens, task.prompt.tokens))
        if outcome.nbytes != expected:
            return f"the outcome reports {outcome.nbytes:,} bytes, not {expected:,}"
        if outcome.aux != task.prompt.first_token():
            return f"the first token arrived as {outcome.aux!r}, not {task.prompt.first_token()!r}"
        return self._caches.find_wrong_bytes(task.prompt, allocation, start)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    router, parent = children.inherited()

    def leave_with_the_parent() -> None:
        with contextlib.suppress(EOFError):
            receive(parent)
        children.hang_up(router)

    with contextlib.suppress(EOFError):
        assignment = narrow(receive(parent), Assignment)
        threading.Thread(target=leave_with_the_parent, daemon=True).start()
        run_rank(router, assignment.place, assignment.host_options)


def run_rank(router: Connection, place: Place, host_options: HostOptions) -> None:
    """Serve until the router hangs up."""
    # NumPy copies rows that are shorter than its buffer, which slows writing and checking by a third.
    np.setbufsize(512)
    with router, contextlib.suppress(EOFError):
        try:
            plan = narrow(receive(router), Start).plan
            with _new_engine(plan, place, host_options) as engine:
                agent = FaultAgent(engine)
                _serve(router, agent, plan, *_set_up(router, engine, plan, place))
        except (fsmkv.Error, MemoryError, SurplusOutcomeError) as error:
            send(router, Stopped(str(error) or "out of memory", isinstance(error, SurplusOutcomeError)))
            # Closing with orders unread would reset the connection, and might lose the cause.
            while True:
                receive(router)


def _new_engine(plan: Plan, place: Place, host_options: HostOptions) -> fsmkv.Engine:
    folder = host_options.record
    return fsmkv.Engine(
        listen=host_options.listen,
        advertise=host_options.advertise,
        secret=host_options.secret or None,
        transport=plan.options.transport,
        lease=plan.lease,
        timeout=plan.timeout,
        record=None if folder is None else trace_path(Path(os.fsdecode(folder)), place),
        record_limit=host_options.record_limit,
    )


def _set_up(router: Connection, engine: fsmkv.Engine, plan: Plan, place: Place) -> tuple[Mover, Scheduler]:
    caches = Caches(engine, plan, place, _enter_device(plan.options, place))
    send(router, Listening(engine.address))
    while isinstance(message := receive(router), Clock):
        send(router, Clock(time.monotonic()))
    addresses = narrow(message, Addresses)

    scheduler: Scheduler
    if place.role is Role.PREFILL:
        mover = _act_as_one(engine, addresses.prefill)
        scheduler = Prefill(mover, caches, plan.options, addresses.decode)
        transports = set()
    else:
        mover = _act_as_one(engine, place.own_server(addresses.decode))
        scheduler = Decode(mover, caches, plan.options, addresses.prefill)
        transports = _link(engine, addresses.prefill, plan.timeout / 2)
    send(router, Ready(transports))
    return mover, scheduler


def _enter_device(options: Options, place: Place) -> str:
    """Makes it this thread's, and returns its name."""
    if (number := device(options.device)) is None:
        return "cpu"
    if options.device == "cuda":
        number = options.places(*Role).index(place) % cuda.runtime().getDeviceCount()
    cuda.require_device(number)
    cuda.runtime().setDevice(number)
    return f"cuda:{number}"


def _act_as_one(engine: fsmkv.Engine, ranks: list[str]) -> Mover:
    return fsmkv.Transceiver(engine, ranks) if len(ranks) > 1 else engine


def _link(engine: fsmkv.Engine, peers: list[str], timeout: float) -> set[str]:
    """This spares the first requests the handshakes, and refuses a run in which all of them would fail."""
    outcome = engine.link(peers, timeout=timeout).wait()
    if outcome and not outcome.ok:
        raise fsmkv.Error(outcome.reason)
    return {name for peer, name in engine.stats()["transports"].items() if peer in peers}


def _serve(router: Connection, agent: FaultAgent, plan: Plan, mover: Mover, scheduler: Scheduler) -> NoReturn:
    with selectors.DefaultSelector() as selector:
        selector.register(router, selectors.EVENT_READ)
        selector.register(mover, selectors.EVENT_READ)
        while True:
            seconds = scheduler.idle_seconds()
            while any(key.fileobj is router for key, _ in selector.select(seconds)):
                match receive(router):
                    case CancelOne(choice):
                        scheduler.operations.interrupts.last_for(INTERRUPTS_AT_A_CANCEL_SECONDS)
                        scheduler.operations.cancel_one(choice)
                    case CutLink() as order:
                        agent.cut(order)
                    case BeBusy(spell):
                        keep_python_busy(spell)
                        scheduler.operations.interrupts.last_for(spell)
                    case UnlinkAll():
                        blocks, struck = scheduler.pool.in_use, scheduler.operations.struck
                        send(router, agent.unlink_all(blocks, 2 * plan.lease, struck))
                    case order:
                        scheduler.add(narrow(order, Serve))
                seconds = 0
            for report in scheduler.step():
                send(router, report)


if __name__ == "__main__":
    main()
