"""A rank's named caches and first-token rows, and a request's part of them."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import numpy as np

import fsmkv
from fsmkv.integrations.sglang.pools import Buffer, Paging, Pool

_ROWS = msgspec.msgpack.Decoder(list[bytes])


class Caches:
    def __init__(self, engine: fsmkv.Engine, pools: list[Pool]) -> None:
        self._pools = {pool.name: pool for pool in pools}
        self.named = {pool.name: engine.register(pool.layout, pool.views) for pool in pools}

    def wanted_from(self, offered: Collection[str]) -> dict[str, fsmkv.Cache]:
        """Decode may draft though prefill does not, at the cost of worse drafts."""
        return {
            name: cache
            for name, cache in self.named.items()
            if name in offered or not self._pools[name].is_a_drafters
        }

    def declaration(
        self, names: Collection[str], start: int, end: int | None, pages: Any, states: Any, *, last: bool
    ) -> dict[str, Any]:
        """The arguments of a `ready()` for the prompt's `pages`, and in the last for SGLang's `states`."""
        blocks, starts, ends = {}, {}, {}
        for name in names:
            pool = self._pools[name]
            if pool.paging is Paging.PROMPT:
                blocks[name], starts[name], ends[name] = pages, start, end
            elif last and pool.paging is Paging.SLOT:
                blocks[name], ends[name] = _indices(pool, states), end
            elif last:
                # Neither side is told at which token its list begins, and prefill's may be the longer.
                # Both end with the prompt, so they are counted back from there.
                blocks[name] = _indices(pool, states)[::-1]
                ends[name] = len(blocks[name]) * pool.layout.block_tokens
        return {"blocks": blocks, "start": starts, "end": ends, "last": last}

    def prompt_end(self, names: Collection[str], outcome: fsmkv.Outcome) -> int:
        """How many tokens the source's prompt had."""
        ends = (
            end for name, (_, end) in zip(names, outcome.ranges, strict=True) if not self._is_a_tail(name)
        )
        return next(ends, -1)

    def _is_a_tail(self, name: str) -> bool:
        return self._pools[name].paging is Paging.TAIL


def _indices(pool: Pool, states: Sequence[Any] | None) -> Any:
    if not states or states[pool.state] is None:
        raise fsmkv.Error(f"the scheduler gave no indices for the cache {pool.name!r}")
    return np.ravel(np.asarray(states[pool.state], np.int64))


class FirstTokens:
    """SGLang's metadata buffers. A request has a row in each, such as its first token."""

    def __init__(self, buffers: list[Buffer]) -> None:
        self._tables = [buffer.items() for buffer in buffers]

    def read(self, row: int) -> bytes:
        """Most of a row is padding, and how much depends on a server's settings, so that is left out."""
        return msgspec.msgpack.encode([table[row].tobytes().rstrip(b"\0") for table in self._tables])

    def write(self, row: int, aux: bytes) -> None:
        try:
            values = _ROWS.decode(aux)
        except msgspec.DecodeError as problem:
            raise fsmkv.Error(f"prefill's first-token data is malformed: {problem}") from None
        fits = (len(value) <= table.shape[1] for value, table in zip(values, self._tables, strict=True))
        if len(values) != len(self._tables) or not all(fits):
            raise fsmkv.Error(
                "prefill's first-token data does not fit decode's buffers: give both servers the same "
                "settings for speculation, log-probabilities, sampling masks, customized info and checksums"
            )
        for value, table in zip(values, self._tables, strict=True):
            table[row] = np.frombuffer(value.ljust(table.shape[1], b"\0"), np.uint8)
