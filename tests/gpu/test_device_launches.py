"""What a launch costs, counted in calls and wake-ups, and how much of a GPU it takes."""

import ctypes
import itertools
import os
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import fsmkv
from fsmkv import Status, native
from fsmkv.cli.bench.workloads import A, B, D
from fsmkv.gpu import cuda, kernel, launcher
from fsmkv.gpu.sharing import _exported_here
from fsmkv.runtime import driver
from support import double, gpus, internals
from support.contents import LAYOUT, eventually
from support.double import library, machine
from support.gpus import GPU, double_only, has_arrived
from support.pairs import ends, succeed

LARGE = fsmkv.Layout(2, 4, 128, "bfloat16", 64)  # 256 KiB a block
ENTER = ["cuCtxPushCurrent_v2", "cuThreadExchangeStreamCaptureMode"]
LAUNCH = ["cuLaunchKernel", "cuStreamWriteValue32_v2", "cuEventRecord"]
LEAVE = ["cuThreadExchangeStreamCaptureMode", "cuCtxPopCurrent_v2"]
SLOW_CALLS = {"hostAlloc", "malloc", "deviceEnablePeerAccess", "cuIpcOpenMemHandle_v2", "cuMemSetAccess"}

pytestmark = [double_only, pytest.mark.usefixtures("gpu")]


def calls_here():
    return [name for name, thread in list(machine.calls) if thread == threading.current_thread().name]


@pytest.fixture
def no_sleeper_wakes(monkeypatch):
    """The threads that sleep on events stay asleep. List it after the engines."""
    may_wake = threading.Event()
    monkeypatch.setattr(library.Driver, "cuEventSynchronize", lambda event: may_wake.wait())
    yield
    may_wake.set()


@pytest.mark.parametrize(("blocks", "uploads"), [(3, []), (600, ["cuMemcpyHtoDAsync_v2"])])
def test_a_launch_makes_no_call_through_cupy_and_uploads_only_a_large_table(make_engine, blocks, uploads):
    engine, layout = make_engine(), fsmkv.Layout(1, 1, 8, "float16", 1)
    source, target = (engine.allocate(layout, blocks, device=GPU) for _ in range(2))
    sent = range(blocks)[::-1]
    gpus.scramble(source)
    double.settle()
    machine.calls.clear()
    succeed(engine.copy("key", source, sent, target, range(blocks)))
    assert calls_here() == ENTER + uploads + LAUNCH + LEAVE
    assert has_arrived(source, sent, target, range(blocks))


@pytest.mark.parametrize("workload", [A, B, D], ids=lambda workload: workload.name)
def test_the_benchmarks_tables_need_no_upload(make_engine, workload):
    engine, layout = make_engine(), fsmkv.Layout(workload.layers, 1, 8, "float16", 1)
    source, target = (engine.allocate(layout, workload.blocks, device=GPU) for _ in range(2))
    succeed(engine.copy("key", source, range(workload.blocks)[::-1], target, range(workload.blocks)))
    assert ("cuLaunchKernel" in calls_here(), "cuMemcpyHtoDAsync_v2" in calls_here()) == (True, False)


@pytest.mark.parametrize("name", ["cuMemcpyHtoDAsync_v2", "cuLaunchKernel", "cuEventRecord"])
def test_a_launch_keeps_the_gil(name):
    """The call under test answers 1 if it has the GIL, and `sched_yield` stands for the rest."""
    libc, mark = ctypes.CDLL(None), ctypes.c_uint32()
    functions = [
        ctypes.pythonapi.PyGILState_Check if each == name else libc.sched_yield for each in cuda.WAITER_CALLS
    ]
    packed = struct.pack(
        f"{len(functions)}P", *(ctypes.cast(each, ctypes.c_void_p).value for each in functions)
    )
    waiter = native.CudaEventWaiter(news := os.eventfd(0))
    stream = 0, 0, ctypes.addressof(mark)
    assert waiter.launch(1, packed, 0, stream, (0, 1, (1, 1), b""), (0, 0, 1), False) == 1
    waiter.close(True)
    os.close(news)


def test_no_call_keeps_the_gil_while_a_free_could_hold_it_up(make_engine, monkeypatch):
    """A free waits for the device, which may be waiting for Python. Here a call with the GIL fails."""
    engine, is_freeing, may_free, free = make_engine(), threading.Event(), threading.Event(), machine.free
    cache, freed = (engine.allocate(LAYOUT, 2, device=GPU) for _ in range(2))
    device, check = internals.copy_engine(engine).gpu.launcher.devices[0], "PyGILState_Check"
    packed, context = device.driver_and_context
    functions = np.frombuffer(packed, np.uint64).copy()
    functions[cuda.WAITER_CALLS.index("cuLaunchKernel")] = ctypes.cast(
        ctypes.pythonapi[check], ctypes.c_void_p
    ).value
    device.driver_and_context = functions.tobytes(), context
    double.settle()

    def open_library(*, keep_gil):
        probe = (ctypes.PyDLL if keep_gil else ctypes.CDLL)(None)[check]
        return SimpleNamespace(**vars(library.driver) | {"cuMemRelease": probe})

    with monkeypatch.context() as patched:
        patched.setattr(cuda, "open_library", open_library)
        patched.setattr(cuda, "_function", cuda._function.__wrapped__)
        patched.setattr(machine, "free", lambda at: is_freeing.set() or (may_free.wait() and free(at)))
        try:
            ends(engine.copy("before", cache, [0], cache, [1]), Status.FAILED, naming="CUDA_ERROR_1")
            with pytest.raises(cuda.CudaError):
                cuda.call("cuMemRelease", 0)
            freed.close()
            eventually(is_freeing.is_set)
            succeed(engine.copy("meanwhile", cache, [0], cache, [1]))
            cuda.call("cuMemRelease", 0)
        finally:
            may_free.set()
        double.settle()
        ends(engine.copy("after", cache, [0], cache, [1]), Status.FAILED, naming="CUDA_ERROR_1")


@pytest.mark.parametrize("way", ["poll", "wait"])
def test_a_caller_sees_a_kernel_end_with_no_help_from_another_thread(make_engine, no_sleeper_wakes, way):
    engine = make_engine()
    source, target = (
        gpus.scramble(engine.allocate(LAYOUT, 2, device=GPU)),
        engine.allocate(LAYOUT, 2, device=GPU),
    )
    with internals.progress_thread_held(engine):
        for turn in range(launcher.MAX_COPY_STREAMS + 1):
            machine.running.clear()
            copy = engine.copy(f"{turn}", source, [0, 1], target, [1, 0])
            assert engine.poll(0) == []  # the stream's earlier mark counts for nothing
            machine.running.set()
            cuda.runtime().deviceSynchronize()
            (outcome,) = engine.poll(0) if way == "poll" else [copy.wait(5)]
            assert outcome.ok
    assert has_arrived(source, [0, 1], target, [1, 0])


def test_a_device_that_cannot_set_marks_still_ends_its_copies(make_engine, monkeypatch):
    monkeypatch.setattr(library.Driver, "cuStreamWriteValue32_v2", gpus.refusal(801))
    engine = make_engine()
    cache = engine.allocate(LAYOUT, 2, device=GPU)
    succeed(engine.copy("key", cache, [0], cache, [1]))


def test_a_launch_that_fails_half_way_ends_only_after_its_kernel(make_engine, monkeypatch):
    engine = make_engine()
    source, target = (
        gpus.scramble(engine.allocate(LAYOUT, 1, device=GPU)),
        engine.allocate(LAYOUT, 1, device=GPU),
    )
    with monkeypatch.context() as patched:
        patched.setattr(library.Driver, "cuEventRecord", gpus.refusal(machine.OUT_OF_MEMORY))
        for turn in range(launcher.MAX_COPY_STREAMS):
            ends(engine.copy(f"{turn}", source, [0], target, [0]), Status.FAILED, naming="CUDA_ERROR_2")
            assert has_arrived(source, [0], target, [0])
    succeed(engine.copy("no stream is lost", source, [0], target, [0]))


@pytest.mark.parametrize(("place", "spins"), [(GPU, True), ("cpu", False)])
def test_a_caller_spins_for_a_large_kernel_unless_it_crosses_the_bus(make_engine, monkeypatch, place, spins):
    prefill, decode, answers = make_engine(), make_engine(), []
    source, target = decode.allocate(LARGE, 5, device=place), decode.allocate(LARGE, 5, device=GPU)
    spin_for = driver.Driver._spin_for
    monkeypatch.setattr(
        driver.Driver, "_spin_for", lambda *given: answers.append(spin_for(*given)) or answers[-1]
    )
    succeed(decode.copy("key", source, range(5), target, range(5)))
    assert answers == [spins]
    if spins:
        source = prefill.allocate(LARGE, 5, device=GPU)
        for key in "first", "once it is mapped":
            succeed(prefill.offer(key, source, range(5)), decode.pull(prefill.address, key, target, range(5)))
        assert answers[-1]


@pytest.mark.parametrize("way", ["copy", "within a process", "ipc"])
@pytest.mark.parametrize("place", ["cuda:0", "cuda:1", "cpu"])
def test_only_a_copy_within_one_gpu_may_take_all_of_it(make_engine, monkeypatch, way, place):
    if way == "ipc":
        monkeypatch.setattr(_exported_here, "get", lambda token: None)
    decode = make_engine()
    prefill = decode if way == "copy" else make_engine()
    source, target = prefill.allocate(LARGE, 5, device=place), decode.allocate(LARGE, 5, device=GPU)
    for key, blocks in ("long", range(5)), ("short", range(1)):
        if way == "copy":
            succeed(decode.copy(key, source, blocks, target, blocks))
        else:
            succeed(prefill.offer(key, source, blocks), decode.pull(prefill.address, key, target, blocks))
    bounded = [kernel.MAX_BLOCKS_ACROSS_THE_BUS, kernel.MAX_BLOCKS_OF_A_SHORT_CROSSING]
    assert machine.grids == ([40, 8] if place == GPU else bounded)


def test_long_crossings_take_turns_and_a_short_one_overtakes_them(make_engine, make_model):
    engine, model, count = make_engine(), make_model(), launcher.MAX_STREAMS_FILLING_THE_BUS + 2
    source, target = (
        engine.allocate(LARGE, 5, device="cuda:1"),
        engine.allocate(LARGE, 5 * count + 1, device=GPU),
    )
    for stream in internals.copy_engine(engine).gpu.launcher.devices[0].filling_the_bus.idle:
        model.pause(stream)
    *long, cancelled = (
        engine.copy(f"{n}", source, range(5), target, range(5 * n, 5 * n + 5)) for n in range(count)
    )
    assert machine.grids == [kernel.MAX_BLOCKS_ACROSS_THE_BUS] * launcher.MAX_STREAMS_FILLING_THE_BUS
    succeed(engine.copy("short", source, [0], target, [5 * count]))
    cancelled.cancel()
    ends(cancelled, Status.CANCELLED)
    model.resume()
    succeed(*long)


def test_no_caller_and_no_progress_thread_maps_or_pins(prefill, decode, monkeypatch):
    monkeypatch.setattr(_exported_here, "get", lambda token: None)
    monkeypatch.setattr(launcher, "_TABLE_BYTES", 4096)
    layout, blocks = fsmkv.Layout(1, 1, 8, "float16", 1), range(1200)
    source = prefill.allocate(layout, len(blocks), device=GPU)
    target, other = (decode.allocate(layout, len(blocks), device=place) for place in (GPU, "cuda:1"))
    pageable = decode.register(layout, np.zeros((1, len(blocks), 2, 1, 1, 8), "f2"))
    machine.calls.clear()
    succeed(prefill.offer("key", source, blocks), decode.pull(prefill.address, "key", target, blocks))
    succeed(
        *(decode.copy(f"{n}", target, blocks, cache, blocks) for n, cache in enumerate([other, pageable]))
    )
    slow = {(name, thread) for name, thread in list(machine.calls) if name in SLOW_CALLS}
    assert {"hostAlloc", "malloc"} <= {name for name, _ in slow}
    assert {thread for _, thread in slow} <= {"fsmkv-map", "fsmkv-pin"}


def test_a_source_pins_its_slots_when_it_is_linked(make_engine):
    prefill, decode = make_engine(transport="tcp"), make_engine()
    prefill.offer("key", prefill.allocate(LAYOUT, 1, device=GPU), [0])
    succeed(decode.link(prefill.address))
    eventually(lambda: len(internals.copy_engine(prefill).gpu.slots.spare) == 3)


def test_a_copy_fails_if_no_slot_can_be_pinned_and_the_next_tries_again(make_engine, monkeypatch):
    engine, keys = make_engine(), map(str, itertools.count())
    source = engine.allocate(LAYOUT, 1, device=GPU)
    target = engine.register(LAYOUT, [layer.get() for layer in source.layers])
    with monkeypatch.context() as patched:
        patched.setattr(cuda.runtime(), "hostAlloc", library.raising(gpus.refusal(machine.OUT_OF_MEMORY)))
        ends(engine.copy(next(keys), source, [0], target, [0]), Status.FAILED, naming="CUDA_ERROR_2")
    succeed(engine.copy(next(keys), source, [0], target, [0]))


def test_no_call_could_spoil_a_graph_that_is_being_captured(prefill, decode, make_model, monkeypatch):
    monkeypatch.setattr(_exported_here, "get", lambda token: None)
    model = make_model()
    source, target = prefill.allocate(LAYOUT, 1, device=GPU), decode.allocate(LAYOUT, 1, device=GPU)
    resume, written = model.pause(), model.record()
    machine.is_capturing = True
    offer = prefill.offer("key", source, [0], after=written)
    resume()
    succeed(offer, decode.pull(prefill.address, "key", target, [0]))
    assert (machine.violations, machine.this_thread().capture_mode) == ([], machine.GLOBAL_CAPTURE_MODE)
