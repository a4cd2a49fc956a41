"""Finds traces, and reads their lines one at a time."""

import codecs
import functools
import io
import itertools
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
import msgspec

from fsmkv.errors import Error
from fsmkv.trace.format import FORMAT_VERSION, Header, with_stand_ins
from fsmkv.trace.recording.kind import Kind
from fsmkv.trace.recording.writer import earlier_part
from fsmkv.trace.replaying.kinds import KINDS

MAX_LINE_BYTES = 1 << 30
_SNIFF_BYTES = 4096
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)


class NotATraceError(Error):
    """The input cannot be read as a trace at all."""


class Line(msgspec.Struct, frozen=True):
    """An event, or the last line. Its parts stay as text until they are needed."""

    n: int = -1
    t: float = 0.0
    event: msgspec.Raw = msgspec.Raw()
    steps: msgspec.Raw = msgspec.Raw()
    effects: msgspec.Raw = msgspec.Raw()
    end: str | None = None


@attrs.frozen
class Damage:
    """A line that cannot be read. The last may merely be cut off."""

    cause: str
    is_cut: bool


class HeldFile:
    """A running engine renames and replaces its files, so each is found again by descriptor, not by name."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_PATH)
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.status = os.fstat(descriptor)


@attrs.frozen
class Part:
    """One file."""

    path: Path
    header: Header
    file: HeldFile

    def lines(self) -> Iterator[tuple[int, Line | Damage]]:
        """The lines after the header, with their numbers in the file."""
        texts = _texts(self.file.path)
        next(texts, None)
        for number, text in texts:
            try:
                yield number, _decode_line(with_stand_ins(text) if b'"sha256"' in text else text)
            except _MALFORMED as problem:
                is_last = not text.endswith(b"\n") or next(texts, None) is None
                yield number, Damage(str(problem), is_cut=is_last and not _is_whole(text.rstrip()))
                return


@attrs.frozen
class Trace:
    """What is kept of one core's run: its files, in order."""

    parts: tuple[Part, ...]
    copies: tuple[Part, ...] = ()  # other files that begin where one of the parts does

    @property
    def header(self) -> Header:
        return self.parts[0].header

    @property
    def kind(self) -> Kind:
        return KINDS[self.header.kind]

    @property
    def name(self) -> str:
        return self.parts[-1].path.name.replace(".jsonl", "")


class _Version(msgspec.Struct):
    fsmkv_trace: int


_decode_line = msgspec.json.Decoder(Line).decode


def find_traces(paths: Iterable[str | os.PathLike[str]]) -> list[Trace]:
    """A folder stands for the traces in it, and a file brings its own earlier part along."""
    runs: dict[str, dict[tuple[int, int], Part]] = {}
    for path in map(Path, paths):
        for part in _parts_in_folder(path) if path.is_dir() else _parts_of_file(path):
            inode = part.file.status.st_dev, part.file.status.st_ino
            runs.setdefault(part.header.incarnation, {}).setdefault(inode, part)
    if not runs:
        raise NotATraceError("no trace was given")
    return [_assemble(parts.values()) for parts in runs.values()]


def read_part(path: Path) -> Part:
    name = repr(str(path))
    try:
        file = HeldFile(path)
        if not stat.S_ISREG(file.status.st_mode):
            raise NotATraceError(f"{name} is not a regular file, and a trace is read more than once")
        if not _starts_like_a_trace(file.path):
            cause = "it does not start with a trace's header" if file.status.st_size else "it is empty"
            raise NotATraceError(f"{name} is not an fsmkv trace: {cause}")
        _, text = next(_texts(file.path))
        version = msgspec.json.decode(text, type=_Version).fsmkv_trace
        if not 1 <= version <= FORMAT_VERSION:
            remedy = "upgrade fsmkv to read it" if version > FORMAT_VERSION else "there never was one"
            raise NotATraceError(f"{name} has format version {version}, not {FORMAT_VERSION}: {remedy}")
        header = msgspec.json.decode(with_stand_ins(text), type=Header)
        if header.kind not in KINDS:
            raise NotATraceError(f"{name} is of a core called {header.kind!r:.60}: upgrade fsmkv to read it")
        settings: object = msgspec.convert(header.settings, KINDS[header.kind].settings)
        return Part(path, msgspec.structs.replace(header, settings=settings), file)
    except OSError as problem:
        raise NotATraceError(f"{name} cannot be read: {problem.strerror}") from None
    except _MALFORMED as problem:
        raise NotATraceError(
            f"{name} is not an fsmkv trace: line 1 is not a whole header ({problem})"
        ) from None


def _is_whole(text: bytes) -> bool:
    """Whether a line that cannot be read has its end, and so was damaged in some other way than by a cut."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except _MALFORMED as problem:
        return text.endswith(b"}") and "truncated" not in str(problem)
    return text.endswith(b"}")


def _assemble(found: Iterable[Part]) -> Trace:
    """Of several copies of one part, the longest has the most to tell."""
    ordered = sorted(found, key=lambda part: (part.header.first, -part.file.status.st_size))
    groups = [list(group) for _, group in itertools.groupby(ordered, lambda part: part.header.first)]
    return Trace(tuple(group[0] for group in groups), tuple(copy for group in groups for copy in group[1:]))


def _parts_of_file(path: Path) -> list[Part]:
    earlier = earlier_part(path)
    if earlier.is_file() and not (path.exists() and path.stat().st_size):
        return [read_part(earlier)]  # its engine was killed while it changed files
    part = read_part(path)
    try:
        before = read_part(earlier)
    except NotATraceError:
        return [part]
    return [part, before] if before.header.incarnation == part.header.incarnation else [part]


def _parts_in_folder(folder: Path) -> list[Part]:
    """Reports and notes may lie beside traces. An empty file is one whose engine was killed as it began."""
    try:
        files = [path for path in sorted(folder.iterdir()) if path.is_file() and path.stat().st_size]
        traces = [path for path in files if ".jsonl" in path.suffixes or _starts_like_a_trace(path)]
    except OSError as problem:
        raise NotATraceError(f"{str(problem.filename)!r} cannot be read: {problem.strerror}") from None
    if not traces:
        raise NotATraceError(f"the folder {str(folder)!r} holds no trace")
    return [read_part(path) for path in traces]


def _starts_like_a_trace(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_SNIFF_BYTES)
    first_line = start.decode(_encoding(start), errors="ignore").lstrip().partition("\n")[0]
    return first_line.startswith("{") and '"fsmkv_trace"' in first_line


def _encoding(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _texts(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, as UTF-8, however an editor has saved them."""
    with path.open("rb") as file:
        text = io.TextIOWrapper(file, _encoding(file.peek(2)), errors="replace")
        for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE_BYTES), ""), 1):
            if not line.isspace():
                yield number, line.encode()
