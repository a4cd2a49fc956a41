"""What a seed runs: calls on three engines, or requests between groups."""

from __future__ import annotations

import itertools
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from fsmkv.entities import limits
from fsmkv.entities.messages import AnyMessage, Goodbye
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.runtime.engine import Transceiver
from fsmkv.runtime.operation import Operation
from fsmkv.testing.blocks import (
    LAYERS,
    MODELS,
    SHARES,
    TOKENS,
    Allocation,
    BlockAllocator,
    for_each_cache,
    traits,
)
from fsmkv.testing.breach import BreachError
from fsmkv.testing.callers import (
    ADDRESSES,
    LEASE,
    LONGEST_TIMEOUT,
    NOBODY,
    SILENCE,
    STRANGER,
    TIMEOUT,
    Call,
    Caller,
    Cluster,
    let_memories_lapse,
    require_nothing_held,
)
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.invariants import ILLEGAL_MESSAGES
from fsmkv.testing.seeded import Faults
from fsmkv.testing.simulation import SimulatedEngine, Simulation

Option = TypeVar("Option")
Action = Callable[[Caller], object]

_ACTS = 400
_REQUESTS = 30
_SEEDS_FOR_ONE_OF_GROUPS = 4

_RANKS = [["whole"]] * 8 + [
    ["first head", "second head"],
    ["first layer", "second layer"],
    ["even rows", "odd rows"],
]
# tp, pp and cp. With tp=4, heads are repeated.
_SHAPES = [(1, 1, 1), (2, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1), (4, 1, 1), (1, 1, 2), (1, 1, 3)]
_FORGERIES: list[AnyMessage] = [*ILLEGAL_MESSAGES, Goodbye("")]


def run_seed(seed: int) -> Coverage:
    """Raises `BreachError`, with a note of the seed and the traces, if a promise is broken."""
    with Simulation(seed) as simulation:
        if seed % _SEEDS_FOR_ONE_OF_GROUPS == _SEEDS_FOR_ONE_OF_GROUPS - 1:
            GroupWorkload(simulation).run()
        else:
            EngineWorkload(simulation).run()
    return simulation._world.covered()


class EngineWorkload:
    """Seeded calls and faults, over the whole API.

    Rare states are reached only by doing a few things often, so each seed has a bias of its own: a few
    actions and faults at one pace, sometimes all about one key between two engines.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._random = random.Random(f"workload {simulation.seed}")
        choose = self._choose
        self.cluster = Cluster(simulation, choose(["shm", "tcp"]), max_links=choose([1, 2, 3, 3, 3, 3, 3, 3]))
        self._identities = {each.engine.address: each.engine.identity for each in self.cluster.callers}
        self._is_crowded = choose([False, True])
        self._pace = choose([2e-4, 2e-4, 2e-3, 2e-2, 0.1])
        self._receivers = choose([[1], [1], [1, 2], [2, 3]])
        self._models = [MODELS[0]] * 3 + [choose(MODELS)]
        self._chance_of_an_event = choose([0, 0, 0.1, 0.5])
        self._acts_left, self._lull = _ACTS, 0.0
        self._actions = self._choose_actions()
        simulation.faults = self._choose_faults()

    def run(self) -> None:
        self._act()
        while self._acts_left:
            self.cluster.world.run(LEASE, until=lambda: not self._acts_left)
        self._simulation.heal()
        self.cluster.world.run(2 * self._pace)  # so that late and paused ranks make their calls
        self.cluster.recover()

    def _choose(self, options: Sequence[Option]) -> Option:
        return options[int(self._random.random() * len(options))]

    def _choose_actions(self) -> list[Action]:
        halves: list[Action] = [self._send, self._receive, self._declare]
        others: list[Action] = [self._cancel, self._back_out, self._copy, self._link, self._unlink]
        others += [self._forge, self._fall_silent, self._close, self._close_caches]
        others += [self._break_a_data_connection, self._replace, self._withdraw, self._stall]
        usual: list[Action] = halves * 4 if self._is_crowded else [self._request] * 12 + halves
        return usual + self._choose(
            [others, self._random.sample(others, 3), self._random.sample(others, 2) * 2]
        )

    def _choose_faults(self) -> Faults:
        faults = {name: self._choose([0, 0, 0.002, 0.02]) for name in ("cut", "failed_copy", "cancel")}
        faults |= {name: self._choose([0, 0, 0, 0.002, 0.01]) for name in ("corrupt", "partition")}
        return Faults(
            delay=self._choose([0.01, 0.01, 0.1, 0.5]),
            slow_copy=self._choose([0.05, 0.5, 1]),
            longest_delay=self._pace * self._choose([3, 20, 100]),
            pause=self._choose([0, 0.002, 0.01]),
            stall=self._choose([0, 0.002, 0.02]),
            longest_pause=self._choose([20 * self._pace, 2 * SILENCE]),
            crash=self._choose([0, 0, 0.003]),
            **faults,
        )

    def _act(self) -> None:
        """The next act is scheduled first, so that the others carry on while one waits in `close`."""
        callers = self.cluster.callers[:2] if self._is_crowded else self.cluster.callers
        caller = self._choose(callers)
        self._acts_left -= 1
        if self._acts_left:
            gap = self._pace * self._random.expovariate(1)
            is_stalled = not all(other.takes_work for other in callers) and self._random.random() < 0.1
            self.cluster.world.after(gap + (self._lull or is_stalled * LEASE), self._act)
            self._lull = 0.0
        if caller.takes_work:
            caller.gpu_lag = self._gpu_lag
            self._choose(self._actions)(caller)
        elif not caller.process.is_alive and self._choose([False, True]):
            self.cluster.restart(caller)

    def _gpu_lag(self) -> float | None:
        if self._random.random() >= self._chance_of_an_event:
            return None
        return self._pace * self._choose([0.1, 1, 1, 5, 5, 20, -1])

    def _key(self) -> str:
        return "x" if self._is_crowded else self._choose("xy")

    def _address(self, caller: Caller) -> str:
        if self._is_crowded:
            return ADDRESSES[caller.engine.address == ADDRESSES[0]]
        return self._choose([*ADDRESSES, *ADDRESSES, NOBODY, STRANGER])

    def _address_or_identity(self, caller: Caller) -> str:
        """An identity that the engine had at first, and may have no longer."""
        address = self._address(caller)
        return self._choose([address, address, self._identities.get(address, address)])

    def _request(self, first: Caller) -> None:
        """Both sides of one transfer, under a new key, as a router would arrange it."""
        key, caches = f"request {self._acts_left}", self._choose(self._models)
        named = self._choose([False, len(caches) > 1])
        wanted = self._choose([caches, caches[::-1], caches[1:]]) if named else caches
        held, needed = self._choose(_RANKS), self._choose(_RANKS)
        others = self._random.sample([caller for caller in self.cluster.callers if caller is not first], 2)
        sources, targets = [first, others[1]][: len(held)], others[: len(needed)]
        is_pushed = self._choose([False, False, True])
        origin = None if is_pushed else [source.engine.address for source in sources]
        destination = [target.engine.address for target in targets] if is_pushed else None

        def send(source: Caller, share: str) -> None:
            if source.takes_work:
                ready = self._choose([True] * 5 + [False] * len(held) ** 2)
                call = source.send(key, destination, share=share, caches=caches, named=named, ready=ready)
                self._finish_later(source, call)

        send(first, held[0])
        for source, share in zip(sources[1:], held[1:], strict=True):
            source.process.after(self._choose([0, 4e-4, self._pace]), partial(send, source, share))
        for target, share in zip(targets, needed, strict=True):
            if target.takes_work:
                start, ready = self._choose([0, 0, 1, 4, TOKENS]), self._choose([True] * 7 + [False])
                call = target.receive(
                    key, origin, share=share, caches=wanted, named=named, start=start, ready=ready
                )
                self._finish_later(target, call)

    def _finish_later(self, caller: Caller, call: Call | None) -> None:
        if call and not call.is_ready:
            caller.process.after(2 * self._pace, lambda: caller.declare(call, 1, TOKENS // 2))
            caller.process.after(4 * self._pace, lambda: caller.declare_all(call))

    def _send(self, caller: Caller) -> None:
        caller.send(
            self._key(),
            self._choose([None, None, self._address_or_identity(caller)]),
            start=self._choose([0] * 7 + [1]),
            ready=self._choose([True, False]),
            keep=self._choose([False, False, False, True]),
            receivers=self._choose(self._receivers),
            lease=self._choose([None, None, None, LEASE / 10]),
            timeout=self._choose([None, None, 10 * self._pace, 1.0]),
        )

    def _receive(self, caller: Caller) -> None:
        caller.receive(
            self._key(),
            self._choose([None] + [self._address_or_identity(caller)] * 4),
            share=self._choose(["whole"] * 10 + [*SHARES]),
            start=self._choose([0, 0, 0, 1, 1, TOKENS, TOKENS + 3]),
            end=self._choose([None] * 8 + [TOKENS - 1] * 3 + [2 * TOKENS]),
            ready=self._choose([True, True, False]),
            wait=self._choose([True] * 7 + [False]),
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

    def _withdraw(self, caller: Caller) -> None:
        if calls := caller.recent():
            caller.withdraw(self._choose(calls))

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
        if ends := [end for end in caller.process.ends.values() if not end.is_broken]:
            end = self._choose(ends)
            end.arrive(end.received(self._choose(_FORGERIES)))

    def _break_a_data_connection(self, caller: Caller) -> None:
        if ends := list(caller.process.ends.values()):
            self._choose(ends).break_data_connection()

    def _replace(self, caller: Caller) -> None:
        if self._choose([True, False, False, False]):
            self.cluster.restart(caller, silently=True)

    def _fall_silent(self, caller: Caller) -> None:
        """The others carry on once a notice has gone unanswered, or just before or after they give up."""
        if self._choose([True, False, False, False]):
            self._lull = self._choose([1.2 * limits.NOTICE_ANSWER_SECONDS, SILENCE - 0.5, 1.5 * SILENCE])
            self._simulation.pause(caller.engine, self._lull + self._choose([10 * self._pace, LEASE]))

    def _stall(self, caller: Caller) -> None:
        self._simulation.stall(caller.engine, self._pace * self._choose([1, 3, 10]))

    def _close(self, caller: Caller) -> None:
        if self._choose([True, False, False]):
            caller.engine.close(self._choose([0, 10 * self._pace]))

    def _close_caches(self, caller: Caller) -> None:
        caller.close_caches()


class GroupWorkload:
    """A prefill server and one or two that decode, each with a `Transceiver`, under seeded faults."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._world = simulation._world
        self._random = random.Random(f"servers {simulation.seed}")
        choose = self._random.choice
        self._pace = choose([2e-4, 2e-3, 2e-2, 0.3])
        self._carelessness = choose([0, 0.03, 0.15])
        self._model = choose([MODELS[0], MODELS[0], choose(MODELS)])
        transport = choose(["shm", "tcp"])
        self._servers = [
            self._start(side, transport, *choose(_SHAPES)) for side in choose(["pd", "pd", "pde"])
        ]
        self._prefill, *self._decodes = self._servers
        simulation.faults = Faults(
            delay=choose([0.01, 0.3]),
            slow_copy=choose([0.05, 1]),
            longest_delay=self._pace * choose([3, 100]),
            cut=choose([0, 0, 0.003, 0.03]),
            pause=choose([0, 0, 0.003]),
            stall=choose([0, 0.01]),
            longest_pause=choose([20 * self._pace, 2 * SILENCE]),
            crash=choose([0, 0, 0, 0.001]),
            failed_copy=choose([0, 0.01]),
            corrupt=choose([0, 0, 0.003]),
        )

    def run(self) -> None:
        for number in range(_REQUESTS):
            # A key sometimes comes again, as a retry does.
            self._request(f"request {number - (self._random.random() < self._carelessness)}")
            self._world.run(3 * self._pace * self._random.expovariate(1))
            for rank in self._ranks():
                if self._random.random() < 0.3:
                    rank.poll()
        self._recover()

    def _ranks(self) -> list[Rank]:
        return [rank for server in self._servers for rank in server]

    def _start(self, side: str, transport: str, tp: int, pp: int, cp: int) -> list[Rank]:
        addresses = [f"{side}{rank}:1" for rank in range(tp * pp * cp)]
        start = partial(self._simulation.engine, transport=transport, lease=LEASE, timeout=TIMEOUT)
        shares = [
            {"tp": tp, "tp_rank": tp_rank, "pp": pp, "pp_rank": pp_rank, "cp": cp, "cp_rank": cp_rank}
            for pp_rank, tp_rank, cp_rank in itertools.product(range(pp), range(tp), range(cp))
        ]
        return [
            Rank(start(listen=address), addresses, share, self._model)
            for address, share in zip(addresses, shares, strict=True)
        ]

    def _request(self, key: str) -> None:
        is_pushed = self._random.random() < 0.3
        for rank in self._ranks():
            after, slip = rank.engine._process.in_python, ""
            if self._random.random() < self._carelessness:
                slip = self._random.choice(["skips it", "is late", "cancels", "withdraws", "backs out"])
            delay = self._pace * self._random.random() * (50 if slip == "is late" else 1)
            if slip == "backs out":
                after(3 * delay, partial(self._back_out, rank, key))
            elif slip != "skips it":
                after(delay, partial(self._call, rank, key, is_pushed))
            if slip in ("cancels", "withdraws"):
                end = Operation.cancel if slip == "cancels" or rank in self._prefill else Operation.withdraw
                after(self._pace * self._random.uniform(1, 9), partial(rank.end, key, end))

    def _call(self, rank: Rank, key: str, is_pushed: bool) -> None:
        if key in rank.open or not all(allocator.has_room for allocator in rank.allocators):
            return
        held, group = [each.take(f"{key} in {each.kind}", 0) for each in rank.allocators], rank.transceiver
        for_each = partial(for_each_cache, held, named=len(held) > 1)
        caches = for_each([each.allocator.cache for each in held])
        blocks = key, caches, for_each([each.blocks for each in held])
        if rank in self._prefill:
            for allocation in held:
                allocation.write()
            destination = [address for server in self._decodes for address in server[0].addresses]
            send = partial(group.push, destination) if is_pushed else group.offer
            operation = send(*blocks, end=TOKENS, aux=key.encode(), receivers=len(self._decodes))
        else:
            receive = group.expect if is_pushed else partial(group.pull, self._prefill[0].addresses)
            operation = receive(*blocks)
        rank.open[key] = held, operation
        rank.engine._when_ended(operation, partial(self._check, rank, key))

    def _back_out(self, rank: Rank, key: str) -> None:
        if rank in self._prefill:
            rank.transceiver.refuse(key)
        else:
            rank.transceiver.decline(self._prefill[0].addresses, key)

    def _check(self, rank: Rank, key: str) -> None:
        held, operation = rank.open.pop(key)
        outcome, is_target = operation.outcome, rank not in self._prefill
        if outcome is None:
            raise BreachError(f"{operation!r} was announced with no outcome")
        if is_target:
            self._world.coverage.count("receive", outcome, traits(held, named=len(held) > 1))
        else:
            self._world.coverage.count("send", outcome, ["for several receivers"] * (len(self._decodes) > 1))
        if outcome.ok and is_target:
            for allocation in held:
                allocation.require_filled(TOKENS, outcome.reason)
            if outcome.aux != key.encode():
                raise BreachError(f"{outcome.reason} But its aux is {outcome.aux!r}")
            for leader, *others in self._decodes:
                if rank is leader:
                    self._require_all_filled(others, key, outcome)
        for allocation in held:
            allocation.release()

    def _require_all_filled(self, others: list[Rank], key: str, outcome: Outcome) -> None:
        """When rank 0 decides, no other has heard. One that has been cut off may have let its blocks go."""
        for other in others:
            if key in other.open and other.open[key][1].state == "VOTED":
                for allocation in other.open[key][0]:
                    allocation.require_filled(TOKENS, outcome.reason)

    def _recover(self) -> None:
        self._simulation.heal()
        self._world.run(60 * self._pace)
        self._world.run(2 * LONGEST_TIMEOUT, until=lambda: not any(rank.open for rank in self._ranks()))
        self._world.run(SILENCE + LEASE)
        if stuck := [f"{op!r} in {op.state}" for rank in self._ranks() for _, op in rank.open.values()]:
            raise BreachError(f"these never ended: {', '.join(stuck)}")
        for server in self._servers:
            self._compare(server)
            for place, rank in enumerate(server):
                if rank.engine.crashed:
                    engine = self._simulation.restart(rank.engine)
                    server[place] = Rank(engine, rank.addresses, rank.share, self._model)
        engines = [rank.engine for rank in self._ranks()]
        let_memories_lapse(self._simulation, engines)
        for engine in engines:
            require_nothing_held(engine)
        self._require_success()

    def _compare(self, server: list[Rank]) -> None:
        """A rank differs from rank 0 only in what it failed for having lost it, or never heard."""
        for rank in server:
            rank.poll()
        has_crashed = any(rank.engine.crashed for rank in server)
        is_whole = not has_crashed and not any("group (" in o.reason for rank in server for o in rank.heard)
        decided, *others = ([(o.key, o.status) for o in rank.heard] for rank in server)
        for heard in others if not server[0].engine.crashed else ():
            remaining = iter(decided)
            agrees = all(each in remaining for each in heard if each[1] is not Status.PEER_LOST)
            if not agrees or (is_whole and heard != decided):
                raise BreachError(f"rank 0 heard {decided}, and another rank {heard}")

    def _require_success(self) -> None:
        for rank in self._ranks():
            self._call(rank, "the last", is_pushed=False)
        self._world.run(TIMEOUT, until=lambda: not any(rank.open for rank in self._ranks()))
        for rank in self._ranks():
            rank.poll()
            if [(outcome.key, outcome.ok) for outcome in rank.heard[-1:]] != [("the last", True)]:
                raise BreachError(f"with no faults left, a new request still fails: {rank.heard[-1:]}")


class Rank:
    """The caller of one rank's `Transceiver`."""

    def __init__(
        self, engine: SimulatedEngine, addresses: list[str], share: dict[str, int], model: Sequence[str]
    ) -> None:
        self.engine, self.addresses, self.share = engine, addresses, share
        self.allocators = [BlockAllocator(engine, kind, share, 3 + share["tp_rank"] % 2) for kind in model]
        self.open: dict[str, tuple[list[Allocation], Operation]] = {}
        self.heard: list[Outcome] = []
        self._transceiver: Transceiver | None = None

    @property
    def takes_work(self) -> bool:
        return self.engine._process.runs_python

    @property
    def transceiver(self) -> Transceiver:
        """Made at the first need, so that other ranks may get there first."""
        self._transceiver = self._transceiver or Transceiver(self.engine, self.addresses)
        return self._transceiver

    def poll(self) -> None:
        """As `Transceiver.poll`, which would let time pass."""
        if self.takes_work:
            group = self.transceiver._group
            self.heard += self.engine._service.completions.queues[group].poll(0, 0, sys.maxsize)

    def end(self, key: str, how: Callable[[Operation], None]) -> None:
        if key in self.open:
            how(self.open[key][1])
