"""Finds traces among files and folders, and reads their lines one at a time."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import os
import re
import stat
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import msgspec

from fsmkv.errors import Error, shown
from fsmkv.trace.format import FORMAT_VERSION, Header, LineDecoder, with_aux_placeholders
from fsmkv.trace.format import Line as Line
from fsmkv.trace.kinds import ENGINE, Kind
from fsmkv.trace.node import NODE_CHECKS
from fsmkv.trace.record import HEADER_START, newest_name, older_names

MAX_LINE_BYTES = 1 << 30

KINDS = {kind.name: kind for kind in (ENGINE, *NODE_CHECKS)}  # by the name in a header

_SNIFF_BYTES = 64 << 10
_HEADER = re.compile(r'\s*\{(?!"n")[^\n]*?"fsmkv_trace"\s*:\s*(?![\s"])')
_EVENT = re.compile(
    rb'^\{"n": ?\d+, ?"t": ?[^,]+, ?("event": ?\{"type":|"like": ?\d+, ?"but":)', re.MULTILINE
)
_ENDING = re.compile(rb'"end"\s*:\s*"')
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)


class NotATraceError(Error):
    """The input cannot be read as a trace at all."""


@attrs.frozen
class Trace:
    """What is kept of one core's run: its parts, in order."""

    parts: tuple[TracePart, ...]
    copies: tuple[TracePart, ...] = ()  # other parts that begin where one of those does
    name: str = ""

    @property
    def header(self) -> Header:
        return self.parts[0].header

    @property
    def kind(self) -> Kind:
        return KINDS[self.header.kind]


@attrs.frozen(eq=False)
class TracePart:
    """What one file has of one run: a header, and the lines up to the next."""

    file: OpenFile
    header: Header
    line: int  # the header's number in the file
    start: int  # where the next line is in the file's text
    size: int  # of its lines when it was found

    @property
    def path(self) -> Path:
        return self.file.path

    def lines(self) -> Iterator[tuple[int, Line | DamagedLine]]:
        """The lines after the header, with their numbers in the file, up to the first that is damaged."""
        texts, decoder = self._texts(), LineDecoder()
        for number, text in texts:
            try:
                yield number, decoder.decode(text)
            except _MALFORMED as problem:
                is_last = not text.endswith(b"\n") or next(texts, None) is None
                yield number, DamagedLine(str(problem), is_cut=is_last and not _is_whole(text.rstrip()))
                return

    def ending(self) -> str | None:
        """What its last line says, whatever has become of the others."""
        text = None
        for _, text in self._texts():
            with contextlib.suppress(*_MALFORMED):
                if _ENDING.search(text) and (ending := msgspec.json.decode(text, type=Line).end):
                    return ending
        is_unended = text is None or b'"t":' in text  # as the line of an event has, even one that is cut off
        return None if is_unended else "its ending is not known, as its last line is damaged"

    def _texts(self) -> Iterator[tuple[int, bytes]]:
        with self.file.text() as content:
            content.seek(self.start)
            for number, line in _numbered_lines(content, self.line + 1):
                if _is_header(line):
                    return
                yield number, line.encode()


@attrs.frozen
class DamagedLine:
    """A line that cannot be read. The last may merely be cut off."""

    cause: str
    is_cut: bool


# Finding


def find_traces(
    paths: Iterable[str | os.PathLike[str]], note: Callable[[str], object] = lambda _: None
) -> list[Trace]:
    """A folder stands for the traces in it, and a file brings its older files along.

    The runs of one path come newest first. `note` is told of what is left out, and may have been a trace.
    """
    finder = _TraceFinder(note)
    for path in map(Path, paths):
        if os.path.isdir(path):
            finder.add_folder(path)
        else:
            finder.add_named(path)
    return finder.traces()


def parts_of(path: Path) -> list[TracePart]:
    """Those of that file alone."""
    with _reading(path):
        return _parts(OpenFile(path), lambda _: None)


def has_header(path: Path) -> bool:
    """Whether it begins as a trace does, even one that is damaged or of a newer version."""
    try:
        return path.is_file() and OpenFile(path).has_header
    except OSError:
        return False


class _TraceFinder:
    """Gathers the parts of each run. A file's base is the path that was recorded to, before any rotation."""

    def __init__(self, note: Callable[[str], object]) -> None:
        self._note = note
        self._seen: set[tuple[int, int]] = set()
        self._runs: dict[str, list[TracePart]] = {}
        self._bases: dict[TracePart, Path] = {}

    def add_named(self, path: Path) -> None:
        with _reading(path):
            try:
                is_found = self._add(OpenFile(path), path)
            except FileNotFoundError:
                if not _has_older_files(path):
                    raise
                is_found = False
        for older in _older_names(path):
            try:
                is_found |= self._add_if_a_trace(older, path, self._note)
            except NotATraceError as problem:
                if not is_found:
                    raise
                self._note(f"{problem}. It was left out.")

    def add_folder(self, folder: Path) -> None:
        """Workloads, reports and notes may lie beside traces."""
        with _reading(folder):
            bases = sorted({newest_name(path) for path in folder.iterdir()})
        skipped: list[str] = []
        # From the newest to the oldest, as a rotation moves them, so that none slips past.
        found = [
            self._add_if_a_trace(path, base, skipped.append)
            for base in bases
            for path in (base, *_older_names(base))
        ]
        if not any(found):
            raise NotATraceError(". ".join([f"the folder {str(folder)!r} holds no trace", *skipped[:1]]))
        for note in skipped:
            self._note(note)

    def traces(self) -> list[Trace]:
        if not self._runs:
            raise NotATraceError("no trace was given")
        traces = []
        later_runs: Counter[Path] = Counter()
        for trace in map(_join_parts, self._runs.values()):
            base = self._bases[trace.parts[-1]]
            name = base.name.replace(".jsonl", "") + (f".{later_runs[base]}" if later_runs[base] else "")
            traces.append(attrs.evolve(trace, name=name))
            later_runs[base] += 1
        return traces

    def _add_if_a_trace(self, path: Path, base: Path, note_skipped: Callable[[str], object]) -> bool:
        with _reading(path):
            try:
                if not os.path.isfile(path):
                    return False
                file = OpenFile(path)
            except FileNotFoundError:
                return False  # a running engine has just moved it on
            except PermissionError as problem:
                note_skipped(f"{path} was left out, as it cannot be read: {problem.strerror}.")
                return False
            is_jsonl = base.suffix == ".jsonl"
            if file.has_header or (is_jsonl and not file.is_json and file.has_events()):
                return self._add(file, base)
            is_garbled = file.is_barely_begun or (is_jsonl and not file.is_json)
            if file.has_events() or (is_garbled and file.status.st_size):
                note_skipped(f"{path} was left out, as it does not start with a trace's header.")
            return False

    def _add(self, file: OpenFile, base: Path) -> bool:
        """False if its engine has not finished a rotation, so that all is in the older files."""
        if (inode := (file.status.st_dev, file.status.st_ino)) in self._seen:
            return True
        parts = _parts(file, self._note, may_lack_header=file.path == base and _has_older_files(base))
        for part in reversed(parts):
            self._runs.setdefault(part.header.incarnation, []).append(part)
            self._bases[part] = base
            self._seen.add(inode)
        return bool(parts)


def _join_parts(found: Iterable[TracePart]) -> Trace:
    """Of several copies of one part, the longest has the most to tell. A backup has the longer name."""
    ordered = sorted(found, key=lambda part: (part.header.first, -part.size, len(part.path.name)))
    groups = [list(group) for _, group in itertools.groupby(ordered, lambda part: part.header.first)]
    return Trace(tuple(group[0] for group in groups), tuple(copy for group in groups for copy in group[1:]))


def _older_names(path: Path) -> list[Path]:
    """They lie beside the file itself, and not beside a link to it."""
    return older_names(Path(os.path.realpath(path)) if os.path.islink(path) else path)


def _has_older_files(path: Path) -> bool:
    return any(map(has_header, _older_names(path)))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise NotATraceError(f"{str(path)!r} cannot be read: {problem.strerror}") from None


# One file


class OpenFile:
    """A running engine renames and deletes its files, so each is held open from the start."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not stat.S_ISREG(path.stat().st_mode):
            raise NotATraceError(f"{self} is not a regular file, and a trace is read more than once")
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.status = os.fstat(self.descriptor)
        start = os.pread(self.descriptor, _SNIFF_BYTES, 0)
        is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._encoding = "utf-16" if is_utf_16 else "utf-8-sig"
        opening = start.decode(self._encoding, errors="ignore").lstrip()
        self.has_header, self.is_json = bool(_HEADER.match(opening)), opening.startswith(("{", "["))
        self.is_barely_begun = HEADER_START.startswith(start)

    def __str__(self) -> str:
        return repr(str(self.path))

    def has_events(self) -> bool:
        """Whether it ends as a trace does, whatever has become of its start."""
        end = os.pread(self.descriptor, _SNIFF_BYTES, max(0, self.status.st_size - _SNIFF_BYTES))
        return bool(_EVENT.search(end))

    def text(self) -> io.TextIOWrapper:
        """However an editor has saved it."""
        return io.TextIOWrapper(io.BufferedReader(_Cursor(self)), self._encoding, errors="replace")


class _Cursor(io.RawIOBase):
    """A place of its own in a file. Thousands of runs may be read at once, and they share one descriptor."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.status.st_size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.descriptor, [buffer], self._offset)
        self._offset += count
        return count


def _parts(
    file: OpenFile, note: Callable[[str], object], *, may_lack_header: bool = False
) -> list[TracePart]:
    if may_lack_header and file.is_barely_begun:
        return []
    if not file.has_header:
        cause = "it does not start with a trace's header" if file.status.st_size else "it is empty"
        raise NotATraceError(f"{file} is not an fsmkv trace: {cause}")
    starts: list[tuple[Header, int, int]] = []
    sizes: Counter[int] = Counter()
    with file.text() as content:
        for number, line in _numbered_lines(content, 1):
            if starts and not _is_header(line):
                sizes[len(starts) - 1] += len(line)
                continue
            try:
                starts.append((_header(file, line.encode()), number, content.tell()))
            except _MALFORMED as problem:
                if line.endswith("\n") or not (starts or may_lack_header):
                    cause = f"line {number} is not a whole header ({problem})"
                    raise NotATraceError(f"{file} is not an fsmkv trace: {cause}") from None
                note(f"{file.path} is cut off in line {number}. What comes before it was replayed.")
                break
    return [TracePart(file, *start, sizes[place]) for place, start in enumerate(starts)]


class _Version(msgspec.Struct):
    fsmkv_trace: int


def _header(file: OpenFile, text: bytes) -> Header:
    version = msgspec.json.decode(text, type=_Version).fsmkv_trace
    if not 1 <= version <= FORMAT_VERSION:
        remedy = "upgrade fsmkv to read it" if version > FORMAT_VERSION else "there never was one"
        raise NotATraceError(f"{file} has format version {version}, not {FORMAT_VERSION}: {remedy}")
    header = msgspec.json.decode(with_aux_placeholders(text), type=Header)
    if header.kind not in KINDS:
        raise NotATraceError(f"{file} is of a core called {shown(header.kind)}: upgrade fsmkv to read it")
    settings: object = msgspec.convert(header.settings, KINDS[header.kind].settings)
    return msgspec.structs.replace(header, settings=settings)


def _is_header(line: str) -> bool:
    return '"fsmkv_trace"' in line and bool(_HEADER.match(line))


def _is_whole(text: bytes) -> bool:
    """Whether a line that cannot be read has its end, and so was damaged in some other way than by a cut."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except _MALFORMED as problem:
        return text.endswith(b"}") and "truncated" not in str(problem)
    return text.endswith(b"}")


def _numbered_lines(content: io.TextIOWrapper, first: int) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = enumerate(iter(functools.partial(content.readline, MAX_LINE_BYTES), ""), first)
    return ((number, line) for number, line in lines if not line.isspace())
