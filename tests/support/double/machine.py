"""The pretended hardware: contexts, memory, streams and events."""

import ctypes
import itertools
import mmap
import os
import threading
import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from fsmkv import native
from fsmkv.gpu.kernel import MOVE
from fsmkv.gpu.memory import ROW
from support.double import cpu_kernel

KERNEL = "FSMKV_DOUBLE_KERNEL"
DEVICES = 2
IMPORTS_ARE_WRITABLE = False  # they really are, but only the daemon's workers may write to one
DEVICE_BYTES = 4 << 30
INVALID_VALUE, INVALID_CONTEXT, NO_PEER_ACCESS, INVALID_HANDLE, NOT_READY, ILLEGAL_ADDRESS = (
    1,
    201,
    217,
    400,
    600,
    700,
)

new_handle = itertools.count(0x1000).__next__
_thread = threading.local()


class Refusal(Exception):  # noqa: N818
    """Its argument is a CUDA status."""


@dataclass
class Allocation:
    addresses: range
    device: int | None  # None for pinned memory
    backing: object = None
    name: str | None = None  # of its file, if it can be exported
    is_imported: bool = False


def reset(files):
    global folder, allocations, streams, events, peers, violations, launches, running, status, has_peer_access
    folder, allocations, streams, events, peers, violations, launches = files, {}, {}, {}, set(), [], []
    running, status, has_peer_access = threading.Event(), 0, True
    running.set()


def contexts():
    return vars(_thread).setdefault("contexts", [])


def current_device():
    """The engine's threads must say which device they mean. A fault fails every later call."""
    if status:
        raise Refusal(status)
    if not contexts():
        violations.append("a call with no context")
        raise Refusal(INVALID_CONTEXT)
    return contexts()[-1]


def add(backing, device, name=None, *, is_imported=False):
    memory = np.frombuffer(backing, np.uint8)
    address = memory.ctypes.data
    allocations[address] = Allocation(
        range(address, address + len(memory)), device, backing, name, is_imported
    )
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
        (folder / allocation.name).unlink(missing_ok=True)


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


def run_kernel(device, blocks, rows, plan, moves, tiles):
    """One thread for each tile: a whole warp's work would take 32 times as long to find its addresses."""
    global status
    wait(running)
    if not status and not all(reaches(device, address) for address in [plan, *_addresses(plan, moves)]):
        violations.append(f"a kernel on device {device} used memory that it cannot reach")
        status = ILLEGAL_ADDRESS
    if not status:
        cpu_kernel.load(os.environ[KERNEL]).launch(blocks, 1, rows, plan, moves, tiles)


def _addresses(plan, moves):
    """One from each side of each move."""
    for fields in MOVE.iter_unpack(ctypes.string_at(plan, moves * MOVE.size)):
        for layers, *_, origin in fields[-20:-10], fields[-10:]:
            yield (
                ROW.unpack(ctypes.string_at(plan + layers, ROW.size))[0]
                if layers
                else (origin + fields[1]) % 2**64
            )
