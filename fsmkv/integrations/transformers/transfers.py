"""The two calls. Tensors of one shape make one fsmkv cache, in which each row of the batch is a block."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import msgspec
import torch
from transformers.cache_utils import DynamicCache

from fsmkv import Cache, Engine, Error, Layout, Operation
from fsmkv.integrations.transformers import layers
from fsmkv.integrations.transformers import ticket as tickets
from fsmkv.integrations.transformers.layers import Held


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
        self, operation: Operation, registered: ExitStack, cache: Any, room: Sequence[Held | None]
    ) -> None:
        super().__init__(operation, registered)
        self._cache, self._room = cache, room

    def rebuild(self) -> Any:
        """The cache, for the model. It copies nothing, and raises unless the operation has succeeded.

        Its tensors were the engine's until now, and are the caller's from here on.
        """
        if not (outcome := self.operation.outcome):
            raise Error(f"the pull of {self.operation.key!r} has not ended: wait for its outcome first")
        self.close()
        if not outcome.ok:
            raise Error(f"there is no cache to rebuild. {outcome.reason}")
        room, self._room = self._room, ()
        for index, held in enumerate(room):
            if held:
                layers.fill(self._cache.layers[index], held)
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
    """Offer a model's cache, without a copy. The options are those of `Engine.offer`.

    Both sides must have the same `name`, which by default is the one that the model was loaded by. The
    tensors are the engine's until the outcome, so leave a `StaticCache` alone. A `DynamicCache` may go on
    growing, as that makes new tensors.
    """
    device = _device_of(model)
    held = [layers.held_by(layer) for layer in layers.layers_of("cache", cache)]
    with ExitStack() as registered:
        caches = _register(engine, _identity(model, name), held, registered)
        offer = engine.offer(
            key, caches, _all_blocks(caches), aux=aux, after=_event(device), keep=keep, timeout=timeout
        )
        ticket = tickets.Ticket(engine.address, key, [layer and layer.contents for layer in held])
        return OfferedCache(offer, registered.pop_all(), tickets.write(ticket))


def pull_cache(
    engine: Engine,
    ticket: str,
    model: Any,
    *,
    into: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> PulledCache:
    """Start pulling an offered cache straight into the tensors that `model` will use.

    `into` is an empty cache of either kind, whichever the source's is, and is the engine's until the outcome.
    The default is a new `DynamicCache`.
    """
    device, offered = _device_of(model), tickets.read(ticket)
    cache = DynamicCache(config=model.config) if into is None else into
    own = layers.layers_of("the model's cache" if into is None else "into", cache)
    if len(own) != len(offered.layers):
        hint = "" if own else ": make it with config=model.config"
        raise Error(f"the ticket has {len(offered.layers)} layers, and the cache here has {len(own)}{hint}")
    if any(map(layers.tokens_seen, own)):
        raise Error("into must be empty: reset() it first")
    room = [
        layers.make_room(index, own[index], contents, device) if contents else None
        for index, contents in enumerate(offered.layers)
    ]
    with ExitStack() as registered:
        caches = _register(engine, _identity(model, name), room, registered)
        pull = engine.pull(
            offered.source, offered.key, caches, _all_blocks(caches), after=_event(device), timeout=timeout
        )
        return PulledCache(pull, registered.pop_all(), cache, room)


def _register(engine: Engine, model: str, held: Sequence[Held | None], owner: ExitStack) -> list[Cache]:
    if not isinstance(engine, Engine):
        raise Error(f"engine must be an Engine, not {type(engine).__name__}")
    alike = defaultdict(list)
    for layer in filter(None, held):
        for tensor in layer.keys, layer.values:
            alike[tensor.shape[1:], tensor.dtype].append(tensor.unsqueeze(1))
    if not alike:
        raise Error("the cache is empty: run the model with use_cache=True, and offer its output's cache")
    # Peers may differ in the size of a block, so only this stops a stale ticket from cutting rows wrongly.
    shapes = hashlib.sha256(msgspec.json.encode([layer and layer.contents for layer in held]))
    model += f", shapes {shapes.hexdigest()[:16]}"
    caches = []
    for ((heads, tokens, dim), dtype), views in alike.items():
        layout = Layout(len(views), heads, dim, str(dtype).removeprefix("torch."), tokens, kv=1, model=model)
        caches.append(engine.register(layout, views))
        owner.callback(caches[-1].close)
    return caches


def _all_blocks(caches: Sequence[Cache]) -> list[range]:
    return [range(cache.blocks) for cache in caches]


def _identity(model: Any, name: str | None) -> str:
    return f"{model.name_or_path if name is None else name}, {model.config.model_type}, {model.dtype}"


def _device_of(model: Any) -> Any:
    if not hasattr(model, "name_or_path"):
        raise Error(f"model must be a Transformers model, not {type(model).__name__}")
    if len(devices := set(map(str, getattr(model, "hf_device_map", {}).values()))) > 1:
        raise Error(f"the model must be on one device, and its device_map has {', '.join(sorted(devices))}")
    return model.device


def _event(device: Any) -> object:
    """The source's kernels may still be writing, and a receiver's may still be using recycled memory."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
