"""A walk together with who can reach its memory, and the choice of a device for each copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsmkv import native
from fsmkv.gpu import cuda, moves
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.memory import NativeWalk, native_walk


class BoundPlan(NamedTuple):
    """Pinned host memory has both pools."""

    walk: CopyPlan
    nbytes: int
    cpu: native.Pool | None
    gpu: moves.DevicePool | None

    @property
    def device(self) -> int:
        assert self.gpu
        assert self.gpu.device is not None
        return self.gpu.device

    @property
    def on_host(self) -> NativeWalk:
        assert self.cpu
        return native_walk(self.cpu, self.walk)

    @property
    def leg(self) -> moves.Leg:
        assert self.gpu
        return moves.Leg(self.gpu, self.walk)


def reaches(device: int, pool: moves.DevicePool | None) -> bool:
    if pool is None:
        return False
    return (
        pool.device is None or pool.device == device or (pool.is_plain and cuda.can_read(device, pool.device))
    )


def device_between(source: BoundPlan, target: BoundPlan) -> int | None:
    """One whose kernel reaches both. The target's comes first, so that only an owner writes its memory."""
    for own, other in (target.gpu, source.gpu), (source.gpu, target.gpu):
        if own and own.device is not None:
            return own.device if reaches(own.device, other) else None
    return None


def cut(
    stretches: Sequence[BoundPlan], offset: int, nbytes: int
) -> Iterator[tuple[BoundPlan, int, int, int]]:
    """Each stretch that a window touches: its first byte and its end there, and their place in the window."""
    if not 0 <= offset < offset + nbytes <= sum(stretch.nbytes for stretch in stretches):
        raise ValueError("the window is outside the walks")
    for stretch in stretches:
        start, stop = max(offset, 0), min(offset + nbytes, stretch.nbytes)
        if start < stop:
            yield stretch, start, stop, start - offset
        offset -= stretch.nbytes
