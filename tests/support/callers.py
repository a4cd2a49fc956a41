"""What callers and ill luck can do to a `World`, and what each outcome must then satisfy."""

import itertools

import attrs
import numpy as np

from fsmkv import Error
from fsmkv.entities import events, messages
from fsmkv.entities.outcome import Status
from fsmkv.layout.extent import Extent, Progress
from support.world import LAYERS, LEASE

KEYS = ("x", "y")
TOKENS = 4
BEATS_TO_SILENCE = 15
ADDRESSES = ("a:1", "b:1", "a:1", "b:1", "c:1", "nobody:1", "secret:1")


def stamp(key, layer, token):
    return key, layer, token


class Callers:
    """Each run has a bent of its own, as rare states are reached only by doing a few things often."""

    def __init__(self, world):
        self.world = world
        self.choose = choose = world.choose
        self.new_block = itertools.count().__next__
        self.unready = []
        self.successes = self.mistakes = 0
        transfers = [self.offer, self.pull, self.ready, self.settle]
        others = [self.cancel, self.wait, self.back_out, self.copy, self.harm]
        others += [self.link, self.unlink, self.unlink_in_silence]
        self.habits = transfers * 3 + choose([others, [choose(others), choose(others), choose(others)] * 2])
        self.is_crowded = choose([False, True])
        self.dawdles = choose([False, True])

    def act(self):
        if not (self.choose([True, True, False]) and self._advance(self.choose)):
            names = ["a:1", "b:1"] if self.is_crowded else ["a:1", "b:1", "a:1", "b:1", "c:1"]
            self.choose(self.habits)(self.world.nodes[self.choose(names)])

    def key(self):
        return KEYS[0] if self.is_crowded else self.choose(KEYS)

    def address(self, node):
        return {"a:1": "b:1", "b:1": "a:1"}[node.address] if self.is_crowded else self.choose(ADDRESSES)

    def offer(self, node):
        key, final = self.key(), self.choose([True, False])
        extent, cells = self._extent(node, node.cache, 0, final)
        call = events.OfferCalled(
            node.new_number(),
            key,
            (extent,),
            aux=key.encode(),
            keep=self.choose([False, False, False, True]),
            timeout=self.choose([None, None, 1.0]),
            destination=self.choose([None, None, self.address(node)]),
        )

        def write(layers, end):
            for (layer, token), cell in cells.items():
                if layer < layers and token < end:
                    node.memory[cell] = stamp(key, layer, token)

        def on_outcome(_):
            assert not node.touches(set(cells.values())), "a send outlived its offer"
            node.memory.update(dict.fromkeys(cells.values(), "reused"))

        if final:
            write(LAYERS, TOKENS)
        if node.call(call, on_outcome) and not final:
            self.unready.append((node, call.operation, write))

    def pull(self, node):
        key, start, final = self.key(), self.choose([0, 0, 1, TOKENS, 9]), self.choose([True, True, False])
        extent, cells = self._extent(node, node.cache, start, final)
        ranks, rank = self.choose([(1, 0), (1, 0), (1, 0), (2, 0), (2, 1)])
        layout = attrs.evolve(
            extent.cache.layout, tp=ranks, tp_rank=rank, model=self.choose([""] * 9 + ["odd"])
        )
        extent = attrs.evolve(extent, cache=attrs.evolve(extent.cache, layout=layout), end=None)
        source = self.choose([None] + [self.address(node)] * 4)
        call = events.PullCalled(node.new_number(), key, (extent,), source, self.choose([None, 1.0]))

        def on_outcome(outcome):
            assert not node.touches(set(cells.values())), "a copy outlived its pull"
            if outcome.ok:
                self.successes += 1
                assert (outcome.start, outcome.end, outcome.aux) == (start, TOKENS, key.encode())
                assert {at: node.memory.get(cell) for at, cell in cells.items()} == {
                    at: stamp(key, *at) for at in cells
                }
            else:
                assert repr(key) in outcome.reason

        if node.call(call, on_outcome) and not final:
            self.unready.append((node, call.operation, lambda layers, end: None))

    def ready(self, _):
        if not self.unready:
            return
        node, operation, write = entry = self.choose(self.unready)
        layers, end = self.choose([(1, 2), (1, TOKENS), (LAYERS, 3), (None, None), (None, None)])
        if layers is None and self.choose([True, False]):
            self.unready.remove(entry)
        if self.world.nodes[node.address] is node:
            if operation not in node.outcomes:
                write(layers or LAYERS, end or TOKENS)
            self._try(
                node, events.ReadyCalled(operation, (Progress(layers=layers, end=end),), layers is None)
            )

    def copy(self, node):
        start = self.choose([0, TOKENS])
        other = node.new_cache(3, self.choose(["int8", "int8", "uint8"]))
        source, read = self._extent(node, node.cache, start, True)
        target, written = self._extent(node, other, start, True)
        node.memory.update({cell: stamp("copy", *at) for at, cell in read.items()})

        def on_outcome(outcome):
            assert not node.touches({*read.values(), *written.values()})
            assert not outcome.ok or all(node.memory[written[at]] == stamp("copy", *at) for at in written)

        node.call(events.CopyCalled(node.new_number(), "copy", (source,), (target,)), on_outcome)

    def cancel(self, node):
        if operations := [*node.callbacks, *list(node.outcomes)[-1:]]:
            node.submit(events.CancelCalled(self.choose(operations)))

    def back_out(self, node):
        key = self.key()
        self._try(
            node, self.choose([events.RefuseCalled(key), events.DeclineCalled(self.address(node), key)])
        )

    def link(self, node):
        addresses = (self.address(node), self.address(node))
        call = events.LinkCalled(node.new_number(), "link", addresses, 1.0)
        node.call(call, lambda outcome: _check_batch(outcome, addresses))

    def unlink(self, node):
        addresses = (self.address(node), self.address(node))
        call = events.UnlinkCalled(
            node.new_number(),
            "unlink",
            addresses,
            self.choose([False, False, True]),
            self.choose([3.0, 15.0]),
        )
        node.call(call, lambda outcome: _check_batch(outcome, addresses))

    def unlink_in_silence(self, node):
        self._tick(node, LEASE / 4, BEATS_TO_SILENCE - self.choose([1, 2, 4]))
        self.unlink(node)
        self._tick(node, LEASE / 4, 4)

    def settle(self, _):
        for _ in range(self.choose([4, 12])):
            self._advance(lambda actions: actions[0])

    def wait(self, node):
        """Time passes, and this node notices while its peers are paused."""
        self._tick(node, self.choose([0.15, LEASE / 4, LEASE]), self.choose([1, 1, 3, BEATS_TO_SILENCE + 1]))

    def _tick(self, node, pause, times):
        for _ in range(times):
            self.world.now += pause
            self.world.tick(node)

    def harm(self, node):
        ends = [end for end in node.ends.values() if end.open]
        match self.choose(["cut", "garble", "garble", "restart", "drain", "shut down", "close cache"]):
            case "cut" if ends:
                self.world.cut(self.choose(ends))
            case "garble" if ends:
                illegal = self.choose(
                    [messages.Forget(1), messages.TurnAway(Status.LIMIT, ""), messages.Goodbye("")]
                )
                self.choose(ends).arriving.appendleft(messages.encode(illegal))
            case "restart":
                self.world.restart(node)
            case "drain":
                node.submit(events.DrainCalled())
            case "shut down":
                node.submit(events.ShutdownCalled())
            case "close cache" if not node.callbacks:
                node.submit(events.CacheClosed(node.cache.id))
                node.cache = node.new_cache(node.cache.layout.block_tokens)

    def finish(self):
        """With no more calls or faults, whatever has a deadline ends by itself, and nothing stays held."""
        world = self.world
        for pause in [LEASE / 4] * 48:
            world.settle()
            world.now += pause
        for node in world.nodes.values():
            for operation, record in list(node.core.operations.items()):
                if getattr(record, "keep", False) or not getattr(record, "targets", [FINAL])[0].begun:
                    node.submit(events.CancelCalled(operation))
        world.settle()
        for node in world.nodes.values():
            assert not node.callbacks, [record.state for record in node.core.operations.values()]
        for _ in range(2):
            world.now += 1000
            world.settle()
        for node in world.nodes.values():
            core = node.core
            assert not any([core.operations, core.jobs, core.offers, core.pulls, core.copies, core.readers])
            assert not any([core.invitations, core.remembered, core.links_coming_up])
            assert len(core.timers) == len(core.links)
            assert len(core.peers) <= core.settings.max_links
            node.submit(events.ShutdownCalled())
            assert node.stopped
            assert not any([core.links, core.routes, core.peers, core.timers])

    def _advance(self, pick):
        pending = self.world.pending()
        if self.dawdles and self.choose([True] * 5 + [False]):
            pending = [action for action in pending if not self.world.would_end_a_job(*action)]
        if pending:
            action, *arguments = pick(pending)
            action(*arguments)
        return bool(pending)

    def _extent(self, node, cache, start, final):
        size = cache.layout.block_tokens
        blocks = [self.new_block() for _ in range(start // size, -(-TOKENS // size))]
        cells = {
            (layer, token): (cache.id, layer, blocks[token // size - start // size], token % size)
            for layer in range(LAYERS)
            for token in range(start, TOKENS)
        }
        return Extent(cache, np.array(blocks, "<u4").tobytes(), start, TOKENS, final), cells

    def _try(self, node, event):
        try:
            node.submit(event)
        except Error:
            self.mistakes += 1


FINAL = Extent(None, b"", 0, 0, True)


def _check_batch(outcome, addresses):
    assert set(outcome.peers) == set(addresses)
    assert outcome.ok == all(status is Status.OK for status in outcome.peers.values())
