"""The half in each of vLLM's workers, which carries out orders on an engine."""

import contextlib
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

import fsmkv
from fsmkv.integrations.vllm import caches, options
from fsmkv.integrations.vllm.orders import Cancel, Decline, Hold, Load, Offer, Order, Span
from fsmkv.integrations.vllm.stats import Stats

logger = init_logger("vllm.fsmkv")

_ROUTINE = (fsmkv.Status.OK, fsmkv.Status.CANCELLED, fsmkv.Status.DECLINED)


class Worker:
    """vLLM itself waits for every rank's report, so the ranks need no `Transceiver`."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, Any]) -> None:
        tp_rank, pp_rank = get_tp_group().rank_in_group, get_pp_group().rank_in_group
        rank = pp_rank * config.parallel_config.tensor_parallel_size + tp_rank
        self.engine = fsmkv.Engine(**options.engine_options(config, rank))
        self._parts = caches.register(
            self.engine, config, cache_config, tensors, options.model_name(config), tp_rank, pp_rank
        )
        self._caches = [part.cache for part in self._parts]
        self._device = next(iter(tensors.values())).device
        self.stats = Stats()
        # A request's operation, by vLLM's id for it: first held, and then awaited by vLLM.
        self._held: dict[str, fsmkv.Operation] = {}
        self._awaited: dict[str, fsmkv.Operation] = {}
        self._results = KVConnectorTransferResults()
        logger.info("fsmkv is listening at %s", self.engine.address)

    def obey(self, orders: list[Order]) -> None:
        # Earlier steps may still be running on the GPU, and writing the blocks that these orders name.
        is_on_gpu = orders and self._device.type == "cuda"
        after = torch.cuda.current_stream(self._device).record_event() if is_on_gpu else None
        for order in orders:
            try:
                self._carry_out(order, after)
            except fsmkv.Error as problem:  # a ticket is a client's text, and must not stop the server
                logger.warning("fsmkv could not %s: %s", type(order).__name__.lower(), problem)
                if isinstance(order, Offer):
                    self._give_up(order)

    def results(self) -> KVConnectorTransferResults:
        for outcome in self.engine.poll():
            self.stats.record(outcome)
            if outcome.status not in _ROUTINE:
                logger.warning("fsmkv: %s: %s", outcome.status, outcome.reason)
        for request, operation in list(self._awaited.items()):
            if ended := operation.outcome:
                del self._awaited[request]
                if ended.kind == "offer":
                    self._results.finished_sending.add(request)
                else:
                    self._report_load(request, ended.ok)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def _carry_out(self, order: Order, after: object) -> None:
        match order:
            case Offer(request, key, spans):
                self._awaited[request] = self.engine.offer(
                    key, self._caches, **self._extent(spans), after=after
                )
            case Hold(request, ticket):
                nowhere: list[list[int]] = [[] for _ in self._caches]
                self._held[request] = self.engine.pull(
                    ticket.sources, ticket.key, self._caches, nowhere, ready=False
                )
            case Load(request, spans, is_awaited) if pull := self._held.pop(request, None):
                if is_awaited:
                    self._awaited[request] = pull
                try:
                    pull.ready(**self._extent(spans), last=True, after=after)
                except fsmkv.Error:
                    pull.cancel()
                    raise
            case Load(request, is_awaited=True):
                self._report_load(request, is_ok=False)
            case Cancel(request) if pull := self._held.pop(request, None) or self._awaited.get(request):
                pull.cancel()
            case Decline(ticket):
                self.engine.decline(ticket.sources, ticket.key)

    def _give_up(self, offer: Offer) -> None:
        """D already has the ticket, and would otherwise wait out its timeout."""
        self._results.finished_sending.add(offer.request)
        with contextlib.suppress(fsmkv.Error):  # the engine has stopped, and D will hear of that
            self.engine.refuse(offer.key)

    def _extent(self, spans: list[Span]) -> dict[str, Any]:
        starts, ends = zip(*(part.range_of(spans) for part in self._parts), strict=True)
        return {"blocks": [part.pages_of(spans) for part in self._parts], "start": starts, "end": ends}

    def _report_load(self, request: str, is_ok: bool) -> None:
        self._results.finished_recving.add(request)
        if not is_ok:
            self._results.failed_recving.add(request)
