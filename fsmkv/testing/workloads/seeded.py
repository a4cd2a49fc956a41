"""Seeded calls and faults, over the whole API.

Rare states are reached only by doing a few things often, so each seed has a bias of its own: a few actions
and faults at one pace, sometimes all about one key between two engines.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from fsmkv.entities import limits
from fsmkv.entities.messages import AnyMessage, Goodbye
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.simulator.faults import Faults
from fsmkv.testing.simulator.judge import ILLEGAL_MESSAGES
from fsmkv.testing.simulator.simulation import Simulation
from fsmkv.testing.workloads.callers import Caller
from fsmkv.testing.workloads.calls import Call
from fsmkv.testing.workloads.fleet import ADDRESSES, LEASE, NOBODY, SILENCE, STRANGER, Fleet
from fsmkv.testing.workloads.pools import LAYERS, SHARES, TOKENS
from fsmkv.testing.workloads.servers import Servers

Option = TypeVar("Option")
Action = Callable[[Caller], object]

ACTS = 400
SEEDS_FOR_ONE_OF_GROUPS = 4

_RANKS = [["whole"]] * 6 + [["first head", "second head"], ["first layer", "second layer"]]
_FORGERIES: list[AnyMessage] = [*ILLEGAL_MESSAGES, Goodbye("")]


def run_seed(seed: int) -> Coverage:
    """Raises `BreachError`, with a note of the seed and the traces, if a promise is broken."""
    with Simulation(seed) as simulation:
        if seed % SEEDS_FOR_ONE_OF_GROUPS == SEEDS_FOR_ONE_OF_GROUPS - 1:
            return Servers(simulation).run()
        workload = Workload(simulation)
        workload.run()
    return workload.fleet.coverage()


class Workload:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._chance = random.Random(f"workload {simulation.seed}")
        choose = self._choose
        self.fleet = Fleet(simulation, choose(["shm", "tcp"]), max_links=choose([1, 2, 3, 3, 3, 3, 3, 3]))
        self._is_crowded = choose([False, True])
        self._pace = choose([2e-4, 2e-4, 2e-3, 2e-2, 0.1])
        self._chance_of_an_event = choose([0, 0, 0.1, 0.5])
        self._acts_left, self._lull = ACTS, 0.0
        self._actions = self._choose_actions()
        simulation.faults = self._choose_faults()

    def run(self) -> None:
        self._act()
        while self._acts_left:
            self.fleet.agenda.run(LEASE, until=lambda: not self._acts_left)
        self.fleet.recover()

    def _choose(self, options: Sequence[Option]) -> Option:
        return options[int(self._chance.random() * len(options))]

    def _choose_actions(self) -> list[Action]:
        halves: list[Action] = [self._send, self._receive, self._declare]
        others: list[Action] = [self._cancel, self._back_out, self._copy, self._link, self._unlink]
        others += [self._forge, self._fall_silent, self._close, self._close_caches]
        others += [self._break_a_path, self._replace]
        usual: list[Action] = halves * 4 if self._is_crowded else [self._request] * 12 + halves
        return usual + self._choose(
            [others, self._chance.sample(others, 3), self._chance.sample(others, 2) * 2]
        )

    def _choose_faults(self) -> Faults:
        faults = {name: self._choose([0, 0, 0.002, 0.02]) for name in ("cut", "failed_copy", "cancel")}
        faults |= {name: self._choose([0, 0, 0, 0.002, 0.01]) for name in ("corrupt", "partition")}
        return Faults(
            delay=self._choose([0.01, 0.01, 0.1, 0.5]),
            slow_copy=self._choose([0.05, 0.5, 1]),
            longest_delay=self._pace * self._choose([3, 20, 100]),
            pause=self._choose([0, 0.002, 0.01]),
            longest_pause=self._choose([20 * self._pace, 2 * SILENCE]),
            crash=self._choose([0, 0, 0.003]),
            **faults,
        )

    def _act(self) -> None:
        """The next act is scheduled first, so that the others carry on while one waits in `close`."""
        callers = self.fleet.callers[:2] if self._is_crowded else self.fleet.callers
        caller = self._choose(callers)
        self._acts_left -= 1
        if self._acts_left:
            gap = self._pace * self._chance.expovariate(1)
            is_stalled = not all(other.takes_work for other in callers) and self._chance.random() < 0.1
            self.fleet.agenda.after(gap + (self._lull or is_stalled * LEASE), self._act)
            self._lull = 0.0
        if caller.takes_work:
            caller.gpu_lag = self._gpu_lag
            self._choose(self._actions)(caller)
        elif not caller.service.process.is_alive and self._choose([False, True]):
            self.fleet.restart(caller)

    def _gpu_lag(self) -> float | None:
        if self._chance.random() >= self._chance_of_an_event:
            return None
        return self._pace * self._choose([0.1, 1, 1, 5, 5, 20, -1])

    def _key(self) -> str:
        return "x" if self._is_crowded else self._choose("xy")

    def _address(self, caller: Caller) -> str:
        if self._is_crowded:
            return ADDRESSES[caller.engine.address == ADDRESSES[0]]
        return self._choose([*ADDRESSES, *ADDRESSES, NOBODY, STRANGER])

    def _request(self, first: Caller) -> None:
        """Both sides of one transfer, under a new key, as a router would arrange it."""
        key, caches = f"request {self._acts_left}", self._choose([1] * 7 + [2])
        held, needed = self._choose(_RANKS), self._choose(_RANKS)
        others = self._chance.sample([caller for caller in self.fleet.callers if caller is not first], 2)
        sources, targets = [first, others[1]][: len(held)], others[: len(needed)]
        is_pushed = self._choose([False, False, True])
        origin = None if is_pushed else [source.engine.address for source in sources]
        destination = [target.engine.address for target in targets] if is_pushed else None

        def send(source: Caller, share: str) -> None:
            if source.takes_work:
                ready = self._choose([True] * 5 + [False] * len(held) ** 2)
                self._finish_later(
                    source, source.send(key, destination, share=share, caches=caches, ready=ready)
                )

        send(first, held[0])
        for source, share in zip(sources[1:], held[1:], strict=True):
            source.service.process.after(self._choose([0, 4e-4, self._pace]), partial(send, source, share))
        for target, share in zip(targets, needed, strict=True):
            if target.takes_work:
                start, ready = self._choose([0, 0, 1, 4, TOKENS]), self._choose([True] * 7 + [False])
                call = target.receive(key, origin, share=share, caches=caches, start=start, ready=ready)
                self._finish_later(target, call)

    def _finish_later(self, caller: Caller, call: Call | None) -> None:
        if call and not call.is_ready:
            caller.service.process.after(2 * self._pace, lambda: caller.declare(call, 1, TOKENS // 2))
            caller.service.process.after(4 * self._pace, lambda: caller.declare_all(call))

    def _send(self, caller: Caller) -> None:
        caller.send(
            self._key(),
            self._choose([None, None, self._address(caller)]),
            start=self._choose([0] * 7 + [1]),
            ready=self._choose([True, False]),
            keep=self._choose([False, False, False, True]),
            timeout=self._choose([None, None, 10 * self._pace, 1.0]),
        )

    def _receive(self, caller: Caller) -> None:
        caller.receive(
            self._key(),
            self._choose([None] + [self._address(caller)] * 4),
            share=self._choose(["whole"] * 10 + [*SHARES]),
            start=self._choose([0, 0, 0, 1, 1, TOKENS, TOKENS + 3]),
            end=self._choose([None] * 8 + [TOKENS - 1] * 3 + [2 * TOKENS]),
            ready=self._choose([True, True, False]),
            timeout=self._choose([None, None, 5 * self._pace, 1.0]),
        )

    def _declare(self, caller: Caller) -> None:
        if calls := caller.unready():
            if self._choose([True, False]):
                caller.declare_all(self._choose(calls))
            else:
                caller.declare(self._choose(calls), self._choose([1, LAYERS]), self._choose([2, 3, TOKENS]))

    def _cancel(self, caller: Caller) -> None:
        if calls := caller.recent():
            caller.cancel(self._choose(calls))

    def _back_out(self, caller: Caller) -> None:
        if self._choose([True, False]):
            caller.engine.refuse(self._key())
        else:
            caller.decline(self._address(caller), self._key())

    def _copy(self, caller: Caller) -> None:
        share = self._choose(["whole", "whole", "second head", "foreign"])
        caller.copy(self._key(), share=share, start=self._choose([0, 1, TOKENS]))

    def _link(self, caller: Caller) -> None:
        caller.link([self._address(caller), self._address(caller)], self._choose([self._pace, 1.0, 15.0]))

    def _unlink(self, caller: Caller) -> None:
        addresses = [self._address(caller), self._address(caller)]
        caller.unlink(addresses, self._choose([1.0, 3.0, 15.0]), force=self._choose([False, False, True]))

    def _forge(self, caller: Caller) -> None:
        """A peer breaks the protocol, or leaves abruptly."""
        if ends := [end for end in caller.service.station.ends.values() if not end.is_broken]:
            self._choose(ends).forge(self._choose(_FORGERIES))

    def _break_a_path(self, caller: Caller) -> None:
        if ends := list(caller.service.station.ends.values()):
            self._choose(ends).break_path()

    def _replace(self, caller: Caller) -> None:
        if self._choose([True, False, False, False]):
            self.fleet.restart(caller, silently=True)

    def _fall_silent(self, caller: Caller) -> None:
        """The others carry on once a notice has gone unanswered, or just before or after they give up."""
        if self._choose([True, False, False, False]):
            self._lull = self._choose([1.2 * limits.NOTICE_ANSWER_SECONDS, SILENCE - 0.5, 1.5 * SILENCE])
            self._simulation.pause(caller.engine, self._lull + self._choose([10 * self._pace, LEASE]))

    def _close(self, caller: Caller) -> None:
        if self._choose([True, False, False]):
            caller.engine.close(self._choose([0, 10 * self._pace]))

    def _close_caches(self, caller: Caller) -> None:
        caller.close_caches()
