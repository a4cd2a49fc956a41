"""The planner's property tests for the kernel, wherever it runs. The program runs them on a CPU build."""

import ctypes
import itertools
import random
import sys

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fsmkv import native
from fsmkv.gpu import kernel
from fsmkv.gpu.kernel import Flat, Move, Paged
from fsmkv.gpu.memory import ROW, DeviceLayers
from fsmkv.layout import plan as planner
from fsmkv.native.plans import flat, native_plan
from support.double import cpu_kernel
from support.plans import common_slice, expected_storages, transfers

# Odd sizes, ones that allow wide accesses, and one at which a segment spans tiles.
HEAD_DIMS = (1, 3, 4, 16, 16, 528)


class Cpu:
    """Each array is where NumPy put it, with the sanitizer's guards on both sides."""

    def __init__(self, path):
        self.kernel = cpu_kernel.load(path)

    def place(self, array):
        return array.ctypes.data

    def run(self, listed, chance):
        table = kernel.pack(listed)
        if table.is_carried and chance.random() < 0.5:
            words = np.frombuffer(table.argument(0), np.uint64).copy()
        else:  # with the sanitizer's guard just behind the table
            uploaded = np.frombuffer(table.packed, np.uint64).copy()
            words = np.array([table.moves, table.tiles, uploaded.ctypes.data], np.uint64)
        grid = chance.randint(1, 3), chance.choice([1, 5, 32]), chance.randint(1, 4)
        self.kernel.launch(*grid, len(words) > 3, words.ctypes.data)

    def fetch(self):
        pass


def layers_in(runner, storages, views):
    shifts = [runner.place(storage) - storage.ctypes.data for storage in storages]
    rows = b"".join(
        ROW.pack(v.ctypes.data + shift, *v.strides) for v, shift in zip(views, shifts, strict=True)
    )
    return DeviceLayers(0, views[0].shape, views[0].itemsize, rows)


def windows(size, chance):
    step = chance.choice([1, 16, 16])
    return list(itertools.pairwise(sorted({0, size, *(chance.randrange(0, size, step) for _ in range(3))})))


def packed_by_the_cursor(views, plan, size):
    buffer, workers = np.zeros(size, np.uint8), native.Workers(1)
    workers.copy(1, [native_plan(native.HostLayers(views), plan)], flat(memoryview(buffer)))
    while not workers.finished():
        pass
    workers.close()
    return buffer


def check_a_plan(runner, transfer, chance):
    """It writes its slice and nothing else, directly or through a buffer in the order of the wire."""
    source, target = transfer
    part = common_slice(source[0], target[0])
    expected, _ = expected_storages(source, target, part)
    layers, packed = [layers_in(runner, *side[2:]) for side in transfer], []
    for plans in planner.plans_for(source[0], target[0], part):
        read, write = map(Paged, layers, plans)
        rows = planner.row_count(plans[0].start, plans[0].end, plans[0].spacing)
        size = len(part.layers) * part.heads * rows * source[3][0][0, :, 0, 0].nbytes
        if chance.random() < 0.5:
            runner.run([Move(read, write, *window) for window in windows(size, chance)], chance)
        else:
            packed.append((plans[0], buffer := np.zeros(size, np.uint8)))
            address = runner.place(buffer)
            runner.run([Move(read, Flat(address + a, 0), a, b) for a, b in windows(size, chance)], chance)
            runner.run([Move(Flat(address + a, 0), write, a, b) for a, b in windows(size, chance)], chance)
    runner.fetch()
    for plan, buffer in packed:
        assert np.array_equal(buffer, packed_by_the_cursor(source[3], plan, buffer.size))
    assert all(map(np.array_equal, target[2], expected))


def check_plans(runner, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(transfers(HEAD_DIMS), st.randoms(use_true_random=False))
    def check(transfer, chance):
        check_a_plan(runner, transfer, chance)

    check()


def check_widths(runner):
    """Each case takes the widest access that its alignment allows, and no other."""
    for shift, dim, width in (0, 64, 16), (4, 64, 4), (0, 12, 4), (2, 64, 2), (1, 64, 1), (0, 7, 1):
        storages = [np.arange(8 * 4 * 96 + 16, dtype=np.uint8), np.zeros(8 * 4 * 96 + 16, np.uint8)]
        views = [each[shift:][: 8 * 4 * 96].reshape(8, 1, 2, 2, 96)[..., :dim] for each in storages]
        plan = planner.CopyPlan(0, (0,), np.arange(8, dtype="<u4").tobytes(), 0, 2, 0, 16, 2, (0, 1, 2, 3))
        sides = [
            Paged(layers_in(runner, [each], [view]), plan) for each, view in zip(storages, views, strict=True)
        ]
        ctypes.memset(runner.kernel.stores(), 0, 17 * 8)
        runner.run([Move(*sides, 0, views[0].nbytes)], random.Random(0))
        stores = {bytes_: count for bytes_, count in enumerate(runner.kernel.stores()[:17]) if count}
        assert stores == {width: views[0].nbytes // width}, (shift, dim, stores)
        assert np.array_equal(*views)


def stray(runner):
    """Layers that claim a block more than their memory has."""
    storage = np.zeros((4, 1, 1, 1, 2048), np.uint8)
    layers = DeviceLayers(0, (5, *storage.shape[1:]), 1, layers_in(runner, [storage], [storage]).rows)
    plans = (
        planner.CopyPlan(0, (0,), bytes([block, 0, 0, 0]), 0, 1, 0, 1, 1, (0, 1, 2, 3)) for block in (0, 4)
    )
    runner.run([Move(*(Paged(layers, plan) for plan in plans), 0, 2048)], random.Random(0))


if __name__ == "__main__":
    cpu = Cpu(sys.argv[1])
    check_widths(cpu)
    check_plans(cpu, int(sys.argv[2]))
    print("The properties hold.", flush=True)
    stray(cpu)
