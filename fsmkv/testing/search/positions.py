"""The distinct states of one side, and the moves between them.

A side is in few states, and the pair in many. So the handlers run once for each state and move of a side,
and the search of the pair only follows pointers.
"""

import io
import pickle
from typing import Any, NamedTuple

import attrs
import msgspec

from fsmkv.machines import TABLES_BY_NAME
from fsmkv.machines.table import Table
from fsmkv.testing.coverage import Row, rows_taken
from fsmkv.testing.search import moves, settling
from fsmkv.testing.search.memory import Frame
from fsmkv.testing.search.moves import Move
from fsmkv.testing.search.side import BrokenPromiseError, Output, Side
from fsmkv.trace import kinds

# No decision depends on these: they are an outcome's timings, and an index of the timers.
_INCIDENTAL = ("began_at", "phase_began_at", "copying", "confirming", "_heap")
_OWN_FIELDS = [field.name for field in attrs.fields(Side) if field.name not in ("core", "output")]


class Edge(NamedTuple):
    move: Move
    end: "Position"
    messages: tuple[bytes, ...]
    frames: frozenset[Frame]
    violation: str | None


class Position:
    """One state of a side. `side` is for reading; a move is made on a copy."""

    def __init__(self, known: "Positions", side: Side) -> None:
        self.side = side
        self.is_listening = side.link is not None
        self.is_idle = side.operation is None
        self.leftovers = settling.leftovers(side.core)
        self._known = known
        self._frozen = _freeze(side)
        self._edges: dict[Move, Edge | None] = {}
        self._unaided: list[Edge] | None = None
        self._faults: list[Edge] | None = None
        self.violation: str | None = None
        try:
            settling.check(self.copy)
        except Exception as problem:
            self.violation = _explained(problem)

    def copy(self) -> Side:
        side: Side = pickle.loads(self._frozen)
        return side

    def after(self, move: Move) -> Edge | None:
        if move not in self._edges:
            self._edges[move] = self._make(move)
        return self._edges[move]

    def unaided(self) -> list[Edge]:
        if self._unaided is None:
            self._unaided = [edge for move in moves.unaided(self.side) if (edge := self.after(move))]
        return self._unaided

    def faults(self) -> list[Edge]:
        if self._faults is None:
            self._faults = [edge for move in moves.faults(self.side) if (edge := self.after(move))]
        return self._faults

    def _make(self, move: Move) -> Edge | None:
        side = self.copy()
        try:
            if move.action(side, *move.arguments) is False:
                return None
        except Exception as problem:
            return Edge(move, self, (), frozenset(), _explained(problem))
        output, side.output = side.output, Output()
        self._known.rows.update(rows_taken(output.steps))
        end = self._known.position(side)
        return Edge(move, end, tuple(output.messages), frozenset(output.frames), end.violation)


class Positions:
    """Every position that a search has met, and the rows that it took on the way."""

    def __init__(self) -> None:
        self.rows: set[Row] = set()
        self._by_fingerprint: dict[bytes, Position] = {}

    def position(self, side: Side) -> Position:
        fingerprint = _fingerprint(side)
        if fingerprint not in self._by_fingerprint:
            self._by_fingerprint[fingerprint] = Position(self, side)
        return self._by_fingerprint[fingerprint]


def _explained(problem: Exception) -> str:
    return str(problem) if isinstance(problem, BrokenPromiseError) else f"the core raised {problem!r}"


def _fingerprint(side: Side) -> bytes:
    records = kinds.take(side.core)
    for _, fields in records:
        for name in _INCIDENTAL:
            fields.pop(name, None)
    return msgspec.msgpack.encode((records, [getattr(side, name) for name in _OWN_FIELDS]))


def _freeze(side: Side) -> bytes:
    frozen = io.BytesIO()
    pickler = pickle.Pickler(frozen)
    pickler.dispatch_table = {Table: lambda table: (_table_named, (table.name,))}
    pickler.dump(side)
    return frozen.getvalue()


def _table_named(name: str) -> Table[Any, Any]:
    return TABLES_BY_NAME[name]
