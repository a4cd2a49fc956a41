"""What is moved: the shape of the pools, the blocks that each transfer takes, and the check of what arrived.

A word of a source is the sum of two marks, one for its layer and block and one for its place in the block,
so no two are alike. A destination is blank before a transfer, because each check wipes what it has read:
bytes left by an earlier transfer cannot pass for new ones.
"""

import contextlib
import functools
import itertools
import math
import mmap
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

KIB = 1 << 10
MIB = 1 << 20

Blocks = NDArray[np.int64]
Words = NDArray[np.uint64]
Pool = list[Words]  # A `[block, word]` view of each layer; a sliced source's is `[block, row, word]`.

# Multiplying by an odd number keeps words distinct, and this one spreads a count over all eight bytes.
SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
# Checking is several times faster in steps that stay in the processor's cache.
_STEP_BYTES = 256 * KIB


class TrialError(Exception):
    """A transfer failed or delivered the wrong bytes."""


@attrs.frozen(eq=False)
class Transfer:
    """The blocks to move, paired by position. The same ones are taken from every layer."""

    key: str
    source: Blocks
    destination: Blocks

    def part(self, start: int, end: int) -> "Transfer":
        return Transfer(f"{self.key}-{start}", self.source[start:end], self.destination[start:end])


@attrs.frozen(kw_only=True)
class Workload:
    """Transfers between two pools, each laid out as `[layer][block][row]`. A piece is a destination's row.

    With a `tp` above 1 the source's rows are that many times as long, and only the start of each is moved.
    That is a rank's heads of one token; or if the rows are `dealt`, its token of so many.
    """

    name: str
    layers: int = 64
    blocks: int
    piece_bytes: int
    rows: int = 1
    tp: int = 1
    dealt: bool = False
    pool_bytes: int = 512 * MIB  # Far more than a processor's caches hold.
    transfers_per_round: int = 1

    @functools.cached_property
    def source(self) -> "Workload":
        """The shape of the source's pool. All else describes the destination's."""
        if self.dealt:
            return attrs.evolve(self, rows=self.rows * self.tp, tp=1)
        return attrs.evolve(self, piece_bytes=self.piece_bytes * self.tp, tp=1)

    @property
    def pieces(self) -> int:
        return self.layers * self.blocks * self.rows

    @property
    def block_bytes(self) -> int:
        return self.rows * self.piece_bytes

    @property
    def nbytes(self) -> int:
        return self.pieces * self.piece_bytes

    @property
    def pool_blocks(self) -> int:
        return self.pool_bytes // (self.layers * self.block_bytes)

    def piece_indices(self, blocks: Blocks) -> NDArray[np.int64]:
        """Where the pieces of these blocks lie in a pool, counted in pieces."""
        indices = self.block_indices(blocks)
        return indices if self.rows == 1 else np.add.outer(indices * self.rows, np.arange(self.rows)).ravel()

    def source_piece_indices(self, blocks: Blocks) -> NDArray[np.int64]:
        whole_rows = attrs.evolve(self, piece_bytes=self.piece_bytes * self.tp, tp=1)
        return whole_rows.piece_indices(blocks) * self.tp

    def block_indices(self, blocks: Blocks) -> NDArray[np.int64]:
        layer_starts = np.arange(self.layers, dtype=np.int64) * self.pool_blocks
        return np.add.outer(layer_starts, blocks).ravel()

    def transfers(self) -> Iterator[Transfer]:
        """An endless series of random transfers, the same for every contender.

        Each takes only even or only odd blocks, so no two pieces can be merged. The next takes the other
        kind, so it finds nothing of its own left in the processor's caches.
        """
        random = np.random.default_rng(seed=0)
        for number in itertools.count():
            source, destination = (
                2 * random.choice(side.pool_blocks // 2, self.blocks, replace=False) + number % 2
                for side in (self.source, self)
            )
            yield Transfer(f"{self.name}-{number}", source, destination)

    def rounds(self) -> Iterator[list[Transfer]]:
        """The same series, a round's worth at a time."""
        transfers = self.transfers()
        while True:
            yield list(itertools.islice(transfers, self.transfers_per_round))


A = Workload(name="A", blocks=128, piece_bytes=32 * KIB, transfers_per_round=2)
B = Workload(name="B", blocks=128, piece_bytes=4 * KIB, transfers_per_round=3)
C = Workload(name="C", blocks=1, piece_bytes=4 * KIB, transfers_per_round=100)
D = Workload(name="D", blocks=64, rows=16, piece_bytes=512, tp=4, transfers_per_round=3)
DEALT = attrs.evolve(D, name="dealt", blocks=256, rows=4, dealt=True)


def _in_pieces_of(name: str, piece_bytes: int) -> Workload:
    """About 32 MiB, from pools of eight times that."""
    layers, blocks = 16, 2 * MIB // piece_bytes
    pool_bytes = 8 * layers * blocks * piece_bytes
    return Workload(
        name=name,
        layers=layers,
        blocks=blocks,
        piece_bytes=piece_bytes,
        pool_bytes=pool_bytes,
        transfers_per_round=2,
    )


# None is a size of A to D, and some are not powers of two.
_SWEPT = {"128B": 128, "768B": 768, "2KiB": 2 * KIB, "12KiB": 12 * KIB, "192KiB": 192 * KIB, "2MiB": 2 * MIB}
SWEEP = {name: _in_pieces_of(name, size) for name, size in _SWEPT.items()}


def private_memory(workload: Workload) -> mmap.mmap:
    """Ordinary process memory, in huge pages where the kernel has them."""
    memory = mmap.mmap(-1, workload.pool_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def pool_in(memory: mmap.mmap | memoryview, workload: Workload) -> Pool:
    return list(np.frombuffer(memory, np.uint64).reshape(workload.layers, workload.pool_blocks, -1))


def source_in(memory: mmap.mmap | memoryview, workload: Workload) -> Pool:
    return moved_part(pool_in(memory, workload.source), workload)


def moved_part(source: Pool, workload: Workload) -> Pool:
    if workload.tp == 1:
        return source
    return [view.reshape(len(view), workload.rows, workload.tp, -1)[:, :, 0] for view in source]


def fill(pool: Pool, first_block: int = 0) -> None:
    """Make `pool` a source, or the part of a larger one that starts at `first_block`."""
    blocks, *block = pool[0].shape
    word_marks = _word_marks(math.prod(block)).reshape(block)
    for layer, view in enumerate(pool):
        block_marks = _block_marks(layer, first_block + np.arange(blocks))
        np.add(block_marks.reshape(blocks, *[1] * len(block)), word_marks, out=view)


def wipe(pool: Pool) -> None:
    """Make `pool` a destination. This also faults its pages in, ahead of any timing."""
    for view in pool:
        view.fill(0)


def check_and_wipe(pool: Pool, transfer: Transfer) -> None:
    """Raise unless every byte of `transfer` arrived, and leave its blocks blank again."""
    word_marks = _word_marks(pool[0].shape[1])
    step = max(1, _STEP_BYTES // word_marks.nbytes)
    for layer, view in enumerate(pool):
        for start in range(0, len(transfer.source), step):
            blocks = transfer.destination[start : start + step]
            errors = view[blocks]
            errors -= _block_marks(layer, transfer.source[start : start + step])
            errors -= word_marks
            if errors.any():
                row, word = np.argwhere(errors)[0]
                raise TrialError(
                    f"transfer {transfer.key} left wrong bytes in layer {layer}, block {blocks[row]}, "
                    f"in the word at offset {word * view.itemsize}"
                )
            view[blocks] = 0


def _block_marks(layer: int, blocks: Blocks) -> Words:
    """A column, with a mark for each block."""
    return (((layer + 1) << 52) + (blocks << 24)).astype(np.uint64)[:, np.newaxis] * SCRAMBLE


def _word_marks(words: int) -> Words:
    """A row, with a mark for each place in a block."""
    return np.arange(words, dtype=np.uint64) * SCRAMBLE
