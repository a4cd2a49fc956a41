"""Watches what the caller of a simulated engine does to the blocks that it has handed over.

Each operation keeps a copy of the rows that it holds. They are compared with the cache whenever the engine
is about to use them, and at the outcome. So any write that could matter is found by then.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.entities.records import Offer, Pull
from fsmkv.layout.extent import Extent
from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.completions import Completion
from fsmkv.runtime.holds import Reach
from fsmkv.transports.memory import Memory


class _Rows:
    """Those that an operation holds in one layer, counted from the start of its blocks."""

    def __init__(self, reach: Reach, view: NDArray[Any], rows: range) -> None:
        self.extent, self.rows, self._view = reach.extent, rows, view
        # An offer that grows has its state written again.
        self.is_provisional = bool(self.extent.cache.layout.shape) and not (reach.writes or self.extent.final)
        listed, self._offsets = np.divmod(np.arange(rows.start, rows.stop), self.extent.cache.block_rows)
        self._blocks = np.frombuffer(self.extent.blocks, BLOCK_ID)[listed]
        self.accept()

    def accept(self) -> None:
        self._bytes = self._read()

    def changed_block(self) -> int | None:
        if (found := self._read()) == self._bytes:
            return None
        first = np.argmax(np.frombuffer(found, np.uint8) != np.frombuffer(self._bytes, np.uint8))
        return int(self._blocks[first * len(self.rows) // len(found)])

    def _read(self) -> bytes:
        return self._view[self._blocks, :, :, self._offsets].tobytes()


class _Place(NamedTuple):
    position: int  # among the operation's caches
    view: int


@attrs.define
class _Declaration:
    reaches: Sequence[Reach]
    awaits_its_event: bool


@attrs.define
class _Operation:
    completion: Completion
    pending: deque[_Declaration] = attrs.Factory(deque)
    held: dict[_Place, _Rows] = attrs.Factory(dict)


class Watch:
    """One engine's. It tells `complain` of each misuse, in a sentence."""

    def __init__(self, address: str, memories: Mapping[int, Memory], complain: Callable[[str], None]) -> None:
        self._address, self._memories, self._complain = address, memories, complain
        self._open: dict[int, _Operation] = {}

    @property
    def open(self) -> list[Completion]:
        return [operation.completion for operation in self._open.values()]

    def declare(self, completion: Completion, *, has_event: bool) -> Callable[[str | None], None]:
        """After a call or a `ready()`. If it has a GPU event, call the result when that has passed."""
        declaration = _Declaration(completion.reaches, has_event)

        def on_passed(failure: str | None) -> None:
            declaration.awaits_its_event = bool(failure)
            self._catch_up(completion.number)

        if not completion.cell.outcome:
            self._open.setdefault(completion.number, _Operation(completion)).pending.append(declaration)
            self._catch_up(completion.number)
        return on_passed

    def engine_reads(self, number: int, plans: Sequence[CopyPlan]) -> None:
        self._compare(number, [place for place, rows in self._used(number, plans) if not rows.is_provisional])

    @contextlib.contextmanager
    def engine_writing(self, number: int, plans: Sequence[CopyPlan]) -> Iterator[None]:
        used = self._used(number, plans)
        self._compare(number, [place for place, _ in used])
        yield
        for _, rows in used:
            rows.accept()

    def look(self, *numbers: int) -> None:
        """At those operations, or else at all. Any that has its outcome is watched no more."""
        for number in [each for each in numbers or self._open if each in self._open]:
            operation = self._open[number]
            self._compare(
                number, [place for place, rows in operation.held.items() if not rows.is_provisional]
            )
            if operation.completion.cell.outcome:
                del self._open[number]

    def _used(self, number: int, plans: Sequence[CopyPlan]) -> list[tuple[_Place, _Rows]]:
        views = {(plan.cache, view) for plan in plans for view in plan.views}
        held = self._open[number].held if number in self._open else {}
        return [(place, rows) for place, rows in held.items() if (rows.extent.cache.id, place.view) in views]

    def _catch_up(self, number: int) -> None:
        operation = self._open.get(number)
        while operation and operation.pending and not operation.pending[0].awaits_its_event:
            for position, reach in enumerate(operation.pending.popleft().reaches):
                for view, rows in enumerate(_declared_rows(reach)):
                    self._hold(operation, _Place(position, view), reach, rows)

    def _hold(self, operation: _Operation, place: _Place, reach: Reach, rows: range) -> None:
        if earlier := operation.held.get(place):
            if earlier.rows == rows and not earlier.is_provisional:
                return
            if not earlier.is_provisional or earlier.extent.end == reach.extent.end:
                self._compare(operation.completion.number, [place])
            del operation.held[place]
        if rows:
            view = self._memories[reach.extent.cache.id].views[place.view]
            operation.held[place] = _Rows(reach, view, rows)

    def _compare(self, number: int, places: Iterable[_Place]) -> None:
        for place in places:
            operation = self._open[number]
            if (block := (rows := operation.held[place]).changed_block()) is not None:
                self._complain(self._accusation(operation.completion, rows.extent, place.view, block))
                return

    def _accusation(self, completion: Completion, extent: Extent, view: int, block: int) -> str:
        layout = extent.cache.layout
        written = f"{'slot' if layout.shape else 'block'} {block}{extent.of_which}"
        holder = f"the {completion.kind} of key {completion.key!r} at {self._address}"
        return (
            f"The caller wrote to {written}, in layer {layout.own_layers[view]}, while {holder} held it. "
            "Blocks are the engine's from the call, or the ready() that declares them, until the outcome."
        )


def _declared_rows(reach: Reach) -> list[range]:
    """For each layer, counted from the start of the blocks."""
    extent = reach.extent
    marks = extent.usable() if reach.writes else extent.written()
    if extent.cache.layout.shape:
        reached = [extent.final or (mark > 0 and (reach.writes or mark == extent.end)) for mark in marks]
        return [range(extent.block_count * each) for each in reached]
    spans = {mark: extent.rows(min(mark, extent.capacity)) for mark in set(marks)}
    return [range(first - origin, past - origin) for origin, first, past in map(spans.__getitem__, marks)]


def why_open(completion: Completion) -> str:
    """For an operation that the caller should have seen to its end."""
    record, named = completion.record, f"the {completion.kind} of key {completion.key!r}"
    if isinstance(record, Offer) and not record.receivers:
        return f"{named} is kept until it is cancelled"
    if isinstance(record, Offer | Pull) and not completion.reaches[0].extent.final:
        return f"{named} still lacks its last ready()"
    return f"{named} is still open"
