"""The memory behind a cache: an engine's table of it, and how the engine allocates and lays out its own."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv import native
from fsmkv.errors import Error, shown
from fsmkv.gpu import cuda
from fsmkv.gpu.memory import free_bytes, zeros
from fsmkv.layout.layout import Layout, view_dtype, view_shape
from fsmkv.layout.plan import CopyPlan, row_count
from fsmkv.native import linux
from fsmkv.native.plans import NativePlan, bind
from fsmkv.transports import descriptors, room

Order = Literal["HND", "NHD"]  # of head, token (N) and dim within a block


@attrs.frozen(eq=False)
class Memory:
    views: tuple[NDArray[Any], ...]  # CuPy's arrays, if it is on a device
    segment: io.FileIO | None = None  # read-only, for peers to map
    order: Order = "HND"  # of the segment
    allocation: NDArray[Any] | None = None  # all of it, if it is the engine's own host memory
    device: int | None = None
    is_read_only: bool = False
    require_unmoved: Callable[[str], None] | None = None  # raises, with that name, if its owner has left it

    def close(self) -> None:
        """The pages go when the last view of them does, so a view that outlives its cache is still safe."""
        if self.segment:
            self.segment.close()


class MemoryRegistry:
    """One engine's caches, by number."""

    def __init__(self) -> None:
        self.caches: dict[int, Memory] = {}
        self.host_layers: dict[int, native.HostLayers] = {}  # of those in host memory

    def add(self, cache: int, memory: Memory) -> native.HostLayers | None:
        """Returns its layers, if they are in host memory."""
        layers = None
        if memory.device is None:
            if memory.allocation is None:  # the engine's own cannot go away
                native.catch_faults()
            layers = self.host_layers[cache] = native.HostLayers(memory.views)
        self.caches[cache] = memory
        return layers

    def remove(self, cache: int) -> None:
        self.host_layers.pop(cache, None)
        if memory := self.caches.pop(cache, None):
            memory.close()

    def bind(self, plans: Sequence[CopyPlan]) -> list[NativePlan]:
        """Plans of caches in host memory, as the C threads take them."""
        return bind(self.host_layers, plans)

    def nbytes(self, plan: CopyPlan) -> int:
        view = self.caches[plan.cache].views[0]
        _, kv, _, _, dim = view.shape
        rows = row_count(plan.start, plan.end, plan.spacing)
        return int(len(plan.views) * rows * kv * plan.heads * dim * view.itemsize)

    def require_unmoved(self, plans: Sequence[CopyPlan]) -> None:
        """Raises `Error` if the owner of a registered tensor has moved it, so that no copy reaches it."""
        for plan in plans:
            if require_unmoved := self.caches[plan.cache].require_unmoved:
                require_unmoved("its cache")


def allocate(layout: Layout, blocks: int, order: Order, *, shared: bool) -> Memory:
    size = blocks * layout.block_bytes
    need = _need(blocks, size)

    def require_room(left: int) -> None:
        """Asked again as the pages are filled, since other ranks may be allocating too."""
        if left > (free := room.free_memory()).size:
            raise Error(f"{need}, and only {_amount(size - left + free.size)} of memory is {free.source}")

    require_room(size)
    try:
        if shared:
            writable, segment = native.uninterrupted(_new_segment, size)
            with writable, ExitStack() as on_failure:
                on_failure.enter_context(segment)
                mapping = native.Mapping(writable.fileno(), size, True, require_room)
                on_failure.pop_all()
        else:
            mapping, segment = native.Mapping(-1, size, True, require_room), None
    except (OSError, MemoryError) as problem:
        where = "shared memory" if shared else "memory"
        raise Error(f"{need} of {where}, which the system refused: {problem}") from None
    elements = np.frombuffer(mapping, view_dtype(layout))  # type: ignore[call-overload]
    return Memory(lay_out(elements, layout, blocks, order), segment, order, elements)


def allocate_on(device: int, layout: Layout, blocks: int, order: Order) -> Memory:
    size, dtype = blocks * layout.block_bytes, view_dtype(layout)
    try:
        if size > (free := free_bytes(device)):
            raise Error(f"{_need(blocks, size)}, and only {_amount(free)} is free on cuda:{device}")
        elements = zeros(device, size // dtype.itemsize, dtype)
    except cuda.CudaError as problem:
        raise Error(f"{_need(blocks, size)} on cuda:{device}, and {cuda.failure(problem)}") from None
    return Memory(lay_out(elements, layout, blocks, order), device=device)


def checked_order(value: Any) -> Order:
    if not isinstance(value, str) or value not in ("HND", "NHD"):
        raise Error(f'order must be "HND" or "NHD", not {shown(value)}')
    return "HND" if value == "HND" else "NHD"


def lay_out(elements: NDArray[Any], layout: Layout, blocks: int, order: Order) -> tuple[NDArray[Any], ...]:
    """Each layer is contiguous, and within it each block."""
    _, kv, heads, tokens, dim = view_shape(layout, blocks)
    if layout.shape:
        return tuple(elements.reshape(-1, blocks, heads, kv, tokens, dim).swapaxes(2, 3))
    if order == "HND":
        return tuple(elements.reshape(-1, blocks, kv, heads, tokens, dim))
    return tuple(elements.reshape(-1, blocks, kv, tokens, heads, dim).swapaxes(3, 4))


def _new_segment(size: int) -> tuple[io.FileIO, io.FileIO]:
    """A writable descriptor and a read-only one.

    A memfd is in no folder, so no mount's size limits it, and a killed process leaves nothing behind.
    """
    with descriptors.no_fork, ExitStack() as on_failure:
        writable = on_failure.enter_context(descriptors.as_file(linux.memfd_create("fsmkv-cache")))
        os.ftruncate(writable.fileno(), size)
        linux.seal_size(writable.fileno())  # if it shrank, whoever had it mapped would get a SIGBUS
        readable = descriptors.as_file(os.open(f"/proc/self/fd/{writable.fileno()}", os.O_RDONLY))
        on_failure.pop_all()
    return writable, readable


def _need(blocks: int, size: int) -> str:
    return f"blocks={blocks:,} needs {_amount(size)}"


def _amount(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB" if size >= 1 << 20 else f"{size:,} bytes"
