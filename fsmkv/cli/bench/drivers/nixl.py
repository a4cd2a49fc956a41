"""NIXL over UCX, with descriptor lists that are prepared once, as servers use it."""

from multiprocessing.connection import Connection
from typing import Literal

import numpy as np

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.workloads import Blocks, Transfer, Workload

_HOST_MEMORY = "DRAM"
_DEVICE = 0
# Looking at the pipe costs far more than a poll of NIXL, and would show in the latency.
_POLLS_BETWEEN_LOOKS = 2000

_Contact = tuple[bytes, int]  # An agent's metadata, and the address of its pool.


class _Side:
    def __init__(self, name: str, workload: Workload, *, is_source: bool) -> None:
        self._workload = workload
        self._ours, self._theirs = (workload.source, workload) if is_source else (workload, workload.source)
        self.pool = (pools.source_in if is_source else pools.pool_in)(
            pools.private_memory(workload), workload
        )
        address = pools.address_of(self.pool)

        nixl = base.load("nixl_cu12", advice="try installing it again")
        # Polling from the caller beats the progress thread, which competes with it for a core.
        self._agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
        self._agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        self._agent.register_memory([(address, workload.pool_bytes, _DEVICE, "")], _HOST_MEMORY)
        self._own_pieces = self._describe_pool("NIXL_INIT_AGENT", address, self._ours)
        self.contact: _Contact = (self._agent.get_agent_metadata(), address)

    def meet(self, contact: _Contact) -> None:
        metadata, address = contact
        self._peer = self._agent.add_remote_agent(metadata)
        self._peer_pieces = self._describe_pool(self._peer, address, self._theirs)

    def _describe_pool(self, owner: str, address: int, shape: Workload) -> object:
        size, stride = self._workload.piece_bytes, shape.piece_bytes
        every_piece = np.array(
            [[address, size, _DEVICE, stride, self._workload.pool_bytes // stride]], np.uint64
        )
        return self._agent.prep_xfer_dlist(owner, every_piece, _HOST_MEMORY)

    def _move(
        self, way: Literal["READ", "WRITE"], own: Blocks, peers: Blocks, then_tell: bytes = b""
    ) -> None:
        request = self._agent.make_prepped_xfer(
            way,
            self._own_pieces,
            self._ours.piece_indices(own).astype(np.int32),
            self._peer_pieces,
            self._theirs.piece_indices(peers).astype(np.int32),
            then_tell,
        )
        state = self._agent.transfer(request)
        while state == "PROC":
            state = self._agent.check_xfer_state(request)
        if state != "DONE":
            raise TrialError(f"a NIXL {way} ended in state {state}")
        request.release()


class Sender(_Side, base.Sender):
    def __init__(self, workload: Workload) -> None:
        super().__init__("prefill", workload, is_source=True)

    def offer(self, transfers: list[Transfer]) -> None:
        self._offered = {transfer.key.encode(): transfer for transfer in transfers}

    def serve(self, decode: Connection) -> None:
        """Write what is asked for. Reads need the polling too, where there is no RDMA hardware."""
        while not decode.poll():
            for _ in range(_POLLS_BETWEEN_LOOKS):
                for keys in self._agent.get_new_notifs().values():
                    for key in keys:
                        transfer = self._offered[key]
                        self._move("WRITE", transfer.source, transfer.destination, then_tell=key)


class Receiver(_Side, base.Receiver):
    """Reads the pieces, or asks the sender to write them. Which is faster depends on the medium."""

    def __init__(self, workload: Workload, contact: _Contact, *, asks_for_writes: bool) -> None:
        super().__init__("decode", workload, is_source=False)
        self.meet(contact)
        self._asks_for_writes = asks_for_writes

    def pull(self, transfer: Transfer) -> None:
        if self._asks_for_writes:
            self._agent.send_notif(self._peer, transfer.key.encode())
            while not self._agent.get_new_notifs():
                pass
        else:
            self._move("READ", transfer.destination, transfer.source)
