"""The files of a trace: their names, who may read them, and which one goes when they reach their limit.

Lines go to the file that the caller named, after those of earlier runs. Once it is full it becomes `NAME.1`,
which becomes `NAME.2`, and so on. Each step is one rename, so a kill between two of them loses nothing.
"""

import contextlib
import fcntl
import io
import mmap
import os
import re
import stat
from collections import Counter
from pathlib import Path

from fsmkv.trace.format import FORMAT_VERSION

MAX_OLDER_FILES = 15
FILES_IN_THE_LIMIT = 8
LEAST_SHARE_OF_EVENTS = 0.2
NEAR_EMPTY_BYTES = 5 << 10  # a run with a link and a transfer or so
FILES_IN_A_LONG_RUN = 3
TIMES_AS_LONG = 4
PRIVATE = 0o600
HEADER_START = b'{"fsmkv_trace":'

_PRESENT_HEADER = HEADER_START + b"%d," % FORMAT_VERSION
_START = re.compile(rb'"incarnation":"([^"]*)".*?"first":(\d+)')
_NO_SNAPSHOT = b'"snapshot":null}\n'


class Files:
    """Where one core's lines go, for one thread at a time. Raises `OSError`."""

    def __init__(self, path: Path, limit: int) -> None:
        self.full_size = limit // FILES_IN_THE_LIMIT
        self._limit = limit
        self._written = 0
        self._room = 0  # how much is known to fit within the limit
        self._file = _open_locked(path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.can_rotate = _is_regular(self._file.fileno())
            self._path = path.resolve() if self.can_rotate else path
            self.inherited = self._take_over() if self.can_rotate else 0  # the bytes of earlier runs
            on_failure.pop_all()

    def write(self, lines: bytearray) -> None:
        self._written += len(lines)
        # A longer run leaves room for a near-empty one, so that a restart costs it nothing.
        needed = len(lines) + (NEAR_EMPTY_BYTES if self._written > NEAR_EMPTY_BYTES else 0)
        if self.can_rotate and needed > self._room:
            self._make_room(needed)
        self._room -= len(lines)
        while lines:
            del lines[: os.write(self._file.fileno(), lines)]

    def rotate(self) -> None:
        """Names that hold something other than a trace are passed over."""
        names = [
            name for name in older_names(self._path) if _is_older_file(name) or not os.path.lexists(name)
        ]
        if not names:
            raise FileExistsError("the names for its older files are all taken")
        free = next((place for place, name in enumerate(names) if not name.exists()), len(names) - 1)
        for source, target in reversed(list(zip([self._path, *names], names[: free + 1], strict=False))):
            with contextlib.suppress(FileNotFoundError):  # its owner has cleared it away
                source.replace(target)
        with self._file:
            self._file = _open_locked(self._path)
        os.fchmod(self._file.fileno(), PRIVATE)

    def close(self) -> None:
        self._file.close()

    def _take_over(self) -> int:
        """Go on from what earlier runs have left, which may be all that is known of a crash."""
        if not is_recorded(self._path):
            raise FileExistsError("it holds something other than a trace")
        os.fchmod(self._file.fileno(), PRIVATE)
        for path in older_files(self._path):
            with contextlib.suppress(PermissionError):  # another user's
                path.chmod(PRIVATE)
        size = _size_of_whole_lines(self._path)
        if size >= self.full_size or (size and not _has_present_format(self._path)):
            self.rotate()
            return 0
        self._file.truncate(size)  # a kill may have cut the last line off
        return size

    def _make_room(self, size: int) -> None:
        older = older_files(self._path)
        self._room = self._limit - os.fstat(self._file.fileno()).st_size - sum(map(_size, older))
        while size > self._room and (victim := self._least_needed(older)):
            self._room += _size(victim)
            victim.unlink()
            older.remove(victim)

    def _least_needed(self, older: list[Path]) -> Path | None:
        """One from the middle of a crash loop, or else the oldest.

        But that stays while the others hold few events, as they do behind a snapshot that is large.
        """
        events = {path: _bytes_of_events(path) for path in (self._path, *older)}
        if idle := [path for path in older[1:] if events[path] is None]:
            return idle[-1]
        looping = _crash_loop(self._path, older)
        if len(looping) >= max(2, len(older) - len(looping)):
            return looping[-1]
        newer = sum(events[path] or 0 for path in [self._path, *older][:-1])
        return older[-1] if newer >= LEAST_SHARE_OF_EVENTS * self._limit else None


def _crash_loop(newest: Path, older: list[Path]) -> list[Path]:
    """The older files that later runs begin, if those were all short, and far shorter than the oldest."""
    starts = {path: _start_of(path) for path in (newest, *older)}
    oldest, _ = starts[older[-1]] if older else starts[newest]
    later = [(run, events) for run, events in starts.values() if run != oldest]
    longest = max(events for run, events in starts.values() if run == oldest)
    files = Counter(run for run, _ in later)
    if any(files[run] >= FILES_IN_A_LONG_RUN or TIMES_AS_LONG * events >= longest for run, events in later):
        return []
    return [path for path in older if starts[path][0] != oldest]


def _start_of(path: Path) -> tuple[bytes, int]:
    """The run with which a file begins, and how many events that had had by then."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if found := _START.search(file.read(2048)):
            return found[1], int(found[2])
    return b"", 0


def older_names(path: Path) -> list[Path]:
    """Where the older files of a trace may be, from the newest to the oldest."""
    return [path.with_name(f"{path.name}.{age}") for age in range(1, MAX_OLDER_FILES + 1)]


def older_files(path: Path) -> list[Path]:
    return list(filter(_is_older_file, older_names(path)))


def newest_name(path: Path) -> Path:
    """The name that was recorded to, if this may be one of its older files."""
    newest = path.parent / path.stem
    return newest if (newest.suffix or newest.is_file()) and path in older_names(newest) else path


def is_recorded(path: Path) -> bool:
    """Whether a regular file is as a recorder leaves one, however soon it was killed."""
    with path.open("rb") as file:
        return HEADER_START.startswith(file.read(len(HEADER_START)))


def create_private(path: Path) -> io.BufferedWriter:
    """An empty file that only its owner can read, as anything must be that has a trace's keys."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(os.open(path, os.O_WRONLY | os.O_CREAT, PRIVATE), "wb"))
        if _is_regular(file.fileno()):
            os.fchmod(file.fileno(), PRIVATE)
            file.truncate()
        on_failure.pop_all()
    return file


def _open_locked(path: Path) -> io.FileIO:
    # Without O_NONBLOCK, opening a pipe that nobody reads would wait for ever.
    file = io.FileIO(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, PRIVATE), "w")
    os.set_blocking(file.fileno(), True)
    if _is_regular(file.fileno()) and not _lock(file, path):
        file.close()
        raise FileExistsError("another engine is recording there")
    return file


def _lock(file: io.FileIO, path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # else its holder has just rotated it
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return True  # some file systems have no locks


def _is_regular(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


def _is_older_file(path: Path) -> bool:
    try:
        status = path.lstat()
        return stat.S_ISREG(status.st_mode) and status.st_size > len(HEADER_START) and is_recorded(path)
    except (FileNotFoundError, PermissionError):
        return False


def _size(path: Path) -> int:
    return path.stat().st_size


def _size_of_whole_lines(path: Path) -> int:
    if not _size(path):
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.rfind(b"\n") + 1


def _has_present_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_PRESENT_HEADER)) == _PRESENT_HEADER


def _bytes_of_events(path: Path) -> int | None:
    """All but its first line, or None if it has nothing but near-empty runs."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        events = _size(path) - len(file.readline())
        file.seek(0)
        run = 0
        for line in file:
            is_header = line.startswith(HEADER_START)
            run = len(line) if is_header else run + len(line)
            if run >= NEAR_EMPTY_BYTES or (is_header and not line.endswith(_NO_SNAPSHOT)):
                return events
    return None
