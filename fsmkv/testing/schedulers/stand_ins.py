"""The side that is not under test. It keeps every rule, and each request gets caches of its own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fsmkv.entities.outcome import Outcome
from fsmkv.layout.layout import Layout
from fsmkv.runtime.cache import Cache
from fsmkv.runtime.engine import Engine
from fsmkv.runtime.operation import Operation
from fsmkv.testing.schedulers.adapter import Request
from fsmkv.workload.contents import blocks_for

Layouts = Layout | Mapping[str, Layout]


class _StandIn:
    def __init__(self, engine: Engine, layouts: Layouts, *, pushes: bool) -> None:
        self._engine, self._pushes = engine, pushes
        self._layouts = {"": layouts} if isinstance(layouts, Layout) else layouts
        self._open: dict[str, tuple[Request, dict[str, Cache], Operation]] = {}

    def abort(self, request: Request) -> None:
        if request.key in self._open:
            self._open[request.key][-1].cancel()

    def step(self) -> None:
        for outcome in self._engine.poll():
            request, caches, _ = self._open.pop(outcome.key)
            self._on_outcome(request, caches, outcome)
            for cache in caches.values():
                cache.close()

    def free_blocks(self) -> tuple[()]:
        return ()

    def _on_outcome(self, request: Request, caches: dict[str, Cache], outcome: Outcome) -> None:
        pass

    def _allocate(self, request: Request) -> dict[str, Cache]:
        return {
            name: self._engine.allocate(layout, blocks_for(len(request.tokens), layout))
            for name, layout in self._layouts.items()
        }


class Prefill(_StandIn):
    def add(self, request: Request) -> None:
        caches = self._allocate(request)
        for cache in caches.values():
            request.compute(cache, range(cache.blocks))
        send = partial(self._engine.push, request.decode) if self._pushes else self._engine.offer
        offer = send(request.key, *_cache_and_blocks(caches), end=len(request.tokens))
        self._open[request.key] = request, caches, offer


class Decode(_StandIn):
    def add(self, request: Request) -> None:
        caches = self._allocate(request)
        receive = self._engine.expect if self._pushes else partial(self._engine.pull, request.prefill)
        pull = receive(request.key, *_cache_and_blocks(caches), end=len(request.tokens))
        self._open[request.key] = request, caches, pull

    def abort(self, request: Request) -> None:
        super().abort(request)
        if self._pushes and request.key in self._open:
            self._engine.decline(request.prefill, request.key)

    def _on_outcome(self, request: Request, caches: dict[str, Cache], outcome: Outcome) -> None:
        if outcome.ok:
            request._is_slow = False
            for cache in caches.values():
                request.generate(cache, range(cache.blocks))
        else:
            request.fail()


def _cache_and_blocks(caches: dict[str, Cache]) -> tuple[Any, Any]:
    if "" in caches:
        return caches[""], range(caches[""].blocks)
    return caches, {name: range(cache.blocks) for name, cache in caches.items()}
