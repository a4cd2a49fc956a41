"""The node daemon: its life, the driver of its core, and the status that anyone can read from its segment."""

import logging
import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct

from fsmkv.entities import daemon
from fsmkv.entities.daemon import (
    ANSWERED,
    IDLE,
    MAX_WORKERS,
    REQUESTED,
    SUSPICION_SECONDS,
    RefusalCode,
    WorkerName,
)
from fsmkv.errors import Error
from fsmkv.handlers.daemon import DaemonContext, next_tick, step
from fsmkv.machines.daemon import LivenessState, LivenessTrigger, MailboxState, MailboxTrigger
from fsmkv.node import locks, offsets, pools
from fsmkv.node.processes import ProcessTracker
from fsmkv.node.recording import start_recording
from fsmkv.node.segment import DAEMON_TICKET, Segment, open_file
from fsmkv.trace.node import DAEMON_KIND
from fsmkv.trace.record import MAX_TRACE_BYTES

_PROBE_SECONDS = SUSPICION_SECONDS / 2  # between asking whether the silent still exist
_SCAN_SECONDS = 0.25  # between looks at everything, if nothing prompts one

_WARNINGS: dict[str, str] = {
    LivenessTrigger.VANISH: "fell silent, and its process cannot be found",
    LivenessTrigger.STALL: "is silent, but still exists",
    LivenessTrigger.EVICT: "was evicted",
}

Observer = Callable[[daemon.DaemonEvent, DaemonContext], None]

log = logging.getLogger("fsmkv.daemon")


class Daemon:
    """The life of `fsmkv daemon`: it claims the segment, provides the pools, serves, and cleans up."""

    def __init__(
        self,
        name: str,
        *,
        pool_size: int | None = None,
        host: bool = False,
        patience: float = daemon.PATIENCE_SECONDS,
        evict_after: float | None = None,
        record: Path | None = None,
    ) -> None:
        self._tgids: dict[int, int] = {}  # of the members, as they were before the latest event
        gpu_count = 0 if host else _usable_gpus()
        self.segment = segment = Segment.claim(name)
        try:
            # In this order, a beat that follows the new id means that the pools are there.
            segment.words.store64(offsets.DAEMON_BEAT, round(segment.now() * 1e6))
            segment.words.store64(offsets.DAEMON_PID, os.getpid())
            if gpu_count:
                self._gpu_pools = pools.provide_on_gpus(segment, gpu_count, pool_size)
            else:
                pools.provide_on_host(segment, pool_size)
            devices = tuple(segment.select(offsets.POOL_SIZES, offsets.ALL_BITS))
            self._core = daemon.DaemonCore(daemon.DaemonSettings(devices, patience, evict_after))
            self._recorder = start_recording(DAEMON_KIND, self._core, name, record, MAX_TRACE_BYTES)
            segment.reveal()
        except BaseException:
            if not segment.owners():  # else the next daemon has work to do
                self._remove()
            segment.close()
            raise

    def serve(self, should_stop: Callable[[], bool]) -> None:
        """An exception leaves the segment and the pool for the next daemon, as a kill does."""
        fault = None
        try:
            with closing(self.segment):
                processes = ProcessTracker(self.segment.name)
                driver = DaemonDriver(self.segment, processes, self._core, self._observe)
                while not should_stop():
                    driver.serve_once()
                self._remove()
        except BaseException as problem:
            fault = f"the daemon stopped on {problem!r}"
            raise
        finally:
            if self._recorder:
                self._recorder.close(fault)

    def _observe(self, event: daemon.DaemonEvent, ctx: DaemonContext) -> None:
        if self._recorder:
            self._recorder.record(event, ctx)
        for _, entity, source, trigger, _ in ctx.steps:
            if trigger is MailboxTrigger.EXPIRE:
                log.warning("The mailbox was left %s for too long, and has been reset.", source)
            elif trigger in _WARNINGS:
                log.warning("Process %d %s.", self._tgids[entity], _WARNINGS[trigger])
        self._tgids = {number: member.name.tgid for number, member in self._core.members.items()}

    def _remove(self) -> None:
        name = self.segment.name
        if not self.segment.has_a_name():
            with suppress(Error), open_file(name):
                return  # someone deleted the segment, and the names are now another daemon's
        pools.withdraw(self.segment)
        self.segment.unlink()


def _usable_gpus() -> int:
    try:
        return pools.count_gpus()
    except Error as problem:
        if Path("/dev/nvidiactl").exists():
            log.warning("Sharing host memory, since %s", problem)
        return 0


class DaemonDriver:
    """Turns what it sees in the segment into events, and effects into stores.

    It may be killed between any two stores, so their order leaves a segment from which the next can carry on.
    """

    def __init__(
        self, segment: Segment, processes: ProcessTracker, core: daemon.DaemonCore, observer: Observer | None
    ):
        self.core = core
        self._segment, self._words = segment, segment.words
        self._processes = processes
        self._observer = observer
        self._monitor = segment.start_monitor()
        self._unidentified: list[daemon.Track] = []
        self._locks_seen: daemon.LocksSeen | None = daemon.LocksSeen((), ())
        self._holders: dict[int, int] = {}
        self._rings = self._words.load32(offsets.DOORBELL)
        self._scan_at = 0.0
        self._words.store64(offsets.STALLED_SLOTS, 0)
        for device in segment.select(offsets.HELD_SINCE, offsets.ALL_BITS):
            self._words.store64(offsets.HELD_SINCE[device], 0)

    def serve_once(self) -> None:
        """Wait for something to do, for a fraction of a second at most, and do it."""
        tick_at = next_tick(self.core)
        wake_at = min(self._scan_at, self._scan_at if tick_at is None else tick_at)
        timeout = _PROBE_SECONDS if self._silent() else _SCAN_SECONDS
        timeout = max(0.0, min(timeout, wake_at - self._segment.now()))
        if self._monitor.wait(timeout, self._rings, self.core.mailbox.word) or self._segment.now() >= wake_at:
            self._scan()
        else:
            self._probe(self._silent())

    def _scan(self) -> None:
        self._scan_at = self._segment.now() + _SCAN_SECONDS
        self._rings = self._words.load32(offsets.DOORBELL)
        mailbox = self._words.load64(offsets.MAILBOX)
        ticketed = self._words.load64(offsets.TICKETED_REQUEST)
        self._scan_slots()
        # Even those that seem to beat: the dead make room before anyone is refused, and a slot's
        # heartbeat may be that of an earlier owner, which does not know that it has lost it.
        self._probe(list(self.core.members.values()))
        self._scan_mailbox(mailbox)
        if ticketed:
            self._serve_ticketed(ticketed)
        self._identify()
        self._scan_locks()
        self._identify()
        tick_at = next_tick(self.core)
        if tick_at is not None and tick_at <= self._segment.now():
            self._step(daemon.DaemonTick())

    def _silent(self) -> list[daemon.NodeMember]:
        return [member for member in self.core.members.values() if member.state is not LivenessState.ALIVE]

    def _scan_slots(self) -> None:
        unchanged = self._monitor.unchanged()
        owners = self._segment.owners()
        members = {member.slot: member for member in self.core.members.values() if member.slot is not None}
        for slot in sorted(owners.keys() | members.keys()):
            member = members.get(slot)
            name = offsets.unpack_name(owners[slot]) if slot in owners else None
            if member is None or member.name != name:
                self._step(self._slot_event(slot, name))
            elif unchanged[slot] == (member.state is LivenessState.ALIVE):
                self._step(daemon.Silent(member.id) if unchanged[slot] else daemon.Beating(member.id))
        for slot in self._segment.select(offsets.PLACES, offsets.DEVICE_BITS).keys() - owners.keys():
            self._words.store64(offsets.PLACES[slot], 0)

    def _slot_event(self, slot: int, name: WorkerName | None) -> daemon.SlotSeen:
        if name is None:
            return daemon.SlotSeen(slot, None)
        is_asking = (
            self._words.load64(offsets.BEATS[slot]) == self._words.load64(offsets.REGISTERED_AT[slot])
            and self._words.load64(offsets.MAILBOX) in (REQUESTED, ANSWERED)
            and self._words.load32(offsets.REQUEST_TGID) == name.tgid
        )
        return daemon.SlotSeen(slot, name, self._segment.seconds_since(offsets.BEATS[slot]), is_asking)

    def _probe(self, members: list[daemon.NodeMember]) -> None:
        exited = self._processes.exited() if members else set()
        for member in members:
            if not member.name.is_plain:
                if not self._segment.is_alive(member.name.ticket):
                    self._step(daemon.Exited(member.id))
            elif member.id in exited:
                self._on_process_exit(member)

    def _on_process_exit(self, member: daemon.NodeMember) -> None:
        """The end of a process that was only a guess counts if the heartbeat ends with it."""
        if member.slot is None or not self._processes.is_a_guess(member.id):
            self._step(daemon.Exited(member.id))
        elif self._processes.is_outlived(member.id, self._words.load64(offsets.BEATS[member.slot])):
            self._processes.forget(member.id)
            self._step(daemon.Unseen(member.id, is_beating=True))
        elif member.state is not LivenessState.ALIVE:
            self._step(daemon.Exited(member.id))

    def _scan_mailbox(self, word: int) -> None:
        if self._words.load64(offsets.MAILBOX) != word:
            return  # the next scan comes at once, and begins with what this one has missed
        if word == REQUESTED:
            kind, tgid = self._words.load32(offsets.REQUEST_TYPE), self._words.load32(offsets.REQUEST_TGID)
            self._step(daemon.Requested(kind, WorkerName(tgid), self._words.load64(offsets.REQUEST_DEVICE)))
        elif word != self.core.mailbox.word:
            self._step(daemon.MailboxSeen(word))

    def _serve_ticketed(self, word: int) -> None:
        name, device = offsets.unpack_request(word)
        if not name.is_plain and self._segment.is_alive(name.ticket):
            self._step(daemon.Requested(daemon.REGISTER_WORKER, name, device))
        self._words.store64(offsets.TICKETED_REQUEST, 0)
        self._words.wake(offsets.TICKETED_REQUEST)

    def _scan_locks(self) -> None:
        unchanged = self._monitor.unchanged()[MAX_WORKERS:]
        held = self._segment.held_locks()
        holders = {device: offsets.signed(word, 32) for device, word in held.items() if unchanged[device]}
        for device, since in enumerate(offsets.HELD_SINCE):
            if device in holders and holders[device] != self._holders.get(device):
                taken_at = self._segment.now() - SUSPICION_SECONDS
                self._words.store64(since, max(1, round(taken_at * 1e6)))
            elif device in self._holders and device not in holders:
                self._words.store64(since, 0)
        self._holders = holders
        gates = self._segment.select(offsets.GATES, offsets.GATE_HELD).values()
        seen = daemon.LocksSeen(tuple(holders.values()), tuple(map(offsets.unpack_name, gates)))
        if seen != self._locks_seen:
            self._locks_seen = seen
            self._step(seen)

    def _identify(self) -> None:
        """After the answer, since it may search all of /proc."""
        while self._unidentified:
            track = self._unidentified.pop()
            if (member := self.core.members.get(track.member)) is None:
                continue
            started, last_beat = 0, 0.0
            if (slot := track.adopted_from) is not None:
                started = self._words.load64(offsets.PROCESS_STARTS[slot])
                last_beat = self._words.load64(offsets.BEATS[slot]) / 1e6
            found = self._processes.identify(member.id, member.name.tgid, started, last_beat)
            if found is None:
                self._step(daemon.Unseen(member.id))
            elif member.slot is not None:
                self._words.store64(offsets.PROCESS_STARTS[member.slot], found)

    def _step(self, event: daemon.DaemonEvent) -> None:
        ctx = step(self.core, self._segment.now(), event)
        if self._observer:
            self._observer(event, ctx)
        for effect in ctx.effects:
            self._perform(effect)

    def _perform(self, effect: daemon.DaemonEffect) -> None:
        words = self._words
        match effect:
            case daemon.Track(member, name) if name.is_plain:
                self._processes.pin(member, name.tgid)
                self._unidentified.append(effect)
            case daemon.Untrack(member):
                self._processes.forget(member)
                self._locks_seen = None  # what it explained may now need explaining
            case daemon.Assign(slot, name, device):
                self._assign(slot, name, device)
            case daemon.Vacate(slot):
                words.store64(offsets.OWNERS[slot], 0)
                words.store64(offsets.PLACES[slot], 0)
                words.store64(offsets.PROCESS_STARTS[slot], 0)
            case daemon.Respond(name, response):
                self._respond(name, response)
            case daemon.VoidResponse():
                words.store64(offsets.RESPONSE, RefusalCode.UNKNOWN_REQUEST & offsets.ALL_BITS)
            case daemon.ResetMailbox(word):
                words.compare_and_swap64(offsets.MAILBOX, word, IDLE)
            case daemon.PassOver(slots):
                words.store64(offsets.STALLED_SLOTS, sum(1 << slot for slot in slots))
                locks.wake_next(self._segment)
            case daemon.Unlock(name, has_namesake):
                locks.take_back(self._segment, name, leave_words=has_namesake)
                self._locks_seen = None

    def _assign(self, slot: int, name: WorkerName, device: int) -> None:
        now = round(self._segment.now() * 1e6)
        for row, value in (
            (offsets.BEATS, now),
            (offsets.REGISTERED_AT, now),
            (offsets.PROCESS_STARTS, 0),
            (offsets.SLOT_DEVICES, device),
            (offsets.PLACES, offsets.idle_place(name)),
            (offsets.OWNERS, offsets.pack_name(name)),
        ):
            self._words.store64(row[slot], value)

    def _respond(self, name: WorkerName, response: int) -> None:
        if name.is_plain:
            self._words.store64(offsets.RESPONSE, response & offsets.ALL_BITS)
            # Else a slow worker's late 2 would submit this request again, and take the slot that it got.
            self._words.store32(offsets.REQUEST_TYPE, 0)
            self._words.compare_and_swap64(offsets.MAILBOX, REQUESTED, ANSWERED)
            self._words.wake(offsets.MAILBOX)
        elif response < 0:  # otherwise its name in a slot is the answer
            self._words.store64(offsets.TICKETED_REFUSAL, name.ticket << 32 | -response)


# How a segment stands, read without its daemon's help


class DaemonStatus(Struct, frozen=True, kw_only=True):
    running: bool
    pid: int | None  # None, like the age, if it was not fsmkv's
    heartbeat_age_seconds: float | None


class DeviceStatus(Struct, frozen=True, kw_only=True):
    device: int
    memory: str
    bytes: int
    handle: int
    holder: int | None
    held_seconds: float | None
    last_holder: int | None
    waiting: list[int]  # slots, in order of arrival


class WorkerStatus(Struct, frozen=True, kw_only=True):
    slot: int
    tgid: int
    plain: bool
    device: int | None
    state: str
    heartbeat_age_seconds: float
    age_seconds: float | None


class NodeStatus(Struct, frozen=True, kw_only=True):
    """`--json` prints it as it is."""

    name: str
    daemon: DaemonStatus
    mailbox: str | None  # None if there is no segment
    devices: list[DeviceStatus]
    workers: list[WorkerStatus]
    free_slots: int


def absent_status(name: str) -> NodeStatus:
    nobody = DaemonStatus(running=False, pid=None, heartbeat_age_seconds=None)
    return NodeStatus(name=name, daemon=nobody, mailbox=None, devices=[], workers=[], free_slots=0)


def read_status(segment: Segment, *, is_the_daemon: bool = False) -> NodeStatus:
    words, is_ours = segment.words, segment.is_ours
    mailbox, states = words.load64(offsets.MAILBOX), list(MailboxState)
    workers = [_worker_status(segment, *each) for each in segment.owners().items()]
    in_use = segment.select(offsets.POOL_SIZES, offsets.ALL_BITS)
    in_use |= segment.select(offsets.LOCKS, offsets.ALL_BITS)
    return NodeStatus(
        name=segment.name,
        daemon=DaemonStatus(
            running=is_the_daemon or segment.is_alive(DAEMON_TICKET),
            pid=words.load64(offsets.DAEMON_PID) if is_ours else None,
            heartbeat_age_seconds=_age(segment, offsets.DAEMON_BEAT) if is_ours else None,
        ),
        mailbox=states[mailbox].value if mailbox < len(states) else f"{mailbox:#x}",
        devices=[_device_status(segment, device) for device in sorted(in_use)],
        workers=workers,
        free_slots=MAX_WORKERS - len(workers),
    )


def _device_status(segment: Segment, device: int) -> DeviceStatus:
    words, is_ours = segment.words, segment.is_ours
    lock, handle = words.load64(offsets.LOCKS[device]), words.load64(offsets.POOL_HANDLES[device])
    tgid, is_held = offsets.signed(lock, 32), lock > offsets.LOW_HALF
    places = segment.select(offsets.PLACES, 1 << device) if is_ours else {}
    return DeviceStatus(
        device=device,
        memory="unknown" if not is_ours else "cuda" if pools.record_of(handle) else "host",
        bytes=words.load64(offsets.POOL_SIZES[device]),
        handle=handle,
        holder=tgid if is_held else None,
        held_seconds=(_age(segment, offsets.HELD_SINCE[device]) or 0.0) if is_held and is_ours else None,
        last_holder=tgid if tgid and not is_held else None,
        waiting=sorted(places, key=places.__getitem__),
    )


def _worker_status(segment: Segment, slot: int, owner: int) -> WorkerStatus:
    words, is_ours = segment.words, segment.is_ours
    name = offsets.unpack_name(owner)
    silence = segment.seconds_since(offsets.BEATS[slot])
    is_stalled = is_ours and words.load64(offsets.STALLED_SLOTS) >> slot & 1
    return WorkerStatus(
        slot=slot,
        tgid=name.tgid,
        plain=name.is_plain or not is_ours,
        device=words.load64(offsets.SLOT_DEVICES[slot]) if is_ours else None,
        state="stalled" if is_stalled else "suspect" if silence > SUSPICION_SECONDS else "alive",
        heartbeat_age_seconds=round(silence, 6),
        age_seconds=_age(segment, offsets.REGISTERED_AT[slot]) if is_ours else None,
    )


def _age(segment: Segment, offset: int) -> float | None:
    return round(segment.seconds_since(offset), 6) if segment.words.load64(offset) else None
