"""SGLang's pools of memory as layouts and views.

`KVArgs` gives a backend only addresses and sizes, so heads and layers come from the model's configuration.
"""

import ctypes
import enum
import importlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from sglang.srt.arg_groups.overrides import model_config_of
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, ModelConfig
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context, get_device, get_parallel, get_serving, get_spec
from sglang.srt.utils.device import is_hip

import fsmkv
from fsmkv.integrations.servers import LAYER_NUMBERS, SHARING_TRANSPORTS
from fsmkv.integrations.sglang.server import Rank

_DRAFT = "draft "


class Paging(enum.Enum):
    """Which of a request's indices address a pool."""

    PROMPT = enum.auto()  # the prompt's pages, chunk by chunk
    TAIL = enum.auto()  # pages that end with the prompt, given with the last chunk
    SLOT = enum.auto()  # one slot, given with the last chunk


@attrs.frozen
class Pool:
    """What becomes one named cache. `state` is its place among SGLang's state indices."""

    name: str
    layout: fsmkv.Layout
    views: list[Any]
    paging: Paging
    state: int = -1

    @property
    def is_a_drafters(self) -> bool:
        return self.name.startswith(_DRAFT)


class Buffer(NamedTuple):
    address: int
    size: int
    item_size: int

    def items(self, gpu: int | None = None) -> Any:
        """Its bytes, with a row for each page or slot."""
        shape = self.size // self.item_size, self.item_size
        if gpu is None:
            return np.ndarray(
                shape, np.uint8, memoryview((ctypes.c_char * self.size).from_address(self.address))
            )
        try:
            cupy = importlib.import_module("cupy")
        except ImportError:
            raise fsmkv.Error("a cache on a GPU needs CuPy: install fsmkv's extra cuda12 or cuda13") from None
        memory = cupy.cuda.UnownedMemory(self.address, self.size, None, gpu)
        return cupy.ndarray(shape, np.uint8, cupy.cuda.MemoryPointer(memory, 0))


class _StateTensor(NamedTuple):
    layer: int
    number: int  # among that layer's
    view: Any  # with the axes [slot, channel, outer, inner]
    sections: list[int]  # the whole model's channels, in runs that shard separately
    reshards: bool  # or else only a peer with the same `tp` can be trusted with it


def buffers(addresses: Sequence[int], sizes: Sequence[int], item_sizes: Sequence[int]) -> list[Buffer]:
    return [Buffer(*each) for each in zip(addresses, sizes, item_sizes, strict=True)]


def describe(args: Any, server_args: Any, rank: Rank, options: dict[str, Any], *, is_mla: bool) -> list[Pool]:
    """All that a request needs from this rank. What cannot be moved is refused, by name."""
    if unsupported := next(_unsupported(args, rank, options), None):
        raise _refusal(unsupported)
    return list(_Describer(args, server_args, rank, options.get("model"), is_mla).pools())


def _refusal(what: str) -> fsmkv.Error:
    return fsmkv.Error(f"fsmkv's transfer backend cannot serve {what}")


def _unsupported(args: Any, rank: Rank, options: dict[str, Any]) -> Iterator[str]:
    setting, kinds = get_context().config_leaf, [_name_of(kind) for kind in args.state_types]
    if unknown := [kind for kind in kinds if kind not in ("swa", "dsa", "mamba")]:
        yield f"a cache of the kind {unknown[0]!r}"
    if getattr(args, "mla_compression_ratios", None) or args.kv_layout:
        yield "DeepSeek V4's compressed cache"
    if "fp4" in args.kv_cache_dtype_str:  # With MLA, SGLang does not list its scales.
        yield f"a cache of the type {args.kv_cache_dtype_str!r}"
    if (order := getattr(args, "swa_kv_cache_layout", None)) not in (None, "nhd"):
        yield f"a window in the memory order {order!r}"
    if repeated := [kind for kind, count in Counter(kinds).items() if count > 1]:
        yield f"several caches of the kind {repeated[0]!r}"
    if rank.dcp > 1 and (paged := [kind for kind in kinds if kind != "mamba"]):
        yield f"a cache of the kind {paged[0]!r} with decode context parallelism"
    if rank.dcp > 1 and args.num_draft_entries and setting("disaggregation_mode") == "prefill":
        yield "a drafter's cache with decode context parallelism on prefill"
    if get_parallel().attn_cp_size > 1:
        yield "attention context parallelism"
    if setting("enable_hisparse"):
        yield "HiSparse"
    if get_device().device not in ("cpu", "cuda"):
        yield f"the device {get_device().device!r}"
    if (
        get_device().device == "cuda" and is_hip()
    ):  # where a page may be in another order, unknown to `KVArgs`
        yield "a ROCm device"
    if setting("disaggregation_enable_kv_checksum"):
        # Its digests are of whole pages and differ by rank, while exact tokens and one rank's row arrive.
        yield "--disaggregation-enable-kv-checksum; fsmkv has checksums of its own"
    if setting("enable_memory_saver") and options.get("transport", "auto") in SHARING_TRANSPORTS:
        yield f"--enable-memory-saver on the transports {', '.join(SHARING_TRANSPORTS)}, which share memory"
    if envs.SGLANG_MOONCAKE_CUSTOM_MEM_POOL.get():
        yield "the memory of SGLANG_MOONCAKE_CUSTOM_MEM_POOL"


def _name_of(kind: Any) -> str:
    return str(getattr(kind, "value", kind))


def _is_latent(config: Any) -> bool:
    return bool(config.attention_arch == AttentionArch.MLA)


class _Describer:
    def __init__(self, args: Any, server_args: Any, rank: Rank, model: str | None, is_mla: bool) -> None:
        self._args, self._server_args, self._rank = args, server_args, rank
        self._config = config = model_config_of(server_args)
        self._is_latent = is_mla or getattr(args, "is_hybrid_mla_backend", False) or _is_latent(config)
        self._gpu = args.gpu_id if get_device().device == "cuda" else None
        facts = get_serving().served_model_name, config.revision, config.quantization
        # The views are of bytes, so only this text tells two types of one size apart.
        dtype = config.dtype if args.kv_cache_dtype_str == "auto" else args.kv_cache_dtype_str
        name = model or " ".join(str(fact) for fact in facts if fact)
        self._model = f"{name}, dtype {str(dtype).removeprefix('torch.')}"
        listed = buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        count = len(listed) - args.num_draft_entries
        self._own, self._drafters = listed[:count], listed[count:]

    def pools(self) -> Iterator[Pool]:
        args = self._args
        yield from self._attention()
        if self._drafters:
            yield from self._drafter()
        describers = {"swa": self._window, "dsa": self._indexer, "mamba": self._recurrent}
        for state, kind in enumerate(args.state_types):
            listed = buffers(
                args.state_data_ptrs[state], args.state_data_lens[state], args.state_item_lens[state]
            )
            yield from describers[_name_of(kind)](state, listed)

    # Keys and values.

    def _attention(self) -> Iterator[Pool]:
        heads = 1 if self._is_latent else self._total_heads()
        for name, listed in _halves(self._own, self._is_latent).items():
            layers = self._attention_layers(len(listed))
            yield from self._paged(name, listed, layers, heads, self._args.page_size, **self._dealing())

    def _drafter(self) -> Iterator[Pool]:
        spec = get_spec()
        config = ModelConfig.from_server_args(
            self._server_args,
            model_path=spec.speculative_draft_model_path,
            model_revision=spec.speculative_draft_model_revision,
            is_draft_model=True,
        )
        heads = 1 if _is_latent(config) else config.get_total_num_kv_heads()
        page, dealing = self._args.page_size, self._dealing()
        if not self._args.draft_rows_dcp_collapsed:  # Each rank has all of the tokens, in wider pages.
            page, dealing = page * self._rank.dcp, {}
        for name, listed in _halves(self._drafters, _is_latent(config)).items():
            yield from self._paged(_DRAFT + name, listed, range(len(listed)), heads, page, **dealing)

    def _window(self, state: int, listed: list[Buffer]) -> Iterator[Pool]:
        config, page = self._config, self._args.page_size
        is_latent = self._is_latent and not getattr(self._args, "swa_kv_cache_layout", None)
        heads = 1 if is_latent else config.get_swa_num_kv_heads(1)
        for name, half in _halves(listed, is_latent).items():
            layers = self._stage_layers(len(half), "prefill_swa_start_layer", config.swa_attention_layer_ids)
            for pool in self._paged(f"window {name}", half, layers, heads, page, model=self._paged_model()):
                yield attrs.evolve(pool, paging=Paging.TAIL, state=state)

    def _indexer(self, state: int, listed: list[Buffer]) -> Iterator[Pool]:
        """A page holds all of its keys and then their scales, so it moves whole. A drafter's come last."""
        own, drafters = listed[: len(self._own)], listed[len(self._own) :]
        if len(own) != len(self._own) or len(drafters) not in (0, len(self._drafters)):
            raise fsmkv.Error(f"the indexer has {len(listed)} buffers, and fsmkv expects one for each layer")
        for name, part, layers in (
            ("indexer", own, self._attention_layers(len(own))),
            (_DRAFT + "indexer", drafters, range(len(drafters))),
        ):
            for pool in self._paged(name, part, layers, heads=1, page=1, model=self._paged_model()):
                yield attrs.evolve(pool, paging=Paging.TAIL, state=state)

    def _paged(
        self, name: str, listed: list[Buffer], layers: Sequence[int], heads: int, page: int, **changes: Any
    ) -> Iterator[Pool]:
        """Buffers with the axes `[page, token, head, dim]`. A layer that needs none has an empty one."""
        held = {layer: buffer for layer, buffer in zip(layers, listed, strict=True) if buffer.size}
        if not held:
            return
        placement = self._placement(list(held)) | changes
        own_heads = max(1, heads // placement["tp"])
        page_bytes, *others = {buffer.item_size for buffer in held.values()}
        if others or page_bytes % (page * own_heads):
            raise fsmkv.Error(
                f"the pages of {name} have {sorted([page_bytes, *others])} bytes, "
                f"and fsmkv expects one size, which holds {page} tokens of {own_heads} heads"
            )
        head_bytes = page_bytes // (page * own_heads)
        layout = fsmkv.Layout(LAYER_NUMBERS, heads, head_bytes, "uint8", page, kv=1, **placement)
        shape = -1, 1, page, own_heads, head_bytes
        views = [buffer.items(self._gpu).reshape(shape).swapaxes(2, 3) for buffer in held.values()]
        yield Pool(name, layout, views, Paging.PROMPT)

    def _total_heads(self) -> int:
        return int(getattr(self._args, "total_kv_head_num", 0) or self._config.get_total_num_kv_heads())

    def _dealing(self) -> dict[str, int]:
        tp, tp_rank, dcp = self._rank.tp, self._rank.tp_rank, self._rank.dcp
        return {"tp": tp // dcp, "tp_rank": tp_rank // dcp, "cp": dcp, "cp_rank": tp_rank % dcp}

    def _paged_model(self) -> str:
        return f"{self._model}, page size {self._args.page_size}"

    # Recurrent state.

    def _recurrent(self, state: int, listed: list[Buffer]) -> Iterator[Pool]:
        """Each section of a tensor is a cache, together with its like in the other layers."""
        found: dict[tuple[str, int, str], dict[int, Any]] = defaultdict(dict)
        for tensor in self._state_tensors(state, listed):
            model, at = self._model if tensor.reshards else f"{self._model}, tp {self._rank.tp}", 0
            for number, channels in enumerate(tensor.sections):
                section = tensor.view[:, at : at + max(1, channels // self._rank.tp)]
                _, own, outer, inner = section.shape
                name = f"state {tensor.number}.{number} of {channels} x {outer} x {inner} bytes"
                found[name, channels, model][tensor.layer] = section
                at += own
        for (name, channels, model), views in found.items():
            shape = next(iter(views.values())).shape[2:]
            placement: dict[str, Any] = self._placement(list(views)) | {"model": model}
            layout = fsmkv.Layout.state(LAYER_NUMBERS, channels, shape, "uint8", **placement)
            yield Pool(name, layout, list(views.values()), Paging.SLOT, state)

    def _state_tensors(self, state: int, listed: list[Buffer]) -> Iterator[_StateTensor]:
        args, tp = self._args, self._rank.tp
        if listed and not args.state_layer_ids[state] and self._rank.pp > 1:
            raise _refusal("a pipeline whose recurrent state has no layer numbers")
        if listed and not args.state_dim_per_tensor[state] and tp > 1:
            raise _refusal("recurrent state that does not say how it shards")
        layers = args.state_layer_ids[state] or range(len(listed))
        widths = args.state_dim_per_tensor[state] or [0] * len(listed)  # With 0, every rank has a copy.
        outers = args.state_slice_outer_counts[state] or [1] * len(listed)
        declared = args.state_conv_shard_groups[state] or [None] * len(listed)
        implied = [] if any(declared) else self._mamba_sections()
        seen: Counter[int] = Counter()
        for buffer, layer, width, outer, sections in zip(
            listed, layers, widths, outers, declared, strict=True
        ):
            whole = [width * tp or 1]
            if implied and not seen[layer] and sum(implied) == width * tp:
                sections = implied
            reshards = implied is not None and sum(sections or whole) == sum(whole)
            view = buffer.items(self._gpu).reshape(buffer.size // buffer.item_size, outer, width or 1, -1)
            sections = sections if sections and reshards else whole
            yield _StateTensor(layer, seen[layer], view.swapaxes(1, 2), sections, reshards)
            seen[layer] += 1

    def _mamba_sections(self) -> list[int] | None:
        """The widths of x, B and C in Mamba2's conv state. Each shards by itself, unknown to `KVArgs`.

        Empty if the state has no such sections, and None if there is no telling.
        """
        if not (config := mambaish_config(self._config)):
            return []
        shape = config.mamba2_cache_params.shape
        if len(shape.conv) > 1 or not hasattr(shape, "conv_dim"):
            return None
        rest = (shape.conv_dim - shape.intermediate_size) // 2
        return [shape.intermediate_size, rest, rest] if rest > 0 else []

    # Layers.

    def _attention_layers(self, count: int) -> Sequence[int]:
        numbered: list[int] = self._args.kv_layer_ids[:count]
        return numbered or self._stage_layers(
            count, "prefill_start_layer", self._config.full_attention_layer_ids
        )

    def _stage_layers(self, count: int, field: str, of_the_kind: Sequence[int] | None) -> range:
        """This stage's places among the model's layers of one kind. Only prefill is told the first."""
        if self._rank.pp == 1 or not count:
            return range(count)
        if (first := getattr(self._args, field, None)) is None:
            total = self._config.num_hidden_layers
            start, end = get_pp_indices(total, self._rank.pp_rank, self._rank.pp)
            layers = range(total) if of_the_kind is None else of_the_kind
            first = sum(layer < start for layer in layers)
            if count != (expected := sum(start <= layer < end for layer in layers)):
                raise fsmkv.Error(f"this stage has {count} layers of a cache, and fsmkv expects {expected}")
        return range(first, first + count)

    def _placement(self, layers: list[int]) -> dict[str, Any]:
        rank = self._rank
        ranks = {"tp": rank.tp, "tp_rank": rank.tp_rank, "pp": rank.pp, "pp_rank": rank.pp_rank}
        return ranks | {"own_layers": layers, "model": self._model}


def _halves(listed: list[Buffer], is_latent: bool) -> dict[str, list[Buffer]]:
    """SGLang lists every layer's keys, and then their values, whose size may be another."""
    half = len(listed) // 2
    return {"latent": listed} if is_latent else {"keys": listed[:half], "values": listed[half:]}
