"""When each record next needs attention."""

import heapq

import attrs

from fsmkv.entities.records import NEVER, Timed

_SLACK = 64


@attrs.define
class Timers:
    """One timer a record. Replaced entries stay in the heap until they surface or outnumber the rest."""

    _due: dict[int, tuple[float, Timed]] = attrs.Factory(dict)
    _heap: list[tuple[float, int]] = attrs.Factory(list)

    def __len__(self) -> int:
        return len(self._due)

    def set(self, record: Timed, at: float) -> None:
        if at == NEVER:
            self.clear(record)
            return
        self._due[record.id] = at, record
        heapq.heappush(self._heap, (at, record.id))
        if len(self._heap) > 2 * len(self._due) + _SLACK:
            self._heap = sorted((at, number) for number, (at, _) in self._due.items())

    def clear(self, record: Timed) -> None:
        self._due.pop(record.id, None)

    def earliest(self) -> float:
        while self._heap:
            at, number = self._heap[0]
            if number in self._due and self._due[number][0] == at:
                return at
            heapq.heappop(self._heap)
        return NEVER

    def pop_due(self, now: float) -> Timed | None:
        if self.earliest() > now:
            return None
        _, number = heapq.heappop(self._heap)
        return self._due.pop(number)[1]
