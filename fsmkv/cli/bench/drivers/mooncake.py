"""Mooncake's transfer engine: batched reads over TCP, with no metadata server."""

from typing import Any

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.workloads import Blocks, Transfer, Workload

_LIBRARIES = "on Debian, get the libraries it needs with: apt-get install libibverbs1 libnuma1 libcurl4"
_HOST = "127.0.0.1"


def _start_engine(pool: pools.Pool, workload: Workload) -> Any:
    engine = base.load("mooncake.engine", advice=_LIBRARIES).TransferEngine()
    _require_zero("initialize", engine.initialize(_HOST, "P2PHANDSHAKE", "tcp", ""))
    _require_zero("register_memory", engine.register_memory(pools.address_of(pool), workload.pool_bytes))
    return engine


def _require_zero(call: str, status: int) -> None:
    if status != 0:
        raise TrialError(f"Mooncake's {call} returned {status}")


class Sender(base.Sender):
    def __init__(self, workload: Workload) -> None:
        self.pool = pools.pool_in(pools.private_memory(workload), workload)
        self._engine = _start_engine(self.pool, workload)
        self.contact = (f"{_HOST}:{self._engine.get_rpc_port()}", pools.address_of(self.pool))


class Receiver(base.Receiver):
    def __init__(self, workload: Workload, contact: tuple[str, int]) -> None:
        self._source, self._source_address = contact
        self._workload = workload
        self.pool = pools.pool_in(pools.private_memory(workload), workload)
        self._engine = _start_engine(self.pool, workload)
        self._address = pools.address_of(self.pool)
        self._lengths = [workload.piece_bytes] * workload.pieces

    def _addresses(self, pool_address: int, blocks: Blocks) -> list[int]:
        offsets = self._workload.piece_indices(blocks) * self._workload.piece_bytes
        addresses: list[int] = (pool_address + offsets).tolist()
        return addresses

    def pull(self, transfer: Transfer) -> None:
        status = self._engine.batch_transfer_sync_read(
            self._source,
            self._addresses(self._address, transfer.destination),
            self._addresses(self._source_address, transfer.source),
            self._lengths,
        )
        _require_zero("batch_transfer_sync_read", status)
