"""The pretended hardware: contexts, memory, streams and events."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import struct
import threading
import time
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from fsmkv import native
from fsmkv.gpu.kernel import MOVE
from support.double import cpu_kernel

KERNEL = "FSMKV_DOUBLE_KERNEL"
LACKING = "FSMKV_DOUBLE_LACKING"  # by which a test tells the processes that it starts what to do without
DEVICES = 1 if os.environ.get(LACKING) == "a second GPU" else 2
IMPORTS_ARE_WRITABLE = False  # they really are, but only the daemon's workers may write to one
DEVICE_BYTES = 4 << 30
INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT, NO_PEER_ACCESS = 1, 2, 101, 201, 217
INVALID_HANDLE, NOT_FOUND, NOT_READY, ILLEGAL_ADDRESS, CAPTURED_EVENT = 400, 500, 600, 700, 907
GLOBAL_CAPTURE_MODE, RELAXED_CAPTURE_MODE = 0, 2

new_handle = itertools.count(0x1000).__next__
_threads = {}  # not a `threading.local`, which a thread of C's would lose between two calls


class Refusal(Exception):  # noqa: N818
    """Its argument is a CUDA status."""


@dataclass
class Allocation:
    addresses: range
    device: int | None  # None for pinned memory
    backing: object = None
    name: str | None = None  # of its file, if it can be exported
    in_use: object = None  # for an import, its file, with a lock that the owner can see
    piece: int | None = None  # the handle of what is mapped there, if it is not from cudaMalloc


def reset(files):
    global folder, allocations, pieces, reservations, streams, events, functions, peers, violations, running
    folder, allocations, pieces, reservations, streams, events, functions = files, {}, {}, {}, {}, {}, {}
    peers, violations, running = set(), [], threading.Event()
    recover()


def recover():
    """Undoes what a test has staged."""
    global status, has_peer_access, is_capturing, launches, grids, calls
    status, has_peer_access, is_capturing = 0, os.environ.get(LACKING) != "peer access", False
    launches, grids = [], []  # the device of each launch, and its blocks
    calls = deque(maxlen=10_000)  # the name of each, and of its thread
    contexts().clear()
    peers.clear()
    running.set()


def this_thread():
    new = SimpleNamespace(contexts=[], capture_mode=GLOBAL_CAPTURE_MODE)
    return _threads.setdefault(threading.get_native_id(), new)


def thread_name():
    """Python's `current_thread` would remember each thread of C's for ever."""
    return getattr(threading._active.get(threading.get_ident()), "name", "C")


def contexts():
    return this_thread().contexts


def current_device():
    """The engine's threads must say which device they mean. A fault fails every later call."""
    if status:
        raise Refusal(status)
    if not contexts():
        violations.append("a call with no context")
        raise Refusal(INVALID_CONTEXT)
    if is_capturing and this_thread().capture_mode != RELAXED_CAPTURE_MODE:
        violations.append("a call that could spoil another thread's capture")
    return contexts()[-1]


def add(backing, device, name=None, *, in_use=None):
    memory = np.frombuffer(backing, np.uint8)
    address = memory.ctypes.data
    allocations[address] = Allocation(range(address, address + len(memory)), device, backing, name, in_use)
    return address


def allocate(size, device):
    if device is None:
        return add(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), None)
    name = f"{os.getpid()}-{new_handle()}-{device}"
    with open(folder / name, "w+b") as file:
        return add(native.Mapping(file.fileno(), size, True), device, name)


def free(address):
    allocation = allocations.pop(address, None)
    if allocation and allocation.name:
        with contextlib.suppress(FileNotFoundError), open(folder / allocation.name) as file:
            os.unlink(file.name)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                violations.append("the freeing of memory whose IPC handle is still open")


def holding(address):
    return next((each for each in list(allocations.values()) if address in each.addresses), None)


def reaches(device, address):
    allocation = holding(address)
    if allocation is None:
        return False
    return allocation.device in (None, device) or bool(
        allocation.name and (device, allocation.device) in peers
    )


class Stream:
    """Its work runs later, in order, on a thread that lasts while there is some."""

    def __init__(self, device):
        self.device = device
        self._work, self._lock = deque(), threading.Lock()

    def enqueue(self, work):
        with self._lock:
            self._work.append(work)
            if len(self._work) == 1:
                threading.Thread(target=self._run, name="double-stream", daemon=True).start()

    def mark(self):
        if len(self._work) > 2 * 56:  # a wait and a record, each time
            violations.append("more pending records than a real stream takes without blocking its caller")
        passed = threading.Event()
        self.enqueue(lambda: setattr(passed, "at", time.perf_counter()) or passed.set())
        return passed

    def _run(self):
        while True:
            self._work[0]()
            with self._lock:
                self._work.popleft()
                if not self._work:
                    return


def stream(handle):
    if handle not in streams or streams[handle].device != current_device():
        violations.append(f"the use of stream {handle}, which is not one of this device's own")
        raise Refusal(INVALID_HANDLE)
    return streams[handle]


def wait(passed):
    """A fault ends every wait."""
    while passed and not status and not passed.wait(0.05):
        pass
    return status


def cpu():
    return cpu_kernel.load(os.environ[KERNEL])


def run_kernel(device, blocks, rows, is_carried, argument):
    """One thread for each tile: a whole warp's work would take 32 times as long to find its addresses."""
    global status
    wait(running)
    moves, _, uploaded = struct.unpack_from("3Q", argument)
    table = ctypes.addressof(argument) + 16 if is_carried else uploaded
    used = itertools.chain([] if is_carried else [table], _addresses(table, moves))
    if not status and not all(reaches(device, address) for address in used):
        violations.append(f"a kernel on device {device} used memory that it cannot reach")
        status = ILLEGAL_ADDRESS
    if not status:
        cpu().launch(blocks, 1, rows, is_carried, argument)


def _addresses(table, moves):
    """One from each side of each move."""
    for fields in MOVE.iter_unpack(ctypes.string_at(table, moves * MOVE.size)):
        for addresses, *_, origin in fields[-24:-12], fields[-12:]:
            listed = ctypes.c_uint64.from_address(table + addresses)
            yield listed.value if addresses else (origin + fields[1]) % 2**64
