"""NIXL over UCX, driven in two ways.

`Direct` moves the pieces themselves, with descriptor lists that are prepared once, as servers do. `Packed` is
how a careful user drives it: NumPy packs the pieces into a ring of slots that stay in the processor's cache,
so one side packs while the other unpacks.
"""

import itertools
import mmap
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal

import attrs
import numpy as np

from fsmkv.cli.bench.contenders import Receiver, Sender, load
from fsmkv.cli.bench.scheduler import CALLS, Rounds, SchedulerTrial, timed
from fsmkv.cli.bench.trials import open_receiver, served
from fsmkv.cli.bench.workloads import (
    MIB,
    Blocks,
    Transfer,
    TrialError,
    Workload,
    check_and_wipe,
    pool_in,
    private_memory,
    source_in,
)

_SLOTS = 4
_SLOT_BYTES = MIB
_FULL, _FREE = b"full", b"free"  # Any other message is the key of a transfer.
_HOST_MEMORY = "DRAM"
_DEVICE = 0
# Looking at the pipe costs far more than a poll of NIXL, and would show in the latency.
_POLLS_BETWEEN_LOOKS = 2000
Contact = tuple[bytes, int]  # An agent's metadata, and the address of its pool.
Submitted = tuple[Any, str]  # A request, and the state that it was last seen in.


class Agent:
    """One side's agent, and the pool that it has registered."""

    def __init__(self, workload: Workload, *, is_source: bool, has_thread: bool = False) -> None:
        self._workload = workload
        self._ours, self._theirs = (workload.source, workload) if is_source else (workload, workload.source)
        self.memory: mmap.mmap = private_memory(workload)
        self.pool = (source_in if is_source else pool_in)(self.memory, workload)
        address = self.pool[0].ctypes.data

        nixl = load("nixl_cu12", advice="try installing it again")
        # Polling from the caller beats the progress thread, which competes with it for a core.
        settings = nixl.nixl_agent_config(enable_prog_thread=has_thread, backends=[])
        self._agent = nixl.nixl_agent("prefill" if is_source else "decode", settings)
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self._agent.register_memory([(address, workload.pool_bytes, _DEVICE, "")], _HOST_MEMORY)
        self._own_pieces = self._describe_pool("NIXL_INIT_AGENT", address, self._ours)
        self.contact: Contact = (self._agent.get_agent_metadata(), address)

    def meet(self, contact: Contact) -> None:
        metadata, address = contact
        self._peer = self._agent.add_remote_agent(metadata)
        self._peer_pieces = self._describe_pool(self._peer, address, self._theirs)

    def _describe_pool(self, owner: str, address: int, shape: Workload) -> object:
        size, stride = self._workload.piece_bytes, shape.piece_bytes
        every_piece = np.array(
            [[address, size, _DEVICE, stride, self._workload.pool_bytes // stride]], np.uint64
        )
        return self._agent.prep_xfer_dlist(owner, every_piece, _HOST_MEMORY)

    def submit(
        self, way: Literal["READ", "WRITE"], own: Blocks, peers: Blocks, then_tell: bytes = b""
    ) -> Submitted:
        request = self._agent.make_prepped_xfer(
            way,
            self._own_pieces,
            self._ours.piece_indices(own).astype(np.int32),
            self._peer_pieces,
            self._theirs.piece_indices(peers).astype(np.int32),
            then_tell,
        )
        return request, self._agent.transfer(request)

    def finish(self, submitted: Submitted) -> None:
        request, state = submitted
        while state == "PROC":
            state = self._agent.check_xfer_state(request)
        if state != "DONE":
            raise TrialError(f"a NIXL transfer ended in state {state}")
        request.release()

    def tell(self, message: bytes) -> None:
        self._agent.send_notif(self._peer, message)

    def listen(self) -> list[bytes]:
        """Spin until the peer has told something."""
        while not (told := self._agent.get_new_notifs()):
            pass
        return list(*told.values())

    def listen_until(self, decode: Connection) -> Iterator[bytes]:
        """All that the peer tells, until the round is over."""
        while not decode.poll():
            for _ in range(_POLLS_BETWEEN_LOOKS):
                for messages in self._agent.get_new_notifs().values():
                    yield from messages


class DirectSender(Agent, Sender):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, is_source=True)

    def offer(self, transfers: list[Transfer]) -> None:
        self._offered = {transfer.key.encode(): transfer for transfer in transfers}

    def serve(self, decode: Connection) -> None:
        """Write what is asked for. Reads need the polling too, where there is no RDMA hardware."""
        for key in self.listen_until(decode):
            transfer = self._offered[key]
            self.finish(self.submit("WRITE", transfer.source, transfer.destination, then_tell=key))


class ThreadedSender(Agent, Sender):
    """With NIXL's progress thread, without which a source whose Python is busy would not answer."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, is_source=True, has_thread=True)


class DirectReceiver(Agent, Receiver):
    """Reads the pieces, or asks the sender to write them. Which is faster depends on the medium."""

    def __init__(self, workload: Workload, contact: Contact, *, asks_for_writes: bool) -> None:
        super().__init__(workload, is_source=False)
        self.meet(contact)
        self._asks_for_writes = asks_for_writes

    def start(self, transfer: Transfer) -> Submitted:
        return self.submit("READ", transfer.destination, transfer.source)

    def pull(self, transfer: Transfer) -> None:
        if self._asks_for_writes:
            self.tell(transfer.key.encode())
            self.listen()
        else:
            self.finish(self.start(transfer))


class _PackedSide:
    def __init__(self, workload: Workload, *, is_source: bool, writes: bool) -> None:
        self._workload, self._writes = workload, writes
        self._memory = private_memory(workload)
        self._slot_blocks = max(1, min(_SLOT_BYTES, workload.nbytes) // workload.block_bytes)
        size = self._slot_blocks * workload.block_bytes
        ring = Workload(name="ring", layers=1, blocks=1, piece_bytes=size, pool_bytes=_SLOTS * size)
        self._agent = Agent(ring, is_source=is_source)
        self.contact = self._agent.contact
        slots = np.frombuffer(self._agent.memory, np.uint8).reshape(_SLOTS, size)
        self._slots = itertools.cycle([(np.array([number]), slot) for number, slot in enumerate(slots)])

    def meet(self, contact: Contact) -> None:
        self._agent.meet(contact)


class PackedSender(_PackedSide, Sender):
    def __init__(self, workload: Workload, *, writes: bool) -> None:
        super().__init__(workload, is_source=True, writes=writes)
        self.pool = source_in(self._memory, workload)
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


class PackedReceiver(_PackedSide, Receiver):
    def __init__(self, workload: Workload, contact: Contact, *, writes: bool) -> None:
        super().__init__(workload, is_source=False, writes=writes)
        self.pool = pool_in(self._memory, workload)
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


@attrs.frozen
class SubmitTrial(SchedulerTrial):
    """How long NIXL keeps its caller: from block ids until `transfer` returns."""

    name = "calls"
    workload: Workload = CALLS

    def decode(self, prefill: Connection) -> Rounds:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            for transfers in self.workload.rounds():
                submits = []
                with served(prefill, transfers):
                    for transfer in transfers:
                        submitted, seconds = timed(receiver.start, transfer)
                        receiver.finish(submitted)
                        check_and_wipe(receiver.pool, transfer)
                        submits.append(seconds)
                yield {"submit": submits}
