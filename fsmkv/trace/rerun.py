"""Feeds a trace's events to the production core, and compares its answers with the recorded ones."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from types import GenericAlias
from typing import Any, Union

import attrs
import msgspec

from fsmkv.trace.format import Entry, Header, Step, closed, encode
from fsmkv.trace.kinds import Kind
from fsmkv.trace.reader import Damage, Line, Trace

_SHOWN_CHARACTERS = 400

_decode_steps = msgspec.json.Decoder(list[Step]).decode


@attrs.frozen
class Divergence:
    """The first place where a trace is not what the core would have written.

    At that `line` of `path`, the core `expected` one thing of an `entity`, and `found` another in the trace.
    """

    path: Path
    line: int
    entity: str
    expected: str
    found: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}, {self.entity}: expected {self.expected}, found {self.found}"


class _DivergedError(Exception):
    """Carries the entity, and what was expected and found."""


class Rerun:
    """Iterate over it once for a trace's entries. Afterwards its attributes say how that went.

    A trace from another version of the core is compared for as long as the two agree. From there on its
    entries are given as they were recorded, so it can still be checked and explained.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.count = 0
        self.divergence: Divergence | None = None
        self.ending: str | None = None  # None if the process was killed, or still runs
        self.notes: list[str] = []
        self._kind = trace.kind
        self._decode_event, self._decode_effects = _decoders(self._kind)
        self._core: Any = None
        self._time = -math.inf
        self._path, self._line = trace.parts[0].path, trace.parts[0].line  # that is being read

    @property
    def was_closed(self) -> bool:
        """Whether the trace shows all that the core went on to do."""
        return self.ending == closed(self._kind.name)

    def reject(self, problem: Exception) -> None:
        """The latest entry makes no sense to a check, as an edited one that is taken as recorded may not."""
        found = f"something else ({problem!r})"
        self.divergence = Divergence(
            self._path, self._line, "the line itself", "an event that fits those before it", found
        )

    def __iter__(self) -> Iterator[Entry]:
        next_number = self.trace.header.first
        try:
            self._start(self.trace.header)
            for part in self.trace.parts:
                self._path, self._line = part.path, part.line
                _require_number(next_number, part.header.first)
                for self._line, line in part.lines():
                    if isinstance(line, Damage):
                        self._note_damage(line)
                    elif self.ending is not None:
                        raise _DivergedError("the order of events", "nothing after the last line", "more")
                    elif line.end is not None:
                        _require_number(next_number, line.n)
                        self.ending = line.end
                    else:
                        _require_number(next_number, line.n)
                        yield self._entry(part.header, line)
                        next_number += 1
                        self.count += 1
        except _DivergedError as problem:
            self.divergence = Divergence(self._path, self._line, *problem.args)

    def _start(self, header: Header) -> None:
        kind = self._kind
        try:
            self._core = kind.core(header.settings) if header.first == 0 else kind.restore(header.snapshot)
        except ValueError as problem:
            self._stop_comparing(header, _DivergedError("the header", "a snapshot of the core", str(problem)))

    def _entry(self, header: Header, line: Line) -> Entry:
        if line.t < self._time:
            raise _DivergedError("the clock", f"a time of {self._time} or later", f"{line.t}")
        self._time = line.t
        event = _decoded(self._decode_event, line.event, "an event")
        if self._core is not None:
            try:
                return _compared(self._kind, self._core, line, event)
            except _DivergedError as problem:
                self._stop_comparing(header, problem)
        steps = _decoded(_decode_steps, line.steps, "a list of steps")
        effects = _decoded(self._decode_effects, line.effects, "a list of effects")
        return Entry(line.n, line.t, event, steps, effects)

    def _stop_comparing(self, header: Header, problem: _DivergedError) -> None:
        if header.core == self._kind.version:
            raise problem
        self._core = None
        self.notes.append(
            f"{self._path} was recorded by core {header.core!r}, and this is {self._kind.version!r}. "
            f"They differ at line {self._line} ({problem.args[0]}); the rest is explained as recorded."
        )

    def _note_damage(self, damage: Damage) -> None:
        if not damage.is_cut:
            raise _DivergedError("the line itself", "a line of a trace", f"something else ({damage.cause})")
        self.notes.append(f"{self._path} is cut off in line {self._line}. What comes before it was replayed.")


@functools.cache
def _decoders(kind: Kind) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """For one of its events, and for a list of its effects."""
    event, effect = (Union[tuple(base.__subclasses__())] for base in (kind.event, kind.effect))  # noqa: UP007
    return msgspec.json.Decoder(event).decode, msgspec.json.Decoder(GenericAlias(list, effect)).decode


def _require_number(expected: int, found: int) -> None:
    if found != expected:
        problem = "lines are missing" if found > expected else "a line is repeated, moved or not an event"
        raise _DivergedError("the order of events", f"event {expected}", f"event {found}: {problem}")


def _decoded(decode: Any, raw: msgspec.Raw, expected: str) -> Any:
    try:
        return decode(raw)
    except (msgspec.DecodeError, RecursionError) as problem:
        raise _DivergedError("the line itself", expected, f"something else ({problem})") from None


def _compared(kind: Kind, core: Any, line: Line, event: Any) -> Entry:
    try:
        turn = kind.step(core, line.t, event)
    except Exception as problem:  # an edited event can break any assumption that the core makes
        raise _DivergedError(_subject(event), "an event that the core can take", repr(problem)) from None
    for produced, recorded in ((turn.steps, line.steps), (turn.effects, line.effects)):
        if (text := encode(produced)) != bytes(recorded):
            _require_same_meaning(event, text, recorded)
    return Entry(line.n, line.t, event, turn.steps, turn.effects)


def _require_same_meaning(event: Any, produced: bytes, recorded: msgspec.Raw) -> None:
    """Another JSON writer may have spelt the same thing differently."""
    found_items = _decoded(msgspec.json.Decoder(list).decode, recorded, "a list")
    for expected, found in itertools.zip_longest(msgspec.json.decode(produced), found_items):
        if expected != found:
            entity = f"{expected[0]} {expected[1]}" if isinstance(expected, list) else _subject(event)
            raise _DivergedError(entity, *_contrast(expected, found))


def _contrast(expected: Any, found: Any, where: str = "") -> tuple[str, str]:
    """The innermost field in which two effects differ, or else both in full."""
    if isinstance(expected, dict) and isinstance(found, dict) and expected.get("type") == found.get("type"):
        for name in expected:
            if name in found and expected[name] != found[name]:
                return _contrast(expected[name], found[name], f"{where or expected.get('type')}.{name}")
    prefix = f"{where} = " if where else ""
    return prefix + _shown(expected), prefix + _shown(found)


def _shown(item: Any) -> str:
    match item:
        case None:
            return "nothing"
        case [str(machine), int(entity), str(source), str(trigger), str(destination)]:
            text = f"{machine} {entity} {source.upper()} -> {destination.upper()} on {trigger.upper()}"
        case _:
            text = encode(item).decode()
    return repr(text[:_SHOWN_CHARACTERS])[1:-1]


def _subject(event: Any) -> str:
    for field in ("operation", "job", "link"):
        if hasattr(event, field):
            return f"{field} {getattr(event, field)}"
    return f"the event {type(event).__name__}"
