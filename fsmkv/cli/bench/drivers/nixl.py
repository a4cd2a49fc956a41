"""NIXL over UCX, with descriptor lists that are prepared once, as servers use it."""

import mmap
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, Literal

import numpy as np

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.workloads import Blocks, Transfer, Workload

_HOST_MEMORY = "DRAM"
_DEVICE = 0
# Looking at the pipe costs far more than a poll of NIXL, and would show in the latency.
_POLLS_BETWEEN_LOOKS = 2000

Contact = tuple[bytes, int]  # An agent's metadata, and the address of its pool.
Submitted = tuple[Any, str]  # A request, and the state that it was last seen in.


class Agent:
    """One side's agent, and the pool that it has registered."""

    def __init__(self, workload: Workload, *, is_source: bool) -> None:
        self._workload = workload
        self._ours, self._theirs = (workload.source, workload) if is_source else (workload, workload.source)
        self.memory: mmap.mmap = pools.private_memory(workload)
        self.pool = (pools.source_in if is_source else pools.pool_in)(self.memory, workload)
        address = pools.address_of(self.pool)

        nixl = base.load("nixl_cu12", advice="try installing it again")
        # Polling from the caller beats the progress thread, which competes with it for a core.
        settings = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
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
        """All that the peer tells, until the turn is over."""
        while not decode.poll():
            for _ in range(_POLLS_BETWEEN_LOOKS):
                for messages in self._agent.get_new_notifs().values():
                    yield from messages


class Sender(Agent, base.Sender):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, is_source=True)

    def offer(self, transfers: list[Transfer]) -> None:
        self._offered = {transfer.key.encode(): transfer for transfer in transfers}

    def serve(self, decode: Connection) -> None:
        """Write what is asked for. Reads need the polling too, where there is no RDMA hardware."""
        for key in self.listen_until(decode):
            transfer = self._offered[key]
            self.finish(self.submit("WRITE", transfer.source, transfer.destination, then_tell=key))


class Receiver(Agent, base.Receiver):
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
