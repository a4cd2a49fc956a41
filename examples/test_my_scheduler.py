"""Test a scheduler on simulated engines: `pytest examples/test_my_scheduler.py`, with the `testing` extra.

`Prefill` and `Decode` are the code under test. Each is given an engine, so it runs on a real one unchanged.
They have an adapter's four methods themselves; yours may need a small class in between.
"""

from collections import deque

import fsmkv
from fsmkv.testing import Simulation
from fsmkv.testing.schedulers import SchedulerContract

BLOCK_TOKENS = 4
LAYOUT = fsmkv.Layout(layers=2, kv_heads=2, head_dim=8, dtype="float16", block_tokens=BLOCK_TOKENS)


class Scheduler:
    """Requests wait in a queue until there are blocks for them."""

    def __init__(self, engine, blocks=6):
        self.engine, self.cache = engine, engine.allocate(LAYOUT, blocks)
        self.free, self.queue = list(range(blocks)), deque()
        self.blocks, self.operations = {}, {}  # by key

    def free_blocks(self):
        return self.free

    def admitted(self):
        while self.queue and (count := -(-len(self.queue[0].tokens) // BLOCK_TOKENS)) <= len(self.free):
            yield self.queue.popleft(), count


class Prefill(Scheduler):
    """It computes a layer in each step, and each layer moves as soon as it is written."""

    def __init__(self, engine, **size):
        super().__init__(engine, **size)
        self.computing = {}  # each request's next layer

    def add(self, request):
        self.queue.append(request)

    def abort(self, request):
        if request in self.queue:
            self.queue.remove(request)
            self.engine.refuse(request.key)
        elif request.key in self.operations:
            self.operations[request.key].cancel()  # Its blocks stay taken until the outcome.

    def step(self):
        for request, count in self.admitted():
            key, end = request.key, len(request.tokens)
            self.blocks[key] = [self.free.pop() for _ in range(count)]
            self.operations[key] = self.engine.offer(key, self.cache, self.blocks[key], end=end, ready=False)
            self.computing[key] = request, 0
        for key, (request, layer) in list(self.computing.items()):
            request.compute(self.cache, self.blocks[key], layers=[layer])
            self.operations[key].ready(layers=layer + 1, last=layer + 1 == LAYOUT.layers)
            self.computing[key] = request, layer + 1
            if layer + 1 == LAYOUT.layers:
                del self.computing[key]
        for outcome in self.engine.poll():
            del self.operations[outcome.key]
            self.computing.pop(outcome.key, None)
            self.free += self.blocks.pop(outcome.key)


class Decode(Scheduler):
    """It pulls only what its prefix cache lacks, and computes a prompt itself if the pull fails."""

    def __init__(self, engine, **size):
        super().__init__(engine, **size)
        self.wanted, self.generating = {}, {}  # requests, by key
        self.prefixes = {}  # the tokens up to the end of each free block that is worth keeping

    def add(self, request):
        # This keeps the offer alive while the request is queued.
        self.operations[request.key] = self.engine.pull(
            request.prefill, request.key, self.cache, [], ready=False
        )
        self.wanted[request.key] = request
        self.queue.append(request)

    def abort(self, request):
        self.wanted.pop(request.key, None)
        if request in self.queue:
            self.queue.remove(request)
        if request.key in self.operations:
            self.operations[request.key].cancel()
        elif self.generating.pop(request.key, None):
            self.free += self.blocks.pop(request.key)

    def step(self):
        for request, count in self.admitted():
            hits = self.take_blocks(request, count)
            if pull := self.operations.get(request.key):
                missing = self.blocks[request.key][hits:]
                pull.ready(blocks=missing, start=hits * BLOCK_TOKENS, end=len(request.tokens), last=True)
            else:  # It failed in the queue.
                self.start_generating(request, is_loaded=False)
        for outcome in self.engine.poll():
            del self.operations[outcome.key]
            if outcome.key not in self.wanted:
                self.free += self.blocks.pop(outcome.key, [])
            elif outcome.key in self.blocks:
                self.start_generating(self.wanted[outcome.key], is_loaded=outcome.ok)
        for key, request in list(self.generating.items()):
            if request.generate(self.cache, self.blocks[key]):
                del self.generating[key], self.wanted[key]
                self.keep_prefix(request, self.blocks[key])
                self.free += self.blocks.pop(key)

    def start_generating(self, request, is_loaded):
        if not is_loaded:
            request.compute(self.cache, self.blocks[request.key])
        self.generating[request.key] = request

    def take_blocks(self, request, count):
        """Returns how many of them hold its prefix already."""
        cached, blocks = {tokens: block for block, tokens in self.prefixes.items()}, []
        for end in range(BLOCK_TOKENS, len(request.tokens) + 1, BLOCK_TOKENS):
            if (block := cached.get(request.tokens[:end])) is None:
                break
            self.free.remove(block)
            blocks.append(block)
        hits = len(blocks)
        self.blocks[request.key] = blocks + [self.free.pop(0) for _ in range(count - hits)]
        for block in self.blocks[request.key]:
            self.prefixes.pop(block, None)
        return hits

    def keep_prefix(self, request, blocks):
        for number, block in enumerate(blocks[: len(request.tokens) // BLOCK_TOKENS], 1):
            self.prefixes[block] = request.tokens[: number * BLOCK_TOKENS]


class TestMySchedulers(SchedulerContract):
    """It brings the requests, aborts, prefix hits and faults."""

    layout = LAYOUT
    prefill, decode = Prefill, Decode
    sequential = True  # Or else each could fill up with requests for which the other has no room.


def test_an_offer_frees_its_blocks_when_its_reader_dies():
    """A fault at a moment of your own choosing."""
    with Simulation() as simulation:
        prefill, decode = simulation.engine(), simulation.engine()
        offer = prefill.offer("key", prefill.allocate(LAYOUT, 1), [0])
        decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [], ready=False)
        simulation.run(100)  # of virtual seconds: the test takes milliseconds
        assert offer.outcome is None

        simulation.crash(decode)

        assert offer.wait().status == "PEER_LOST"
        simulation.check(settled=True)
