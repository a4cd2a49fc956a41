"""The half in each of vLLM's workers, which has an engine and carries out the scheduler's orders on it."""

import contextlib
from collections import deque
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pcp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip
from vllm.v1.kv_cache_interface import KVCacheConfig

import fsmkv
from fsmkv.integrations.servers import options_for_rank
from fsmkv.integrations.vllm import orders
from fsmkv.integrations.vllm.caches import Part, Ranks, Registrar
from fsmkv.integrations.vllm.metrics import Stats
from fsmkv.integrations.vllm.orders import Findings, Order, Orders, Span
from fsmkv.integrations.vllm.transfers import Receiver, Sender

logger = init_logger("vllm.fsmkv")

MAX_REMEMBERED_STEPS = 64

_ROUTINE = (fsmkv.Status.OK, fsmkv.Status.CANCELLED, fsmkv.Status.DECLINED)


def engine_options(config: VllmConfig, rank: int) -> dict[str, Any]:
    """Ranks count on through the data-parallel replicas, which may share a host."""
    rank += config.parallel_config.data_parallel_index * config.parallel_config.world_size
    return options_for_rank(config.kv_transfer_config.kv_connector_extra_config, rank, get_ip)


class Worker:
    """vLLM itself waits for every rank's report, so the ranks need no `Transceiver`."""

    def __init__(
        self, config: VllmConfig, caches: KVCacheConfig, tensors: dict[str, Any], has_unordered_loads: bool
    ) -> None:
        parallel = config.parallel_config
        tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        dcp, pcp = parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size
        ranks = Ranks(tp, get_tp_group().rank_in_group, pp, get_pp_group().rank_in_group)
        pcp_rank = get_pcp_group().rank_in_group if pcp > 1 else 0
        self._registrar = Registrar(config, caches, ranks, ranks.dealing_tokens(dcp, pcp, pcp_rank))
        self._tensors, self._device = tensors, next(iter(tensors.values())).device
        self._has_unordered_loads, self._must_zero = has_unordered_loads, caches.needs_kv_cache_zeroing
        self._step: int | None = None
        self._extensions: list[orders.Extend] = []
        self._step_events: deque[tuple[int, object]] = deque(maxlen=MAX_REMEMBERED_STEPS)
        self._parts: dict[str, Part] = {}

        self.stats = Stats()
        self.engine = fsmkv.Engine(
            **engine_options(config, (ranks.pp_rank * pcp + pcp_rank) * tp + ranks.tp_rank)
        )
        # Without DCP, the other prefill ranks hold copies of the first one's cache, and are in no ticket.
        self._sender = Sender(self.engine, self._parts, is_idle=pcp_rank > 0 and dcp == 1)
        self._receiver = Receiver(self.engine, self._parts)
        try:
            self.register()
        except BaseException:
            self.engine.close()
            raise
        logger.info("fsmkv is listening at %s, as %s", self.engine.address, self.engine.identity)

    def register(self) -> None:
        if not self._parts:
            self._parts.update(self._registrar.register(self.engine, self._tensors))

    def unregister(self) -> None:
        """vLLM has waited for the transfers that it knows of, which leaves those that only hold a lease."""
        self._sender.cancel_all()
        self._receiver.give_up_all()
        for operation in self._sender.operations + self._receiver.operations:
            operation.wait()
        self._settle()
        while self._parts:
            self._parts.popitem()[1].cache.close()

    def before_step(self, given: Orders) -> None:
        self._step = given.step
        for order in given.listed:
            if isinstance(order, orders.Extend):
                self._extensions.append(order)
            else:
                self._obey(order)

    def after_step(self) -> None:
        """The forward pass and the drafter's have been queued, and nothing of the next step has."""
        if self._step is not None:
            self._step_events.append((self._step, self._event()))
        for order in self._extensions:
            self._obey(order)
        self._step, self._extensions = None, []

    def results(self) -> KVConnectorTransferResults:
        self._receiver.look_up()
        while self.engine.poll():  # one outcome may bring on others
            self._settle()
        results, self._receiver.results = self._receiver.results, KVConnectorTransferResults()
        results.finished_sending, self._sender.finished = self._sender.finished, set()
        return results

    def findings(self) -> Findings | None:
        found, self._receiver.findings = self._receiver.findings, []
        return Findings(found) if found else None

    def _obey(self, order: Order) -> None:
        sender, receiver = self._sender, self._receiver
        match order:
            case orders.Offer():
                sender.offer(order, self._event_after(order.step))
            case orders.Open():
                sender.open(order)
            case orders.Extend():
                sender.extend(order, self._event_after(order.step))
            case orders.Finish():
                sender.finish(order, self._event_after(order.step))
            case orders.Retract(key):
                sender.retract(key)
            case orders.Refuse(key):
                sender.refuse(key)
            case orders.Hold():
                receiver.hold(order)
            case orders.Load(spans=spans, is_awaited=is_awaited):
                receiver.load(order, self._prepare(spans) if is_awaited else None)
            case orders.Cancel(request):
                receiver.cancel(request)
            case orders.Decline(sources, key):
                receiver.decline(sources, key)

    def _settle(self) -> None:
        for outcome in self._sender.settle() + self._receiver.settle():
            self.stats.record(outcome)
            if outcome.status not in _ROUTINE:
                logger.warning("fsmkv: %s: %s", outcome.status, outcome.reason)

    def _event(self) -> object:
        return torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None

    def _event_after(self, step: int) -> object:
        """That step's own event, or for one that is long past the oldest that is remembered."""
        for number, event in self._step_events:
            if number >= step:
                return event
        return self._event()

    def _prepare(self, spans: list[Span]) -> object:
        """The event that a load waits for, if any. vLLM gives a consumer only blocks that no step writes.

        It does not zero them, so what another kind of cache left in the rest of a page could read as NaN.
        """
        pages = [each for part in self._parts.values() if self._must_zero for each in part.unfilled(spans)]
        if self._has_unordered_loads and not pages:
            return None
        is_aside = self._has_unordered_loads and self._device.type == "cuda"
        stream = torch.cuda.stream(torch.cuda.Stream(self._device)) if is_aside else contextlib.nullcontext()
        with torch.inference_mode(), stream:
            for page in pages:
                page.zero_()
            return self._event()
