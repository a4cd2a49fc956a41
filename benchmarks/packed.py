"""UCXX and MPI, which have no scatter lists: NumPy packs a mebibyte of blocks, and that is one message."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.cli.bench.contenders import Receiver, Sender, load, start_mpi
from fsmkv.cli.bench.workloads import MIB, Blocks, Transfer, Workload, pool_in, private_memory, source_in
from fsmkv.transports.library import ucx_settings

Bytes = NDArray[np.uint8]

_MESSAGE_BYTES = MIB
_KEY_BYTES = 64
_UCXX_ADVICE = "get it with: pip install '.[ucx-cuda13]'"


class Endpoint:
    """One end of a library's connection. Each call spins until it is done."""

    contact: object = None

    def meet(self, contact: object) -> None:
        """Learn the other end's `contact`."""

    @abstractmethod
    def send(self, message: Bytes) -> None: ...

    @abstractmethod
    def receive(self, message: Bytes) -> None: ...


class _PackedSide:
    def __init__(self, workload: Workload, shape: Workload, endpoint: Callable[[], Endpoint]) -> None:
        self.memory = private_memory(workload)
        self.endpoint = endpoint()
        self.contact = self.endpoint.contact
        self._workload, self._shape = workload, shape
        rows = np.frombuffer(self.memory, np.uint8).reshape(-1, shape.rows, shape.piece_bytes)
        self._blocks = rows[..., : workload.piece_bytes]
        self._key = np.zeros(_KEY_BYTES, np.uint8)

    def _batches(self, blocks: Blocks) -> Iterator[Blocks]:
        indices, step = self._shape.block_indices(blocks), _MESSAGE_BYTES // self._workload.block_bytes
        return (indices[start : start + step] for start in range(0, len(indices), step))


class PackedSender(_PackedSide, Sender):
    def __init__(self, workload: Workload, *, endpoint: Callable[[], Endpoint]) -> None:
        super().__init__(workload, workload.source, endpoint)
        self.pool = source_in(self.memory, workload)

    def meet(self, contact: object) -> None:
        self.endpoint.meet(contact)

    def offer(self, transfers: list[Transfer]) -> None:
        self._offered = {transfer.key.encode(): transfer for transfer in transfers}

    def serve(self, decode: Connection) -> None:
        while self._offered:
            self.endpoint.receive(self._key)
            self.send(self._offered.pop(self._key.tobytes().rstrip()).source)

    def send(self, blocks: Blocks) -> None:
        for batch in self._batches(blocks):
            self.endpoint.send(self._blocks[batch].reshape(-1))


class PackedReceiver(_PackedSide, Receiver):
    def __init__(self, workload: Workload, contact: object, *, endpoint: Callable[[], Endpoint]) -> None:
        super().__init__(workload, workload, endpoint)
        self.pool = pool_in(self.memory, workload)
        self.endpoint.meet(contact)
        self._staged = np.zeros((_MESSAGE_BYTES // workload.block_bytes, *self._blocks.shape[1:]), np.uint8)

    def pull(self, transfer: Transfer) -> None:
        self._key.data[:] = transfer.key.encode().ljust(_KEY_BYTES)
        self.endpoint.send(self._key)
        self.receive(transfer.destination)

    def receive(self, blocks: Blocks) -> None:
        for batch in self._batches(blocks):
            self.endpoint.receive(self._staged[: len(batch)].reshape(-1))
            self._blocks[batch] = self._staged[: len(batch)]


class UcxxEndpoint(Endpoint):
    """UCXX without asyncio, spinning on its worker."""

    def __init__(self) -> None:
        self._ucxx = ucxx = load("ucxx._lib.libucxx", _UCXX_ADVICE)
        self._array = load("ucxx._lib.arr", _UCXX_ADVICE).Array
        # With UCX's defaults it would copy each message twice, where fsmkv copies once.
        context = ucxx.UCXContext(ucx_settings(on_loopback=True), (ucxx.Feature.TAG,))
        self._worker = ucxx.UCXWorker(context)
        self._tag = ucxx.UCXXTag(1)
        self.contact = bytes(self._worker.address.tobytes())

    def meet(self, contact: object) -> None:
        address = self._ucxx.UCXAddress.create_from_buffer(contact)
        self._endpoint = self._worker.create_endpoint_from_worker_address(address, True)

    def send(self, message: Bytes) -> None:
        self._finish(self._endpoint.tag_send(self._array(message), self._tag))

    def receive(self, message: Bytes) -> None:
        self._finish(self._endpoint.tag_recv(self._array(message), self._tag))

    def _finish(self, request: Any) -> None:
        while not request.completed:
            self._worker.progress()
        request.check_error()


class MpiEndpoint(Endpoint):
    """mpi4py, between the two ranks of a job."""

    def __init__(self) -> None:
        self._world = start_mpi().COMM_WORLD
        self._peer = 1 - self._world.rank

    def send(self, message: Any) -> None:
        self._world.Send(message, self._peer)

    def receive(self, message: Any) -> None:
        self._world.Recv(message, self._peer)


class DatatypeSender(PackedSender):
    """It describes the pieces with a datatype, and leaves the packing to MPI."""

    def send(self, blocks: Blocks) -> None:
        with _datatype(self._workload, self._shape, blocks) as datatype:
            self.endpoint.send([self.memory, 1, datatype])  # type: ignore[arg-type]


class DatatypeReceiver(PackedReceiver):
    def receive(self, blocks: Blocks) -> None:
        with _datatype(self._workload, self._shape, blocks) as datatype:
            self.endpoint.receive([self.memory, 1, datatype])  # type: ignore[arg-type]


@contextlib.contextmanager
def _datatype(workload: Workload, shape: Workload, blocks: Blocks) -> Iterator[object]:
    block = start_mpi().BYTE.Create_vector(shape.rows, workload.piece_bytes, shape.piece_bytes)
    layer = block.Create_hindexed_block(1, (blocks * shape.block_bytes).tolist())
    whole = layer.Create_hvector(shape.layers, 1, shape.pool_blocks * shape.block_bytes).Commit()
    yield whole
    for datatype in whole, layer, block:
        datatype.Free()
