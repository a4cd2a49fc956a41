"""A careful caller of one simulated engine, which holds every outcome to the promises."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fsmkv.entities.limits import LEASES_IN_A_TIMEOUT
from fsmkv.entities.outcome import Outcome
from fsmkv.errors import Error
from fsmkv.runtime.engine import Addresses
from fsmkv.runtime.operation import Operation
from fsmkv.testing.breach import BreachError, require
from fsmkv.testing.simulator.event import SimulatedEvent
from fsmkv.testing.simulator.faults import LONGEST_JOB_LAG_SECONDS
from fsmkv.testing.simulator.simulation import SimulatedEngine
from fsmkv.testing.workloads.calls import GPU_FAULT, Call
from fsmkv.testing.workloads.pools import LAYERS, SHARES, TOKENS, Holding, Pool

# For an engine's own jobs to notice a stop and be reported. No peer has any part in it.
GRACE_SECONDS = 3 * LONGEST_JOB_LAG_SECONDS


class Caller:
    """It spoils and reuses blocks at the moment that an outcome hands them back."""

    def __init__(self, engine: SimulatedEngine, block_tokens: int, tally: Counter[str]) -> None:
        self.engine = engine
        self.block_tokens = block_tokens
        self.service = engine._service
        self.open: dict[tuple[str, str], Call] = {}
        self._latest: Call | None = None  # to have ended
        self.pools: dict[tuple[str, int], Pool] = {}
        self._uncollected: dict[int, Outcome] = {}
        self._tally = tally
        # How long the next piece of GPU work takes: None if there is none, and negative if it fails.
        self.gpu_lag: Callable[[], float | None] = lambda: None

    @property
    def takes_work(self) -> bool:
        return self.service.process.is_running and not self.service.closing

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
        caches: int = 1,
        start: int = 0,
        ready: bool = True,
        keep: bool = False,
        timeout: float | None = None,
    ) -> Call | None:
        if not (held := self._take(key, share, caches, start)):
            return None
        by_default = math.inf if keep else LEASES_IN_A_TIMEOUT * self.service.settings.lease
        call = Call("send", timeout or by_default, sources=held, is_ready=ready)
        after = self._write(call, LAYERS, TOKENS) if ready else None
        offer = self.engine.offer if destination is None else partial(self.engine.push, destination)
        options: dict[str, Any] = {"start": start, "end": TOKENS, "keep": keep, "timeout": timeout}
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
        caches: int = 1,
        start: int = 0,
        end: int | None = None,
        ready: bool = True,
        timeout: float | None = None,
    ) -> Call | None:
        if not (held := self._take(key, share, caches, start)):
            return None
        end = None if end is None else max(start, end)
        call = Call("receive", timeout or self.service.settings.timeout, targets=held, is_ready=ready)
        call.end = TOKENS if end is None else end
        pull = self.engine.expect if source is None else partial(self.engine.pull, source)
        options: dict[str, Any] = {"start": start, "end": end, "ready": ready, "timeout": timeout}
        return self._start(
            call, key, lambda: pull(key, *call.cache_and_blocks(), after=self._clear(call), **options)
        )

    def copy(self, key: str, *, share: str = "whole", start: int = 0) -> Call | None:
        origin, goal = self._pool("whole", 0), self._pool(share, 1)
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
            self._ready(call, layers=min(layers, len(held.pool.layers)), end=end, after=after)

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

    def close_caches(self) -> None:
        for name, pool in list(self.pools.items()):
            is_used = any(h.pool is pool for c in self.open.values() for h in (*c.sources, *c.targets))
            try:
                pool.cache.close()
            except Error:
                require(is_used, "a cache that nothing uses could not be closed")
            else:
                require(not is_used, "a cache was closed while in use")
                self.pools.pop(name).require_untouched()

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
        event, failure = SimulatedEvent(), GPU_FAULT if lag < 0 else None

        def run() -> None:
            if not (call.is_released or failure):
                work()
            event.complete(failure)

        self.service.process.after(abs(lag), run)
        return event

    def _pool(self, share: str, position: int) -> Pool:
        if (share, position) not in self.pools:
            self.pools[share, position] = Pool(self.engine, SHARES[share], self.block_tokens + position)
        return self.pools[share, position]

    def _take(self, key: str, share: str, caches: int, start: int) -> list[Holding]:
        pools = [self._pool(share, position) for position in range(caches)]
        if not all(pool.has_room for pool in pools):
            return []
        return [pool.take(f"{key} in {position}", start) for position, pool in enumerate(pools)]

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
        self.service.when_ended(call.operation._slot, partial(self._judge, call))
        return call

    def _ready(self, call: Call, **progress: Any) -> None:
        if call.withheld is not None:
            progress["blocks"] = call.withheld if len(call.withheld) > 1 else call.withheld[0]
            call.withheld = None
        self._expect_within(call, call.timeout)
        call.operation.ready(**progress)

    def _expect_within(self, call: Call, seconds: float) -> None:
        call.due = min(call.due, self.service.process.uptime + seconds + GRACE_SECONDS)

    def _judge(self, call: Call) -> None:
        outcome = call.operation.outcome
        if outcome is None:
            raise BreachError(f"{call.operation!r} was reported with no outcome")
        self._latest = self.open.pop((call.role, outcome.key))
        self._uncollected[id(outcome)] = outcome
        self._tally[f"{call.role} {outcome.status}"] += 1
        if not self.engine.crashed:
            lateness = self.service.process.uptime - call.due
            require(lateness <= 0, f"this outcome came {lateness:.3f} s too late: {outcome.reason}")
            call.judge(outcome)
        call.release()
