"""The benchmark moves what it says it moves, and its check lets nothing else through."""

import itertools
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import goals
from fsmkv.cli.bench.contenders import CONTENDERS, FSMKV_SHM, FSMKV_TCP, Package, layout_of
from fsmkv.cli.bench.runner import Pair
from fsmkv.cli.bench.scale import DIMENSIONS, Dimension, Load, ScaleTrial
from fsmkv.cli.bench.scheduler import (
    CallsTrial,
    FlightTrial,
    GilTrial,
    IdleTrial,
    ImportTrial,
    ServerTrial,
    TailTrial,
)
from fsmkv.cli.bench.trials import DaemonTrial, LayerwiseTrial, SpeedTrial
from fsmkv.cli.bench.workloads import (
    KIB,
    MIB,
    SWEEP,
    A,
    B,
    C,
    TrialError,
    Workload,
    check_and_wipe,
    fill,
    pool_in,
    private_memory,
)
from fsmkv.native import memcpy_pieces
from support.bench import (
    MEMCPY,
    SMALL,
    Lazy,
    Witness,
    check_a_quarter_of_the_heads,
    check_whole_blocks,
    crashing,
    figures_of,
    raising,
    run,
    unloadable,
    variant,
)
from support.contents import eventually
from support.libraries import needs

pytestmark = pytest.mark.slow

BY_NAME = {contender.name: contender for contender in CONTENDERS}
TINY = Workload(name="small", layers=3, blocks=4, piece_bytes=4 * KIB, pool_bytes=192 * KIB)
TRANSFER = next(TINY.transfers())


def new_pool():
    return pool_in(private_memory(TINY), TINY)


def delivered(layer_order=(0, 1, 2), source_blocks=TRANSFER.source):
    source, destination = new_pool(), new_pool()
    fill(source)
    for layer, source_layer in zip(destination, layer_order, strict=True):
        layer[TRANSFER.destination] = source[source_layer][source_blocks]
    return destination


@pytest.mark.parametrize(
    ("workload", "pieces", "piece_bytes"),
    [(A, 8192, 32 * KIB), (B, 8192, 4 * KIB), (C, 64, 4 * KIB)],
)
def test_workloads_take_scattered_pieces_that_the_last_transfer_did_not(workload, pieces, piece_bytes):
    assert (workload.pieces, workload.piece_bytes, workload.pool_bytes) == (pieces, piece_bytes, 512 * MIB)
    assert layout_of(workload).block_tokens * layout_of(workload).token_bytes == 64 * piece_bytes
    for last, transfer in itertools.pairwise(itertools.islice(workload.transfers(), 4)):
        assert transfer.key != last.key
        for before, blocks in (last.source, transfer.source), (last.destination, transfer.destination):
            indices = np.sort(workload.piece_indices(blocks))
            assert len(indices) == pieces
            assert np.diff(indices).min() > 1
            assert 0 <= indices[0] < indices[-1] < 512 * MIB // piece_bytes
            assert not set(before) & set(blocks)


def test_no_word_of_a_source_is_blank_or_like_another():
    source = new_pool()
    fill(source)
    assert np.all(source)
    assert len(np.unique(source)) == np.size(source)


def test_the_right_bytes_pass_only_once():
    destination = delivered()
    check_and_wipe(destination, TRANSFER)
    assert not np.any(destination)
    with pytest.raises(TrialError, match="wrong bytes"):
        check_and_wipe(destination, TRANSFER)


@given(
    layer=st.integers(0, TINY.layers - 1),
    block=st.sampled_from(TRANSFER.destination.tolist()),
    offset=st.integers(0, TINY.piece_bytes - 1),
    bit=st.integers(0, 7),
)
def test_one_wrong_bit_is_found_and_placed(layer, block, offset, bit):
    destination = delivered()
    destination[layer].view(np.uint8)[block, offset] ^= 1 << bit
    with pytest.raises(TrialError, match=f"layer {layer}, block {block}, .* offset {offset // 8 * 8}$"):
        check_and_wipe(destination, TRANSFER)


@pytest.mark.parametrize("mistake", [{"layer_order": (0, 2, 1)}, {"source_blocks": TRANSFER.source[::-1]}])
def test_misplaced_pieces_are_found(mistake):
    with pytest.raises(TrialError, match="wrong bytes"):
        check_and_wipe(delivered(**mistake), TRANSFER)


def test_the_reference_loop_copies_just_the_listed_pieces():
    destination = bytearray(b"......")
    memcpy_pieces(destination, np.array([2, 0]), b"aabbcc", np.array([0, 1]), 2)
    assert destination == b"bb..aa"


@pytest.mark.parametrize(
    ("written", "read", "piece_bytes"),
    [([3], [0], 2), ([0], [3], 2), ([-1], [0], 2), ([0, 1], [0], 2), ([0], [0], 0)],
)
def test_the_reference_loop_stays_inside_its_pools(written, read, piece_bytes):
    destination = bytearray(7)
    with pytest.raises(ValueError, match="inside their pools"):
        memcpy_pieces(destination, np.array(written), b"aabbccd", np.array(read), piece_bytes)
    assert not any(destination)


@pytest.mark.parametrize("name", SWEEP)
def test_the_engine_is_given_the_pieces_of_the_sweep(name):
    workload = SWEEP[name]
    assert layout_of(workload).block_bytes == workload.layers * workload.piece_bytes
    assert workload.nbytes == pytest.approx(32 * MIB, rel=0.1)
    assert len(set(next(workload.transfers()).source)) == workload.blocks


@pytest.mark.parametrize(
    "contender",
    [
        pytest.param(each, id=each.name, marks=needs(each.medium) if each.package else ())
        for each in CONTENDERS
    ],
)
def test_every_contender_delivers_the_bytes(contender):
    check_whole_blocks(contender)


@pytest.mark.parametrize("name", ["memcpy-2", "fsmkv-shm", "fsmkv-registered"])
def test_a_quarter_of_the_heads_is_delivered_as_in_workload_d(name):
    check_a_quarter_of_the_heads(BY_NAME[name])


def test_a_transfer_that_does_nothing_fails_its_contender_and_no_other():
    results = run(variant(receiver=partial(Lazy, threads=1)), SpeedTrial(MEMCPY, SMALL))
    (failure,) = results.failed
    assert failure.contender == "variant"
    assert "transfer small-3 left wrong bytes" in failure.reason
    assert [speed.contender for speed in results.figures] == [MEMCPY.name]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"receiver": crashing}, "the decode process died; its last output was: Out of luck"),
        ({"sender": crashing}, "the prefill process ended with status -9"),
        ({"receiver": raising}, "ValueError: no such option"),
        ({"sender": raising}, "ValueError: no such option"),
    ],
)
def test_a_fault_on_either_side_is_a_failure_with_its_cause(fault, reason):
    assert [failure.reason for failure in run(variant(**fault)).failed] == [reason]


def test_a_library_that_does_not_load_is_skipped():
    results = run(variant(sender=unloadable))
    assert results.failed == []
    assert results.skipped[0].reason == "does not load (No module named 'no_such_rival'); get it"


def states_reach(wanted, pids):
    def state(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except FileNotFoundError:
            return "gone"

    deadline = time.monotonic() + 10
    while not all(state(pid) == wanted for pid in pids):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def test_a_library_is_paused_between_rounds_and_gone_after_them(tmp_path):
    notes = tmp_path / "notes"
    with closing(Pair(variant(sender=partial(Witness, notes=notes), package=Package("numpy", ())))) as pair:
        for _ in range(2):
            pair.run_round()
            *pids, _ = notes.read_text().split()
            assert states_reach("T", pids)
    assert states_reach("gone", pids)


def test_a_round_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr("fsmkv.cli.bench.runner._ROUND_SECONDS", 0.01)
    with (
        closing(Pair(SpeedTrial(MEMCPY, SMALL))) as pair,
        pytest.raises(TrialError, match="a round took over"),
    ):
        pair.run_round()


def test_layers_arrive_as_they_are_computed():
    results = run(LayerwiseTrial(FSMKV_SHM, SMALL), LayerwiseTrial(FSMKV_TCP, SMALL))
    assert results.failed == []
    assert [each.contender for each in results.figures] == ["fsmkv-shm", "fsmkv-tcp"]
    for each in results.figures:
        assert each.compute_seconds >= each.serial_seconds, "compute must be at least as slow as the link"
        assert each.share == each.left_seconds / each.serial_seconds > 0


@pytest.mark.parametrize(
    ("trial", "counts"),
    [
        (CallsTrial(FSMKV_SHM, SMALL), {"offer": 2, "pull": 2}),
        (FlightTrial(FSMKV_SHM, SMALL), {"transfer": 1}),
        (GilTrial(FSMKV_SHM, SMALL), {"Python": 2, "C": 2, "switch interval": 1}),
        (TailTrial(FSMKV_TCP, SMALL, attrs.evolve(SMALL, name="stream")), {"streaming": 1, "quiet": 1}),
        (ServerTrial(FSMKV_SHM, SMALL), {"busy source": 2, "both busy": 2, "idle": 2, "cold": 2}),
        (ImportTrial(FSMKV_SHM), {"import": 1}),
        (IdleTrial(FSMKV_SHM, SMALL, seconds=0.01), {"processor": 1, "1% of the wait": 1}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_scheduler_trial_takes_the_times_that_its_goals_need(trial, counts):
    (timings,) = figures_of(trial)
    assert {what: timing.count for what, timing in timings.times.items()} == counts
    wanted = [goal.what for goal in goals.TIMING_GOALS if goal.workload == trial.name and not goal.ahead_of]
    assert [each.what for each in goals.judge_timings([timings])] == wanted


SMALL_LOADS = {
    name: Dimension(Load(**{"operations": 21, field: 2}), field) for name, (_, field) in DIMENSIONS.items()
}


def test_each_dimension_is_timed_for_offers_and_for_pulls():
    (scaling,) = figures_of(ScaleTrial(FSMKV_TCP, "time", SMALL_LOADS), rounds=2)
    assert [(each.dimension, each.call) for each in scaling.growths] == [
        *itertools.product(DIMENSIONS, ["offer", "pull"])
    ]
    for each in scaling.growths:
        assert each.usual == 2
        assert 0 < each.spread[0] <= each.ratio <= each.spread[1]


@pytest.mark.not_under_sanitizers
def test_memory_is_counted_for_each_block():
    """An open operation keeps at least the four bytes of each block's id."""
    blocks = {"blocks": Dimension(Load(operations=4, blocks=2000), "blocks")}
    (scaling,) = figures_of(attrs.evolve(ScaleTrial.of_memory(FSMKV_SHM), dimensions=blocks))
    for each in scaling.growths:
        assert 4 <= each.cost < 400
        assert 4 <= each.cost * each.ratio < 400


def test_a_load_beyond_the_limit_on_open_files_is_skipped():
    peers = {"peers": Dimension(Load(operations=10**9, peers=10**9), "peers")}
    (skip,) = run(ScaleTrial(FSMKV_SHM, "time", peers)).skipped
    assert "open files" in skip.reason


def test_the_daemon_trial_takes_every_figure_and_leaves_no_segment():
    before = set(Path("/dev/shm").glob("fsmkv-bench-*"))
    (daemon,) = figures_of(DaemonTrial(FSMKV_SHM, repeats=2, idle_seconds=0.05))
    for each in (getattr(daemon, name) for name in daemon.__struct_fields__):
        assert each.ratio == each.seconds / each.unit_seconds
    assert daemon.lock.unit_seconds > 0
    left = set(Path("/dev/shm").glob("fsmkv-bench-*")) - before
    eventually(lambda: not any(path.exists() for path in left))  # as another test's benchmark ends
