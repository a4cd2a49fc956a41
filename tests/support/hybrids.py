"""A model with every kind of cache, and an oracle that says what each element of each rank should hold."""

from typing import NamedTuple

import numpy as np

from fsmkv import Layout

# Each cache's layers, by their depth in the model. With three stages, the middle one has no attention.
DEPTHS = {"attention": (0, 5), "compressed": (1, 4), "state": (1, 2, 3, 5), "conv": (2,)}
BLOCKS = 80


class Server(NamedTuple):
    tp: int
    pp: int
    cp: int
    interleave: int
    block_tokens: int

    @property
    def ranks(self):
        return self.tp * self.pp * self.cp

    def layouts(self, rank):
        stage, in_stage = divmod(rank, self.tp * self.cp)
        tp_rank, cp_rank = divmod(in_stage, self.cp)
        place = {"tp": self.tp, "tp_rank": tp_rank, "cp": self.cp, "cp_rank": cp_rank}
        size, turn = self.block_tokens, self.interleave
        kinds = {
            "attention": lambda **own: Layout(2, 2, 3, "int32", size, interleave=turn, **place, **own),
            "compressed": lambda **own: Layout(
                2, 1, 2, "int32", 4 * size, kv=1, tokens_per_row=4, interleave=4 * turn, **place, **own
            ),
            # As in vLLM, state is sharded over the ranks that deal tokens too.
            "state": lambda **own: Layout.state(
                4, 48, (2, 3), "int32", tp=self.tp * self.cp, tp_rank=in_stage, **own
            ),
            "conv": lambda **own: Layout.state(1, 2, (5,), "int32", **place, **own),
        }
        own = {
            name: [n for n, at in enumerate(depths) if at * self.pp // 6 == stage]
            for name, depths in DEPTHS.items()
        }
        return {
            name: make(pp=self.pp, pp_rank=stage, own_layers=own[name])
            for name, make in kinds.items()
            if own[name]
        }


class Rank:
    def __init__(self, engine, server, rank, device="cpu"):
        self.engine = engine
        orders = ["HND", "NHD"]
        self.caches = {
            name: engine.allocate(
                layout, 2 if layout.shape else BLOCKS, order=orders[rank % 2], device=device
            )
            for name, layout in server.layouts(rank).items()
        }
        self.most_layers = max(len(cache.layers) for cache in self.caches.values())
        self._table = np.random.default_rng(rank).permutation(BLOCKS).tolist()
        self._written = {}

    def blocks(self, start, end):
        spans = {name: cache.layout.block_tokens * cache.layout.cp for name, cache in self.caches.items()}
        listed = {name: self._table[start // span : -(-end // span)] for name, span in spans.items()}
        return {name: [1] if cache.layout.shape else listed[name] for name, cache in self.caches.items()}

    def write(self, end, layers=None):
        """As a model would: each chunk rewrites the state, and the row that the last one left unfinished."""
        for name, cache in self.caches.items():
            for view, layer in list(enumerate(cache.layers))[:layers]:
                start = self._written.get((name, view), 0)
                if start < end:
                    for at, value in self._contents(cache.layout, view, start, end):
                        layer[at] = value if isinstance(layer, np.ndarray) else _on_gpu(value)
                    self._written[name, view] = end

    def check(self, start, end):
        """That it holds just that range. Returns its size."""
        nbytes = 0
        for name, cache in self.caches.items():
            for view, layer in enumerate(cache.layers):
                expected = np.zeros(layer.shape, np.int32)
                for at, value in self._contents(cache.layout, view, start, end):
                    expected[at] = value
                assert np.array_equal(layer if isinstance(layer, np.ndarray) else layer.get(), expected), (
                    name,
                    view,
                )
                nbytes += 4 * np.count_nonzero(expected)
        return nbytes

    def _contents(self, layout, view, start, end):
        def values(shape, head_axis, token):
            """They depend on the model's own numbers alone."""
            whole = (
                1
                + np.arange(np.prod(shape)).reshape(shape)
                + 1000 * token
                + 100_000 * layout.own_layers[view]
            )
            return whole.take(layout.own_heads, head_axis)

        if layout.shape:
            yield 1, values((layout.kv_heads, *layout.shape), 0, end)
            return
        own = [token for token in range(end) if token // layout.interleave % layout.cp == layout.cp_rank]
        size = layout.tokens_per_row
        for number, token in enumerate(own):
            if token >= start:
                block, in_block = divmod(number, layout.block_tokens)
                latest = min(end, token - token % size + size)
                shape = layout.kv, layout.kv_heads, layout.head_dim
                yield (
                    (self._table[block], slice(None), slice(None), in_block // size),
                    values(shape, 1, latest),
                )


def _on_gpu(array):
    import cupy

    return cupy.asarray(array.astype(np.int32))
