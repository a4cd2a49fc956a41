"""The ranks of one server acting as one."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from fsmkv.entities.events import BackedOut, GroupCalled
from fsmkv.entities.limits import MAX_GROUP_RANKS
from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing
from fsmkv.runtime.api import arguments
from fsmkv.runtime.api.engine import Engine
from fsmkv.runtime.api.transfers import Addresses, Transfers

_NAME_DIGITS = 16


class Transceiver(Transfers):
    """An engine's transfer calls and `poll`, with one outcome for all of `ranks`.

    `ranks` lists the engines' addresses, alike on every rank. No call is a collective. An outcome comes once
    every rank has drained, is OK only if all were, and has the same status and the same place in every rank's
    `poll`, even on one that never made the call. It lasts as long as its engine.

    Blocks given to a call are the engine's until that shared outcome.
    """

    def __init__(self, engine: Engine, ranks: Iterable[str]) -> None:
        if not isinstance(engine, Engine):
            raise Error(f"engine must be an Engine, not {type(engine).__name__}")
        self._ranks = _checked(ranks, engine.address)
        self._service = engine._service
        self._group = hashlib.sha256(" ".join(self._ranks).encode()).hexdigest()[:_NAME_DIGITS]
        self._service.submit(GroupCalled(self._group, self.rank, self._ranks))

    @property
    def ranks(self) -> tuple[str, ...]:
        """What the other server lists as its `source` or `destination`."""
        return self._ranks

    @property
    def rank(self) -> int:
        """This engine's place in `ranks`. Rank 0 counts the votes."""
        return self._ranks.index(self._service.address)

    def decline(self, source: Addresses, key: str) -> None:
        """As the engine's. If other ranks have that request open, it ends `DECLINED` for all."""
        super().decline(source, key)
        self._service.submit(BackedOut(self._group, "pull", arguments.key(key)))

    def refuse(self, key: str) -> None:
        """As the engine's. If other ranks have that request open, it ends `DECLINED` for all."""
        super().refuse(key)
        self._service.submit(BackedOut(self._group, "offer", arguments.key(key)))

    def __repr__(self) -> str:
        return f"<fsmkv.Transceiver, rank {self.rank} of {len(self._ranks)}>"


def _checked(ranks: Iterable[str], own: str) -> tuple[str, ...]:
    if not is_listing(ranks) or isinstance(ranks, set | frozenset):
        raise Error(f"ranks must be a list of addresses, in the same order everywhere; not {ranks!r:.60}")
    listed = as_list("ranks", ranks, MAX_GROUP_RANKS, "addresses")
    distinct = arguments.some_addresses("ranks", listed)
    if len(distinct) < len(listed):
        raise Error(f"ranks lists {Counter(listed).most_common(1)[0][0]} twice")
    if own not in distinct:
        raise Error(f"ranks must list this engine's own address, {own}")
    return distinct
