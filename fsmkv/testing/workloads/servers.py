"""Two servers of several ranks, each acting through a `Transceiver`, under seeded faults."""

import random
from collections import Counter
from functools import partial
from typing import Any

from fsmkv.entities.outcome import Outcome, Status
from fsmkv.runtime.engine import Transceiver
from fsmkv.runtime.operation import Operation
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.simulator.faults import Faults
from fsmkv.testing.simulator.simulation import SimulatedEngine, Simulation
from fsmkv.testing.workloads.fleet import (
    LEASE,
    LONGEST_TIMEOUT,
    SILENCE,
    TIMEOUT,
    let_memories_lapse,
    require_nothing_held,
)
from fsmkv.testing.workloads.pools import TOKENS, Holding, Pool

REQUESTS = 30

_SHAPES = [(1, 1), (2, 1), (2, 1), (1, 2), (2, 2), (4, 1)]  # tp and pp; with tp=4, heads are repeated


class Rank:
    def __init__(self, engine: SimulatedEngine, addresses: list[str], share: dict[str, int]) -> None:
        self.engine, self.addresses, self.share = engine, addresses, share
        self.pool = Pool(engine, share, 3 + share["tp_rank"] % 2)
        self.open: dict[str, tuple[Holding, Operation]] = {}
        self.heard: list[Outcome] = []
        self._transceiver: Transceiver | None = None

    @property
    def takes_work(self) -> bool:
        return self.engine._service.process.is_running

    @property
    def transceiver(self) -> Transceiver:
        """Made at the first need, so that other ranks may get there first."""
        self._transceiver = self._transceiver or Transceiver(self.engine, self.addresses)
        return self._transceiver

    def poll(self) -> None:
        service = self.engine._service
        # As `Transceiver.poll`, which would let time pass.
        self.heard += service.collect(self.transceiver._group, None) if self.takes_work else []


class Servers:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._agenda = simulation._world.agenda
        self._chance = random.Random(f"servers {simulation.seed}")
        self._tally: Counter[str] = Counter()
        choose = self._chance.choice
        self._pace = choose([2e-4, 2e-3, 2e-2, 0.3])
        self._carelessness = choose([0, 0.03, 0.15])
        transport = choose(["shm", "tcp"])
        self._prefill, self._decode = (self._start(side, transport, *choose(_SHAPES)) for side in "pd")
        simulation.faults = Faults(
            delay=choose([0.01, 0.3]),
            slow_copy=choose([0.05, 1]),
            longest_delay=self._pace * choose([3, 100]),
            cut=choose([0, 0, 0.003, 0.03]),
            pause=choose([0, 0, 0.003]),
            longest_pause=choose([20 * self._pace, 2 * SILENCE]),
            crash=choose([0, 0, 0, 0.001]),
            failed_copy=choose([0, 0.01]),
        )

    def run(self) -> Coverage:
        for number in range(REQUESTS):
            # A key sometimes comes again, as a retry does.
            self._request(f"request {number - (self._chance.random() < self._carelessness)}")
            self._agenda.run(3 * self._pace * self._chance.expovariate(1))
            for rank in self._ranks():
                if self._chance.random() < 0.3:
                    rank.poll()
        self._recover()
        return Coverage(1, self._tally, self._simulation._world.judge.rows())

    def _ranks(self) -> list[Rank]:
        return [*self._prefill, *self._decode]

    def _start(self, side: str, transport: str, tp: int, pp: int) -> list[Rank]:
        addresses = [f"{side}{rank}:1" for rank in range(tp * pp)]
        start = partial(self._simulation.engine, transport=transport, lease=LEASE, timeout=TIMEOUT)
        return [
            Rank(
                start(listen=address), addresses, {"tp": tp, "tp_rank": n % tp, "pp": pp, "pp_rank": n // tp}
            )
            for n, address in enumerate(addresses)
        ]

    def _request(self, key: str) -> None:
        is_pushed = self._chance.random() < 0.3
        for rank in self._ranks():
            after, slip = rank.engine._service.process.after, ""
            if self._chance.random() < self._carelessness:
                slip = self._chance.choice(["skips it", "is late", "cancels", "backs out"])
            delay = self._pace * self._chance.random() * (50 if slip == "is late" else 1)
            if slip == "backs out":
                after(3 * delay, partial(self._back_out, rank, key))
            elif slip != "skips it":
                after(delay, partial(self._call, rank, key, is_pushed))
            if slip == "cancels":
                after(self._pace * self._chance.uniform(1, 9), partial(_cancel, rank, key))

    def _call(self, rank: Rank, key: str, is_pushed: bool) -> None:
        if key in rank.open or not rank.pool.has_room:
            return
        holding, group = rank.pool.take(key, 0), rank.transceiver
        blocks: Any = key, rank.pool.cache, holding.blocks
        if rank in self._prefill:
            holding.write()
            send = partial(group.push, self._decode[0].addresses) if is_pushed else group.offer
            operation = send(*blocks, end=TOKENS, aux=key.encode())
        else:
            operation = (group.expect if is_pushed else partial(group.pull, self._prefill[0].addresses))(
                *blocks
            )
        rank.open[key] = holding, operation
        rank.engine._service.when_ended(operation._slot, partial(self._judge, rank, key))

    def _back_out(self, rank: Rank, key: str) -> None:
        if rank in self._prefill:
            rank.transceiver.refuse(key)
        else:
            rank.transceiver.decline(self._prefill[0].addresses, key)

    def _judge(self, rank: Rank, key: str) -> None:
        holding, operation = rank.open.pop(key)
        outcome, is_target = operation.outcome, rank in self._decode
        if outcome is None:
            raise BreachError(f"{operation!r} was announced with no outcome")
        self._tally[f"{'receive' if is_target else 'send'} {outcome.status}"] += 1
        if outcome.ok and is_target:
            holding.require_filled(TOKENS, outcome.reason)
            if outcome.aux != key.encode():
                raise BreachError(f"{outcome.reason} But its aux is {outcome.aux!r}")
            if rank is self._decode[0]:
                self._require_all_filled(key, outcome)
        holding.release()

    def _require_all_filled(self, key: str, outcome: Outcome) -> None:
        """When rank 0 decides, no other has heard. One that has been cut off may have let its blocks go."""
        for other in self._decode[1:]:
            if key in other.open and other.open[key][1].state == "VOTED":
                other.open[key][0].require_filled(TOKENS, outcome.reason)

    def _recover(self) -> None:
        self._simulation.heal()
        self._agenda.run(60 * self._pace)
        self._agenda.run(2 * LONGEST_TIMEOUT, until=lambda: not any(rank.open for rank in self._ranks()))
        self._agenda.run(SILENCE + LEASE)
        if stuck := [f"{op!r} in {op.state}" for rank in self._ranks() for _, op in rank.open.values()]:
            raise BreachError(f"these never ended: {', '.join(stuck)}")
        for server in (self._prefill, self._decode):
            self._compare(server)
            for place, rank in enumerate(server):
                if rank.engine.crashed:
                    server[place] = Rank(self._simulation.restart(rank.engine), rank.addresses, rank.share)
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
        self._agenda.run(TIMEOUT, until=lambda: not any(rank.open for rank in self._ranks()))
        for rank in self._ranks():
            rank.poll()
            if [(outcome.key, outcome.ok) for outcome in rank.heard[-1:]] != [("the last", True)]:
                raise BreachError(f"with no faults left, a new request still fails: {rank.heard[-1:]}")


def _cancel(rank: Rank, key: str) -> None:
    if key in rank.open:
        rank.open[key][1].cancel()
