"""Careful callers of simulated engines, which hold every outcome to the promises.

A `Cluster` has three `Caller`s. Each knows an open operation as a `Call`, which holds an `Allocation` of
blocks in each of its caches.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from fsmkv.entities import limits
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.errors import Error
from fsmkv.runtime.engine import Addresses
from fsmkv.runtime.operation import Operation
from fsmkv.runtime.service import Phase
from fsmkv.testing import invariants
from fsmkv.testing.blocks import LAYERS, SHARES, TOKENS, Allocation, BlockAllocator, for_each_cache, traits
from fsmkv.testing.breach import BreachError, require
from fsmkv.testing.seeded import LONGEST_JOB_LAG_SECONDS
from fsmkv.testing.simulation import SimulatedEngine, SimulatedEvent, Simulation

LEASE = 2.0
TIMEOUT = 8.0
SILENCE = LEASE + limits.SILENCE_BEYOND_A_LEASE_SECONDS  # after which a peer is taken for dead
LONGEST_TIMEOUT = limits.LEASES_IN_A_TIMEOUT * LEASE

ADDRESSES = ("a:1", "b:1", "c:1")
NOBODY, STRANGER = "nobody:1", "stranger:1"  # where nothing listens, and an engine with another secret

_WINDOW = 3  # the tokens that a windowed cache holds, if it has a range of its own

# For an engine's own jobs to notice a stop and be reported. No peer has any part in it.
_GRACE_SECONDS = 3 * LONGEST_JOB_LAG_SECONDS
_GPU_FAULT = "a simulated fault of the GPU"


class Cluster:
    """Three callers in one simulation, and what must hold of them once the faults have stopped."""

    def __init__(self, simulation: Simulation, transport: str, max_links: int) -> None:
        self.simulation = simulation
        self.world = simulation._world
        self.callers: list[Caller] = []
        self._max_links = max_links
        self._has_lost_a_host = False  # whose links last until their silence is counted out
        for address, block_tokens in zip(ADDRESSES, (3, 4, 6), strict=True):
            engine = simulation.engine(
                listen=address, transport=transport, lease=LEASE, timeout=TIMEOUT, max_links=max_links
            )
            self.callers.append(Caller(engine, block_tokens))
        simulation.engine(listen=STRANGER, secret="another")

    def restart(self, caller: Caller, *, silently: bool = False) -> None:
        if caller in self.callers:
            self._has_lost_a_host |= silently
            restart = self.simulation.replace if silently else self.simulation.restart
            successor = Caller(restart(caller.engine), caller.block_tokens)
            self.callers[self.callers.index(caller)] = successor

    def recover(self) -> None:
        """With no more faults, all that is open ends, nothing stays held, and new transfers succeed."""
        self.simulation.heal()
        for caller in self.callers:
            caller.gpu_lag = lambda: None
        self._let_operations_end()
        for caller in list(self.callers):
            caller.require_all_collected()
            if not caller.takes_work:
                self.restart(caller)
        if self._has_lost_a_host:
            self.world.run(SILENCE + LEASE)
        let_memories_lapse(self.simulation, [caller.engine for caller in self.callers])
        for caller in self.callers:
            require_nothing_held(caller.engine)
        self._require_success()
        for caller in self.callers:
            caller.close_caches()
            caller.engine.close()
            core = caller.process.core
            held = invariants.held_for_work(core) + invariants.held_for_peers(core)
            require(not held, f"{caller.engine!r} holds {' and '.join(held)} after close()")
            require(not caller.process.memories, f"{caller.engine!r} holds memory after close()")

    def _open_calls(self) -> list[tuple[Caller, Call]]:
        return [(caller, call) for caller in self.callers for call in caller.open.values()]

    def _let_operations_end(self) -> None:
        give_up_at = self.world.now + 2 * LONGEST_TIMEOUT
        while self.world.now < give_up_at and any(call.due < math.inf for _, call in self._open_calls()):
            self.world.run(LEASE / 4)
        for caller, call in self._open_calls():
            if call.due == math.inf:
                caller.cancel(call)
        self.world.run(2 * _GRACE_SECONDS)
        if stuck := [f"{call.operation!r} in {call.operation.state}" for _, call in self._open_calls()]:
            raise BreachError(f"these never ended: {', '.join(stuck)}")

    def _require_success(self) -> None:
        has_room = self._max_links >= len(self.callers)  # an engine may be linked to itself
        allowed = {Status.OK} if has_room else {Status.OK, Status.LIMIT}
        for source, target in itertools.permutations(self.callers, 2):
            key = f"from {source.engine.address} to {target.engine.address}"
            offer, pull = source.send(key), target.receive(key, source.engine.address)
            outcome = pull and pull.operation.wait(TIMEOUT)
            if not (offer and outcome and outcome.status in allowed):
                raise BreachError(f"with no faults left, a new transfer still fails: {outcome}")
            source.cancel(offer)
            source.wait(offer, TIMEOUT)


def let_memories_lapse(simulation: Simulation, engines: list[SimulatedEngine]) -> None:
    """Asleep, as minutes of heartbeats would cost more than the run. Each waking may start a memory."""
    for _ in range(2):
        for engine in engines:
            simulation.pause(engine, 2 * limits.MEMORY_OF_A_FAILURE_SECONDS)
        simulation.run(2 * limits.MEMORY_OF_A_FAILURE_SECONDS + LEASE / 4)


def require_nothing_held(engine: SimulatedEngine) -> None:
    process = engine._process
    core = process.core
    held = invariants.held_for_work(core) + invariants.held_until_it_lapses(core)
    if held := held + invariants.held_on(process.board):
        raise BreachError(f"{engine!r} is idle, but still holds {' and '.join(held)}")
    require(process.ends.keys() == core.links.keys(), f"{engine!r} is idle, but lacks one socket a link")
    require(invariants.count_peers(core) <= core.settings.max_links, f"{engine!r} has too many links")


class Caller:
    """The caller of one engine. It spoils and reuses blocks at the moment that an outcome hands them back."""

    def __init__(self, engine: SimulatedEngine, block_tokens: int) -> None:
        self.engine = engine
        self.block_tokens = block_tokens
        self.process = engine._process
        self.open: dict[tuple[str, str], Call] = {}
        self._latest: Call | None = None  # to have ended
        self.allocators: dict[tuple[str, str], BlockAllocator] = {}
        self._uncollected: dict[int, Outcome] = {}
        self._coverage = self.process.world.coverage
        # How long the next piece of GPU work takes: None if there is none, and negative if it fails.
        self.gpu_lag: Callable[[], float | None] = lambda: None

    @property
    def takes_work(self) -> bool:
        return self.process.runs_python and self.engine._service.phase is Phase.RUNNING

    def recent(self) -> list[Call]:
        """The open calls, and one that has ended, as a caller may not yet know that it has."""
        return [*self.open.values(), *([self._latest] if self._latest else [])]

    def unready(self) -> list[Call]:
        """Those of them that were made with `ready=False`."""
        return [call for call in self.recent() if call.operation._unready]

    def send(
        self,
        key: str,
        destination: Addresses | None = None,
        *,
        share: str = "whole",
        caches: Sequence[str] = ("full",),
        named: bool = False,
        start: int = 0,
        ready: bool = True,
        keep: bool = False,
        receivers: int = 1,
        lease: float | None = None,
        timeout: float | None = None,
    ) -> Call | None:
        if not (held := self._take(key, share, caches, start, named=named)):
            return None
        by_default = math.inf if keep else limits.LEASES_IN_A_TIMEOUT * (lease or LEASE)
        call = Call("send", timeout or by_default, sources=held, is_ready=ready, is_named=named)
        call.receivers = 1 if keep else receivers
        after = self._write(call, LAYERS, TOKENS) if ready else None
        offer = self.engine.offer if destination is None else partial(self.engine.push, destination)
        options: dict[str, Any] = {"start": call.start, "end": TOKENS, "timeout": timeout}
        options |= {"keep": True} if keep else {"receivers": receivers, "lease": lease}
        aux = key.encode() if ready else b""
        return self._start(
            call,
            key,
            lambda: offer(key, *call.cache_and_blocks(), aux=aux, ready=ready, after=after, **options),
        )

    def receive(
        self,
        key: str,
        source: Addresses | None = None,
        *,
        share: str = "whole",
        caches: Sequence[str] = ("full",),
        named: bool = False,
        start: int = 0,
        end: int | None = None,
        ready: bool = True,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Call | None:
        if not (held := self._take(key, share, caches, start, named=named)):
            return None
        end = None if end is None else max(start, end)
        patience = timeout or self.process.options.settings.timeout
        call = Call("receive", patience, targets=held, is_ready=ready, is_named=named)
        call.end = TOKENS if end is None else end
        pull = self.engine.expect if source is None else partial(self.engine.pull, source, wait=wait)
        options: dict[str, Any] = {"start": call.start, "end": end, "ready": ready, "timeout": timeout}
        return self._start(
            call, key, lambda: pull(key, *call.cache_and_blocks(), after=self._clear(call), **options)
        )

    def copy(self, key: str, *, share: str = "whole", start: int = 0) -> Call | None:
        origin, goal = self._allocator("whole", "full"), self._allocator(share, "window")
        if not (origin.has_room and goal.has_room):
            return None
        source, target = origin.take(key, start), goal.take(key, start)
        copy = partial(self.engine.copy, key, origin.cache, source.blocks, goal.cache, target.blocks)
        call = Call("copy", math.inf, [source], [target])
        return self._start(
            call, key, lambda: copy(start=start, end=TOKENS, after=self._write(call, LAYERS, TOKENS))
        )

    def link(self, addresses: Sequence[str], timeout: float) -> Call | None:
        call = Call("link", timeout, addresses=addresses)
        return self._start(call, "", lambda: self.engine.link(addresses, timeout=timeout))

    def unlink(self, addresses: Sequence[str], timeout: float, *, force: bool) -> Call | None:
        call = Call("link", 0 if force else timeout, addresses=addresses)
        return self._start(call, "", lambda: self.engine.unlink(addresses, force=force, timeout=timeout))

    def decline(self, source: str, key: str) -> None:
        try:
            self.engine.decline(source, key)
        except Error as problem:
            if "limit" not in str(problem):
                raise

    def declare(self, call: Call, layers: int, end: int) -> None:
        """Write that much of a transfer that is not ready, or make room for it."""
        if not call.is_ready and not call.operation.outcome:
            held = (call.sources or call.targets)[0]
            end = max(held.start, min(end, call.end))
            after = self._write(call, layers, end)
            self._ready(call, layers=min(layers, len(held.allocator.layers)), end=end, after=after)

    def declare_all(self, call: Call) -> None:
        """The last `ready()`, which is harmless if it is repeated or late."""
        if call.is_ready or call.operation.outcome:
            call.operation.ready()
            return
        call.is_ready = True
        aux = call.operation.key.encode() if call.sources else None
        self._ready(call, aux=aux, after=self._write(call, LAYERS, TOKENS))

    def cancel(self, call: Call) -> None:
        self._expect_within(call, 0)
        call.operation.cancel()

    def withdraw(self, call: Call) -> None:
        """Unlike a cancel, one that comes too late waits for the source's answer."""
        if call.role == "receive":
            if call.operation.state != "CONFIRMING":
                self._expect_within(call, 0)
            self._coverage.traits["withdrawals"] += not call.operation.outcome
            call.operation.withdraw()

    def close_caches(self) -> None:
        for name, allocator in list(self.allocators.items()):
            held = [each for call in self.open.values() for each in (*call.sources, *call.targets)]
            is_used = any(each.allocator is allocator for each in held)
            try:
                allocator.cache.close()
            except Error:
                require(is_used, "a cache that nothing uses could not be closed")
            else:
                require(not is_used, "a cache was closed while in use")
                self.allocators.pop(name).require_untouched()

    def poll(self, timeout: float = 0, **options: Any) -> None:
        for outcome in self.engine.poll(timeout, **options):
            require(self._uncollected.pop(id(outcome), None), f"poll() repeated this: {outcome.reason}")

    def wait(self, call: Call, timeout: float) -> None:
        outcome = call.operation.wait(timeout)
        require(outcome is call.operation.outcome, "wait() did not give the operation's outcome")
        self._uncollected.pop(id(outcome), None)

    def require_all_collected(self) -> None:
        self.poll()
        require(not self._uncollected, f"poll() never gave {list(self._uncollected.values())}")

    def _write(self, call: Call, layers: int, end: int) -> SimulatedEvent | None:
        """Fill the sources now, or on a GPU that will have done so when the returned event passes."""

        def write() -> None:
            for source in call.sources:
                source.write(layers, end)

        if not (after := self._on_the_gpu(call, write)):
            write()
        return after

    def _clear(self, call: Call) -> SimulatedEvent | None:
        """The GPU may still be using the targets, which then must not change."""

        def check() -> None:
            for target in call.targets:
                target.require_untouched_outside(0, "A pull did not wait for its event.")

        return self._on_the_gpu(call, check)

    def _on_the_gpu(self, call: Call, work: Callable[[], None]) -> SimulatedEvent | None:
        if (lag := self.gpu_lag()) is None:
            return None
        event, failure = SimulatedEvent(), _GPU_FAULT if lag < 0 else None

        def run() -> None:
            if not (call.is_released or failure):
                work()
            event.complete(failure)

        self.process.after(abs(lag), run)
        return event

    def _allocator(self, share: str, kind: str) -> BlockAllocator:
        if (share, kind) not in self.allocators:
            block_tokens = self.block_tokens + (kind == "window")
            self.allocators[share, kind] = BlockAllocator(self.engine, kind, SHARES[share], block_tokens)
        return self.allocators[share, kind]

    def _take(
        self, key: str, share: str, caches: Sequence[str], start: int, *, named: bool
    ) -> list[Allocation]:
        allocators = [self._allocator(share, kind) for kind in caches]
        if not all(allocator.has_room for allocator in allocators):
            return []
        starts = {"window": max(start, TOKENS - _WINDOW)} if named else {}
        return [each.take(f"{key} in {each.kind}", starts.get(each.kind, start)) for each in allocators]

    def _start(self, call: Call, key: str, begin: Callable[[], Operation]) -> Call | None:
        is_taken = (call.role, key) in self.open
        try:
            call.operation = begin()
        except Error as problem:
            require(is_taken, f"a call that is no mistake raised: {problem}")
            call.release()
            return None
        require(not is_taken, f"key {key!r} is open twice")
        self.open[call.role, call.operation.key] = call
        if call.is_ready or call.role == "send":
            self._expect_within(call, call.timeout)
        self.engine._when_ended(call.operation, partial(self._check, call))
        return call

    def _ready(self, call: Call, **progress: Any) -> None:
        if call.withheld is not None:
            progress["blocks"], call.withheld = call.withheld, None
        self._expect_within(call, call.timeout)
        call.operation.ready(**progress)

    def _expect_within(self, call: Call, seconds: float) -> None:
        call.due = min(call.due, self.process.uptime + seconds + _GRACE_SECONDS)

    def _check(self, call: Call) -> None:
        outcome = call.operation.outcome
        if outcome is None:
            raise BreachError(f"{call.operation!r} was reported with no outcome")
        self._latest = self.open.pop((call.role, outcome.key))
        self._uncollected[id(outcome)] = outcome
        self._coverage.count(call.role, outcome, call.traits)
        if not self.engine.crashed:
            if (lateness := self.process.uptime - call.due) > 0:
                raise BreachError(f"this outcome came {lateness:.3f} s too late: {outcome.reason}")
            call.check(outcome)
        call.release()


@attrs.define(eq=False)
class Call:
    """An operation as its caller knows it, and what its outcome must be."""

    role: str  # "send", "receive", "copy" or "link": each has its own keys
    timeout: float
    sources: Sequence[Allocation] = ()
    targets: Sequence[Allocation] = ()
    end: int = TOKENS
    addresses: Sequence[str] = ()
    receivers: int = 1
    is_named: bool = False  # its caches pair by name, and not by position
    is_ready: bool = True
    is_released: bool = False
    withheld: Any = None  # blocks that the first ready() will append
    due: float = math.inf  # in the process's uptime, so that its own pauses are not held against it
    operation: Operation = attrs.field(init=False)

    @property
    def start(self) -> Any:
        held = self.sources or self.targets
        return self._for_each([allocation.start for allocation in held]) if self.is_named else held[0].start

    @property
    def traits(self) -> set[str]:
        if self.targets:
            return traits(self.targets, named=self.is_named)
        return {"for several receivers"} if self.receivers > 1 else set()

    def cache_and_blocks(self) -> tuple[Any, Any]:
        """A transfer's arguments. One that is not ready starts with only its first blocks."""
        held = self.sources or self.targets
        blocks = [allocation.blocks if self.is_ready else allocation.blocks[:1] for allocation in held]
        if not self.is_ready:
            self.withheld = self._for_each([allocation.blocks[1:] for allocation in held])
        return self._for_each([allocation.allocator.cache for allocation in held]), self._for_each(blocks)

    def check(self, outcome: Outcome) -> None:
        if self.role == "link":
            self._check_batch(outcome)
        elif outcome.ok:
            self._check_success(outcome)
        else:
            self._check_failure(outcome)

    def release(self) -> None:
        self.is_released = True
        for allocation in (*self.sources, *self.targets):
            allocation.release()

    def _for_each(self, values: list[Any]) -> Any:
        return for_each_cache(self.sources or self.targets, values, named=self.is_named)

    def _check_success(self, outcome: Outcome) -> None:
        if self.targets:
            aux = b"" if self.role == "copy" else outcome.key.encode()
            ranges = tuple((target.start, self.end) for target in self.targets)
            if (outcome.ranges, outcome.aux) != (ranges, aux):
                raise BreachError(f"{outcome} with aux {outcome.aux!r} should have {ranges} and {aux!r}")
            offered = self.operation.offered
            if self.role != "copy" and not (offered and offered.aux == aux):
                raise BreachError(f"{outcome} was offered {offered}")
        if self.operation.nbytes != outcome.nbytes:
            raise BreachError(f"{outcome} has moved {self.operation.nbytes} bytes")
        for target in self.targets:
            if target.allocator.layout.model:
                raise BreachError(f"{outcome.reason} But the two sides hold different models.")
            target.require_filled(self.end, outcome.reason)

    def _check_failure(self, outcome: Outcome) -> None:
        require(repr(outcome.key) in outcome.reason, f"this does not name its key: {outcome.reason}")
        may_fail = self.role == "copy" or _GPU_FAULT in outcome.reason
        require(may_fail or outcome.status is not Status.FAILED, outcome.reason)
        for target in self.targets:
            target.require_untouched_outside(self.end, outcome.reason)

    def _check_batch(self, outcome: Outcome) -> None:
        require(set(outcome.peers) == set(self.addresses), f"{outcome.peers} does not match {self.addresses}")
        is_ok = all(status is Status.OK for status in outcome.peers.values())
        require(outcome.ok == is_ok, f"{outcome.status} does not sum up {outcome.peers}")
