"""The bytes of the per-query queue's messages."""

import itertools
import struct
from collections.abc import Iterable
from typing import Any

from fsmkv.entities.signals import MAX_BATCH_SLOTS, MAX_CHUNKS_A_MESSAGE, Chunk
from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.node.signals.access import LARGEST_INT32

MESSAGE_TYPE = 1

_HEAD = struct.Struct("=ii")  # the number of chunks, and the layer
_CHUNK = struct.Struct("=iii")
MESSAGE_BYTES = _HEAD.size + MAX_CHUNKS_A_MESSAGE * _CHUNK.size

# Our addition, in the place of the last chunk, which others ignore: a mark that is no slot, and a moment.
_STAMP = struct.Struct("=id")
_STAMP_AT = MESSAGE_BYTES - _STAMP.size
_MARK = -0x66736D6B


def checked_chunks(chunks: Any) -> list[Chunk]:
    """Those of a caller's that have tokens."""
    listed: list[Any] = as_list("chunks", chunks, MAX_BATCH_SLOTS, "slots") if is_listing(chunks) else [None]
    rows = [tuple(itertools.islice(row, 4)) if is_listing(row) else () for row in listed]
    if any(len(row) != 3 for row in rows):
        raise Error("chunks must be a list of (slot, tokens already cached, tokens in this step)")
    checked = [
        (
            whole("slot", slot, 0, MAX_BATCH_SLOTS - 1),
            whole("cached", cached, 0, LARGEST_INT32),
            whole("tokens", tokens, 0, LARGEST_INT32),
        )
        for slot, cached, tokens in rows
    ]
    kept = [chunk for chunk in checked if chunk[2]]
    if len(kept) > MAX_CHUNKS_A_MESSAGE:
        raise Error(f"chunks lists {len(kept):,} slots; the limit is {MAX_CHUNKS_A_MESSAGE}")
    for slot, following in itertools.pairwise(sorted(slot for slot, _, _ in kept)):
        if slot == following:
            raise Error(f"chunks lists slot {slot} twice")
    return kept


def pack_chunks(chunks: Iterable[Chunk]) -> bytes:
    return b"".join(itertools.starmap(_CHUNK.pack, chunks))


def encode(layer: int, packed_chunks: bytes, began_at: float) -> bytes:
    """Chunks that fill the message leave no room for the stamp."""
    signal = _HEAD.pack(len(packed_chunks) // _CHUNK.size, layer) + packed_chunks
    return (signal.ljust(_STAMP_AT, b"\0") + _STAMP.pack(_MARK, began_at))[:MESSAGE_BYTES]


def stamp_of(signal: bytes) -> float:
    """When its step began, if its producer says; else 0."""
    mark, began_at = _STAMP.unpack_from(signal, _STAMP_AT)
    return float(began_at) if mark == _MARK else 0.0


def decode(message: bytes, kind: int) -> tuple[int, tuple[Chunk, ...]] | None:
    """The layer and the chunks, or None for what is no signal."""
    if kind != MESSAGE_TYPE or len(message) != MESSAGE_BYTES:
        return None
    count, layer = _HEAD.unpack_from(message)
    if not 0 <= count <= MAX_CHUNKS_A_MESSAGE or layer < 0:
        return None
    chunks = tuple(_CHUNK.iter_unpack(message[_HEAD.size : _HEAD.size + count * _CHUNK.size]))
    is_sound = all(
        0 <= slot < MAX_BATCH_SLOTS and cached >= 0 and tokens > 0 for slot, cached, tokens in chunks
    )
    return (layer, chunks) if is_sound else None
