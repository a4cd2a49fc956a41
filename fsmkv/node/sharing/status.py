"""How a segment stands, read without its daemon's help. `--json` prints a `Status` as it is."""

from msgspec import Struct

from fsmkv.entities.daemon import MAX_WORKERS, SUSPICION_SECONDS
from fsmkv.machines.mailbox import MailboxState
from fsmkv.node.sharing import offsets, pools
from fsmkv.node.sharing.segment import DAEMON, Segment


class Daemon(Struct, frozen=True, kw_only=True):
    running: bool
    pid: int | None  # None, like the age, if it was not fsmkv's
    heartbeat_age_seconds: float | None


class Device(Struct, frozen=True, kw_only=True):
    device: int
    memory: str
    bytes: int
    handle: int
    holder: int | None
    held_seconds: float | None
    last_holder: int | None
    waiting: list[int]  # slots, in order of arrival


class Worker(Struct, frozen=True, kw_only=True):
    slot: int
    tgid: int
    plain: bool
    device: int | None
    state: str
    heartbeat_age_seconds: float
    age_seconds: float | None


class Status(Struct, frozen=True, kw_only=True):
    name: str
    daemon: Daemon
    mailbox: str | None  # None if there is no segment
    devices: list[Device]
    workers: list[Worker]
    free_slots: int


def absent(name: str) -> Status:
    nobody = Daemon(running=False, pid=None, heartbeat_age_seconds=None)
    return Status(name=name, daemon=nobody, mailbox=None, devices=[], workers=[], free_slots=0)


def read(segment: Segment, *, is_the_daemon: bool = False) -> Status:
    words, is_ours = segment.words, segment.is_extended
    mailbox, states = words.load64(offsets.MAILBOX), list(MailboxState)
    workers = [_worker(segment, *each) for each in segment.owners().items()]
    in_use = segment.select(offsets.POOL_SIZES, offsets.ALL_BITS) | segment.select(
        offsets.LOCKS, offsets.ALL_BITS
    )
    return Status(
        name=segment.name,
        daemon=Daemon(
            running=is_the_daemon or segment.is_announced(DAEMON),
            pid=words.load64(offsets.DAEMON_PID) if is_ours else None,
            heartbeat_age_seconds=_age(segment, offsets.DAEMON_BEAT) if is_ours else None,
        ),
        mailbox=states[mailbox].value if mailbox < len(states) else f"{mailbox:#x}",
        devices=[_device(segment, device) for device in sorted(in_use)],
        workers=workers,
        free_slots=MAX_WORKERS - len(workers),
    )


def _device(segment: Segment, device: int) -> Device:
    words, is_ours = segment.words, segment.is_extended
    lock, handle = words.load64(offsets.LOCKS[device]), words.load64(offsets.POOL_HANDLES[device])
    tgid, is_held = offsets.signed(lock, 32), lock > offsets.LOW_HALF
    places = segment.select(offsets.PLACES, 1 << device) if is_ours else {}
    return Device(
        device=device,
        memory="unknown" if not is_ours else "cuda" if pools.record_of(handle) else "host",
        bytes=words.load64(offsets.POOL_SIZES[device]),
        handle=handle,
        holder=tgid if is_held else None,
        held_seconds=(_age(segment, offsets.HELD_SINCE[device]) or 0.0) if is_held and is_ours else None,
        last_holder=tgid if tgid and not is_held else None,
        waiting=sorted(places, key=places.__getitem__),
    )


def _worker(segment: Segment, slot: int, owner: int) -> Worker:
    words, is_ours = segment.words, segment.is_extended
    name = offsets.unpack_name(owner)
    silence = segment.seconds_since(offsets.BEATS[slot])
    is_stalled = is_ours and words.load64(offsets.STALLED_SLOTS) >> slot & 1
    return Worker(
        slot=slot,
        tgid=name.tgid,
        plain=not (is_ours and name.ticket),
        device=words.load64(offsets.SLOT_DEVICES[slot]) if is_ours else None,
        state="stalled" if is_stalled else "suspect" if silence > SUSPICION_SECONDS else "alive",
        heartbeat_age_seconds=round(silence, 6),
        age_seconds=_age(segment, offsets.REGISTERED_AT[slot]) if is_ours else None,
    )


def _age(segment: Segment, offset: int) -> float | None:
    return round(segment.seconds_since(offset), 6) if segment.words.load64(offset) else None
