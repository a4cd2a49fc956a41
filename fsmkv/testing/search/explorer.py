"""A breadth-first search of the pair's states, so that the first violation has the shortest history."""

import contextlib
from collections import deque
from itertools import pairwise

import attrs

from fsmkv.testing.coverage import Row
from fsmkv.testing.search import moves
from fsmkv.testing.search.configurations import Configuration
from fsmkv.testing.search.pair import Pair, leak, successors
from fsmkv.testing.search.positions import Edge, Positions
from fsmkv.testing.search.side import HANG_UP

_MOST_STATES = 2_500_000  # about a gigabyte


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


def explore(configuration: Configuration) -> Exploration:
    """Visit every state that one P and one D can reach, or stop at the first that breaks a promise."""
    known = Positions()
    p, d = (known.position(moves.linked_side(configuration, is_source=role)) for role in (True, False))
    start = Pair(p, d, faults_left=configuration.faults)
    parents: dict[Pair, Pair | None] = {start: None}
    frontier = deque([start])

    def result(violation: str | None = None, *history: str) -> Exploration:
        return Exploration(configuration, len(parents), frozenset(known.rows), violation, history)

    while frontier:
        pair = frontier.popleft()
        if violation := leak(pair):
            return result(violation, *_history(parents, pair))
        for edge, following in successors(pair):
            if edge and edge.violation:
                return result(edge.violation, *_history(parents, pair), _sentence(pair, edge))
            if following not in parents:
                parents[following] = pair
                frontier.append(following)
        if len(parents) > _MOST_STATES:
            return result(f"the search did not end within {_MOST_STATES:,} states")
    return result()


def _history(parents: dict[Pair, Pair | None], last: Pair) -> list[str]:
    path = [last]
    while parent := parents[path[-1]]:
        path.append(parent)
    return [
        _sentence(before, next(edge for edge, following in successors(before) if following == after))
        for before, after in pairwise(reversed(path))
    ]


def _sentence(pair: Pair, edge: Edge | None) -> str:
    if edge is None:
        return "The link is cut."
    name, position = ("P", pair.p) if edge.end.side.is_source else ("D", pair.d)
    side = position.copy()
    with contextlib.suppress(Exception):  # the last move of a history may be the one that raises
        edge.move.action(side, *edge.move.arguments)
    output = side.output
    results = [
        *(f"{s.machine} {s.destination.name}" for s in output.steps if s.source is not s.destination),
        *(f"tells {moves.name_of(payload)}" for payload in output.messages if payload != HANG_UP),
        *(f"reports {outcome.status}; reuses the blocks" for outcome in output.outcomes),
    ]
    return f"{name} {moves.describe(position.side, edge.move)}{': ' if results else ''}{'; '.join(results)}."
