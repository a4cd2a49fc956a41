"""Tests for a scheduler of your own, on simulated engines. This module needs the `testing` extra."""

import contextlib
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import hypothesis
from hypothesis.errors import NoSuchExample

from fsmkv.errors import Error, shown
from fsmkv.layout.layout import MAX_AXIS, Layout
from fsmkv.layout.numbers import whole
from fsmkv.runtime.engine import Engine
from fsmkv.testing.schedulers import stand_ins
from fsmkv.testing.schedulers.adapter import Adapter, Request
from fsmkv.testing.schedulers.router import Role, Router
from fsmkv.testing.schedulers.scripts import Script, drills, scripts
from fsmkv.testing.simulation import Simulation
from fsmkv.workload.files import read_workload
from fsmkv.workload.requests import WorkloadError

__all__ = ["Adapter", "Request", "SchedulerContract"]

_SHORT_CLOCKS = {"lease": 2.0, "timeout": 8.0}
_BLOCKS_IN_A_PROMPT = 4


class SchedulerContract:
    """The tests for a scheduler. Subclass this under a name that starts with `Test`.

    Set `layout` to your cache's, or to a dict for named caches. Override `prefill`, `decode` or both; a
    correct server stands in for the other. Prompts have up to `longest_prompt` tokens, by default 4 blocks.

    Set `pushes` if prefill pushes, and `sequential` if decode must not get a request until it is on offer.
    `options` go to `Simulation.engine`, in place of a lease of 2 s and a timeout of 8. `examples` is how many
    random runs to try, and the same `seed` gives the same ones. A scheduler's blocks are the engine's until
    the outcome, and a test fails if it frees or writes them sooner.
    """

    layout: ClassVar[Layout | Mapping[str, Layout]]
    longest_prompt: ClassVar[int | None] = None
    pushes: ClassVar[bool] = False
    sequential: ClassVar[bool] = False
    options: ClassVar[Mapping[str, Any]] = {}
    examples: ClassVar[int] = 200
    seed: ClassVar[int] = 0

    def prefill(self, engine: Engine) -> Adapter:
        """A new scheduler on this engine, which computes each request and offers it."""
        return stand_ins.Prefill(engine, self.layout, pushes=self.pushes)

    def decode(self, engine: Engine) -> Adapter:
        """A new scheduler on this engine, which receives each request and generates from it, or fails it."""
        return stand_ins.Decode(engine, self.layout, pushes=self.pushes)

    def test_drills(self) -> None:
        """Each kind of prefix hit, abort and fault, at each of a few moments."""
        __tracebackhide__ = True
        with self._trials() as fails:
            any(map(fails, drills(self._longest_prompt())))

    def test_random_traffic(self) -> None:
        """Any mixture of those, as Hypothesis chooses. A failure is shrunk to a few steps."""
        __tracebackhide__ = True
        phases = hypothesis.Phase.generate, hypothesis.Phase.shrink
        settings = hypothesis.settings(
            max_examples=self.examples, deadline=None, database=None, phases=phases
        )
        with self._trials() as fails, contextlib.suppress(NoSuchExample):
            strategy = scripts(self._longest_prompt(), self._block_tokens())
            hypothesis.find(strategy, fails, settings=settings, random=random.Random(self.seed))

    def serve(self, workload: str | os.PathLike[str], requests: int | None = None) -> None:
        """Serve recorded traces or a workload's file, or the first `requests` of it, at its own pace."""
        try:
            asked = read_workload(Path(workload), requests)
        except WorkloadError as error:
            raise Error(f"{workload}: {error}") from None
        if (longest := max(request.tokens for request in asked)) > self._longest_prompt():
            raise Error(
                f"{workload} has a prompt of {longest:,} tokens: raise longest_prompt, and make room for it"
            )
        moments = [(it.arrival, number, False) for number, it in enumerate(asked)]
        moments += [
            (it.arrival + it.patience, n, True) for n, it in enumerate(asked) if it.patience is not None
        ]
        with Simulation(self.seed) as simulation:
            router = self._router(simulation, "auto")
            for moment, number, is_an_abort in sorted(moments):
                router.run_until(moment)
                if is_an_abort:
                    router.abort(router.requests[number])
                else:
                    router.add(asked[number])
            router.settle()

    @contextlib.contextmanager
    def _trials(self) -> Iterator[Callable[[Script], bool]]:
        """It gives a function that says whether a script fails, and afterwards raises the last failure."""
        __tracebackhide__ = True
        latest: list[tuple[Simulation, Exception]] = []

        def fails(script: Script) -> bool:
            simulation, steps = Simulation(self.seed), [f"These steps lead to it, on {script.transport}:"]
            router = self._router(simulation, script.transport)
            try:
                for step in script.play(router):
                    steps.append(f"{len(steps):3}. {step}")
            except Exception as failure:
                failure.add_note("\n".join(steps))
                latest[:] = [(simulation, failure)]
                return True
            return False

        with _without_warnings():
            yield fails
        for simulation, failure in latest:
            with simulation:  # which adds the seed and the traces
                raise failure

    def _router(self, simulation: Simulation, transport: str) -> Router:
        options = {"transport": transport, **_SHORT_CLOCKS, **self.options}
        makers: dict[Role, Any] = {"prefill": self.prefill, "decode": self.decode}
        return Router(simulation, makers, options, sequential=self.sequential)

    def _block_tokens(self) -> int:
        layout = getattr(self, "layout", None)
        layouts: list[Any] = list(layout.values()) if isinstance(layout, Mapping) else [layout]
        if not (layouts and all(isinstance(each, Layout) for each in layouts)):
            raise Error(f"layout must be a Layout or a dict of them, not {shown(layout)}")
        return int(max(each.block_tokens for each in layouts))

    def _longest_prompt(self) -> int:
        by_default = _BLOCKS_IN_A_PROMPT * self._block_tokens()
        return (
            by_default
            if self.longest_prompt is None
            else whole("longest_prompt", self.longest_prompt, 1, MAX_AXIS)
        )


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Those of hundreds of runs would bury the one that matters, which its traces tell."""
    logger = logging.getLogger("fsmkv.runtime")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
