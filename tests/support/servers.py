"""Servers of many ranks, and an oracle for what each must hold that shares nothing with the planner."""

import itertools
from functools import partial

import numpy as np

import fsmkv

UNTOUCHED = -1


class Rank:
    """Every element of the model has its own number, so a byte from the wrong place cannot pass."""

    def __init__(self, engine, layout, *, start=0, end=40, order="HND"):
        self.engine, self.layout, self.start, self.end = engine, layout, start, end
        size = layout.block_tokens
        count = -(-end // size) - start // size
        self.cache = engine.allocate(layout, count + 2, order=order)
        self.blocks = list(range(count, 0, -1))
        for view in self.cache.layers:
            view[...] = UNTOUCHED

    @property
    def address(self):
        return self.engine.address

    def heads(self):
        tp, heads = self.layout.tp, self.layout.kv_heads
        if tp > heads:
            return [self.layout.tp_rank // (tp // heads)]
        return [head for head in range(heads) if head // (heads // tp) == self.layout.tp_rank]

    def image(self, layers=None, end=None):
        """What the cache holds once that much of its range is written."""
        layout, size = self.layout, self.layout.block_tokens
        image = [np.full(view.shape, UNTOUCHED, np.int32) for view in self.cache.layers]
        tokens = range(self.start, self.end if end is None else end)
        places = itertools.product(enumerate(layout.own_layers[:layers]), enumerate(self.heads()), tokens)
        for (view, layer), (place, head), token in places:
            first = ((layer * layout.kv_heads + head) * 1000 + token) * layout.kv * layout.head_dim
            values = np.arange(first, first + layout.kv * layout.head_dim).reshape(layout.kv, -1)
            image[view][self.blocks[token // size - self.start // size], :, place, token % size] = values
        return image

    def write(self, layers=None, end=None):
        for view, image in zip(self.cache.layers, self.image(layers, end), strict=True):
            view[...] = np.maximum(view, image)
        return self

    def is_filled(self):
        return all(map(np.array_equal, self.cache.layers, self.image()))

    def is_blank(self):
        return all((view == UNTOUCHED).all() for view in self.cache.layers)

    def arguments(self, key="k"):
        return key, self.cache, self.blocks

    def apart(self, key):
        """The same, in a new cache, for a request that is open beside others."""
        return Rank(self.engine, self.layout, start=self.start, end=self.end).arguments(key)


def layouts(*, tp=1, pp=1, layers=4, kv_heads=4, kv=2, head_dim=2, block_tokens=16, stages=None):
    """In the order of their ranks. `stages` lists each stage's layers."""
    model = partial(fsmkv.Layout, layers, kv_heads, head_dim, "int32", block_tokens, kv=kv)
    return [
        model(tp=tp, tp_rank=tp_rank, pp=pp, pp_rank=pp_rank, own_layers=stages and stages[pp_rank])
        for pp_rank in range(pp)
        for tp_rank in range(tp)
    ]


def server(make_engine, *, end=40, **shape):
    return [Rank(make_engine(), layout, end=end) for layout in layouts(**shape)]


def addresses(ranks):
    return [rank.address for rank in ranks]


def transceivers(ranks):
    return [fsmkv.Transceiver(rank.engine, addresses(ranks)) for rank in ranks]
