"""The calls that offer and pull a cache.

Tensors of one shape and type make one fsmkv cache, whatever they hold. Both sides have the whole of each.
"""

import hashlib
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch

from fsmkv import Cache, Engine, Error, Layout, Operation
from fsmkv.integrations.transformers.caches import make_room, new_cache, pack_caches
from fsmkv.integrations.transformers.kinds import state_on_modules
from fsmkv.integrations.transformers.ticket import Packer, Ticket, Unpacker, dtype_name

DEFAULT_MAX_BYTES = 32 << 30
MAX_TENSOR_SHAPES = 256
MAX_CACHE_BATCH = 65536

_NOT_A_SIZE = re.compile("token|^max_")  # which a server may set as it likes


class _Transfer:
    def __init__(self, operation: Operation, registered: ExitStack) -> None:
        self.operation = operation
        self._registered = registered

    def close(self) -> None:
        """Have the engine let go of the tensors, which are the engine's until this returns.

        An open operation is cancelled and collected first.
        """
        if not self.operation.outcome:
            self.operation.cancel()
            self.operation.wait()
        self._registered.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OfferedCache(_Transfer):
    """Made by `offer_cache`. Send `ticket`, which is JSON text, with the request.

    The tensors are the engine's until `operation` has ended. Close this then.
    """

    def __init__(self, operation: Operation, registered: ExitStack, ticket: str) -> None:
        super().__init__(operation, registered)
        self.ticket = ticket


class PulledCache(_Transfer):
    """Made by `pull_cache`. The tensors are the engine's until `operation` has ended.

    Then `rebuild` or close this.
    """

    def __init__(
        self, operation: Operation, registered: ExitStack, cache: Any, fill: Callable[[], None]
    ) -> None:
        super().__init__(operation, registered)
        self._cache = cache
        self._fill: Callable[[], None] | None = fill

    def rebuild(self) -> Any:
        """The cache, for the model. It raises unless the operation has succeeded.

        Its tensors were the engine's until now, and are the caller's from here on. If the model keeps
        state outside its cache, such as `rope_deltas`, this sets that too, as its own prefill would have.
        """
        if not (outcome := self.operation.outcome):
            raise Error(f"the pull of {self.operation.key!r} has not ended: wait for its outcome first")
        self.close()
        if not outcome.ok:
            raise Error(f"there is no cache to rebuild. {outcome.reason}")
        if self._fill:
            self._fill()
            self._fill = None
        return self._cache


def offer_cache(
    engine: Engine,
    key: str,
    model: Any,
    cache: Any,
    *,
    name: str | None = None,
    aux: bytes = b"",
    keep: bool = False,
    timeout: float | None = None,
) -> OfferedCache:
    """Offer a model's cache, without a copy of its keys and values. The options are those of `Engine.offer`.

    Both sides must have the same `name`, which by default is the one that the model was loaded by. The
    tensors are the engine's until the outcome, so leave a `StaticCache` alone. A `DynamicCache` may go on
    growing, as that makes new keys and values, and its recurrent and compressed states are copied here.
    """
    device = _device_of(model)
    _check_engine(engine)
    packer = Packer(device)
    described = pack_caches(model, cache, packer)
    outside = [packer.pack(place[1], getattr(*place), copy=True) for place in state_on_modules(model)]
    ticket = Ticket(engine.identity, key, secrets.token_hex(16), described, outside)
    with ExitStack() as registered:
        caches = _register(engine, _label(model, name, ticket), packer.tensors, registered)
        offer = engine.offer(
            key, caches, _all_blocks(caches), aux=aux, after=_event(device), keep=keep, timeout=timeout
        )
        return OfferedCache(offer, registered.pop_all(), ticket.text())


def pull_cache(
    engine: Engine,
    ticket: str,
    model: Any,
    *,
    into: Any = None,
    name: str | None = None,
    timeout: float | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> PulledCache:
    """Start pulling an offered cache straight into the tensors that `model` will use.

    `into` is an empty cache, dynamic or static whichever the source's is, and is the engine's until the
    outcome. The default is a new dynamic one. A ticket that needs over `max_bytes` of new tensors raises. The
    pull ends `NOT_FOUND` at once if the offer has ended, `PEER_LOST` if another engine has taken the source's
    address, and `INCOMPATIBLE` if the ticket is not the offer's own.
    """
    device, offered = _device_of(model), Ticket.read(ticket)
    _check_engine(engine)
    if type(max_bytes) is not int or max_bytes < 0:
        raise Error(f"max_bytes must be a whole number of bytes, not {max_bytes!r:.60}")
    cache = new_cache(model, offered.caches[0]) if into is None else into
    unpacker = Unpacker(device, max_bytes)
    rooms = make_room("the model's cache" if into is None else "into", cache, offered.caches, unpacker)
    places, outside = state_on_modules(model), [unpacker.unpack(value) for value in offered.modules]
    if len(places) != len(outside):
        raise Error(f"the ticket has {len(outside)} states outside its cache, and this model {len(places)}")

    # Tensors that were made in inference mode can be written only in it.
    @torch.inference_mode(torch.is_inference_mode_enabled())  # type: ignore[untyped-decorator]
    def fill() -> None:
        for room in rooms:
            room.fill()
        for (module, attribute), value in zip(places, outside, strict=True):
            setattr(module, attribute, value)

    with ExitStack() as registered:
        caches = _register(engine, _label(model, name, offered), unpacker.tensors, registered)
        blocks, after = _all_blocks(caches), _event(device)
        # A ticket is written after its offer is made, so an offer that is not there will never come.
        pull = engine.pull(
            offered.source, offered.key, caches, blocks, after=after, wait=False, timeout=timeout
        )
        return PulledCache(pull, registered.pop_all(), cache, fill)


def _register(engine: Engine, label: str, tensors: Sequence[Any], owner: ExitStack) -> list[Cache]:
    alike = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            view = _as_blocks(tensor)
            alike[view.shape, view.dtype].append(view)
    if not 0 < len(alike) <= MAX_TENSOR_SHAPES:
        raise Error(f"the cache's tensors have {len(alike):,} shapes, and must have 1 to {MAX_TENSOR_SHAPES}")
    caches = []
    for ((batch, _, heads, tokens, dim), dtype), views in alike.items():
        if batch > MAX_CACHE_BATCH:
            raise Error(f"the cache has a batch of {batch:,}, and the limit is {MAX_CACHE_BATCH:,}")
        layout = Layout(len(views), heads, dim, dtype_name(dtype), tokens, kv=1, model=label)
        caches.append(engine.register(layout, views))
        owner.callback(caches[-1].close)
    return caches


def _as_blocks(tensor: Any) -> Any:
    """With the axes `[block, kv, head, token, dim]`. For keys and values, a row of the batch is a block."""
    return tensor[(None,) * (4 - tensor.ndim)].flatten(0, -4).unsqueeze(1)


def _all_blocks(caches: Sequence[Cache]) -> list[range]:
    return [range(cache.blocks) for cache in caches]


def _label(model: Any, name: str | None, ticket: Ticket) -> str:
    """The engine compares the two sides' labels before it copies, which turns away any other ticket."""
    name = model.name_or_path if name is None else name
    return (
        f"{name}, {model.config.model_type}, {model.dtype}, sizes {_sizes(model)}, ticket {ticket.digest()}"
    )


def _sizes(model: Any) -> str:
    """A digest of the whole numbers that shape a model, since one that is made from a config has no name."""
    config = vars(model.config.get_text_config(decoder=True))
    sizes = {key: size for key, size in config.items() if type(size) is int and not _NOT_A_SIZE.search(key)}
    return hashlib.sha256(repr(sorted(sizes.items())).encode()).hexdigest()[:8]


def _check_engine(engine: Engine) -> None:
    if not isinstance(engine, Engine):
        raise Error(f"engine must be an Engine, not {type(engine).__name__}")


def _device_of(model: Any) -> Any:
    if not hasattr(model, "name_or_path"):
        raise Error(f"model must be a Transformers model, not {type(model).__name__}")
    if len(devices := set(map(str, getattr(model, "hf_device_map", {}).values()))) > 1:
        raise Error(f"the model must be on one device, and its device_map has {', '.join(sorted(devices))}")
    return model.device


def _event(device: Any) -> object:
    """The source's kernels may still be writing, and a receiver's may still be using recycled memory."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
