"""What runs inside a node's process: one engine, and a ledger of all that it starts and reports."""

import contextlib
import ctypes
import gc
import logging
import mmap
import os
import pkgutil
import signal
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fsmkv
from fsmkv.layout.layout import view_dtype, view_shape
from support import clock, contents, nursery
from support.contents import PATIENCE, eventually


@dataclass(frozen=True)
class Reference:
    """Stands for a cache or an operation outside its process."""

    number: int
    is_cache: bool


@dataclass(frozen=True)
class Holdings:
    descriptors: int
    threads: int
    segments: int  # mapped, whether its own or a peer's


class Resident(logging.Handler):
    def __init__(self):
        super().__init__(logging.INFO)
        clock.install()
        self.engine = self.transport = None
        self.objects = []
        self.reported = []
        self.log = []
        _run_a_first_thread()
        self.at_birth = holdings()
        logging.getLogger().addHandler(self)

    def emit(self, record):
        self.log.append((record.levelno, self.format(record)))

    def operations(self):
        return [thing for thing in self.objects if isinstance(thing, fsmkv.Operation)]

    def resolve(self, value):
        if isinstance(value, list):
            return [self.resolve(item) for item in value]
        return self.objects[value.number] if isinstance(value, Reference) else value

    def refer(self, value):
        if isinstance(value, list):
            return [self.refer(item) for item in value]
        if not isinstance(value, fsmkv.Cache | fsmkv.Operation):
            return value
        self.objects.append(value)
        return Reference(len(self.objects) - 1, isinstance(value, fsmkv.Cache))


def _run_a_first_thread():
    """With it, ThreadSanitizer starts one of its own, which stays and must not count as the engine's."""
    folders = []  # Its own id may be of another PID namespace than /proc.
    thread = threading.Thread(target=lambda: folders.append(Path("/proc/thread-self").resolve()))
    thread.start()
    thread.join()
    eventually(lambda: not folders[0].exists())


here = None


def start(**options):
    global here
    here = here or Resident()
    here.engine, here.transport = fsmkv.Engine(**options), options.get("transport")
    return here.engine.address


def apply(function, *arguments, **options):
    return here.refer(function(*here.resolve(list(arguments)), **options))


def call_engine(name, *arguments, **options):
    return getattr(here.engine, name)(*arguments, **options)


def with_engine(function, *arguments, **options):
    return function(here.engine, *arguments, **options)


def patch(name, value):
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    assert hasattr(owner, attribute), f"there is no {name}"
    setattr(owner, attribute, value)


def always(*_):
    return True


def never(*_):
    return False


def not_permitted(*_):
    raise PermissionError("the test forbids this")


def fork_a_bystander():
    if not os.fork():
        nursery.wait_for_the_test_to_end()
        os._exit(0)


def new_cache(layout, blocks, *, registered, seed=None, order="HND"):
    """Blank, unless it has a seed."""
    if registered:
        shape = (len(layout.own_layers), *view_shape(layout, blocks))
        memory = np.frombuffer(mmap.mmap(-1, blocks * layout.block_bytes), view_dtype(layout))
        cache = here.engine.register(layout, list(memory.reshape(shape)))
    else:
        cache = here.engine.allocate(layout, blocks, order=order)
    return contents.blank(cache) if seed is None else contents.scramble(cache, seed)


def overwrite(cache, seed):
    contents.blank(cache) if seed is None else contents.scramble(cache, seed)


def digest(cache, blocks, start, end):
    picked = contents.tokens(cache, range(cache.blocks) if blocks is None else blocks, start, end)
    return picked.shape, zlib.crc32(np.ascontiguousarray(picked))


def make_unreadable(cache, layer):
    view = cache.layers[layer]
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(view.ctypes.data), ctypes.c_size_t(view.nbytes), 0) == 0


def collect(timeout=0):
    outcomes = here.engine.poll(timeout)
    here.reported += outcomes
    return outcomes


def wait(operation, timeout):
    """Through `poll`, so that the ledger sees every outcome that a scheduler would."""
    deadline = time.monotonic() + timeout
    while not operation.outcome and (left := deadline - time.monotonic()) > 0:
        collect(left)
    return operation.outcome


def wait_for_all(operations):
    return [wait(operation, PATIENCE) for operation in operations]


def logged():
    return [text for _, text in here.log]


def run_on(processors):
    """Threads that start later inherit the choice."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), processors)


def catch_mid_copy(operation, cache, then):
    """Let a held pull fill a blank cache, and act once its first block is written and its last is not."""
    first, last = contents.bits(cache.layers[0])[0], contents.bits(cache.layers[-1])[-1]
    untouched = last.copy()
    operation.ready()
    deadline = time.monotonic() + PATIENCE
    while (first == untouched).all() and time.monotonic() < deadline:
        time.sleep(0.0002)
    caught = (first != untouched).any() and (last == untouched).all()
    then(operation, cache)
    assert caught, f"the copy was not caught part-way: {operation}"


def pause_self(*_):
    signal.raise_signal(signal.SIGSTOP)


def holdings():
    maps = Path("/proc/self/maps").read_text()
    return Holdings(
        len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), maps.count("/memfd:fsmkv-cache")
    )


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def look(engine, question):
    return engine._service.look(question, engine._service.core)


@contextlib.contextmanager
def progress_held_up(engine):
    """The progress thread does nothing meanwhile. It gives a way to queue a call for that thread."""
    post, is_held, may_go_on = engine._service.later, threading.Event(), threading.Event()
    post(lambda: (is_held.set(), may_go_on.wait(PATIENCE)))
    assert is_held.wait(PATIENCE)
    try:
        yield post
    finally:
        may_go_on.set()


def live_records(engine):
    """What the core still has of transfers, apart from its bounded memory of those that failed."""

    def count(core):
        return {
            "operations": len(core.operations),
            "jobs": len(core.jobs),
            "offers": len(core.offers),
            "keys": len(core.keys) - len(core.remembered),
            "pulls": len(core.pulls),
            "readers": core.readers,
            "invitations": sum(
                each.state.name != "REVOKED" for held in core.invitations.values() for each in held.values()
            ),
            "fences": len(core.fences),
            "group requests": len(core.group_requests),
        }

    return {name: size for name, size in look(engine, count).items() if size}


def audit(*, expects_a_fault):
    """Everything ended exactly once, nothing is held, and closing gives back all that the engine took."""
    engine = here.engine
    assert [operation for operation in here.operations() if not operation.outcome] == []
    if not expects_a_fault:
        eventually(lambda: not live_records(engine))
    assert engine.stats()["open"] == 0
    eventually(lambda: not engine.stats().get("staging", {}).get("in_use"))
    for thing in here.objects:
        if isinstance(thing, fsmkv.Cache):
            thing.close()
    engine.close()
    collect()
    assert Counter(map(id, here.reported)) == Counter(id(started.outcome) for started in here.operations())
    assert sum(engine.stats()["statuses"].values()) == len(here.reported)
    faults = [text for level, text in here.log if level >= logging.ERROR]
    assert bool(faults) == expects_a_fault, faults
    here.log.clear()
    gc.collect()
    if here.transport == "ucx":
        return  # UCXX never frees a worker one of whose endpoints was closed amid a request
    eventually(lambda: holdings().threads == here.at_birth.threads)
    assert holdings() == here.at_birth, f"{holdings()} after closing, and {here.at_birth} at first"
