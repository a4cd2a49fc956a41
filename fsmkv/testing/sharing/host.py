"""What the kernel and the C threads do for the daemon and the workers, on the scheduler's clock."""

from collections.abc import Callable
from typing import Any

from fsmkv import native
from fsmkv.entities.daemon import SUSPICION_SECONDS
from fsmkv.node.sharing import offsets
from fsmkv.node.sharing.processes import Processes
from fsmkv.node.sharing.segment import Segment
from fsmkv.testing.sharing.scheduler import Fault, Process, Scheduler


class Host:
    def __init__(self, seed: int, fault: Fault | None) -> None:
        self.scheduler = Scheduler(seed, fault, self._beat)
        self.words = native.Words(bytearray(offsets.SEGMENT_BYTES))
        self.words.store64(offsets.SIGNATURE, offsets.SIGNED)
        self.announced: dict[int, Process] = {}
        self.hearts: dict[Process, tuple[int, int]] = {}  # the slot, and its owner's word

    def _beat(self) -> None:
        now = self.scheduler.now
        for process, (slot, owner) in self.hearts.items():
            is_running = not process.is_dead and process.paused_until <= now
            if is_running and self.words.load64(offsets.OWNERS[slot]) == owner:
                self.words.store64(offsets.BEATS[slot], round(now * 1e6))


class _Words:
    """Each store is a step."""

    def __init__(self, host: Host) -> None:
        words, self._scheduler = host.words, host.scheduler
        self.load32, self.load64, self.select64 = words.load32, words.load64, words.select64
        self.store32, self.store64 = self._stepped(words.store32), self._stepped(words.store64)
        self.compare_and_swap32 = self._stepped(words.compare_and_swap32)
        self.compare_and_swap64 = self._stepped(words.compare_and_swap64)

    def wait(self, offset: int, expected: int, seconds: float) -> None:
        self._scheduler.wait(lambda: self.load32(offset) != expected, seconds)

    def wake(self, offset: int) -> None:
        pass

    def _stepped(self, access: Callable[..., Any]) -> Callable[..., Any]:
        def stepped(*arguments: int) -> Any:
            self._scheduler.step()
            return access(*arguments)

        return stepped


class _HeartbeatSender:
    def __init__(self, host: Host, slot: int, owner: int) -> None:
        self._hearts, self._process = host.hearts, host.scheduler.current
        self._hearts[self._process] = slot, owner

    def stop(self) -> None:
        self._hearts.pop(self._process, None)


class _HeartbeatMonitor:
    def __init__(self, host: Host) -> None:
        self._words, self._scheduler = host.words, host.scheduler
        self._pulses = (*offsets.BEATS, *offsets.LOCKS)
        self._values = [self._words.load64(pulse) for pulse in self._pulses]
        self._moved_at = [host.scheduler.now] * len(self._pulses)
        self._still = bytes(len(self._pulses))
        self._looked_at = 0.0

    def wait(self, seconds: float, rings: int, expected: int) -> bool:
        words, before = self._words, self._still

        def has_news() -> bool:
            if self._looked_at != self._scheduler.now:
                self._look()
            watched = words.load32(offsets.DOORBELL), words.load64(offsets.MAILBOX)
            return self._still != before or watched != (rings, expected)

        self._look()
        self._scheduler.wait(has_news, seconds)
        return has_news()

    def still(self) -> bytes:
        return self._still

    def _look(self) -> None:
        self._looked_at = now = self._scheduler.now
        values = list(map(self._words.load64, self._pulses))
        if values != self._values:
            changes = zip(values, self._values, self._moved_at, strict=True)
            self._moved_at = [then if value == before else now for value, before, then in changes]
        self._values, long_ago = values, now - SUSPICION_SECONDS
        self._still = bytes([then <= long_ago for then in self._moved_at])


class SimulatedSegment(Segment):
    def __init__(self, host: Host) -> None:
        self.name = "/simulated"
        self.words = _Words(host)  # type: ignore[assignment]
        self._host, self._process = host, host.scheduler.current

    def now(self) -> float:
        return self._host.scheduler.now

    def announce(self, ticket: int) -> bool:
        self._host.announced[ticket] = self._process
        return True

    def is_announced(self, ticket: int) -> bool:
        return ticket in self._host.announced and not self._host.announced[ticket].is_dead

    def start_heart(self, slot: int, owner: int) -> Any:
        return _HeartbeatSender(self._host, slot, owner)

    def start_lookout(self) -> Any:
        return _HeartbeatMonitor(self._host)

    def close(self) -> None:
        self._host.announced = {
            byte: each for byte, each in self._host.announced.items() if each is not self._process
        }


class SimulatedProcesses(Processes):
    """The dead are reaped at once."""

    def __init__(self, host: Host) -> None:
        self._everyone = host.scheduler.processes
        self._pinned: dict[int, Process] = {}

    def pin(self, member: int, pid: int) -> None:
        for process in self._everyone:
            if process.tgid == pid and process.is_visible and not process.is_dead:
                self._pinned[member] = process

    def identify(self, member: int, tgid: int, started: int = 0, last_beat: float = 0.0) -> int | None:
        return 1 if member in self._pinned else None

    def exited(self) -> set[int]:
        return {member for member, process in self._pinned.items() if process.is_dead}

    def is_a_guess(self, member: int) -> bool:
        return False

    def forget(self, member: int) -> None:
        self._pinned.pop(member, None)
