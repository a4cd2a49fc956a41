"""What is moved: the shape of the pools, and which of their blocks each transfer takes."""

import functools
import itertools
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

KIB = 1 << 10
MIB = 1 << 20

Blocks = NDArray[np.int64]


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
    """

    name: str
    layers: int = 64
    blocks: int
    piece_bytes: int
    rows: int = 1
    tp: int = 1
    pool_bytes: int = 512 * MIB  # Far more than a processor's caches hold.
    transfers_per_turn: int = 1

    @functools.cached_property
    def source(self) -> "Workload":
        """The shape of the source's pool. All else describes the destination's."""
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

    def turns(self) -> Iterator[list[Transfer]]:
        """The same series, a turn's worth at a time."""
        transfers = self.transfers()
        while True:
            yield list(itertools.islice(transfers, self.transfers_per_turn))


A = Workload(name="A", blocks=128, piece_bytes=32 * KIB, transfers_per_turn=2)
B = Workload(name="B", blocks=128, piece_bytes=4 * KIB, transfers_per_turn=3)
C = Workload(name="C", blocks=1, piece_bytes=4 * KIB, transfers_per_turn=100)
D = Workload(name="D", blocks=64, rows=16, piece_bytes=512, tp=4, transfers_per_turn=3)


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
        transfers_per_turn=2,
    )


# None is a size of A to D, and some are not powers of two.
_SWEPT = {"128B": 128, "768B": 768, "2KiB": 2 * KIB, "12KiB": 12 * KIB, "192KiB": 192 * KIB, "2MiB": 2 * MIB}
SWEEP = {name: _in_pieces_of(name, size) for name, size in _SWEPT.items()}
