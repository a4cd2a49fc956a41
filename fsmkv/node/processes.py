"""Finds the process behind a plain worker's tgid, and notices its end.

The number is the worker's own view of itself, so it may be from another PID namespace. The likeliest
process is one that maps the segment. Once found it is held by a pidfd, which a reused number cannot fool.
"""

import contextlib
import errno
import os
import select
import time
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from fsmkv.native import linux

_KERNEL_THREAD = 0x00200000  # among the flags in /proc/PID/stat
_NO_SUCH_PROCESS = (errno.ESRCH, errno.EINVAL, errno.ENOENT)  # the last two are a thread's id


class _Stat(NamedTuple):
    started: int  # in clock ticks since boot
    is_dead: bool
    is_kernel: bool


class Proc:
    """What /proc says of processes. It says nothing if it belongs to another PID namespace."""

    def __init__(self) -> None:
        try:
            self.is_ours = os.readlink("/proc/self") == str(os.getpid())
        except OSError:
            self.is_ours = False

    def has_ended(self, pid: int, started: int) -> bool:
        stat = self.stat(pid)
        return stat is None or stat.is_dead or stat.started != started

    def stat(self, pid: int) -> _Stat | None:
        if not (fields := self.read(pid, "stat").rpartition(b")")[2].split()):
            return None
        # A process whose first thread has ended looks like a zombie, but for its other threads.
        is_dead = fields[0] in b"ZX" and int(fields[17]) <= 1
        return _Stat(int(fields[19]), is_dead, bool(int(fields[6]) & _KERNEL_THREAD))

    def namespace(self, pid: int) -> str | None:
        try:
            return os.readlink(f"/proc/{pid}/ns/pid") if self.is_ours else None
        except OSError:
            return None

    def read(self, pid: int, file: str) -> bytes:
        if self.is_ours:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/{file}", "rb", buffering=0) as opened:
                return opened.readall()
        return b""


@attrs.frozen
class _Candidate:
    pid: int
    started: int  # 0 if /proc does not say
    pidfd: int | None


class ProcessTracker:
    """The processes that each of the daemon's plain members may be."""

    def __init__(self, segment_name: str) -> None:
        self._mapping = os.fsencode(segment_name) + b"\n"
        self._candidates: dict[int, list[_Candidate]] = {}  # a member is gone once all its candidates are
        self._guesses: dict[int, int | None] = {}  # each with its heartbeat when its process was found ended
        self._exits = select.poll()
        self._lacks_pidfds = False
        self._proc = Proc()

    def pin(self, member: int, pid: int) -> None:
        """Take the number at its word. It is quick, so it can be done before the worker is answered."""
        if pid <= 0:
            return
        stat = self._proc.stat(pid)
        try:
            pidfd = linux.pidfd_open(pid)
            self._exits.register(pidfd, select.POLLIN)
        except OSError as problem:  # old kernels and some sandboxes have no pidfds
            if stat is None or problem.errno in _NO_SUCH_PROCESS:
                return
            pidfd, self._lacks_pidfds = None, True
        self._candidates.setdefault(member, []).append(_Candidate(pid, stat.started if stat else 0, pidfd))

    def identify(self, member: int, tgid: int, started: int = 0, last_beat: float = 0.0) -> int | None:
        """Improve on `pin`, given what an earlier daemon knew of the process.

        Returns when it started, 0 if that is uncertain, or None if there is no such process.
        """
        pinned = next(iter(self._candidates.get(member, ())), None)
        taken = {
            each[0].pid for other, each in self._candidates.items() if other != member and len(each) == 1
        }
        maps = pinned is not None and self._maps_the_segment(tgid)
        if pinned and not maps:
            self._guesses[member] = None
        if pinned and (pinned.started == started if started else maps and tgid not in {1, *taken}):
            return pinned.started
        namesakes = [pid for start, pid in self._namesakes(tgid) if started in (0, start)]
        if candidates := [pid for pid in namesakes if pid not in taken] or ([] if maps else namesakes):
            self.forget(member)
            for pid in candidates:
                self.pin(member, pid)
        elif pinned and (started or not (maps or self._is_plausible(pinned, last_beat))):
            self.forget(member)
        found = self._candidates.get(member)
        return None if not found else found[0].started if len(found) == 1 else 0

    def exited(self) -> set[int]:
        ready = {pidfd for pidfd, _ in self._exits.poll(0)}
        if not ready and not self._lacks_pidfds:
            return set()
        return {
            member
            for member, candidates in self._candidates.items()
            if all(
                self._proc.has_ended(each.pid, each.started) if each.pidfd is None else each.pidfd in ready
                for each in candidates
            )
        }

    def is_a_guess(self, member: int) -> bool:
        """Whether its process only has the right number, and is not seen to map the segment."""
        return member in self._guesses

    def is_outlived(self, member: int, beat: int) -> bool:
        """Of a guess that has exited: whether the heartbeat has moved since this was first asked."""
        if self._guesses[member] is None:
            self._guesses[member] = beat
        return self._guesses[member] != beat

    def forget(self, member: int) -> None:
        self._guesses.pop(member, None)
        for process in self._candidates.pop(member, ()):
            if process.pidfd is not None:
                self._exits.unregister(process.pidfd)
                os.close(process.pidfd)

    def close(self) -> None:
        for member in list(self._candidates):
            self.forget(member)

    def _is_plausible(self, process: _Candidate, last_beat: float) -> bool:
        """A container's small numbers are, out here, those of processes that never end."""
        stat = self._proc.stat(process.pid)
        if process.pid in (1, os.getpid()) or (stat and stat.is_kernel):
            return False
        suspended = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        return not last_beat or process.started / os.sysconf("SC_CLK_TCK") - suspended <= last_beat

    def _namesakes(self, tgid: int) -> Iterator[tuple[int, int]]:
        """The start and pid of each that maps the segment, and has this number in a namespace below ours."""
        ours = self._proc.namespace(os.getpid())
        for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()) if ours else ():
            if self._proc.namespace(pid) not in (ours, None):
                numbers = (
                    self._proc.read(pid, "status").partition(b"\nNStgid:")[2].partition(b"\n")[0].split()
                )
                is_namesake = numbers[-1:] == [b"%d" % tgid] and self._maps_the_segment(pid)
                if is_namesake and (stat := self._proc.stat(pid)):
                    yield stat.started, pid

    def _maps_the_segment(self, pid: int) -> bool:
        return pid != os.getpid() and self._mapping in self._proc.read(pid, "maps")
