"""mpi4py between the two ranks of a job: on packed messages, or with datatypes that MPI packs itself."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fsmkv.cli.bench.drivers import base, packed
from fsmkv.cli.bench.workloads import Blocks, Workload


class Messenger(packed.Messenger):
    def __init__(self) -> None:
        self._world = start().COMM_WORLD
        self._peer = 1 - self._world.rank

    def send(self, message: Any) -> None:
        self._world.Send(message, self._peer)

    def receive(self, message: Any) -> None:
        self._world.Recv(message, self._peer)


class TypedSender(packed.Sender):
    def send(self, blocks: Blocks) -> None:
        with _datatype(self._workload, self._shape, blocks) as datatype:
            self.messenger.send([self.memory, 1, datatype])  # type: ignore[arg-type]


class TypedReceiver(packed.Receiver):
    def receive(self, blocks: Blocks) -> None:
        with _datatype(self._workload, self._shape, blocks) as datatype:
            self.messenger.receive([self.memory, 1, datatype])  # type: ignore[arg-type]


@contextlib.contextmanager
def _datatype(workload: Workload, shape: Workload, blocks: Blocks) -> Iterator[object]:
    block = start().BYTE.Create_vector(shape.rows, workload.piece_bytes, shape.piece_bytes)
    layer = block.Create_hindexed_block(1, (blocks * shape.block_bytes).tolist())
    whole = layer.Create_hvector(shape.layers, 1, shape.pool_blocks * shape.block_bytes).Commit()
    yield whole
    for datatype in whole, layer, block:
        datatype.Free()


def start() -> Any:
    return base.load("mpi4py.MPI", advice="get it with: pip install '.[mpi]' mpich")
