"""One run: a daemon that is restarted if it dies, some workers, and the invariants that they must keep."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Literal

import attrs

from fsmkv.entities import daemon as core
from fsmkv.entities.daemon import ANSWERED, IDLE, PREPARING, REQUESTED
from fsmkv.handlers.context import Step
from fsmkv.node.sharing import offsets
from fsmkv.node.sharing.daemon import Daemon
from fsmkv.node.sharing.errors import DaemonLostError, EvictedError, LockTimeoutError
from fsmkv.node.sharing.locker import Locker
from fsmkv.node.sharing.registration import register
from fsmkv.node.sharing.segment import DAEMON
from fsmkv.testing.breach import BreachError
from fsmkv.testing.sharing.host import Host, SimulatedProcesses, SimulatedSegment
from fsmkv.testing.sharing.scheduler import QUANTUM_SECONDS, Fault, Interrupted, Process

PATIENCE_SECONDS = 0.06


@attrs.frozen
class Role:
    name: str
    tgid: int
    kind: Literal["ticketed", "plain", "intruder"] = "ticketed"
    devices: int = 0b01
    timeouts: Sequence[float | None] = (None,)  # one for each turn
    starts_after: float = 0.0
    holds_for: float = 0.01
    stops_for: float = 0.0  # paused, while it holds the lock
    rests_for: float = 0.0  # paused, after each turn
    ending: Literal["exits", "dies holding", "leaves", "withdraws", "scribbles"] = "exits"
    is_visible: bool = True


@attrs.frozen
class Scene:
    name: str
    roles: Sequence[Role]
    evict_after: float | None = None


class Run:
    def __init__(self, scene: Scene, seed: int, fault: Fault | None) -> None:
        self.steps: list[Step] = []
        self._scene = scene
        self._host = Host(seed, fault)
        self._scheduler, self._words = self._host.scheduler, self._host.words
        self._inside: dict[
            int, tuple[Process, bool]
        ] = {}  # by device: who, and whether the daemon may evict it
        self._last_inside: dict[int, Process] = {}

    def run(self) -> dict[str, int]:
        """Raises `BreachError`. Returns how many steps each process took."""
        scheduler = self._scheduler
        scheduler.spawn(Process("supervisor", 1), self._supervise)
        for role in self._scene.roles:
            process = Process(role.name, role.tgid, role.is_visible)
            scheduler.spawn(
                process, partial(self._ticketed if role.kind == "ticketed" else self._plain, role)
            )
        scheduler.run()
        return {process.name: process.steps for process in scheduler.processes if process.steps}

    def _supervise(self) -> None:
        scheduler = self._scheduler
        workers = scheduler.processes[1:]
        scheduler.spawn(daemon := Process("daemon", 2), self._serve)
        while not (all(worker.is_dead for worker in workers) and self._is_clean()):
            scheduler.sleep(QUANTUM_SECONDS)
            if daemon.is_dead:
                scheduler.spawn(daemon := Process("restarted daemon", 3), self._serve)
        scheduler.end_all()

    def _is_clean(self) -> bool:
        """Until it is, the run does not end, and in the end counts as wedged."""
        select = SimulatedSegment(self._host).select
        return not (
            self._words.load64(offsets.MAILBOX)
            or self._words.load64(offsets.TICKETED_REQUEST)
            or select(offsets.OWNERS, offsets.ALL_BITS)
            or select(offsets.LOCKS, offsets.LOCK_HELD)
            or select(offsets.GATES, offsets.GATE_HELD)
            or select(offsets.PLACES, offsets.DEVICE_BITS)
        )

    def _serve(self) -> None:
        segment = SimulatedSegment(self._host)
        segment.announce(DAEMON)
        state = core.Core(core.Settings((0, 1), PATIENCE_SECONDS, self._scene.evict_after))
        daemon = Daemon(
            segment, SimulatedProcesses(self._host), state, lambda _, t: self.steps.extend(t.steps)
        )
        while True:
            daemon.serve_once()

    def _ticketed(self, role: Role) -> None:
        scheduler, process = self._scheduler, self._scheduler.current
        scheduler.sleep(role.starts_after)
        while True:
            segment = SimulatedSegment(self._host)
            try:
                name, slot = register(segment, role.tgid, 0, timeout=10.0)
                break
            except DaemonLostError:
                segment.close()
                scheduler.sleep(QUANTUM_SECONDS)
        locker = Locker(segment, name, slot)
        locker.observer = lambda _, turn: self.steps.extend(turn.steps)
        for timeout in role.timeouts:
            try:
                process.is_interruptible = True
                disturbed = locker.acquire(role.devices, timeout)
                self._take_a_turn(role, disturbed)
                locker.release()
                if role.rests_for:
                    scheduler.pause(role.rests_for)
            except (Interrupted, LockTimeoutError, DaemonLostError, EvictedError) as problem:
                if isinstance(problem, EvictedError) and self._scene.evict_after is None:
                    raise BreachError(f"{role.name} lost its slot while it lived") from None
                process.is_interruptible = False
                locker.give_up()
        process.is_interruptible = False
        locker.close()
        scheduler.sleep(QUANTUM_SECONDS)

    def _plain(self, role: Role) -> None:
        scheduler, segment = self._scheduler, SimulatedSegment(self._host)
        words, device = segment.words, role.devices.bit_length() - 1
        scheduler.sleep(role.starts_after)
        if role.kind == "plain":
            if (slot := self._ask(role, segment, device)) is None:
                return
            segment.start_heart(slot, role.tgid)
        lock, held = offsets.LOCKS[device], offsets.LOCK_HELD | role.tgid
        for _ in role.timeouts:
            while (before := words.load64(lock)) >> 32 or not words.compare_and_swap64(lock, before, held):
                scheduler.sleep(QUANTUM_SECONDS)
            self._take_a_turn(role, role.devices * (before != role.tgid))
            words.compare_and_swap64(lock, held, role.tgid)
        if role.ending == "leaves" and role.kind == "plain":
            words.compare_and_swap32(offsets.OWNERS[slot or 0], role.tgid, 0)
        scheduler.sleep(QUANTUM_SECONDS)

    def _ask(self, role: Role, segment: SimulatedSegment, device: int) -> int | None:
        """As a plain worker must: it gives up on an answer that does not come, and checks one that does."""
        scheduler, words = self._scheduler, segment.words
        for _ in range(2):
            while words.load64(offsets.MAILBOX) or not words.compare_and_swap64(
                offsets.MAILBOX, IDLE, PREPARING
            ):
                scheduler.sleep(QUANTUM_SECONDS)
            if role.ending in ("withdraws", "scribbles"):
                scheduler.sleep(QUANTUM_SECONDS)
                words.store64(offsets.MAILBOX, IDLE if role.ending == "withdraws" else ANSWERED)
                return None
            words.store32(offsets.REQUEST_TYPE, core.REGISTER_WORKER)
            words.store32(offsets.REQUEST_TGID, role.tgid)
            words.store64(offsets.REQUEST_DEVICE, device)
            words.store64(offsets.MAILBOX, REQUESTED)
            scheduler.wait(lambda: words.load64(offsets.MAILBOX) == ANSWERED, 3 * PATIENCE_SECONDS)
            scheduler.step()
            slot = words.load64(offsets.RESPONSE)
            words.store64(offsets.MAILBOX, IDLE)
            if slot < core.MAX_WORKERS and words.load64(offsets.OWNERS[slot]) == role.tgid:
                return slot
        return None

    def _take_a_turn(self, role: Role, disturbed: int) -> None:
        scheduler, process = self._scheduler, self._scheduler.current
        may_lose_it = self._scene.evict_after is not None or not role.is_visible
        devices = offsets.devices_in(role.devices)
        for device in devices:
            other, other_may_lose_it = self._inside.get(device, (None, False))
            if other and not other.is_dead and not (other_may_lose_it and other.paused_until):
                raise BreachError(f"{role.name} and {other.name} both hold device {device}")
            if not disturbed >> device & 1 and self._last_inside.get(device) is not process:
                raise BreachError(f"{role.name} was told that nobody had touched device {device}")
            self._inside[device], self._last_inside[device] = (process, may_lose_it), process
        with contextlib.suppress(Interrupted):
            scheduler.step()
        scheduler.sleep(role.holds_for)
        if role.stops_for:
            scheduler.pause(role.stops_for)
        if role.ending == "dies holding":
            scheduler.die()
        self._inside = {device: each for device, each in self._inside.items() if each[0] is not process}
