"""How C code with scatter lists is driven: the receiver sends block ids, and the sender the pieces."""

from abc import abstractmethod
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.workloads import Transfer, Workload

Pieces = NDArray[np.int64]  # Laid out as C's `struct iovec[]`: an address and a length in each row.


class Carrier:
    """One end of a connection."""

    contact: Any

    @abstractmethod
    def meet(self, contact: Any, *, is_source: bool) -> None: ...

    @abstractmethod
    def move(self, pieces: Pieces, *, sending: bool) -> None:
        """Return when all have moved. The list may be written over."""


class _Side:
    def __init__(self, workload: Workload, carrier: Callable[[], Carrier]) -> None:
        self._workload = workload
        self._memory = pools.private_memory(workload)
        self._address = np.frombuffer(self._memory).ctypes.data
        self._carrier = carrier()
        self._list = np.zeros((workload.pieces, 2), np.int64)
        self._wanted = np.zeros(workload.blocks, np.int64)
        self.contact = self._carrier.contact

    def _move_request(self, *, sending: bool) -> None:
        self._carrier.move(np.array([[self._wanted.ctypes.data, self._wanted.nbytes]]), sending=sending)

    def _listed(self, indices: NDArray[np.int64], stride: int, length: int) -> Pieces:
        pieces = self._list[: len(indices)]
        indices *= stride
        np.add(indices, self._address, out=pieces[:, 0])
        pieces[:, 1] = length
        return pieces


class Sender(_Side, base.Sender):
    def __init__(self, workload: Workload, *, carrier: Callable[[], Carrier]) -> None:
        super().__init__(workload, carrier)
        self.pool = pools.source_in(self._memory, workload)

    def meet(self, contact: Any) -> None:
        self._carrier.meet(contact, is_source=True)

    def offer(self, transfers: list[Transfer]) -> None:
        self._expected = len(transfers)

    def serve(self, decode: Connection) -> None:
        source, length = self._workload.source, self._workload.piece_bytes
        for _ in range(self._expected):
            self._move_request(sending=False)
            pieces = self._listed(source.piece_indices(self._wanted), source.piece_bytes, length)
            self._carrier.move(pieces, sending=True)


class Receiver(_Side, base.Receiver):
    def __init__(self, workload: Workload, contact: Any, *, carrier: Callable[[], Carrier]) -> None:
        super().__init__(workload, carrier)
        self.pool = pools.pool_in(self._memory, workload)
        self._carrier.meet(contact, is_source=False)

    def pull(self, transfer: Transfer) -> None:
        self._wanted[:] = transfer.source
        self._move_request(sending=True)
        # Here a block's rows lie side by side, so it is one piece.
        blocks, size = self._workload.block_indices(transfer.destination), self._workload.block_bytes
        self._carrier.move(self._listed(blocks, size, size), sending=False)
