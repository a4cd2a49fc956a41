"""The half in vLLM's scheduler, which turns its hooks into tickets and into orders for the workers."""

import itertools

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from fsmkv.integrations.vllm.loads import Loads
from fsmkv.integrations.vllm.offers import BlockTables, Conversations, Params, Prompts
from fsmkv.integrations.vllm.orders import Findings, Orders
from fsmkv.integrations.vllm.server import Server


class Scheduler:
    def __init__(self, server: Server) -> None:
        self.server, self.loads = server, Loads(server)
        self._prompts, self._conversations = Prompts(server), Conversations(server)
        self._steps = itertools.count(1)
        self._unplaced_tokens = 0  # of a request that vLLM asked about in this step, and found no blocks for

    def admit(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            request.kv_transfer_params = None
        elif params.get("do_remote_prefill"):
            self._conversations.admit(request)
            self.loads.admit(request)
        elif params.get("do_remote_decode"):
            self._prompts.admit(request)
            self.loads.admit(request)

    def tokens_to_load(self, request: Request, local_tokens: int) -> int | None:
        tokens = self.loads.tokens_to_load(request.request_id, local_tokens)
        if tokens is not None:
            self._unplaced_tokens = request.num_tokens
        return tokens

    def place(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        self._unplaced_tokens = 0
        self.loads.load(request.request_id, blocks, tokens_to_load)

    def orders_for(self, batch: SchedulerOutput) -> Orders:
        step = next(self._steps)
        writes = [each.note_step(step, batch) for each in (self._prompts, self._conversations)]
        self._conversations.make_room(self._unplaced_tokens)
        orders, self.server.orders, self._unplaced_tokens = self.server.orders, [], 0
        return Orders(orders, step if any(writes) else None)

    def hear(self, output: KVConnectorOutput) -> None:
        if isinstance(output.kv_connector_worker_meta, Findings):
            for request, aux in output.kv_connector_worker_meta.listed:
                self.loads.hear(request, aux)
        for request in output.finished_recving or ():
            self.loads.loaded(request)
        for request in output.finished_sending or ():
            self._prompts.release(request)
            self._conversations.release(request)

    def finish(self, request: Request, tables: BlockTables) -> tuple[bool, Params | None]:
        """Whether its blocks are on offer, and the `kv_transfer_params` of its answer."""
        self.loads.cancel(request.request_id)
        is_for_decode = (request.kv_transfer_params or {}).get("do_remote_prefill")
        return (self._conversations if is_for_decode else self._prompts).finish(request, tables)
