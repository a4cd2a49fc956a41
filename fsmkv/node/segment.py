"""The shared segment, and the locks on its file by which a process shows that it exists.

The kernel drops such a lock when its holder dies, reaped or not, whatever its number or PID namespace.
Each process locks the byte of its ticket. `offsets` says what lies where in the segment.
"""

import contextlib
import fcntl
import io
import mmap
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import posix_ipc

from fsmkv import native
from fsmkv.entities.daemon import HEARTBEAT_SECONDS, SUSPICION_SECONDS
from fsmkv.errors import Error, shown
from fsmkv.node import offsets
from fsmkv.transports import descriptors, room

NAME_VARIABLE = "VLLM_VNPU_SHM_NAME"
DEFAULT_NAME = "/vllm_acl_vnpu_offload_shm"
MAX_SEGMENT_NAME_BYTES = 240
DAEMON_TICKET = 0

_FILE_LOCK = struct.Struct("hhqqi4x")  # struct flock
# Plain workers ring no doorbell. Looking more often would cost a virtual machine 2% of a core.
_MONITOR_SECONDS = 1.5 * HEARTBEAT_SECONDS


class LockTimeoutError(Error, TimeoutError):
    """The lock did not come in time. Nothing is held, and the worker can ask again."""


class DaemonLostError(Error):
    """No daemon serves the segment. A worker carries on once one has been restarted on it."""


class EvictedError(Error):
    """The worker has lost its slot or its pool for good. Make a new one, and restore everything."""


class Segment:
    """All that the daemon and the workers touch outside their own process. The simulator has its own."""

    def __init__(self, name: str, memory: Any, file: io.FileIO) -> None:
        self.name = name
        self.words = native.Words(memory)
        self._file = file
        self._file_name = name

    now = staticmethod(time.monotonic)

    @classmethod
    def attach(cls, name: str) -> "Segment":
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(open_file(name))
            if os.fstat(file.fileno()).st_size < offsets.SEGMENT_BYTES:
                raise DaemonLostError(f"no daemon has set up {name}")
            segment = cls(name, _map(name, file), file)
            segment._require_our_version()
            on_failure.pop_all()
        return segment

    @classmethod
    def claim(cls, name: str) -> "Segment":
        """As its daemon. What an earlier one left in it stays. A new segment is a draft until `reveal`."""
        while True:
            is_new = not _path(name).exists()
            file_name = f"{name}.draft" if is_new else name
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(open_file(file_name, posix_ipc.O_CREAT))
                require_own(file_name, file)
                if not _lock_byte(file, DAEMON_TICKET):
                    raise Error(f"another daemon already serves {name}")
                if is_new and _path(name).exists():  # another has just revealed its own
                    unlink(file_name)
                elif os.fstat(file.fileno()).st_nlink:  # else it was that of a daemon that has just stopped
                    if is_new:
                        on_failure.callback(unlink, file_name)
                    _sign(name, file)
                    segment = cls(name, _map(file_name, file), file)
                    segment._file_name = file_name
                    segment._require_our_version()
                    on_failure.pop_all()
                    return segment

    def reveal(self) -> None:
        """The layout has no ready flag, so a plain worker believes whatever it finds under the name."""
        with system_errors(self.name):
            _path(self._file_name).rename(_path(self.name))
        self._file_name = self.name

    def unlink(self) -> None:
        unlink(self._file_name)

    @property
    def is_ours(self) -> bool:
        """Whether its daemon is fsmkv's, and so looks after the padding and the tail."""
        return self.words.load64(offsets.SIGNATURE) == offsets.SIGNED

    def mark_alive(self, ticket: int) -> bool:
        """Until this process closes the segment or dies. False if another has the ticket."""
        return _lock_byte(self._file, ticket)

    def is_alive(self, ticket: int) -> bool:
        query = _FILE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, ticket, 1, 0)
        return bool(_FILE_LOCK.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)

    def require_daemon(self) -> None:
        if not self.is_alive(DAEMON_TICKET):
            raise DaemonLostError(f"the daemon of {self.name} is gone: start `fsmkv daemon` again")

    def select(self, row: range, mask: int) -> dict[int, int]:
        """The words of a row that have any of these bits, by index."""
        return self.words.select64(row.start, row.step, len(row), mask)

    def owners(self) -> dict[int, int]:
        """The word of each slot that is taken."""
        return self.select(offsets.OWNERS, offsets.LOW_HALF)

    def held_locks(self) -> dict[int, int]:
        """The lock word of each device that is held."""
        return self.select(offsets.LOCKS, offsets.ALL_BITS ^ offsets.LOW_HALF)

    def seconds_since(self, offset: int) -> float:
        """The age of a time in the segment, which counts microseconds."""
        return max(0.0, self.now() - self.words.load64(offset) / 1e6)

    def increment(self, counter: int) -> int:
        """Returns the new value."""
        while True:
            last = self.words.load64(counter)
            if self.words.compare_and_swap64(counter, last, (last + 1) & offsets.ALL_BITS):
                return last + 1

    def ring(self, doorbell: int) -> None:
        """If the swap fails, another has just changed the word, which serves as well."""
        rings = self.words.load32(doorbell)
        self.words.compare_and_swap32(doorbell, rings, offsets.signed(rings + 1, 32))
        self.words.wake(doorbell)

    def start_heartbeat(self, slot: int, owner: int) -> native.HeartbeatSender:
        try:
            return native.HeartbeatSender(
                self.words, offsets.BEATS[slot], offsets.OWNERS[slot], owner, HEARTBEAT_SECONDS
            )
        except OSError:
            raise Error("the worker cannot beat: the system refused a new thread") from None

    def start_monitor(self) -> native.HeartbeatMonitor:
        watched = offsets.DOORBELL, offsets.MAILBOX, offsets.DAEMON_BEAT, (*offsets.BEATS, *offsets.LOCKS)
        return native.HeartbeatMonitor(self.words, *watched, _MONITOR_SECONDS, SUSPICION_SECONDS)

    def require_own(self) -> None:
        require_own(self.name, self._file)

    def has_a_name(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink > 0

    def close(self) -> None:
        self._file.close()

    def _require_our_version(self) -> None:
        version, magic = divmod(self.words.load64(offsets.SIGNATURE), 1 << offsets.VERSION_SHIFT)
        if magic == offsets.MAGIC and version != offsets.VERSION:
            raise Error(f"{self.name} is of version {version}, and this fsmkv knows only {offsets.VERSION}")


def checked_name(name: Any) -> str:
    what = "name"
    if name is None:
        what, name = NAME_VARIABLE, os.environ.get(NAME_VARIABLE, DEFAULT_NAME)
    if not isinstance(name, str) or not name.startswith("/"):
        raise Error(f"{what} must begin with a slash, as {DEFAULT_NAME} does, not {shown(name)}")
    if name in ("/", "/.", "/..") or "/" in name[1:] or not name.isprintable():
        raise Error(f"{what} must be a slash and then a printable file name, not {shown(name)}")
    if len(name.encode()) > MAX_SEGMENT_NAME_BYTES:
        raise Error(f"{what} has {len(name.encode()):,} bytes; the limit is {MAX_SEGMENT_NAME_BYTES}")
    return name


def open_file(name: str, flags: int = 0) -> io.FileIO:
    with system_errors(name), descriptors.no_fork:
        return descriptors.as_file(posix_ipc.SharedMemory(name, flags, mode=0o600).fd)


def require_own(name: str, file: io.FileIO) -> None:
    """Names are easy to guess, so another user may have been there first. Root can read everything anyway."""
    if (owner := os.fstat(file.fileno()).st_uid) not in (os.geteuid(), 0):
        raise Error(
            f"the shared memory {name} belongs to user {owner}: run as that user, or use another name"
        )


def unlink(name: str) -> None:
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(name)


@contextlib.contextmanager
def system_errors(name: str) -> Iterator[None]:
    """Raises them as `Error`."""
    try:
        yield
    except posix_ipc.ExistentialError:
        raise DaemonLostError(f"there is no {name} in shared memory: start `fsmkv daemon`") from None
    except (OSError, ValueError, MemoryError, posix_ipc.Error) as problem:
        raise Error(f"the system refused the shared memory {name}: {problem}") from None


def _path(name: str) -> Path:
    """POSIX has no call that renames shared memory."""
    return room.SHARED_MEMORY / name.removeprefix("/")


def _lock_byte(file: io.FileIO, byte: int) -> bool:
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FILE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _sign(name: str, file: io.FileIO) -> None:
    """An empty file gets its signature with its size, so that no worker finds one without the other."""
    size = os.fstat(file.fileno()).st_size
    if size > offsets.SEGMENT_BYTES:
        raise Error(f"{name} has {size:,} bytes, not {offsets.SEGMENT_BYTES:,}, so it is something else's")
    signature = int.from_bytes(os.pread(file.fileno(), 8, offsets.SIGNATURE), "little")
    with system_errors(name):
        if signature % (1 << offsets.VERSION_SHIFT) != offsets.MAGIC:
            if size:  # nobody has promised that another daemon's padding is zero
                os.pwrite(file.fileno(), bytes(32), offsets.TICKETED_REQUEST)
                for owner in offsets.OWNERS:
                    os.pwrite(file.fileno(), bytes(52), owner + 4)
            tail = offsets.SIGNED.to_bytes(8, "little").ljust(
                offsets.SEGMENT_BYTES - offsets.SIGNATURE, b"\0"
            )
            os.pwrite(file.fileno(), tail, offsets.SIGNATURE)
        os.posix_fallocate(file.fileno(), 0, offsets.SEGMENT_BYTES)


def _map(name: str, file: io.FileIO) -> mmap.mmap:
    """Through a descriptor of its own: a forked child keeps the mapping, and must not keep the lock."""
    with open_file(name) as again, system_errors(name):
        if not os.path.sameopenfile(file.fileno(), again.fileno()):
            raise DaemonLostError(f"{name} was replaced while it was being opened")
        return mmap.mmap(again.fileno(), offsets.SEGMENT_BYTES)
