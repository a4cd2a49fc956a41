"""Prefill computes and signals. A separate sender process streams each layer to decode meanwhile.

Run it with `python examples/layer_signals.py`. Prefill has no engine, and never waits for a transfer.
"""

import multiprocessing
import secrets
import tempfile
import time

import numpy as np

import fsmkv
from fsmkv.node.signals import LayerWords

LAYOUT = fsmkv.Layout(layers=8, kv_heads=4, head_dim=64, dtype="float16", block_tokens=16)
POOL_BLOCKS = 8
PROMPTS = {"request-1": [0, 1, 2, 3], "request-2": [4, 5, 6, 7]}
SECONDS_A_LAYER = 0.05


def map_cache(path, mode):
    """On a GPU, prefill would share its cache by CUDA IPC."""
    block = (LAYOUT.kv, LAYOUT.kv_heads, LAYOUT.block_tokens, LAYOUT.head_dim)
    return list(np.memmap(path, np.float16, mode, shape=(LAYOUT.layers, POOL_BLOCKS, *block)))


def prefill(words, path, batches):
    cache = map_cache(path, "r+")
    with words.producer() as producer:
        for key, blocks in PROMPTS.items():
            batches.put((key, blocks, producer.begin_step()))
            for layer in range(LAYOUT.layers):
                time.sleep(SECONDS_A_LAYER)
                cache[layer][blocks] = layer + 1
                producer.layer_done(layer)  # on a GPU: layer_done(layer, stream)


def send(words, path, batches, addresses):
    with fsmkv.Engine() as engine, words.relay(LAYOUT) as relay:
        cache = engine.register(LAYOUT, map_cache(path, "r"))
        addresses.put(engine.address)
        for _ in PROMPTS:
            key, blocks, step = batches.get()
            relay.follow(engine.offer(key, cache, blocks, ready=False), step)
        engine.close(timeout=30)


def decode(engine, address):
    cache = engine.allocate(LAYOUT, POOL_BLOCKS)
    for key, blocks in PROMPTS.items():
        pull, counts = engine.pull(address, key, cache, blocks), set()
        while (outcome := pull.wait(0.005)) is None:
            counts.add(sum(bool(layer[blocks].all()) for layer in cache.layers))  # only to show progress
        is_right = all((layer[blocks] == number + 1).all() for number, layer in enumerate(cache.layers))
        print(f"{key}: {outcome.status}, right bytes: {is_right}, layers held on the way: {sorted(counts)}")


def main():
    processes = multiprocessing.get_context("spawn")
    batches, addresses = processes.Queue(), processes.Queue()
    words = LayerWords(uuid=secrets.token_hex(4))  # beside FastDeploy: LayerWords(rank, device)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, fsmkv.Engine() as engine:
        map_cache(file.name, "w+")
        sender = processes.Process(target=send, args=(words, file.name, batches, addresses), daemon=True)
        computer = processes.Process(target=prefill, args=(words, file.name, batches), daemon=True)
        try:
            sender.start()
            address = addresses.get(timeout=60)
            computer.start()
            decode(engine, address)
            computer.join()
            sender.join()
        finally:
            words.unlink()


if __name__ == "__main__":
    main()
