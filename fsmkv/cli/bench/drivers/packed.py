"""What a library without scatter lists is given: NumPy packs a mebibyte of blocks, and it is one message."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.workloads import MIB, Blocks, Transfer, Workload

Bytes = NDArray[np.uint8]

_MESSAGE_BYTES = MIB
_KEY_BYTES = 64


class Messenger:
    """One end of a library's connection. Each call spins until it is done."""

    contact: object = None

    def meet(self, contact: object) -> None:
        """Learn the other end's `contact`."""

    @abstractmethod
    def send(self, message: Bytes) -> None: ...

    @abstractmethod
    def receive(self, message: Bytes) -> None: ...


class _Side:
    def __init__(self, workload: Workload, shape: Workload, messenger: Callable[[], Messenger]) -> None:
        self.memory = pools.private_memory(workload)
        self.messenger = messenger()
        self.contact = self.messenger.contact
        self._workload, self._shape = workload, shape
        rows = np.frombuffer(self.memory, np.uint8).reshape(-1, shape.rows, shape.piece_bytes)
        self._blocks = rows[..., : workload.piece_bytes]
        self._key = np.zeros(_KEY_BYTES, np.uint8)

    def _batches(self, blocks: Blocks) -> Iterator[Blocks]:
        indices, step = self._shape.block_indices(blocks), _MESSAGE_BYTES // self._workload.block_bytes
        return (indices[start : start + step] for start in range(0, len(indices), step))


class Sender(_Side, base.Sender):
    def __init__(self, workload: Workload, *, messenger: Callable[[], Messenger]) -> None:
        super().__init__(workload, workload.source, messenger)
        self.pool = pools.source_in(self.memory, workload)

    def meet(self, contact: object) -> None:
        self.messenger.meet(contact)

    def offer(self, transfers: list[Transfer]) -> None:
        self._offered = {transfer.key.encode(): transfer for transfer in transfers}

    def serve(self, decode: Connection) -> None:
        while self._offered:
            self.messenger.receive(self._key)
            self.send(self._offered.pop(self._key.tobytes().rstrip()).source)

    def send(self, blocks: Blocks) -> None:
        for batch in self._batches(blocks):
            self.messenger.send(self._blocks[batch].reshape(-1))


class Receiver(_Side, base.Receiver):
    def __init__(self, workload: Workload, contact: object, *, messenger: Callable[[], Messenger]) -> None:
        super().__init__(workload, workload, messenger)
        self.pool = pools.pool_in(self.memory, workload)
        self.messenger.meet(contact)
        self._staged = np.zeros((_MESSAGE_BYTES // workload.block_bytes, *self._blocks.shape[1:]), np.uint8)

    def pull(self, transfer: Transfer) -> None:
        self._key.data[:] = transfer.key.encode().ljust(_KEY_BYTES)
        self.messenger.send(self._key)
        self.receive(transfer.destination)

    def receive(self, blocks: Blocks) -> None:
        for batch in self._batches(blocks):
            self.messenger.receive(self._staged[: len(batch)].reshape(-1))
            self._blocks[batch] = self._staged[: len(batch)]
