"""The reference: a C loop of `memcpy` between two shared pools, with no protocol around it."""

import os
from concurrent.futures import ThreadPoolExecutor

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.workloads import Transfer, Workload
from fsmkv.native import Mapping, linux, memcpy_pieces


def _shared_pool(workload: Workload) -> tuple[int, Mapping]:
    """Mapped as a cache that fsmkv allocates is, so that it has huge pages just when that does."""
    descriptor = linux.memfd_create("pool")
    return descriptor, Mapping(descriptor, workload.pool_bytes, True)


class Sender(base.Sender):
    def __init__(self, workload: Workload) -> None:
        descriptor, memory = _shared_pool(workload)
        self.pool = pools.source_in(memoryview(memory), workload)
        self.contact = f"/proc/{os.getpid()}/fd/{descriptor}"


class Receiver(base.Receiver):
    def __init__(self, workload: Workload, contact: str, *, threads: int) -> None:
        self._workload = workload
        with open(contact, "r+b") as file:  # Only a writable mapping is faulted in at once.
            self._source = Mapping(file.fileno(), workload.pool_bytes, True)
        self._destination = memoryview(_shared_pool(workload)[1])
        self.pool = pools.pool_in(self._destination, workload)
        self._shares = [
            slice(workload.pieces * thread // threads, workload.pieces * (thread + 1) // threads)
            for thread in range(threads)
        ]
        self._helpers = ThreadPoolExecutor(threads)

    def pull(self, transfer: Transfer) -> None:
        written = self._workload.piece_indices(transfer.destination)
        read = self._workload.source.piece_indices(transfer.source) * self._workload.tp

        def copy(share: slice) -> None:
            memcpy_pieces(
                self._destination,
                written[share].data,
                self._source,
                read[share].data,
                self._workload.piece_bytes,
            )

        own, *others = self._shares
        helping = [self._helpers.submit(copy, share) for share in others]
        copy(own)
        for helper in helping:
            helper.result()
