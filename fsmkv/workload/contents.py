"""The bytes that stand in for a model's keys and values. They are quick to compute, and differ everywhere.

Each word of a cache is its token's *tag* plus its *lane*. The tag covers the token's position and the prompt
up to it, so two requests agree just where they share a prefix. The lane covers the layer, K or V, the head
and the word's place in the head. Neither depends on where a block lies or how large it is. A compressed row,
or a slot of state, has the tag of the latest token that went into it.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.gpu import cuda
from fsmkv.layout.layout import Layout, from_callers_view, view_shape
from fsmkv.runtime.cache import Cache
from fsmkv.workload.requests import Request

Words = NDArray[np.uint64]

BATCH_BYTES = 256 << 10
"""How much to compute at a time: enough to hide Python's overhead, yet within a core's own cache."""

DEVICE_BATCH_BYTES = 4 << 20
"""The same for a cache on a GPU, where each batch also costs an upload or a download."""

# From one token's tag to the next. It is odd, so tags never repeat, and large, so all eight bytes change.
_TAG_STEP = np.uint64(0x9E3779B97F4A7C15)


@attrs.frozen(eq=False)
class Prompt:
    """A request's tokens, as far as the contents of its blocks go."""

    tokens: int
    block_tokens: int
    """With context parallelism, those of all the ranks."""
    hash_tokens: int
    prefixes: Words
    """For each segment, a digest of the prompt up to its end."""

    @classmethod
    def of(cls, request: Request, number: int, block_tokens: int) -> "Prompt":
        """The prompt of a workload's `number`th request. Segments that have no hash id are its own."""
        segments = np.arange(-(-request.tokens // request.hash_tokens), dtype=np.uint64)
        ids = np.full_like(segments, number)
        ids[: len(request.hash_ids)] = _scramble(~np.array(request.hash_ids, np.uint64))
        prefixes = np.cumsum(_scramble(_scramble(ids) + segments), dtype=np.uint64)
        return cls(request.tokens, block_tokens, request.hash_tokens, prefixes)

    def tags(self, tokens: NDArray[np.int64]) -> Words:
        return self.prefixes[tokens // self.hash_tokens] + tokens.view(np.uint64) * _TAG_STEP

    def block_names(self) -> list[int]:
        """A number for what each block holds: the tag of its last token."""
        lasts = np.arange(self.block_tokens - 1, self.tokens + self.block_tokens - 1, self.block_tokens)
        lasts[-1] = self.tokens - 1
        names: list[int] = self.tags(lasts).tolist()
        return names

    def first_token(self) -> bytes:
        """What prefill would have sampled, for it to send as `aux`."""
        return b"%x" % (int(self.prefixes[-1]) + self.tokens)


class _Batch(NamedTuple):
    """A run of a prompt's whole blocks, or a part of one block."""

    blocks: slice
    offsets: slice
    tags: Words
    """For each block, those of its rows, or just the first."""
    untagged: Words
    """By layer, what the tags are added to."""
    scratch: Words


class Contents:
    """Writes prompts into one cache, and checks them there. On a GPU it does so by CuPy's own indexing.

    Both sides must choose the same size of word. That of an element suits any cache.
    """

    def __init__(self, cache: Cache, word_bytes: int = 8) -> None:
        layout = self._layout = cache.layout
        self._cupy = None if cache.device == "cpu" else cuda.cupy()
        self._word = np.dtype(f"u{word_bytes}")
        self._layers: list[Any] = [
            from_callers_view(layout, layer.view(self._word)) for layer in cache.layers
        ]
        _, kv, _, self._block_rows, _ = view_shape(layout, 1)
        # The last token of each of a block's rows, counted from the first that the block covers.
        self._span = layout.block_tokens * layout.cp
        own = np.flatnonzero(np.arange(self._span) // layout.interleave % layout.cp == layout.cp_rank)
        self._last_tokens = own[layout.tokens_per_row - 1 :: layout.tokens_per_row]
        self._lanes = _lanes(layout, kv, words=self._layers[0].shape[-1])
        steps = (self._last_tokens - own[0]).astype(np.uint64)[:, None] * _TAG_STEP
        self._untagged = self._lanes + steps
        batch_bytes = DEVICE_BATCH_BYTES if self._cupy else BATCH_BYTES
        self._batch_blocks = max(1, batch_bytes // self._untagged[0].nbytes)
        self._scratch = np.empty_like(self._untagged, shape=(self._batch_blocks, *self._untagged.shape[1:]))
        self._latest: dict[tuple[Prompt, range], list[_Batch]] = {}

    def wipe(self) -> None:
        """Touch every page, so that no transfer is charged for the kernel providing it."""
        for layer in [] if self._cupy else self._layers:
            layer.fill(0)

    def write(self, prompt: Prompt, blocks: Sequence[int], layers: Sequence[int], tokens: range) -> object:
        """Write exactly those tokens of those layers. `blocks` holds the whole prompt.

        On a GPU the writes are only enqueued, and this returns an event that follows them.
        """
        ids = np.asarray(blocks)
        for batch in self._batches(prompt, tokens):
            for layer in layers:
                expected = self._expected(batch, layer)
                self._layers[layer][ids[batch.blocks], :, :, batch.offsets] = (
                    self._cupy.asarray(expected) if self._cupy else expected
                )
        if not self._cupy:
            return None
        written = self._cupy.cuda.Event(disable_timing=True)
        written.record()
        return written

    def find_wrong_bytes(self, prompt: Prompt, blocks: Sequence[int], start: int = 0) -> str | None:
        """Check every byte of the prompt from token `start`, and say where one is wrong."""
        ids = np.asarray(blocks)
        for batch in self._batches(prompt, range(start, prompt.tokens)):
            for layer, view in enumerate(self._layers):
                found = view[ids[batch.blocks], :, :, batch.offsets]
                wrong = (found.get() if self._cupy else found) != self._expected(batch, layer)
                if np.count_nonzero(wrong):
                    row, kv, head, offset, _ = np.argwhere(wrong)[0]
                    index = batch.blocks.start + row
                    token = index * self._span + self._last_tokens[batch.offsets.start + offset]
                    return f"wrong bytes in {self._name(layer, kv, head, token, ids[index])}"
        return None

    def nbytes(self, tokens: range) -> int:
        return len(self._rows(tokens)) * self._layout.block_bytes // self._block_rows

    def _name(self, layer: int, kv: int, head: int, token: int, block: int) -> str:
        """By the whole model's numbers, which mean the same on every rank."""
        layout = self._layout
        if layout.shape:
            return f"layer {layout.own_layers[layer]}, state head {layout.own_heads[head]} (slot {block})"
        part = f"{'KV'[kv]} head {layout.own_heads[head]}" if layout.kv == 2 else "the latent vector"
        return f"layer {layout.own_layers[layer]}, {part}, token {token} (block {block})"

    def _batches(self, prompt: Prompt, tokens: range) -> list[_Batch]:
        """The latest are kept, as a prefill that goes layer by layer asks for the same again."""
        if (prompt, tokens) not in self._latest:
            batches = [self._batch(prompt, *run, tokens.stop) for run in self._runs(tokens)]
            self._latest = {(prompt, tokens): batches}
        return self._latest[prompt, tokens]

    def _batch(self, prompt: Prompt, blocks: slice, offsets: slice, end: int) -> _Batch:
        firsts = np.arange(blocks.start * self._span, blocks.stop * self._span, self._span)[:, None]
        if self._is_regular(prompt):
            tokens, untagged = firsts + self._last_tokens[0], self._untagged[:, :, :, offsets]
        elif self._layout.shape:
            tokens, untagged = np.array([[end - 1]]), self._lanes
        else:
            tokens, untagged = np.minimum(firsts + self._last_tokens[offsets], end - 1), self._lanes
        tags = prompt.tags(tokens)[:, None, None, :, None]
        return _Batch(blocks, offsets, tags, untagged, self._scratch[: len(tags), :, :, offsets])

    def _expected(self, batch: _Batch, layer: int) -> NDArray[Any]:
        words: Words = np.add(batch.tags, batch.untagged[layer], out=batch.scratch)
        return words.astype(self._word, copy=False)

    def _is_regular(self, prompt: Prompt) -> bool:
        """Whether a block's tags follow from its first. Adding a scalar is NumPy's fastest loop."""
        layout = self._layout
        return not layout.shape and layout.tokens_per_row == 1 and prompt.hash_tokens % self._span == 0

    def _rows(self, tokens: range) -> range:
        """Those of this rank that hold any of them."""
        if self._layout.shape or not tokens:
            return range(bool(self._layout.shape))

        def rows_before(token: int) -> int:
            blocks, rest = divmod(token, self._span)
            return blocks * self._block_rows + bisect.bisect_left(self._last_tokens.data, rest)

        return range(rows_before(tokens.start), rows_before(tokens.stop + self._layout.tokens_per_row - 1))

    def _runs(self, tokens: range) -> Iterator[tuple[slice, slice]]:
        """Their rows as runs of whole blocks, and a part at either end: which blocks, which offsets."""
        rows = self._rows(tokens)
        row = rows.start
        while row < rows.stop:
            first, offset = divmod(row, self._block_rows)
            whole = 0 if offset else min((rows.stop - row) // self._block_rows, self._batch_blocks)
            count = max(whole, 1)
            width = min(self._block_rows - offset, rows.stop - row)
            yield slice(first, first + count), slice(offset, offset + width)
            row += count * width


def blocks_for(tokens: int, layout: Layout) -> int:
    """How many a prompt of that length takes in a cache."""
    return 1 if layout.shape else -(-tokens // (layout.block_tokens * layout.cp))


def _lanes(layout: Layout, kv: int, words: int) -> Words:
    """This rank's part of the whole model's lanes, with the axes layer, kv, head, token (one) and word."""
    shape = layout.layers, kv, layout.kv_heads, 1, words
    lanes = _scramble(np.arange(math.prod(shape), dtype=np.uint64)).reshape(shape)
    return lanes.take(layout.own_layers, axis=0).take(layout.own_heads, axis=2)


def _scramble(words: Words) -> Words:
    """SplitMix64's finaliser: a bijection under which neighbouring numbers look unrelated."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words ^ words >> np.uint64(31)
