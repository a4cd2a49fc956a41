"""Two servers take turns on one pool, and restore their contents only when they must.

Run it with `python examples/taking_turns.py`. It starts a daemon of its own, on host memory.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing.connection import Connection

import numpy as np

import fsmkv
from fsmkv.node import Worker

LAYOUT = fsmkv.Layout(layers=4, kv_heads=2, head_dim=64, dtype="float16", block_tokens=16)
BLOCKS = range(32)


def serve(model: str, value: int, requests: Connection) -> None:
    with Worker() as worker, fsmkv.Engine() as engine:
        shared = engine.register(LAYOUT, worker.pool().layers(LAYOUT, len(BLOCKS)))
        saved = engine.allocate(LAYOUT, len(BLOCKS))  # stands for its weights and its system prompt
        for layer in saved.layers:
            layer[:] = value

        while request := requests.recv():
            with worker.lock(timeout=30) as hold:
                if hold.disturbed:
                    outcome = engine.copy("restore", saved, BLOCKS, shared, BLOCKS).wait()
                    assert outcome.ok, outcome.reason
                assert all(np.all(layer == value) for layer in shared.layers)
            requests.send(f"{model} answered {request}, {'after restoring' if hold.disturbed else 'at once'}")


def main() -> None:
    os.environ["VLLM_VNPU_SHM_NAME"] = f"/fsmkv-example-{os.getpid()}"
    command = [sys.executable, "-m", "fsmkv", "daemon", "--host-memory", "--pool-size", "4MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        try:
            daemon.stdout.readline()  # it prints its status once it is ready
            route_requests()
        finally:
            daemon.terminate()


def route_requests() -> None:
    context, servers = multiprocessing.get_context("spawn"), {}
    for value, model in enumerate(["chat", "code"], start=1):
        servers[model], theirs = context.Pipe()
        context.Process(target=serve, args=(model, value, theirs)).start()
        theirs.close()
    for request, model in enumerate(["chat", "chat", "code", "code", "code", "chat"], start=1):
        servers[model].send(request)
        print(servers[model].recv())
    for server in servers.values():
        server.send(None)
    for process in context.active_children():
        process.join()


if __name__ == "__main__":
    main()
