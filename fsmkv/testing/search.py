"""An exhaustive search of the simulated world, for one source (P) and one receiver (D) with two tokens.

A `Side` is a process with its caller, and a `Pair` is both with what is in flight between them. A side is in
few states, and the pair in many. So the handlers run once for each state and move of a side, and the search
of the pair only follows pointers. The two clocks are unrelated and no side is ever obliged to move, so every
pause is among the interleavings. P's board answers D at once, and P's core hears of that in a move of its
own.

`python -m fsmkv.testing.search` runs the full search. Its exit status is 1 on a violation.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import attrs

from fsmkv.entities.records import Settings
from fsmkv.layout.extent import Geometry
from fsmkv.machines.table import Table
from fsmkv.testing import invariants
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row, rows_taken
from fsmkv.testing.side import (
    PROMISES_ALONE,
    Arrivals,
    Configuration,
    Frame,
    Move,
    Side,
    arrival_of,
    breach_of,
    describe,
    linked_sides,
)

_MOST_STATES = 5_000_000  # about two gigabytes

_NO_FRAMES: frozenset[Frame] = frozenset()


def _both_ways(*variants: Configuration) -> tuple[Configuration, ...]:
    return tuple(attrs.evolve(variant, streamed=way) for variant in variants for way in (False, True))


QUICK = (*_both_ways(Configuration()), Configuration(source_waits=True, faults=0))
FULL = (
    Configuration(streamed=True, staged=True),
    Configuration(receivers=2, pulls=2, faults=0),
    Configuration(withdrawing=True, pulls=2, faults=0),
    *_both_ways(
        Configuration(faults=2),
        Configuration(push=True),
        Configuration(source_waits=True, receiver_waits=True),
        Configuration(push=True, source_waits=True, receiver_waits=True, faults=0),
        Configuration(source_waits=True),
        Configuration(receiver_waits=True),
        Configuration(backing_out=True, faults=0),
        Configuration(keep=True, pulls=2, faults=0),
        Configuration(offers=2, pulls=2, faults=0),
    ),
)


@attrs.frozen
class Exploration:
    configuration: Configuration
    states: int
    rows: frozenset[Row]
    violation: str | None = None
    history: tuple[str, ...] = ()  # the shortest way to the violation

    @property
    def ok(self) -> bool:
        return self.violation is None

    def __str__(self) -> str:
        if self.ok:
            return f"{self.configuration.name}: {self.states:,} states, and no violation"
        lines = [f"{number:3}. {line}" for number, line in enumerate(self.history, 1)]
        return "\n".join([f"{self.configuration.name}: {self.violation}", *lines])


def main() -> int:
    total = 0
    for configuration in FULL:
        exploration = explore(configuration)
        print(exploration, flush=True)
        if not exploration.ok:
            return 1
        total += exploration.states
    print(f"{total:,} states in all")
    return 0


def search(configurations: Iterable[Configuration] = QUICK) -> list[Exploration]:
    return [explore(configuration) for configuration in configurations]


def explore(configuration: Configuration) -> Exploration:
    """Visit every state, or stop at one that breaks a promise: breadth first, for the shortest history."""
    known = Positions()
    p, d = map(known.position, linked_sides(configuration))
    start = Pair(p, d, faults_left=configuration.faults)
    parents: dict[Pair, Pair | None] = {start: None}
    frontier = deque([start])

    def result(violation: str | None = None, *history: str) -> Exploration:
        return Exploration(configuration, len(parents), frozenset(known.rows), violation, history)

    while frontier:
        pair = frontier.popleft()
        if violation := _leak(pair):
            return result(violation, *_history(parents, pair))
        for edge, following in _successors(pair):
            if edge and edge.violation:
                return result(edge.violation, *_history(parents, pair), _sentence(pair, edge))
            if following not in parents:
                parents[following] = pair
                frontier.append(following)
        if len(parents) > _MOST_STATES:
            return result(f"the search did not end within {_MOST_STATES:,} states")
    return result()


# The pair.


class Pair(NamedTuple):
    p: Position
    d: Position
    to_p: Arrivals = ()  # messages keep their order
    to_d: Arrivals = ()
    frames: frozenset[Frame] = _NO_FRAMES  # and frames need not
    faults_left: int = 0


def _successors(pair: Pair) -> Iterator[tuple[Edge | None, Pair]]:
    """Each next state, with the move that leads there. A cut link is nobody's move."""
    p, d, to_p, to_d, frames, faults = pair
    for edge in p.unaided:
        yield edge, _after_p(edge, d, to_p, to_d, frames, faults)
    for edge in d.unaided:
        yield edge, _after_d(edge, p, to_p, to_d, frames, faults)
    if to_p and (heard := p.after(Move(Side.receive, to_p[:1]))):
        yield heard, _after_p(heard, d, to_p[1:], to_d, frames, faults)
    if to_d and (heard := d.after(Move(Side.receive, to_d[:1]))):
        yield heard, _after_d(heard, p, to_p, to_d[1:], frames, faults)
    for frame in sorted(frames) or [(job, at, p.side.memory[block]) for job, at, block in d.reads_in_place]:
        if landed := d.after(Move(Side.land, (frame,))):
            yield landed, _after_d(landed, p, to_p, to_d, frames - {frame} or _NO_FRAMES, faults)
    if faults:
        for edge in p.faults:
            yield edge, _after_p(edge, d, to_p, to_d, frames, faults - 1)
        for edge in d.faults:
            yield edge, _after_d(edge, p, to_p, to_d, frames, faults - 1)
        if p.is_listening and d.is_listening:
            yield None, Pair(p, d, p.hang_up, d.hang_up, _NO_FRAMES, faults - 1)


def _after_p(
    edge: Edge, d: Position, to_p: Arrivals, to_d: Arrivals, frames: frozenset[Frame], faults: int
) -> Pair:
    if d.is_listening:
        to_d += edge.sent
        frames = frames | edge.frames if edge.frames else frames
    return Pair(edge.to, d, to_p if edge.to.is_listening else (), to_d, frames, faults)


def _after_d(
    edge: Edge, p: Position, to_p: Arrivals, to_d: Arrivals, frames: frozenset[Frame], faults: int
) -> Pair:
    if p.is_listening:
        to_p += edge.sent
    if not edge.to.is_listening:
        to_d, frames = (), _NO_FRAMES
    return Pair(p, edge.to, to_p, to_d, frames, faults)


def _leak(pair: Pair) -> str | None:
    """With both callers answered and nothing in flight, they agree, and neither core waits for anything."""
    if pair.p.side.caller.has_failed and pair.d.side.caller.has_succeeded:
        return str(breach_of(2, "the pull succeeded, and its offer failed"))
    if pair.p.is_idle and pair.d.is_idle and not (pair.to_p or pair.to_d):
        for name, position in ("P", pair.p), ("D", pair.d):
            if position.held:
                return str(breach_of(7, f"all is over, and {name} holds {position.held[0]}"))
    return None


# The distinct states of one side, and the moves between them.


class Edge(NamedTuple):
    move: Move
    to: Position
    sent: Arrivals
    frames: frozenset[Frame]
    violation: str | None


class Positions:
    """Every position that a search has met, and the rows that it took on the way."""

    def __init__(self) -> None:
        self.rows: set[Row] = set()
        self._by_fingerprint: dict[bytes, Position] = {}

    def position(self, side: Side) -> Position:
        fingerprint = side.fingerprint()
        if fingerprint not in self._by_fingerprint:
            self._by_fingerprint[fingerprint] = Position(self, side)
        return self._by_fingerprint[fingerprint]


class Position:
    """One state of a side. `side` is for reading; a move is made on a copy."""

    def __init__(self, known: Positions, side: Side) -> None:
        self.side = side
        self.is_listening = bool(side.ends)
        self.is_idle = side.caller.operation is None and not side.board.inbox
        self.held = invariants.held_for_work(side.core) + invariants.held_on(side.board)
        self.hang_up = tuple(arrival_of(end.closed()) for end in side.ends.values())
        self.reads_in_place = list(side.reads_in_place())
        self.violation: str | None = None
        self._known = known
        self._pickled = _pickle(side)
        self._edges: dict[Move, Edge | None] = {}
        try:
            for require in PROMISES_ALONE:
                require(self.copy())
        except Exception as problem:
            self.violation = _explain(problem)

    @functools.cached_property
    def unaided(self) -> list[Edge]:
        return [edge for move in self.side.unaided_moves() if (edge := self.after(move))]

    @functools.cached_property
    def faults(self) -> list[Edge]:
        return [edge for move in self.side.faulty_moves() if (edge := self.after(move))]

    def copy(self) -> Side:
        side: Side = pickle.loads(self._pickled)
        return side

    def after(self, move: Move) -> Edge | None:
        if move not in self._edges:
            self._edges[move] = self._make(move)
        return self._edges[move]

    def _make(self, move: Move) -> Edge | None:
        side = self.copy()
        try:
            if move.action(side, *move.arguments) is False:
                return None
        except Exception as problem:
            return Edge(move, self, (), _NO_FRAMES, _explain(problem))
        output = side.take_output()
        self._known.rows.update(rows_taken(output.steps))
        to = self._known.position(side if side.is_alive else side.remains())
        return Edge(move, to, output.sent, frozenset(output.frames), to.violation)


_shared: dict[int, Any] = {}  # by identity


def _pickle(side: Side) -> bytes:
    """Its copies share what never changes."""
    pickled = io.BytesIO()
    pickler = pickle.Pickler(pickled)
    pickler.dispatch_table = dict.fromkeys((Table, Geometry, Settings, Configuration), _by_reference)
    pickler.dump(side)
    return pickled.getvalue()


def _by_reference(constant: Any) -> tuple[Any, ...]:
    _shared[id(constant)] = constant
    return _shared_constant, (id(constant),)


def _shared_constant(identity: int) -> Any:
    return _shared[identity]


# A violation in words.


def _explain(problem: Exception) -> str:
    return str(problem) if isinstance(problem, BreachError) else f"the core raised {problem!r}"


def _history(parents: dict[Pair, Pair | None], last: Pair) -> list[str]:
    pairs = [last]
    while parent := parents[pairs[-1]]:
        pairs.append(parent)
    return [
        _sentence(before, next(edge for edge, following in _successors(before) if following == after))
        for before, after in pairwise(reversed(pairs))
    ]


def _sentence(pair: Pair, edge: Edge | None) -> str:
    if edge is None:
        return "The link is cut."
    name, position = ("P", pair.p) if edge.to.side.is_source else ("D", pair.d)
    side = position.copy()
    with contextlib.suppress(Exception):  # the last move of a history may be the one that raises
        edge.move.action(side, *edge.move.arguments)
    output = side.take_output()
    results = [
        *(f"{s.machine} {s.destination.name}" for s in output.steps if s.source is not s.destination),
        *(f"tells {arrival.name}" for arrival in output.sent if arrival.name),
        *(f"reports {outcome.status}; reuses the blocks" for outcome in output.outcomes),
    ]
    return f"{name} {describe(position.side, edge.move)}{': ' if results else ''}{'; '.join(results)}."


if __name__ == "__main__":
    sys.exit(main())
