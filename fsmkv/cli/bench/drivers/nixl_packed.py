"""NIXL as a careful user drives it: NumPy packs the pieces into one buffer, and unpacks them at the far end.

The buffer is a ring of slots that stay in the processor's cache, so one side packs while the other unpacks.
"""

import itertools
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base, nixl
from fsmkv.cli.bench.workloads import MIB, Blocks, Transfer, Workload

_SLOTS = 4
_SLOT_BYTES = MIB
_FULL, _FREE = b"full", b"free"  # Any other message is the key of a transfer.


class _Side:
    def __init__(self, workload: Workload, *, is_source: bool, writes: bool) -> None:
        self._workload, self._writes = workload, writes
        self._memory = pools.private_memory(workload)
        self._slot_blocks = max(1, min(_SLOT_BYTES, workload.nbytes) // workload.block_bytes)
        size = self._slot_blocks * workload.block_bytes
        ring = Workload(name="ring", layers=1, blocks=1, piece_bytes=size, pool_bytes=_SLOTS * size)
        self._agent = nixl.Agent(ring, is_source=is_source)
        self.contact = self._agent.contact
        slots = np.frombuffer(self._agent.memory, np.uint8).reshape(_SLOTS, size)
        self._slots = itertools.cycle([(np.array([number]), slot) for number, slot in enumerate(slots)])

    def meet(self, contact: nixl.Contact) -> None:
        self._agent.meet(contact)


class Sender(_Side, base.Sender):
    def __init__(self, workload: Workload, *, writes: bool) -> None:
        super().__init__(workload, is_source=True, writes=writes)
        self.pool = pools.source_in(self._memory, workload)
        self._pieces = np.frombuffer(self._memory, np.uint8).reshape(-1, workload.piece_bytes)
        self._free_slots = _SLOTS

    def offer(self, transfers: list[Transfer]) -> None:
        self._offered = {transfer.key.encode(): transfer for transfer in transfers}

    def serve(self, decode: Connection) -> None:
        batches: Iterator[Blocks] = iter(())
        for message in self._agent.listen_until(decode):
            if message == _FREE:
                self._free_slots += 1
            else:
                indices = self._workload.source.piece_indices(self._offered[message].source)
                batches = _batches(indices * self._workload.tp, self._slot_blocks * self._workload.rows)
            for batch in itertools.islice(batches, self._free_slots):
                self._send(batch)

    def _send(self, batch: Blocks) -> None:
        number, slot = next(self._slots)
        packed = slot.reshape(-1, self._workload.piece_bytes)[: len(batch)]
        self._pieces.take(batch, axis=0, out=packed, mode="clip")  # The default mode copies twice.
        self._free_slots -= 1
        if self._writes:
            self._agent.finish(self._agent.submit("WRITE", number, number, then_tell=_FULL))
        else:
            self._agent.tell(_FULL)


class Receiver(_Side, base.Receiver):
    def __init__(self, workload: Workload, contact: nixl.Contact, *, writes: bool) -> None:
        super().__init__(workload, is_source=False, writes=writes)
        self.pool = pools.pool_in(self._memory, workload)
        self._blocks = np.frombuffer(self._memory, np.uint8).reshape(-1, workload.block_bytes)
        self.meet(contact)

    def pull(self, transfer: Transfer) -> None:
        self._agent.tell(transfer.key.encode())
        full_slots = 0
        for batch in _batches(self._workload.block_indices(transfer.destination), self._slot_blocks):
            full_slots = (full_slots or len(self._agent.listen())) - 1
            number, slot = next(self._slots)
            if not self._writes:
                self._agent.finish(self._agent.submit("READ", number, number))
            self._blocks[batch] = slot.reshape(self._slot_blocks, -1)[: len(batch)]
            self._agent.tell(_FREE)


def _batches(indices: Blocks, size: int) -> Iterator[Blocks]:
    return (indices[start : start + size] for start in range(0, len(indices), size))
