"""The half in each of vLLM's workers, which registers the cache with an engine and carries out orders on it.

Back ends arrange a block as they like, so only whole blocks move.
"""

import contextlib
import inspect
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorStats
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVQuantMode, MLAAttentionSpec

import fsmkv
from fsmkv.integrations.vllm.scheduler import Cancel, Decline, Hold, Load, Offer, Order, Span, secret_of

logger = init_logger("vllm.fsmkv")

_ROUTINE = (fsmkv.Status.OK, fsmkv.Status.CANCELLED, fsmkv.Status.DECLINED)
_WILDCARDS = ("0.0.0.0:", "[::]:")

# A pipeline stage cannot count the others' layers, or a drafter's, and peers need only agree on the number.
_LAYER_NUMBERS = 1024
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_MANAGERS = (
    managers.FullAttentionManager,
    managers.SlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
)
_PLAIN_HEADS = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


class Stats(KVConnectorStats):
    """Outcomes, on their way to vLLM's log and its `/metrics`.

    Each is a row of kind, status, bytes and seconds. Time in a queue is left out.
    """

    @property
    def rows(self) -> list[Any]:
        rows: list[Any] = self.data.setdefault("outcomes", [])
        return rows

    def record(self, outcome: fsmkv.Outcome) -> None:
        self.rows.append(
            [outcome.kind, str(outcome.status), outcome.nbytes, outcome.copying + outcome.confirming]
        )

    def reset(self) -> None:
        self.rows.clear()

    def is_empty(self) -> bool:
        return not self.rows

    def aggregate(self, other: "Stats") -> Self:
        self.rows.extend(other.rows)
        return self

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = dict(Counter(f"{kind} {status}" for kind, status, *_ in self.rows))
        summary["MiB"] = round(sum(nbytes for _, _, nbytes, _ in self.rows) / 2**20, 1)
        if loads := [seconds for kind, status, _, seconds in self.rows if (kind, status) == ("pull", "OK")]:
            summary["median load (ms)"] = round(1000 * statistics.median(loads), 2)
        return summary


class _Part(NamedTuple):
    """The layers of one cache group that are alike. A kernel may split each block into several `pages`."""

    cache: fsmkv.Cache
    group: int
    pages: int

    def pages_of(self, spans: list[Span]) -> list[int]:
        return [block * self.pages + page for block in spans[self.group].blocks for page in range(self.pages)]

    def range_of(self, spans: list[Span]) -> tuple[int, int]:
        (skipped, blocks), tokens = spans[self.group], self.pages * self.cache.layout.block_tokens
        return skipped * tokens, (skipped + len(blocks)) * tokens


class Worker:
    """vLLM itself waits for every rank's report, so the ranks need no `Transceiver`."""

    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, Any]) -> None:
        tp_rank, pp_rank = get_tp_group().rank_in_group, get_pp_group().rank_in_group
        rank = pp_rank * config.parallel_config.tensor_parallel_size + tp_rank
        self.engine = fsmkv.Engine(**engine_options(config, rank))
        self._parts = _register(
            self.engine, config, cache_config, tensors, _model_name(config), tp_rank, pp_rank
        )
        self._caches = [part.cache for part in self._parts]
        self._device = next(iter(tensors.values())).device
        self.stats = Stats()
        # A request's operation, by vLLM's id for it: first held, and then awaited by vLLM.
        self._held: dict[str, fsmkv.Operation] = {}
        self._awaited: dict[str, fsmkv.Operation] = {}
        self._results = KVConnectorTransferResults()
        logger.info("fsmkv is listening at %s, as %s", self.engine.address, self.engine.identity)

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
                # It must wait for the offer, which P's workers make a step after the ticket has left.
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


def engine_options(config: VllmConfig, rank: int) -> dict[str, Any]:
    """Each rank of a server, data-parallel ones too, takes the next port and has a trace of its own."""
    options = dict(config.kv_transfer_config.kv_connector_extra_config)
    known = [*inspect.signature(fsmkv.Engine).parameters, "model"]
    if unknown := [name for name in options if name not in known]:
        raise fsmkv.Error(f"kv_connector_extra_config has {unknown[0]!r}, but fsmkv takes {', '.join(known)}")
    options.pop("model", None)
    options["secret"] = secret_of(config)
    if str(options.get("listen")).startswith(_WILDCARDS) and not options.get("advertise"):
        host = get_ip()
        options["advertise"] = f"[{host}]" if ":" in host else host
    rank += config.parallel_config.data_parallel_index * config.parallel_config.world_size
    for name in ("listen", "advertise"):
        host, colon, port = str(options.get(name)).rpartition(":")
        if colon and port.isdecimal() and int(port):
            options[name] = f"{host}:{int(port) + rank}"
    if isinstance(options.get("record"), str):
        path = Path(options["record"])
        options["record"] = path.with_stem(f"{path.stem}-{rank}")
    return options


def _model_name(config: VllmConfig) -> str:
    model = config.model_config
    default = f"{model.model}, revision {model.revision}, quantisation {model.quantization}"
    return str(config.kv_transfer_config.get_from_extra_config("model", default))


def require_understood(config: VllmConfig, caches: KVCacheConfig) -> None:
    for unknown in _unknowns(config, caches):
        raise fsmkv.Error(f"fsmkv's connector does not support {unknown}")


def _unknowns(config: VllmConfig, caches: KVCacheConfig) -> Iterator[str]:
    for option in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, option) > 1:
            yield f"{option} above 1"
    if not caches.transfer_groups:
        yield "a model without a KV cache"
    for group in caches.transfer_groups:
        if not group.kv_cache_specs:
            yield f"a pipeline stage that has no layer of one cache group ({group.manager_cls.__name__})"
        for name, spec in group.kv_cache_specs.items():
            if type(spec) not in (AttentionSpec, MLAAttentionSpec):
                yield f"{type(spec).__name__}, the cache of {name}"
            elif group.manager_cls not in _MANAGERS:
                yield f"{group.manager_cls.__name__}, which manages the cache of {name}"
            elif spec.tokens_per_state != 1 or not group.prefix_cacheable:
                yield f"the compressed or replayed cache of {name}"
            elif not _LAYER_NUMBER.search(name):
                yield f"a layer without a number, such as {name}"


def _register(
    engine: fsmkv.Engine,
    config: VllmConfig,
    caches: KVCacheConfig,
    tensors: dict[str, Any],
    model: str,
    tp_rank: int,
    pp_rank: int,
) -> list[_Part]:
    """Each of `tensors` has the axes `[page, head, token, content]`, and is used where it lies."""
    parallel, alike = config.parallel_config, defaultdict(list)
    for number, group in enumerate(caches.transfer_groups):
        for name, spec in group.kv_cache_specs.items():
            format_ = _format(config, name, spec, tensors[name])
            alike[number, format_, _heads(config, caches, spec)].append(name)
    parts = []
    for (number, format_, heads), names in sorted(alike.items()):
        first = tensors[names[0]]
        layout = fsmkv.Layout(
            _LAYER_NUMBERS,
            heads,
            first.shape[3],
            str(first.dtype).removeprefix("torch."),
            first.shape[2],
            kv=1,
            tp=parallel.tensor_parallel_size,
            tp_rank=tp_rank,
            pp=parallel.pipeline_parallel_size,
            pp_rank=pp_rank,
            own_layers=[int(_LAYER_NUMBER.findall(name)[0]) for name in names],
            model=f"{model}; {format_}",
        )
        cache = engine.register(layout, [tensors[name].unsqueeze(1) for name in names])
        parts.append(_Part(cache, number, first.shape[0] // caches.num_blocks))
    return parts


def _format(config: VllmConfig, name: str, spec: AttentionSpec, tensor: Any) -> str:
    """What gives a block's bytes their meaning. P and D must agree on it."""
    if tensor.ndim != 4 or tensor.shape[1] != spec.num_heads or spec.block_size % tensor.shape[2]:
        raise fsmkv.Error(f"fsmkv's connector does not support the shape {tuple(tensor.shape)} of {name}")
    backend = config.compilation_config.static_forward_context[name].get_attn_backend().get_name()
    facts = [
        _LAYER_NUMBER.sub("*", name, count=1),
        backend,
        f"blocks of {spec.block_size} tokens in pages of {tensor.shape[2]}",
        f"{tensor.shape[3]} x {tensor.dtype} as {config.cache_config.cache_dtype}",
    ]
    if _is_packed(spec):
        facts.append(f"packed as {config.cache_config.kv_cache_layout} for tp={_tp(config)}")
    return ", ".join(facts)


def _heads(config: VllmConfig, caches: KVCacheConfig, spec: AttentionSpec) -> int:
    """Of the whole model. Ranks count as replicas only where that is certain."""
    if _is_latent(spec):
        return 1
    model = config.model_config
    has_one_kind = len(caches.kv_cache_groups) == 1 and not (
        model.get_sliding_window() or config.speculative_config
    )
    if spec.num_heads == 1 and has_one_kind and not _is_packed(spec):
        return int(min(_tp(config), model.get_total_num_kv_heads()))
    return int(spec.num_heads * _tp(config))


def _is_latent(spec: AttentionSpec) -> bool:
    return bool(spec.num_heads == 1 and spec.max_tp_shards == 1)


def _is_packed(spec: AttentionSpec) -> bool:
    """Such a page's second axis need not be heads, so it cannot be cut for another `tp`."""
    return not _is_latent(spec) and (
        spec.num_head_slots is not None or spec.kv_quant_mode not in _PLAIN_HEADS
    )


def _tp(config: VllmConfig) -> int:
    return int(config.parallel_config.tensor_parallel_size)
