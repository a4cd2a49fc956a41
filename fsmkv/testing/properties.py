"""Hypothesis state machines over the whole API. Unlike a seed, a failure here shrinks to a few calls.

This module needs the `testing` extra.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from fsmkv.errors import Error
from fsmkv.testing.blocks import BLOCKS, LAYERS, MODELS, SHARES, TOKENS
from fsmkv.testing.breach import BreachError
from fsmkv.testing.callers import ADDRESSES, LEASE, NOBODY, SILENCE, STRANGER, Call, Caller, Cluster
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.seeded import USUAL_SECONDS, Faults
from fsmkv.testing.simulation import Simulation

ranks = st.sampled_from(ADDRESSES)
addresses = ranks | st.sampled_from([*ADDRESSES, NOBODY, STRANGER])
keys = st.sampled_from("xy")
shares = st.just("whole") | st.sampled_from(list(SHARES))
models = st.sampled_from(MODELS)
starts = st.just(0) | st.integers(0, TOKENS)
timeouts = st.sampled_from([None, 5 * USUAL_SECONDS, LEASE / 2])
waits = st.sampled_from([0, 2 * USUAL_SECONDS, 20 * USUAL_SECONDS, LEASE])
picks = st.integers(0, 5)  # which of a caller's recent calls
yes_or_no = st.booleans()
terms = st.sampled_from([{}, {"keep": True}, {"receivers": 2}, {"lease": LEASE / 10}])


class Calls(RuleBasedStateMachine):
    """Any order of calls on three healthy engines. `Caller` judges each outcome, and `Cluster` the end."""

    cluster: Cluster

    def __init__(self) -> None:
        super().__init__()
        self.simulation = Simulation()

    @initialize(seed=st.integers(0, 1000), transport=st.sampled_from(["shm", "tcp"]), is_tight=yes_or_no)
    def start(self, seed: int, transport: str, is_tight: bool) -> None:
        self.simulation = Simulation(seed)
        self.cluster = Cluster(self.simulation, transport, max_links=1 if is_tight else len(ADDRESSES))

    @rule(source=ranks, reader=ranks, key=keys, pushed=yes_or_no, caches=models, named=yes_or_no, steps=picks)
    def transfer(self, source: str, reader: str, key: str, pushed: bool, steps: int, **options: Any) -> None:
        """Both halves at once, left part of the way through."""
        self._on(source, lambda caller: caller.send(key, reader if pushed else None, **options))
        self._on(reader, lambda caller: caller.receive(key, None if pushed else source, **options))
        self.simulation.run(2 * steps * USUAL_SECONDS)

    @rule(at=ranks, key=keys, to=st.none() | addresses, ready=yes_or_no, terms=terms, timeout=timeouts)
    def offer_or_push(self, at: str, key: str, to: str | None, terms: dict[str, Any], **options: Any) -> None:
        self._on(at, lambda caller: caller.send(key, to, **terms, **options))

    @rule(
        at=ranks,
        key=keys,
        source=st.none() | addresses,
        share=shares,
        start=starts,
        ready=yes_or_no,
        wait=st.just(True) | yes_or_no,
        timeout=timeouts,
    )
    def pull_or_expect(self, at: str, key: str, source: str | None, **options: Any) -> None:
        self._on(at, lambda caller: caller.receive(key, source, **options))

    @rule(at=ranks, pick=picks, layers=st.integers(0, LAYERS), end=st.integers(0, TOKENS))
    def ready(self, at: str, pick: int, layers: int, end: int) -> None:
        self._on_one(at, pick, Caller.unready, lambda caller, call: caller.declare(call, layers, end))

    @rule(at=ranks, pick=picks)
    def last_ready(self, at: str, pick: int) -> None:
        self._on_one(at, pick, Caller.unready, Caller.declare_all)

    @rule(at=ranks, pick=picks)
    def cancel(self, at: str, pick: int) -> None:
        self._on_one(at, pick, Caller.recent, Caller.cancel)

    @rule(at=ranks, pick=picks)
    def withdraw(self, at: str, pick: int) -> None:
        self._on_one(at, pick, Caller.recent, Caller.withdraw)

    @rule(at=ranks, source=addresses, key=keys)
    def decline(self, at: str, source: str, key: str) -> None:
        self._on(at, lambda caller: caller.decline(source, key))

    @rule(at=ranks, key=keys)
    def refuse(self, at: str, key: str) -> None:
        self._on(at, lambda caller: caller.engine.refuse(key))

    @rule(at=ranks, key=keys, share=shares, start=starts)
    def copy(self, at: str, key: str, share: str, start: int) -> None:
        self._on(at, lambda caller: caller.copy(key, share=share, start=start))

    @rule(at=ranks, peers=st.lists(addresses, max_size=3), timeout=timeouts)
    def link(self, at: str, peers: list[str], timeout: float | None) -> None:
        self._on(at, lambda caller: caller.link(peers, timeout or LEASE))

    @rule(at=ranks, peers=st.lists(addresses, max_size=3), force=yes_or_no, timeout=timeouts)
    def unlink(self, at: str, peers: list[str], force: bool, timeout: float | None) -> None:
        self._on(at, lambda caller: caller.unlink(peers, timeout or LEASE, force=force))

    @rule(at=ranks, timeout=waits, at_least=picks, at_most=st.none() | picks)
    def poll(self, at: str, timeout: float, at_least: int, at_most: int | None) -> None:
        self._caller(at).poll(timeout, at_least=at_least, at_most=at_most)

    @rule(at=ranks, pick=picks, timeout=waits)
    def wait(self, at: str, pick: int, timeout: float) -> None:
        self._on_one(at, pick, Caller.recent, lambda caller, call: caller.wait(call, timeout))

    @rule(at=ranks, blocks=st.sampled_from([[-1], [BLOCKS], [0, 0]]))
    def make_a_mistake(self, at: str, blocks: list[int]) -> None:
        caller = self._caller(at)
        for allocator in caller.allocators.values():
            with contextlib.suppress(Error):
                caller.engine.expect("mistake", allocator.cache, blocks)
                raise BreachError(f"the blocks {blocks} were accepted")

    @rule(at=ranks)
    def close_caches(self, at: str) -> None:
        self._on(at, Caller.close_caches)

    @rule(at=ranks, timeout=waits)
    def close_and_start_again(self, at: str, timeout: float) -> None:
        caller = self._caller(at)
        caller.engine.close(timeout)
        self.cluster.restart(caller)

    @invariant()
    def statistics_count_what_is_open(self) -> None:
        for caller in self.cluster.callers:
            if (counted := caller.engine.stats()["open"]) != len(caller.open):
                raise BreachError(f"stats() counts {counted} open operations of {len(caller.open)}")

    def teardown(self) -> None:
        if hasattr(self, "cluster") and sys.exception() is None:
            self.cluster.recover()
            self.simulation.check()

    def _caller(self, address: str) -> Caller:
        return self.cluster.callers[ADDRESSES.index(address)]

    def _on(self, address: str, act: Callable[[Caller], object]) -> None:
        if (caller := self._caller(address)).takes_work:
            act(caller)

    def _on_one(
        self,
        address: str,
        pick: int,
        among: Callable[[Caller], Sequence[Call]],
        act: Callable[[Caller, Call], object],
    ) -> None:
        if calls := among(self._caller(address)):
            self._on(address, lambda caller: act(caller, calls[pick % len(calls)]))


class CallsAndFaults(Calls):
    @rule(at=ranks)
    def crash_and_restart(self, at: str) -> None:
        self.cluster.restart(self._caller(at))

    @rule(at=ranks, seconds=waits | st.just(2 * SILENCE))
    def pause(self, at: str, seconds: float) -> None:
        self.simulation.pause(self._caller(at).engine, seconds)

    @rule(at=ranks, seconds=waits | st.just(2 * SILENCE))
    def stall(self, at: str, seconds: float) -> None:
        self.simulation.stall(self._caller(at).engine, seconds)

    @rule(at=ranks, peer=ranks)
    def cut(self, at: str, peer: str) -> None:
        self.simulation.cut(self._caller(at).engine, self._caller(peer).engine)

    @rule(at=ranks)
    def replace_silently(self, at: str) -> None:
        self.cluster.restart(self._caller(at), silently=True)

    @rule(at=ranks, seconds=waits | st.just(2 * SILENCE))
    def partition(self, at: str, seconds: float) -> None:
        self.simulation.partition(self._caller(at).engine, seconds)

    @rule(at=ranks)
    def corrupt(self, at: str) -> None:
        self.simulation.corrupt(self._caller(at).engine)

    @rule(at=ranks)
    def fail_copy(self, at: str) -> None:
        self.simulation.fail_copy(self._caller(at).engine)

    @rule(messages=yes_or_no, copies=yes_or_no, longest=waits)
    def slow_down(self, messages: bool, copies: bool, longest: float) -> None:
        self.simulation.faults = Faults(delay=messages / 2, slow_copy=copies / 2, longest_delay=longest)

    @rule(seconds=waits | st.just(SILENCE))
    def let_time_pass(self, seconds: float) -> None:
        self.simulation.run(seconds)


MACHINES = (Calls, CallsAndFaults)


def run_machine(machine: type[Calls], *, seed: int | None = None, examples: int | None = None) -> Coverage:
    """Raises the smallest failure, with notes of its calls and traces. The defaults are the profile's."""
    coverage, latest = Coverage(), list[Calls]()

    def note_latest() -> None:
        if latest and hasattr(latest[0], "cluster"):
            coverage.add(latest[0].cluster.world.covered())

    def new_machine() -> Calls:
        note_latest()
        latest[:] = [machine()]
        return latest[0]

    settings = hypothesis.settings(
        max_examples=examples or hypothesis.settings().max_examples,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    factory = new_machine if seed is None else hypothesis.seed(seed)(new_machine)
    try:
        run_state_machine_as_test(factory, settings=settings)  # type: ignore[arg-type]
    except Exception as failure:
        latest[0].simulation._explain(failure)  # Hypothesis ends by running its smallest example again
        raise
    note_latest()
    return coverage
