"""Two prefill ranks serve four decode ranks, each a process with a scheduler loop of its own.

Run it with `python examples/many_ranks.py`. The queues stand for what a server has already: a router that
passes prefill's answers to decode, and rank 0's broadcast of each batch.
"""

import multiprocessing

import fsmkv

PROMPTS = {f"request-{number}": 20 + 9 * number for number in range(6)}  # with their lengths in tokens
PREFILL, DECODE = {"tp": 2, "pp": 1}, {"tp": 2, "pp": 2}
BLOCKS_A_REQUEST, REQUESTS_AT_ONCE = 5, 3


class Rank:
    """What the two sides have in common: an engine, a cache, free blocks, and keeping in step."""

    def __init__(self, engine, rank, shape, addresses, broadcast):
        tp, pp = shape["tp"], shape["pp"]
        layout = fsmkv.Layout(4, 8, 64, "float32", 16, tp=tp, tp_rank=rank % tp, pp=pp, pp_rank=rank // tp)
        self.cache = engine.allocate(layout, BLOCKS_A_REQUEST * REQUESTS_AT_ONCE)
        self.group = fsmkv.Transceiver(engine, addresses)
        self.free = list(range(self.cache.blocks))
        self.running = {}
        self.broadcast = broadcast

    def take_blocks(self, key):
        self.running[key] = [self.free.pop() for _ in range(BLOCKS_A_REQUEST)]
        return self.running[key]

    def step(self, waiting):
        """One iteration's new requests and finished transfers, the same on every rank."""
        if self.group.rank == 0:
            admitted = [waiting.get()] if self.free and not waiting.empty() else []
            outcomes = self.group.poll(timeout=0 if admitted else 0.01)
            for queue in self.broadcast[1:]:
                queue.put((admitted, len(outcomes)))
            return admitted, outcomes
        admitted, count = self.broadcast[self.group.rank].get()
        return admitted, self.group.poll(None, at_least=count, at_most=count)

    def heads(self, key):
        """Each head's view, with the number that stands in for its keys and values."""
        layout = self.cache.layout
        for layer, view in zip(layout.own_layers, self.cache.layers, strict=True):
            for place, head in enumerate(layout.own_heads):
                yield view[:, :, place], 1000 * PROMPTS[key] + 10 * layer + head


def prefill(rank, prompts, answers):
    finished = 0
    while finished < len(PROMPTS):
        admitted, outcomes = rank.step(prompts)
        for key in admitted:
            blocks = rank.take_blocks(key)
            for view, value in rank.heads(key):
                view[blocks] = value
            rank.group.offer(key, rank.cache, blocks, end=PROMPTS[key], aux=b"first token")
            if rank.group.rank == 0:
                answers.put((key, rank.group.ranks))
        for outcome in outcomes:
            rank.free += rank.running.pop(outcome.key)
            finished += 1


def decode(rank, prompts, answers):
    finished = 0
    while finished < len(PROMPTS):
        admitted, outcomes = rank.step(answers)
        for key, sources in admitted:
            rank.group.pull(sources, key, rank.cache, rank.take_blocks(key))
        for outcome in outcomes:
            blocks = rank.running.pop(outcome.key)
            assert outcome.ok, outcome.reason
            assert all((view[blocks[0]] == value).all() for view, value in rank.heads(outcome.key))
            if rank.group.rank == 0:
                print(f"{outcome.key}: {outcome.end} tokens on all {len(rank.group.ranks)} ranks")
            rank.free += blocks
            finished += 1


def serve(loop, number, shape, pipe, broadcast, prompts, answers):
    with fsmkv.Engine() as engine:
        pipe.send(engine.address)
        loop(Rank(engine, number, shape, pipe.recv(), broadcast), prompts, answers)


def main():
    prompts, answers, processes = multiprocessing.SimpleQueue(), multiprocessing.SimpleQueue(), []
    for key in PROMPTS:
        prompts.put(key)
    sides = [(prefill, PREFILL), (decode, DECODE)]
    broadcasts = [[multiprocessing.SimpleQueue() for _ in range(s["tp"] * s["pp"])] for _, s in sides]
    for (loop, shape), broadcast in zip(sides, broadcasts, strict=True):
        pipes = [multiprocessing.Pipe() for _ in broadcast]
        for number, (_, pipe) in enumerate(pipes):
            arguments = loop, number, shape, pipe, broadcast, prompts, answers
            processes.append(multiprocessing.Process(target=serve, args=arguments))
            processes[-1].start()
        addresses = [pipe.recv() for pipe, _ in pipes]
        for pipe, _ in pipes:
            pipe.send(addresses)
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)


if __name__ == "__main__":
    raise SystemExit(main())
