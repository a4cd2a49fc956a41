"""What staging asks of a communication library, and the pool of slots that is all the library is given."""

import contextlib
import ctypes
import importlib
import logging
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, cast

import attrs
import numpy as np

from fsmkv.errors import Error
from fsmkv.gpu.memory import Buffer
from fsmkv.transports import rdma

SLOT_BYTES = 8 << 20
MAX_SLOTS = 24  # in each direction
RESERVED_SLOTS = 16  # for links that hold none, so that stalled peers cannot starve them
MAX_RETIRED_SLOTS = 1024
MAX_DEVICE_SLOTS = 6  # in each direction, besides the others
DEVICE_POOL_BYTES = 2 * MAX_DEVICE_SLOTS * SLOT_BYTES

# Standard output is the application's.
QUIET_UCX = {"UCX_LOG_FILE": "stderr", "UCX_WARN_UNUSED_ENV_VARS": "n"}

log = logging.getLogger("fsmkv.transports")

SlotMemory = memoryview | Buffer
# Whether the library has finished with some memory. If it has failed it raises, and may yet write there.
Request = Callable[[], bool]


class Endpoint(ABC):
    """One link's connection in the library. No call waits for the peer.

    Chunks are received in the order in which they were sent. `place` is where one lies in the source's pool.
    """

    is_one_sided: ClassVar[bool] = False  # if so, a chunk that nobody wants need not be received
    can_send_device_memory = True
    route = "unknown: staged"

    @abstractmethod
    def send(self, place: int, chunk: SlotMemory) -> Request: ...

    @abstractmethod
    def receive(self, place: int, chunk: SlotMemory) -> Request: ...

    def suits_device_memory(self, place: int) -> bool:
        """Whether the chunk that lies there is best received into a slot on the device."""
        return True

    @abstractmethod
    def close(self) -> None:
        """Abort whatever can be aborted."""


@attrs.frozen(eq=False)
class StagingSlot:
    place: int  # its offset in the pool, whose device memory counts as following its host memory
    memory: SlotMemory

    def first(self, length: int) -> SlotMemory:
        return self.memory.part(0, length) if isinstance(self.memory, Buffer) else self.memory[:length]


class FreeList:
    """The slots of one direction. The last one given back goes out first, as it is still in the cache."""

    def __init__(self, slots: list[StagingSlot]) -> None:
        self.on_host = slots[::-1]
        self.on_device: list[StagingSlot] = []
        self._waiting: dict[Callable[[], object], None] = {}

    def take(self, held: int, retry: Callable[[], object], *, on_device: bool) -> StagingSlot | None:
        """A slot for a link that holds some already, or else a call of `retry` once there may be one."""
        if on_device and self.on_device:
            return self.on_device.pop()
        if len(self.on_host) > (RESERVED_SLOTS if held else 0):
            return self.on_host.pop()
        self._waiting[retry] = None
        return None

    def give_back(self, slot: StagingSlot) -> None:
        (self.on_device if isinstance(slot.memory, Buffer) else self.on_host).append(slot)
        for retry in list(self._waiting):
            if self.on_host and retry in self._waiting:
                del self._waiting[retry]
                retry()


class StagingPool:
    """An incoming slot is taken only for a chunk that is already packed, so it never waits for another.

    With a free list for each direction, engines that send to each other therefore cannot deadlock.
    """

    def __init__(self) -> None:
        self.nbytes = 2 * MAX_SLOTS * SLOT_BYTES
        self.quarantined = 0  # slots of links that have gone, which the library may still write
        self._mappings = [_new_mapping(self.nbytes)]  # and then the spares
        self.host_memory = memory = memoryview(self._mappings[0])
        self.device_memory: Buffer | None = None
        slots = [StagingSlot(at, memory[at : at + SLOT_BYTES]) for at in range(0, self.nbytes, SLOT_BYTES)]
        self.outgoing, self.incoming = FreeList(slots[:MAX_SLOTS]), FreeList(slots[MAX_SLOTS:])

    def add_device_memory(self, memory: Buffer) -> None:
        places = range(0, memory.nbytes, SLOT_BYTES)
        slots = [StagingSlot(self.nbytes + at, memory.part(at, SLOT_BYTES)) for at in places]
        self.outgoing.on_device += slots[:MAX_DEVICE_SLOTS]
        self.incoming.on_device += slots[MAX_DEVICE_SLOTS:]
        self.device_memory = memory

    def spare_for(self, retired: StagingSlot) -> memoryview | None:
        """Host memory for a new incoming slot, in place of one that is left to the library for good."""
        if len(self._mappings) > MAX_RETIRED_SLOTS:
            return None
        if isinstance(retired.memory, memoryview):
            _drop_pages(cast(mmap.mmap, retired.memory.obj), retired.place, SLOT_BYTES)
        self._mappings.append(_new_mapping(SLOT_BYTES))
        return memoryview(self._mappings[-1])

    def statistics(self) -> dict[str, int]:
        slots = 2 * (MAX_SLOTS + (MAX_DEVICE_SLOTS if self.device_memory else 0))
        free = sum(len(each.on_host) + len(each.on_device) for each in (self.outgoing, self.incoming))
        return {"slots": slots, "in_use": slots - free, "quarantined": self.quarantined}

    def close(self, *, may_be_touched: bool) -> None:
        """Free the memory. If the library may yet touch a slot, the addresses stay valid for good."""
        if may_be_touched:
            keep_for_ever(self)
        else:
            self.device_memory = None
            self.outgoing.on_device, self.incoming.on_device = [], []
        for mapping in self._mappings:
            _drop_pages(mapping, 0, len(mapping))


def address_of(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def _new_mapping(size: int) -> mmap.mmap:
    """A slot takes no memory until it is first used."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Free the memory and keep the addresses, which a library may yet touch."""
    with contextlib.suppress(OSError):  # the pages may be locked
        mapping.madvise(mmap.MADV_DONTNEED, start, size)


def load(transport: str, *modules: str) -> Any:
    """The first of the modules that is installed."""
    install = f"pip install '.[{transport}]'"
    for module in modules:
        try:
            with default_variables(**QUIET_UCX):
                return importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as problem:
            if not (isinstance(problem, ModuleNotFoundError) and f"{module}.".startswith(f"{problem.name}.")):
                cause = f"{module} does not load ({' '.join(str(problem).split())})"
                raise Error(f'transport="{transport}" cannot start: {cause}. Try: {install}') from None
    raise Error(f'transport="{transport}" needs an extra that is not installed. Get it with: {install}')


def ucx_settings(*, on_loopback: bool, **others: str) -> dict[str, str]:
    """For UCXX and NIXL. These give way to the user's own `UCX_` variables."""
    settings = {
        "MM_ERROR_HANDLING": "y",  # or UCX picks TCP even within one host
        "CMA_MEMORY_INVALIDATE": "y",  # or it copies twice there, to guard memory that a slot never gives up
        "TCP_CONN_NB": "y",  # or a peer that does not answer stops the engine's thread for minutes
        "TCP_TX_SEG_SIZE": "256k",  # Larger segments are faster.
        "TCP_RX_SEG_SIZE": "256k",
        **others,
    }
    if on_loopback:
        settings["NET_DEVICES"] = "lo"
    if rdma.has_soft_roce() and _may_use_tcp():
        # Soft-RoCE fails its datagram queues when its link goes down, at which UCX aborts the process.
        # Unless it is also denied as `aux`, UCX keeps them for setting connections up, which TCP now does.
        settings["TLS"] = "^ud,ud:aux"
    if not on_loopback and (cause := rdma.why_pinning_may_fail()):
        log.warning("UCX may fail or hang as it starts: %s.", cause)
    return {name: value for name, value in settings.items() if f"UCX_{name}" not in os.environ}


def _may_use_tcp() -> bool:
    """An RDMA device is named with its port."""
    return not all(":" in device for device in os.environ.get("UCX_NET_DEVICES", "all").split(","))


@contextlib.contextmanager
def default_variables(**variables: str) -> Iterator[None]:
    """For a library that reads its settings only from the environment, and only as it starts."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def keep_for_ever(thing: object) -> None:
    """Past even the interpreter's last collection."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
