"""The host memory behind a cache, and how the engine's own allocations are laid out."""

import io
import secrets
from typing import Any, Literal

import attrs
import numpy as np
import posix_ipc
from numpy.typing import NDArray

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.layout.layout import Layout, view_dtype, view_shape
from fsmkv.transports import descriptors, room

Order = Literal["HND", "NHD"]  # of head, token (N) and dim within a block


@attrs.frozen(eq=False)
class Memory:
    views: tuple[NDArray[Any], ...]
    segment: io.FileIO | None = None  # read-only, for peers to map
    order: Order = "HND"  # of the segment

    def close(self) -> None:
        """The pages go when the last view of them does, so a view that outlives its cache is still safe."""
        if self.segment:
            self.segment.close()


def allocate(layout: Layout, blocks: int, order: Order, *, shared: bool) -> Memory:
    size = blocks * layout.block_bytes
    need = f"blocks={blocks:,} needs {_in_mib(size)}"
    if size > (free := room.free_memory()).size:
        raise Error(f"{need}, and only {_in_mib(free.size)} of memory is {free.source}")
    try:
        mapping, segment = _new_segment(size) if shared else (native.Mapping(-1, size, True), None)
    except (OSError, MemoryError, ValueError, posix_ipc.Error) as problem:
        where = "shared memory (/dev/shm)" if shared else "memory"
        raise Error(f"{need} of {where}, which the system refused: {problem}") from None
    return Memory(lay_out(mapping, layout, blocks, order), segment, order)


def lay_out(mapping: native.Mapping, layout: Layout, blocks: int, order: Order) -> tuple[NDArray[Any], ...]:
    """Each layer is contiguous, and within it each block."""
    _, kv, heads, tokens, dim = view_shape(layout, blocks)
    elements = np.frombuffer(mapping, view_dtype(layout))  # type: ignore[call-overload]
    if order == "HND":
        return tuple(elements.reshape(-1, blocks, kv, heads, tokens, dim))
    return tuple(elements.reshape(-1, blocks, kv, tokens, heads, dim).swapaxes(3, 4))


def _new_segment(size: int) -> tuple[native.Mapping, io.FileIO]:
    # The name goes before the segment has any pages, so a killed process leaves nothing behind.
    with descriptors.no_fork:
        created = posix_ipc.SharedMemory(f"/fsmkv-{secrets.token_hex(12)}", posix_ipc.O_CREX, mode=0o600)
        writable = descriptors.as_file(created.fd)
        try:
            readable = descriptors.as_file(posix_ipc.SharedMemory(created.name, read_only=True).fd)
        finally:
            created.unlink()
    with writable:
        try:
            return native.Mapping(writable.fileno(), size, True), readable
        except BaseException:
            readable.close()
            raise


def _in_mib(size: float) -> str:
    return f"{size / (1 << 20):,.1f} MiB"
