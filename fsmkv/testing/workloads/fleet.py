"""Three callers in one simulation, and what must hold of them once the faults have stopped."""

import itertools
import math
from collections import Counter

from fsmkv.entities import limits
from fsmkv.entities.outcome import Status
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.simulator.simulation import SimulatedEngine, Simulation
from fsmkv.testing.workloads.callers import GRACE_SECONDS, Caller
from fsmkv.testing.workloads.calls import Call

LEASE = 2.0
TIMEOUT = 8.0
SILENCE = LEASE + limits.SILENCE_BEYOND_A_LEASE_SECONDS  # after which a peer is taken for dead
LONGEST_TIMEOUT = limits.LEASES_IN_A_TIMEOUT * LEASE

ADDRESSES = ("a:1", "b:1", "c:1")
NOBODY, STRANGER = "nobody:1", "stranger:1"  # where nothing listens, and an engine with another secret

_HOLDINGS = (
    *("operations", "jobs", "fences", "offers", "pulls", "copies", "invitations", "remembered"),
    *("group_requests", "unclaimed", "readers", "invited", "links_coming_up"),
)


class Fleet:
    def __init__(self, simulation: Simulation, transport: str, max_links: int) -> None:
        self.simulation = simulation
        self.agenda = simulation._world.agenda
        self._tally: Counter[str] = Counter()  # outcomes, by role and status
        self.callers: list[Caller] = []
        self._max_links = max_links
        self._has_lost_a_host = False  # whose links last until their silence is counted out
        for address, block_tokens in zip(ADDRESSES, (3, 4, 6), strict=True):
            engine = simulation.engine(
                listen=address, transport=transport, lease=LEASE, timeout=TIMEOUT, max_links=max_links
            )
            self.callers.append(Caller(engine, block_tokens, self._tally))
        simulation.engine(listen=STRANGER, secret="another")

    def restart(self, caller: Caller, *, silently: bool = False) -> None:
        if caller in self.callers:
            self._has_lost_a_host |= silently
            restart = self.simulation.replace if silently else self.simulation.restart
            successor = Caller(restart(caller.engine), caller.block_tokens, self._tally)
            self.callers[self.callers.index(caller)] = successor

    def coverage(self) -> Coverage:
        return Coverage(1, self._tally, self.simulation._world.judge.rows())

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
            self.agenda.run(SILENCE + LEASE)
        let_memories_lapse(self.simulation, [caller.engine for caller in self.callers])
        for caller in self.callers:
            require_nothing_held(caller.engine)
        self._require_success()
        for caller in self.callers:
            caller.close_caches()
            caller.engine.close()
            core = caller.service.core
            if (
                core.links
                or core.routes
                or core.peers
                or len(core.timers) > len(core.remembered)
                or caller.service.memories
            ):
                raise BreachError(f"{caller.engine!r} holds links, timers or memory after close()")

    def _open_calls(self) -> list[tuple[Caller, Call]]:
        return [(caller, call) for caller in self.callers for call in caller.open.values()]

    def _let_operations_end(self) -> None:
        give_up_at = self.agenda.now + 2 * LONGEST_TIMEOUT
        while self.agenda.now < give_up_at and any(call.due < math.inf for _, call in self._open_calls()):
            self.agenda.run(LEASE / 4)
        for caller, call in self._open_calls():
            if call.due == math.inf:
                caller.cancel(call)
        self.agenda.run(2 * GRACE_SECONDS)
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
    core = engine._service.core
    held = [name for name in _HOLDINGS if getattr(core, name)]
    held += ["a group's requests" for group in core.groups.values() if group.ballots or group.tallies]
    if held:
        raise BreachError(f"{engine!r} is idle, but still holds {' and '.join(held)}")
    if len(core.timers) != len(core.links) or engine._service.station.ends.keys() != core.links.keys():
        raise BreachError(f"{engine!r} is idle, but lacks one timer and one socket a link")
    if len(core.peers) > core.settings.max_links:
        raise BreachError(f"{engine!r} has more links than its limit")
