"""Notices the end of another process, and finds the one behind a plain worker's tgid."""

import contextlib
import errno
import os
import select
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from fsmkv.errors import Error
from fsmkv.native import linux

_KERNEL_THREAD = 0x00200000  # among the flags in /proc/PID/stat
_NO_PIDFDS = errno.ENOSYS, errno.EPERM  # on old kernels, and in some sandboxes


class Process:
    """Held by a pidfd, or else by its start time, so that no reused id or unreaped child hides its end."""

    def __init__(self, pid: int) -> None:
        stat = _stat(pid)
        self.pid = pid
        self.started = stat.started if stat else 0
        self.was_found = stat is not None
        self._exit: select.poll | None = None
        try:
            pidfd = linux.pidfd_open(pid)
        except ProcessLookupError:
            return
        except OSError as problem:
            if problem.errno in _NO_PIDFDS and _is_proc_ours():
                return
            raise Error(f"process {pid} cannot be watched: {problem.strerror}") from None
        weakref.finalize(self, os.close, pidfd)
        self.was_found, self._exit = True, select.poll()
        self._exit.register(pidfd, select.POLLIN)

    def has_ended(self) -> bool:
        if self._exit:
            return bool(self._exit.poll(0))
        stat = _stat(self.pid)
        return stat is None or stat.is_dead or stat.started != self.started


class ProcessTracker:
    """The processes that each of the daemon's plain members may be.

    A tgid is the worker's own view of itself, so it may be from another PID namespace. The likeliest process
    is one that maps the segment.
    """

    def __init__(self, segment_name: str) -> None:
        self._mapping = os.fsencode(segment_name) + b"\n"
        self._candidates: dict[int, list[Process]] = {}  # a member is gone once all its candidates are
        self._guesses: dict[int, int | None] = {}  # each with its heartbeat when its process was found ended

    def pin(self, member: int, pid: int) -> None:
        """Take the number at its word. It is quick, so it can be done before the worker is answered."""
        with contextlib.suppress(Error):  # as for a number that is a thread's
            if pid > 0 and (process := Process(pid)).was_found:
                self._candidates.setdefault(member, []).append(process)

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
        return {member for member, found in self._candidates.items() if all(map(Process.has_ended, found))}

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
        self._candidates.pop(member, None)

    def _is_plausible(self, process: Process, last_beat: float) -> bool:
        """A container's small numbers are, out here, those of processes that never end."""
        stat = _stat(process.pid)
        if process.pid in (1, os.getpid()) or (stat and stat.is_kernel):
            return False
        suspended = time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
        return not last_beat or process.started / os.sysconf("SC_CLK_TCK") - suspended <= last_beat

    def _namesakes(self, tgid: int) -> Iterator[tuple[int, int]]:
        """The start and pid of each that maps the segment, and has this number in a namespace below ours."""
        ours = _namespace(os.getpid())
        for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()) if ours else ():
            if _namespace(pid) not in (ours, None):
                numbers = _read(pid, "status").partition(b"\nNStgid:")[2].partition(b"\n")[0].split()
                is_namesake = numbers[-1:] == [b"%d" % tgid] and self._maps_the_segment(pid)
                if is_namesake and (stat := _stat(pid)):
                    yield stat.started, pid

    def _maps_the_segment(self, pid: int) -> bool:
        return pid != os.getpid() and self._mapping in _read(pid, "maps")


# What /proc says of a process. It says nothing if it belongs to another PID namespace.


class _Stat(NamedTuple):
    started: int  # in clock ticks since boot
    is_dead: bool
    is_kernel: bool


def _stat(pid: int) -> _Stat | None:
    if not (fields := _read(pid, "stat").rpartition(b")")[2].split()):
        return None
    # A process whose first thread has ended looks like a zombie, but for its other threads.
    is_dead = fields[0] in b"ZX" and int(fields[17]) <= 1
    return _Stat(int(fields[19]), is_dead, bool(int(fields[6]) & _KERNEL_THREAD))


def _read(pid: int, file: str) -> bytes:
    if _is_proc_ours():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{file}", "rb", buffering=0) as opened:
            return opened.readall()
    return b""


def _namespace(pid: int) -> str | None:
    return _link(f"/proc/{pid}/ns/pid") if _is_proc_ours() else None


def _is_proc_ours() -> bool:
    return _link("/proc/self") == str(os.getpid())


def _link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
