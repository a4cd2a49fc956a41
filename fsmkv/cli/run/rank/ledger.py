"""A rank's books on its operations, which show that none gets a second outcome."""

from collections import OrderedDict
from collections.abc import Iterator

import fsmkv
from fsmkv.cli.run.sides import Mover

MAX_REMEMBERED_OUTCOMES = 256


class SurplusOutcomeError(Exception):
    """An outcome came that no open operation was owed."""


class Ledger:
    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._open: dict[str, fsmkv.Operation] = {}
        self._ended: OrderedDict[str, fsmkv.Outcome] = OrderedDict()

    def enter(self, operation: fsmkv.Operation) -> fsmkv.Operation:
        self._open[operation.key] = operation
        return operation

    def cancel_one(self, choice: int) -> None:
        if unended := [operation for operation in self._open.values() if not operation.outcome]:
            unended[choice % len(unended)].cancel()

    def collect(self) -> Iterator[fsmkv.Outcome]:
        """The outcomes of keys that are now not open. Raises `SurplusOutcomeError`.

        A group also reports the failure of a request that this rank has not begun, or has long finished.
        """
        for outcome in self._mover.poll():
            key = outcome.key
            if key in self._open and self._open[key].outcome is outcome:
                del self._open[key]
                self._ended[key] = outcome
                if len(self._ended) > MAX_REMEMBERED_OUTCOMES:
                    self._ended.popitem(last=False)
            elif outcome.ok or isinstance(self._mover, fsmkv.Engine) or self._ended.get(key) is outcome:
                raise SurplusOutcomeError(f"{key} got one outcome too many ({outcome.status.name})")
            if key not in self._open:
                yield outcome
