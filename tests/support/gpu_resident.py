"""What a child process with a device cache does for a test."""

import gc
import os
import signal
from types import SimpleNamespace

import numpy as np

import fsmkv
from fsmkv.entities import messages
from fsmkv.gpu import cuda
from support import gpus, internals
from support.contents import LAYOUT, outcome_of
from support.double import machine, pieces

SHAPE = (8, 2, 4, 16, 16)
here = SimpleNamespace()


def start(transport, kind="allocated"):
    cuda.runtime().setDevice(0)
    here.engine, here.offers = fsmkv.Engine(transport=transport), []
    if kind == "allocated":
        here.cache = here.engine.allocate(LAYOUT, 8, device=gpus.GPU)
    else:
        here.cache = here.engine.register(LAYOUT, _tensors(kind))
    gpus.scramble(here.cache, os.getpid())
    return here.engine.address


def offer(key, blocks):
    here.offers.append(here.engine.offer(key, here.cache, blocks))
    return gpus.tokens(here.cache, blocks)


def close_cache():
    for each in here.offers:
        each.cancel()
        outcome_of(each)
    here.cache.close()


def pull_and_stall(address, key, layout, blocks):
    """The process pauses as soon as it has asked for the bytes."""
    driver = here.engine._service
    flush = driver._flush

    def flush_and_pause():
        has_fetched = any(isinstance(message, messages.Fetch) for message in driver._unflushed.values())
        flush()
        if has_fetched:
            os.kill(os.getpid(), signal.SIGSTOP)

    driver._flush = flush_and_pause
    here.engine.pull(address, key, here.engine.allocate(layout, blocks), range(blocks))


def fork_and_exit():
    if not (child := os.fork()):
        vars(here).clear()
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def outcomes_around_a_fault():
    """Of a copy that is running, one that waits for an event, and one that starts afterwards."""
    model, engine, cache = gpus.Model(), here.engine, here.cache
    stray = cuda.cupy().RawKernel('extern "C" __global__ void stray(int *at) { *at = 1; }', "stray").kernel
    model.pause(internals.copy_engine(engine).gpu.launcher.devices[0].ordinary.idle[-1])
    cause = model.pause()
    stray((1,), (1,), (8,), stream=model)
    copies = [engine.copy("running", cache, [0], cache, [1])]
    copies.append(engine.copy("waiting", cache, [0], cache, [2], after=model.record()))
    cause()
    outcomes = [*map(outcome_of, copies), outcome_of(engine.copy("later", cache, [0], cache, [3]))]
    engine.close()
    return [(outcome.status, outcome.reason) for outcome in outcomes]


def _tensors(kind):
    cupy, size = cuda.cupy(), int(np.prod(SHAPE))
    if kind.startswith("PyTorch"):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{'expandable' in kind}"
        torch = gpus.torch_with_cuda()
        return [torch.zeros(SHAPE, dtype=torch.bfloat16, device=gpus.GPU) for _ in range(5)][1:]
    if kind == "in pieces":
        return pieces.Segment(9).array((4, *SHAPE), "u2", 256)
    if kind == "from a stream's pool" and gpus.IS_REAL:
        cupy.cuda.set_allocator(cupy.cuda.malloc_async)
    blocks = [cupy.zeros((3 << 20) + 2 * size, "u2") for _ in range(2)]
    if kind == "from a stream's pool" and not gpus.IS_REAL:
        machine.holding(blocks[1].data.ptr).name = None
    return [layer for block in blocks for layer in block[3 << 20 :].reshape(2, *SHAPE)]
