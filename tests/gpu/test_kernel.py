"""The kernel: compiled by NVRTC, built for the CPU under sanitizers, and on a real GPU."""

import os
import select
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import settings

from fsmkv.gpu import cuda, kernel
from fsmkv.gpu.kernel import Flat, Move, Paged
from fsmkv.gpu.launcher import Launcher
from fsmkv.gpu.memory import ROW, DeviceLayers, allocate_on_device
from fsmkv.layout.plan import CopyPlan
from support import kernel_properties
from support.contents import PATIENCE
from support.double import cpu_kernel
from support.gpus import double_only, real_only
from support.libraries import needs

LAYERS = DeviceLayers(0, (4, 2, 2, 8, 16), 2, ROW.pack(4096, 1024, 512, 256, 32, 2) * 3)
PLAN = CopyPlan(0, (0, 2), np.array([3, 1], "<u4").tobytes(), 0, 2, 4, 12, 8, (0, 1, 2, 3))


@needs("cupy")
@pytest.mark.not_under_sanitizers  # NVRTC cannot find its built-ins through their dlopen
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_it_with_wide_accesses_and_no_local_memory(architecture):
    from cupy.cuda import compiler

    program = compiler.nvrtc.createProgram(kernel.source(), "kernel.cu", [], [])
    compiler.nvrtc.compileProgram(program, [f"-arch={architecture}"])
    ptx = compiler.nvrtc.getPTX(program).decode()
    assert compiler.nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    assert "ld.global.cg.v4" in ptx
    assert "st.global.cg.v4" in ptx
    assert ".local" not in ptx
    assert "bar.sync" not in ptx


@pytest.mark.slow
@double_only
def test_built_for_the_cpu_it_keeps_the_planners_properties_under_sanitizers(builds):
    found = subprocess.run(["c++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    sanitizing = {"LD_PRELOAD": found.stdout.strip(), "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2"}
    built, examples = cpu_kernel.build(builds, cpu_kernel.SANITIZERS), settings().max_examples
    ran = subprocess.run(
        [sys.executable, "-m", kernel_properties.__name__, built, str(examples)],
        env=os.environ | sanitizing | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert ran.stdout == "The properties hold.\n", ran.stderr
    assert "heap-buffer-overflow" in ran.stderr  # the program ends by showing that the sanitizer is watching


class RealGpu:
    def __init__(self):
        self._news = os.eventfd(0)
        self._launcher, self._arena, self._placed = Launcher(self._news), allocate_on_device(0, 64 << 20), {}
        self._launcher.open(0)

    def place(self, array):
        used = sum(-(-each.nbytes // 256) * 256 for each in self._placed.values())
        self._placed[address := self._arena.address + used] = array
        self._copy(address, array.ctypes.data, array.nbytes)
        return address

    def run(self, listed, _):
        self._launcher.copy(0, listed, 1)
        assert select.select([self._news], [], [], PATIENCE)[0]
        os.eventfd_read(self._news)
        assert self._launcher.finished() == [(1, 0)]

    def fetch(self):
        while self._placed:
            address, array = self._placed.popitem()
            self._copy(array.ctypes.data, address, array.nbytes)

    def close(self):
        self._launcher.close()
        os.close(self._news)

    def _copy(self, target, source, size):
        cuda.runtime().memcpy(target, source, size, cuda.runtime().memcpyDefault)
        cuda.runtime().deviceSynchronize()


@real_only
def test_on_a_gpu_it_keeps_the_planners_properties(gpu):
    runner = RealGpu()
    kernel_properties.check_plans(runner, 1000)
    runner.close()


@real_only
def test_a_segment_may_be_longer_than_32_bits_can_count(gpu):
    size = 5 << 30
    if gpu.cuda.runtime.memGetInfo()[0] < 3 * size:
        pytest.skip("it needs 15 GiB free on the GPU")
    source, target = gpu.arange(size // 8, dtype="u8"), gpu.zeros(size // 8, "u8")
    shape, half = (1, 1, 2, size // 256, 16), size // 2
    by_head = DeviceLayers(0, shape, 8, ROW.pack(source.data.ptr, 0, 0, half, 128, 8))
    by_token = DeviceLayers(0, shape, 8, ROW.pack(target.data.ptr, 0, 0, 128, 256, 8))
    plan = CopyPlan(0, (0,), bytes(4), 0, 2, 0, shape[3], shape[3], (0, 2, 1, 3))
    runner = RealGpu()
    gpu.cuda.runtime.deviceSynchronize()
    runner.run([Move(Paged(by_head, plan), Paged(by_token, plan), 0, size)], None)
    runner.close()
    assert (target.reshape(-1, 2, 16).swapaxes(0, 1) == source.reshape(2, -1, 16)).all()
    del source, target
    gpu.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blocks": np.array([3, 4], "<u4").tobytes()}, "a block is outside"),
        ({"blocks": bytes(4)}, "blocks do not match"),
        ({"views": (0, 3)}, "a view is outside"),
        ({"views": (-1, 0)}, "a view is outside"),
        ({"head": 1}, "heads are outside"),
        ({"head": -1}, "heads are outside"),
        ({"axes": (0, 1, 2, 4)}, "an order of axes"),
        ({"grain": 0}, "a grain"),
        ({"end": 11}, "window is outside"),
    ],
)
def test_a_plan_that_would_leave_its_cache_never_reaches_the_kernel(change, words):
    assert kernel.pack([Move(Paged(LAYERS, PLAN), Flat(0, 0), 0, 2048)]).tiles == 1
    with pytest.raises(ValueError, match=words):
        kernel.pack([Move(Paged(LAYERS, msgspec.structs.replace(PLAN, **change)), Flat(0, 0), 0, 2048)])


def test_two_plans_must_have_one_shape():
    with pytest.raises(ValueError, match="differ in shape"):
        kernel.pack(
            [Move(Paged(LAYERS, PLAN), Paged(LAYERS, msgspec.structs.replace(PLAN, views=(0,))), 0, 16)]
        )
