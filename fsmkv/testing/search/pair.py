"""P and D together with what is in flight between them, and every step that the whole can take.

The two clocks are unrelated and no side is ever obliged to move, so every pause is among the interleavings.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fsmkv.testing.search import moves
from fsmkv.testing.search.memory import Frame
from fsmkv.testing.search.moves import Move
from fsmkv.testing.search.positions import Edge, Position
from fsmkv.testing.search.side import HANG_UP, BrokenPromiseError, Side

_NO_FRAMES: frozenset[Frame] = frozenset()


class Pair(NamedTuple):
    p: Position
    d: Position
    to_p: tuple[bytes, ...] = ()  # control messages keep their order
    to_d: tuple[bytes, ...] = ()
    frames: frozenset[Frame] = _NO_FRAMES  # and frames need not
    faults_left: int = 0


def successors(pair: Pair) -> Iterator[tuple[Edge | None, Pair]]:
    """Each next state, with the move that leads there. A cut link is nobody's move."""
    p, d, to_p, to_d, frames, faults = pair
    for edge in p.unaided():
        yield edge, _after_p(edge, d, to_p, to_d, frames, faults)
    for edge in d.unaided():
        yield edge, _after_d(edge, p, to_p, to_d, frames, faults)
    if to_p and (heard := p.after(Move(Side.receive, to_p[:1]))):
        yield heard, _after_p(heard, d, to_p[1:], to_d, frames, faults)
    if to_d and (heard := d.after(Move(Side.receive, to_d[:1]))):
        yield heard, _after_d(heard, p, to_p, to_d[1:], frames, faults)
    for frame in sorted(frames) or _readable_in_place(p.side, d.side):
        if landed := d.after(Move(moves.land, (frame,))):
            yield landed, _after_d(landed, p, to_p, to_d, frames - {frame} or _NO_FRAMES, faults)
    if faults:
        for edge in p.faults():
            yield edge, _after_p(edge, d, to_p, to_d, frames, faults - 1)
        for edge in d.faults():
            yield edge, _after_d(edge, p, to_p, to_d, frames, faults - 1)
        if p.is_listening and d.is_listening:
            yield None, Pair(p, d, (HANG_UP,), (HANG_UP,), _NO_FRAMES, faults - 1)


def leak(pair: Pair) -> str | None:
    """With both callers answered and nothing in flight, neither core may be waiting for anything."""
    if pair.p.is_idle and pair.d.is_idle and not (pair.to_p or pair.to_d):
        for name, position in ("P", pair.p), ("D", pair.d):
            if position.leftovers:
                return str(BrokenPromiseError(7, f"all is over, and {name} holds {position.leftovers[0]}"))
    return None


def _readable_in_place(source: Side, receiver: Side) -> list[Frame]:
    return [
        (number, offset, source.memory[job.in_place[offset]])
        for number, job in receiver.jobs.items()
        if job.in_place
        for offset in job.left
    ]


def _after_p(
    edge: Edge,
    d: Position,
    to_p: tuple[bytes, ...],
    to_d: tuple[bytes, ...],
    frames: frozenset[Frame],
    faults: int,
) -> Pair:
    if d.is_listening:
        to_d += edge.messages
        frames = frames | edge.frames if edge.frames else frames
    return Pair(edge.end, d, to_p if edge.end.is_listening else (), to_d, frames, faults)


def _after_d(
    edge: Edge,
    p: Position,
    to_p: tuple[bytes, ...],
    to_d: tuple[bytes, ...],
    frames: frozenset[Frame],
    faults: int,
) -> Pair:
    if p.is_listening:
        to_p += edge.messages
    if not edge.end.is_listening:
        to_d, frames = (), _NO_FRAMES
    return Pair(p, edge.end, to_p, to_d, frames, faults)
