"""Copy plans and plain buffers, as the C extension takes them."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from fsmkv import native
from fsmkv.layout.dealing import Spacing
from fsmkv.layout.extent import Axes
from fsmkv.layout.plan import CopyPlan

NativePlan = tuple[native.HostLayers, tuple[int, ...], bytes, int, int, int, int, int, Axes, Spacing | None]
Checksum = ctypes.c_uint32  # to which copies add the CRC of what they move


def bind(caches: Mapping[int, native.HostLayers], plans: Sequence[CopyPlan]) -> list[NativePlan]:
    return [native_plan(caches[plan.cache], plan) for plan in plans]


def native_plan(layers: native.HostLayers, plan: CopyPlan) -> NativePlan:
    rows = plan.start, plan.end, plan.grain, plan.axes, plan.spacing
    return layers, plan.views, plan.blocks, plan.head, plan.heads, *rows


def flat(buffer: memoryview) -> list[NativePlan]:
    """A buffer as one plan: a single block, with a byte for each token."""
    size = buffer.nbytes
    layers = native.HostLayers([np.frombuffer(buffer, np.uint8).reshape(1, 1, 1, size, 1)])
    return [(layers, (0,), bytes(4), 0, 1, 0, size, size, (0, 1, 2, 3), None)]
