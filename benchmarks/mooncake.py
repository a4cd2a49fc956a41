"""Mooncake's transfer engine: batched reads over TCP, with no metadata server."""

from typing import Any

from fsmkv.cli.bench.contenders import Receiver, Sender, load
from fsmkv.cli.bench.workloads import (
    Blocks,
    Pool,
    Transfer,
    TrialError,
    Workload,
    pool_in,
    private_memory,
    source_in,
)

_LIBRARIES = "on Debian, get the libraries it needs with: apt-get install libibverbs1 libnuma1 libcurl4"
_HOST = "127.0.0.1"
_BATCH_PIECES = 8192  # Its queue cannot be made long enough for all of D's.


class MooncakeSender(Sender):
    def __init__(self, workload: Workload) -> None:
        self.pool = source_in(private_memory(workload), workload)
        self._engine = _start_engine(self.pool, workload)
        self.contact = (f"{_HOST}:{self._engine.get_rpc_port()}", self.pool[0].ctypes.data)


class MooncakeReceiver(Receiver):
    def __init__(self, workload: Workload, contact: tuple[str, int]) -> None:
        self._source, self._source_address = contact
        self._workload = workload
        self.pool = pool_in(private_memory(workload), workload)
        self._engine = _start_engine(self.pool, workload)
        self._address = self.pool[0].ctypes.data

    def pull(self, transfer: Transfer) -> None:
        written = _addresses(self._address, self._workload, transfer.destination)
        read = _addresses(self._source_address, self._workload.source, transfer.source)
        for start in range(0, len(read), _BATCH_PIECES):
            batch = slice(start, start + _BATCH_PIECES)
            lengths = [self._workload.piece_bytes] * len(read[batch])
            status = self._engine.batch_transfer_sync_read(self._source, written[batch], read[batch], lengths)
            _require_zero("batch_transfer_sync_read", status)


def _start_engine(pool: Pool, workload: Workload) -> Any:
    engine = load("mooncake.engine", advice=_LIBRARIES).TransferEngine()
    _require_zero("initialize", engine.initialize(_HOST, "P2PHANDSHAKE", "tcp", ""))
    _require_zero("register_memory", engine.register_memory(pool[0].ctypes.data, workload.pool_bytes))
    return engine


def _require_zero(call: str, status: int) -> None:
    if status != 0:
        raise TrialError(f"Mooncake's {call} returned {status}")


def _addresses(pool_address: int, shape: Workload, blocks: Blocks) -> list[int]:
    addresses: list[int] = (pool_address + shape.piece_indices(blocks) * shape.piece_bytes).tolist()
    return addresses
