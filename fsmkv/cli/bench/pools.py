"""The memory on each side, what a source holds, and the check of what arrived.

A word of a source is the sum of two marks, one for its layer and block and one for its place in the block,
so no two are alike. A destination is blank before a transfer, because each check wipes what it has read:
bytes left by an earlier transfer cannot pass for new ones.
"""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import NDArray

from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.workloads import KIB, Blocks, Transfer, Workload

Words = NDArray[np.uint64]
Pool = list[Words]  # A `[block, word]` view of each layer; a sliced source's is `[block, row, word]`.

# Multiplying by an odd number keeps words distinct, and this one spreads a count over all eight bytes.
SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)
# Checking is several times faster in steps that stay in the processor's cache.
_STEP_BYTES = 256 * KIB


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


def address_of(pool: Pool) -> int:
    return pool[0].ctypes.data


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
