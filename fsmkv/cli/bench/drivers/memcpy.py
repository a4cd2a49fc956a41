"""The reference: a C loop of `memcpy` between two shared pools, with no protocol around it."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.drivers._memcpy import copy_pieces
from fsmkv.cli.bench.workloads import Transfer, Workload
from fsmkv.native import linux


class Sender(base.Sender):
    def __init__(self, workload: Workload) -> None:
        descriptor = linux.memfd_create("source")
        os.ftruncate(descriptor, workload.pool_bytes)
        self.pool = pools.source_in(mmap.mmap(descriptor, workload.pool_bytes), workload)
        self.contact = f"/proc/{os.getpid()}/fd/{descriptor}"


class Receiver(base.Receiver):
    def __init__(self, workload: Workload, contact: str, *, threads: int) -> None:
        self._workload = workload
        with open(contact, "rb") as file:
            self._source = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        # Shared, like a cache that fsmkv allocates, so that the pages are of the same size.
        self._destination = mmap.mmap(-1, workload.pool_bytes, mmap.MAP_SHARED)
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
            copy_pieces(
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
