"""A rank's blocks: the pool that hands them out, and the bytes that stand in for keys and values.

Those bytes are quick to compute, and different everywhere. Each 64-bit word of a cache is its token's *tag*
plus its *lane*. The tag covers the token's position and the prompt up to it, so two requests agree just where
they share a prefix. The lane covers the layer, K or V, the head and the word's place in the head. Neither
depends on where a block lies or how large it is. A compressed row, or a slot of state, has the tag of the
latest token that went into it.
"""

import bisect
import itertools
import math
import random
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

import fsmkv
from fsmkv.cli.run.plan import Place, Plan
from fsmkv.cli.workload import SEGMENT_TOKENS, Request
from fsmkv.gpu import cuda
from fsmkv.layout.layout import from_callers_view, view_shape

Words = NDArray[np.uint64]

BATCH_BYTES = 256 << 10
"""How much to compute at a time: enough to hide Python's overhead, yet within a core's own cache."""

DEVICE_BATCH_BYTES = 4 << 20
"""The same for a cache on a GPU, where each batch also costs an upload or a download."""

# From one token's tag to the next. It is odd, so tags never repeat, and large, so all eight bytes change.
_TAG_STEP = np.uint64(0x9E3779B97F4A7C15)


@attrs.frozen
class Allocation:
    """One prompt's blocks, in order. The first `hits` hold its prefix, or will once earlier requests do."""

    blocks: list[int]
    hits: int
    slot: int = 0  # of its state


class BlockPool:
    """Hands out a fixed set of blocks. A released block keeps its name until it is handed out again.

    If allocations are released in the order they were made, the hits depend on the prompts and the pool's
    size alone, never on how many allocations happened to be open at once.
    """

    def __init__(self, size: int, seed: str, slots: int = 0) -> None:
        # Shuffled, as a server's are after a while, so that no transfer is one long run of memory.
        self._unused = OrderedDict.fromkeys(random.Random(seed).sample(range(size), size))
        self._users = [0] * size
        self._unused_slots = list(range(slots)) if slots else None
        self._name_of: dict[int, int] = {}
        self._block_named: dict[int, int] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._unused)

    def allocate(self, count: int, names: Sequence[int] = ()) -> Allocation | None:
        """Take `count` blocks, sharing any that bear the leading `names`. `None` if too few are unused."""
        shared = [self._block_named[it] for it in itertools.takewhile(self._block_named.__contains__, names)]
        revived = [block for block in shared if not self._users[block]]
        if count - len(shared) > len(self._unused) - len(revived) or self._unused_slots == []:
            return None
        for block in revived:
            del self._unused[block]
        fresh = [self._unused.popitem(last=False)[0] for _ in range(count - len(shared))]
        self.forget(fresh)
        for block, name in zip(fresh, names[len(shared) :], strict=False):
            if self._block_named.setdefault(name, block) == block:
                self._name_of[block] = name
        allocation = Allocation(
            shared + fresh, len(shared), self._unused_slots.pop() if self._unused_slots else 0
        )
        for block in allocation.blocks:
            self._users[block] += 1
        return allocation

    def release(self, allocation: Allocation) -> None:
        if self._unused_slots is not None:
            self._unused_slots.append(allocation.slot)
        # Last block first, so that a prompt's tail is evicted before the head that others may share.
        for block in reversed(allocation.blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self._unused[block] = None

    def forget(self, blocks: Sequence[int]) -> None:
        """Take these blocks' names away, as they do not hold what the names promise."""
        for block in blocks:
            if block in self._name_of:
                del self._block_named[self._name_of.pop(block)]

    def lost_prefix(self, allocation: Allocation) -> bool:
        """Whether a block that the allocation counted as a hit has since been forgotten."""
        return not all(block in self._name_of for block in allocation.blocks[: allocation.hits])


@attrs.frozen(eq=False)
class Prompt:
    """A request's tokens, as far as the contents of its blocks go."""

    tokens: int
    block_tokens: int
    """With context parallelism, those of all the ranks."""
    prefixes: Words
    """For each segment, a digest of the prompt up to its end."""

    @classmethod
    def of(cls, request: Request, number: int, block_tokens: int) -> "Prompt":
        """The prompt of a workload's `number`th request. Segments that have no hash id are its own."""
        segments = np.arange(-(-request.tokens // SEGMENT_TOKENS), dtype=np.uint64)
        ids = np.full_like(segments, number)
        ids[: len(request.hash_ids)] = _scramble(~np.array(request.hash_ids, np.uint64))
        return cls(
            request.tokens, block_tokens, np.cumsum(_scramble(_scramble(ids) + segments), dtype=np.uint64)
        )

    def tags(self, tokens: NDArray[np.int64]) -> Words:
        return self.prefixes[tokens // SEGMENT_TOKENS] + tokens.astype(np.uint64) * _TAG_STEP

    def block_names(self) -> list[int]:
        """A number for what each block holds: the tag of its last token."""
        ends = np.arange(self.block_tokens, self.tokens + self.block_tokens, self.block_tokens)
        names: list[int] = self.tags(ends.clip(max=self.tokens) - 1).tolist()
        return names

    def first_token(self) -> bytes:
        """What prefill would have sampled, for it to send as `aux`."""
        return b"%x" % (int(self.prefixes[-1]) + self.tokens)


class Contents:
    """Writes prompts into one cache, and checks them there. On a GPU it does so by CuPy's own indexing."""

    def __init__(self, cache: fsmkv.Cache) -> None:
        layout = self._layout = cache.layout
        self._cupy = None if cache.device == "cpu" else cuda.cupy()
        self._layers: list[Any] = [from_callers_view(layout, layer.view(np.uint64)) for layer in cache.layers]
        _, kv, _, self._block_rows, _ = view_shape(layout, 1)
        # The last token of each of a block's rows, counted from the first that the block covers.
        self._span = layout.block_tokens * layout.cp
        own = np.flatnonzero(np.arange(self._span) // layout.interleave % layout.cp == layout.cp_rank)
        self._last_tokens = own[layout.tokens_per_row - 1 :: layout.tokens_per_row]
        # Adding a scalar is NumPy's fastest loop. It will do where a block's tags follow from its first.
        self._is_regular = (
            not layout.shape and layout.tokens_per_row == 1 and SEGMENT_TOKENS % self._span == 0
        )
        offsets = (self._last_tokens - own[0]) * self._is_regular
        self._untagged = (
            _lanes(layout, kv, words=self._layers[0].shape[-1])
            + offsets.astype(np.uint64)[:, None] * _TAG_STEP
        )
        batch_bytes = DEVICE_BATCH_BYTES if self._cupy else BATCH_BYTES
        self._batch_blocks = max(1, batch_bytes // self._untagged[0].nbytes)
        self._scratch = np.empty_like(self._untagged, shape=(self._batch_blocks, *self._untagged.shape[1:]))

    def wipe(self) -> None:
        """Touch every page, so that no transfer is charged for the kernel providing it."""
        for layer in [] if self._cupy else self._layers:
            layer.fill(0)

    def write(self, prompt: Prompt, blocks: Sequence[int], layers: range, tokens: range) -> object:
        """Write exactly those tokens of those layers. `blocks` holds the whole prompt.

        On a GPU the writes are only enqueued, and this returns an event that follows them.
        """
        ids = np.asarray(blocks)
        for batch, offsets in self._batches(tokens):
            tags = self._tags(prompt, batch, offsets, tokens.stop)
            for layer in layers:
                expected = self._expected(tags, layer, offsets)
                self._layers[layer][ids[batch], :, :, offsets] = (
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
        for batch, offsets in self._batches(range(start, prompt.tokens)):
            tags = self._tags(prompt, batch, offsets, prompt.tokens)
            for layer, view in enumerate(self._layers):
                found = view[ids[batch], :, :, offsets]
                wrong = (found.get() if self._cupy else found) != self._expected(tags, layer, offsets)
                if wrong.any():
                    row, kv, head, offset, _ = np.argwhere(wrong)[0]
                    index = batch.start + row
                    token = index * self._span + self._last_tokens[offsets.start + offset]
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

    def _tags(self, prompt: Prompt, batch: slice, offsets: slice, end: int) -> Words:
        """For each block, those of its rows, or just the first."""
        in_block = self._last_tokens[slice(1) if self._is_regular else offsets]
        tokens = np.arange(batch.start, batch.stop)[:, None] * self._span + in_block
        return prompt.tags(tokens.clip(end - 1 if self._layout.shape else 0, end - 1))

    def _expected(self, tags: Words, layer: int, offsets: slice) -> Words:
        words: Words = self._scratch[: len(tags), :, :, offsets]
        np.add(tags[:, None, None, :, None], self._untagged[layer, :, :, offsets], out=words)
        return words

    def _rows(self, tokens: range) -> range:
        """Those of this rank that hold any of them."""
        if self._layout.shape or not tokens:
            return range(bool(self._layout.shape))

        def rows_before(token: int) -> int:
            blocks, rest = divmod(token, self._span)
            return blocks * self._block_rows + int(np.searchsorted(self._last_tokens, rest))

        return range(rows_before(tokens.start), rows_before(tokens.stop + self._layout.tokens_per_row - 1))

    def _batches(self, tokens: range) -> Iterator[tuple[slice, slice]]:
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


class Caches:
    """All of a rank's, by name, and the pool of their blocks and slots."""

    def __init__(self, engine: fsmkv.Engine, plan: Plan, place: Place, device: str = "cpu") -> None:
        model, blocks = plan.options.preset, -(-plan.pool_blocks // place.side.cp)
        part = place.part_of(model)
        self.block_tokens = model.block_tokens * place.side.cp
        self.depths = sorted({depth for depths in part.depths.values() for depth in depths})
        self.pool = BlockPool(blocks, f"{place.role} {plan.options.seed}", plan.slots)
        self.named = {
            name: engine.allocate(layout, plan.slots if layout.shape else blocks, device=device)
            for name, layout in part.caches.items()
        }
        self._depths = part.depths
        self._contents = {name: Contents(cache) for name, cache in self.named.items()}
        for contents in self._contents.values():
            contents.wipe()

    def blocks(self, allocation: Allocation, first: int = 0) -> dict[str, list[int]]:
        tail = allocation.blocks[first:]
        return {name: [allocation.slot] if cache.layout.shape else tail for name, cache in self.named.items()}

    def layers_above(self, depth: int) -> dict[str, int]:
        return {name: bisect.bisect_left(depths, depth) for name, depths in self._depths.items()}

    def write(self, prompt: Prompt, allocation: Allocation, depths: range, tokens: range) -> object:
        """On a GPU, it returns an event that follows the writes."""
        first, last, written = self.layers_above(depths.start), self.layers_above(depths.stop), None
        for name, blocks in self.blocks(allocation).items():
            written = self._contents[name].write(prompt, blocks, range(first[name], last[name]), tokens)
        return written

    def find_wrong_bytes(self, prompt: Prompt, allocation: Allocation, start: int) -> str | None:
        for name, blocks in self.blocks(allocation).items():
            if wrong := self._contents[name].find_wrong_bytes(prompt, blocks, start):
                return wrong if name == "attention" else f"{wrong} of the cache {name!r}"
        return None

    def nbytes(self, tokens: range) -> int:
        return sum(contents.nbytes(tokens) for contents in self._contents.values())


def _lanes(layout: fsmkv.Layout, kv: int, words: int) -> Words:
    """This rank's part of the whole model's lanes, with the axes layer, kv, head, token (one) and word."""
    shape = layout.layers, kv, layout.kv_heads, 1, words
    lanes = _scramble(np.arange(math.prod(shape), dtype=np.uint64)).reshape(shape)
    return lanes.take(layout.own_layers, axis=0).take(layout.own_heads, axis=2)


def _scramble(words: Words) -> Words:
    """SplitMix64's finaliser: a bijection under which neighbouring numbers look unrelated."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words ^ words >> np.uint64(31)
