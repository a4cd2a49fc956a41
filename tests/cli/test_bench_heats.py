"""Heats of real processes, on small pools. The faulty drivers here are imported by those processes too."""

import os
import signal
import socket
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import attrs
import pytest

from fsmkv.cli.bench import compiled, workloads
from fsmkv.cli.bench.contenders import CONTENDERS, FSMKV_SHM, FSMKV_TCP, Package
from fsmkv.cli.bench.drivers import base, engine, memcpy
from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.running import isolation
from fsmkv.cli.bench.running.heat import Findings, Heat
from fsmkv.cli.bench.running.pair import Pair
from fsmkv.cli.bench.trials.layerwise import LayerwiseTrial
from fsmkv.cli.bench.trials.speed import SpeedTrial
from fsmkv.cli.bench.workloads import KIB, MIB, Workload

SMALL = Workload(name="small", layers=4, blocks=7, piece_bytes=8 * KIB, pool_bytes=MIB, transfers_per_turn=2)
MEMCPY = CONTENDERS[0]


def run(*trials):
    findings = Findings()
    Heat("small", list(trials), rounds=2).without_unavailable(findings).run(findings)
    return findings


def variant(**changes):
    environment = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    return SpeedTrial(attrs.evolve(MEMCPY, name="variant", environment=environment, **changes), SMALL)


class Lazy(memcpy.Receiver):
    def pull(self, transfer):
        if transfer.key != "small-3":
            super().pull(transfer)


def crashing(*_):
    print("Out of luck", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def raising(*_):
    raise ValueError("no such option")


def unloadable(*_):
    base.load("no_such_peer", advice="get it")


class Witness(memcpy.Sender):
    """Writes down where it runs."""

    def __init__(self, workload, notes):
        super().__init__(workload)
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
            notes.write_text(f"{os.getppid()} {os.getpid()} {os.readlink('/proc/self/ns/net')}")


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


@pytest.mark.parametrize("contender", CONTENDERS, ids=lambda contender: contender.name)
def test_every_contender_delivers_the_bytes(contender):
    findings = run(SpeedTrial(contender, SMALL))
    if contender.package and findings.skipped:
        pytest.skip(findings.skipped[0].reason)
    assert findings.failed == []
    (speed,) = findings.figures
    assert (speed.contender, speed.pieces, speed.bytes) == (contender.name, 28, 28 * 8 * KIB)
    assert speed.transfers == 4, "two rounds of two, without the warm-up"


@pytest.mark.parametrize(
    "name",
    [
        *("memcpy-2", "fsmkv-shm", "fsmkv-registered", "sockets-256k", "nixl-packed-shm", "mooncake-tcp"),
        *("nixl-pieces", "mpi-packed", "mpi-datatypes"),
    ],
)
def test_a_quarter_of_the_heads_is_delivered_as_in_workload_d(name):
    (contender,) = [contender for contender in CONTENDERS if contender.name == name]
    sliced = attrs.evolve(workloads.D, layers=2, blocks=5, pool_bytes=MIB)
    findings = run(SpeedTrial(contender, sliced))
    if contender.package and findings.skipped:
        pytest.skip(findings.skipped[0].reason)
    assert findings.failed == []
    assert [(speed.pieces, speed.bytes) for speed in findings.figures] == [(160, 160 * 512)]


@pytest.mark.parametrize("name", workloads.SWEEP)
def test_the_engine_is_given_the_pieces_of_the_sweep(name):
    workload = workloads.SWEEP[name]
    assert engine.layout_of(workload).block_bytes == workload.layers * workload.piece_bytes
    assert workload.nbytes == pytest.approx(32 * MIB, rel=0.1)
    assert len(set(next(workload.transfers()).source)) == workload.blocks


def test_a_transfer_that_does_nothing_fails_its_contender_and_no_other():
    findings = run(variant(receiver=partial(Lazy, threads=1)), SpeedTrial(MEMCPY, SMALL))
    (failure,) = findings.failed
    assert failure.contender == "variant"
    assert "transfer small-3 left wrong bytes" in failure.reason
    assert [speed.contender for speed in findings.figures] == [MEMCPY.name]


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


def test_a_peer_that_does_not_load_is_skipped():
    findings = run(variant(sender=unloadable))
    assert findings.failed == []
    assert findings.skipped[0].reason == "does not load (No module named 'no_such_peer'); get it"


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "needs a C compiler"), ("false", "not compile")]
)
def test_a_peer_in_c_is_skipped_without_a_compiler(monkeypatch, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UnavailableError, match=reason):
        compiled.load("sockets.c")


def test_a_peer_is_paused_between_turns_and_gone_after_them(tmp_path):
    notes = tmp_path / "notes"
    with closing(Pair(variant(sender=partial(Witness, notes=notes), package=Package("numpy", "2")))) as pair:
        for _ in range(2):
            pair.take_turn()
            *pids, _ = notes.read_text().split()
            assert states_reach("T", pids)
    assert states_reach("gone", pids)


def test_a_turn_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr("fsmkv.cli.bench.running.pair._TURN_SECONDS", 0.01)
    with (
        closing(Pair(SpeedTrial(MEMCPY, SMALL))) as pair,
        pytest.raises(TrialError, match="a turn took over"),
    ):
        pair.take_turn()


def test_a_peer_that_isolated_gets_a_network_of_its_own(tmp_path):
    notes = tmp_path / "notes"
    findings = run(variant(sender=partial(Witness, notes=notes), isolated=True))
    if findings.skipped:
        pytest.skip(findings.skipped[0].reason)
    assert findings.failed == []
    assert notes.read_text().split()[-1] != os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize(
    ("unshare", "cause"),
    [(None, "unshare is not installed"), ("#!/bin/sh\necho Not permitted >&2; exit 1", "Not permitted")],
)
def test_such_a_peer_never_starts_without_one(monkeypatch, tmp_path, unshare, cause):
    if unshare:
        (tmp_path / "unshare").write_text(unshare)
        (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    isolation.launcher.cache_clear()
    trial = variant(isolated=True)

    (skip,) = run(trial).skipped
    assert "no network namespace can be made" in skip.reason
    assert cause in skip.reason
    with pytest.raises(UnavailableError):
        Pair(trial)


def test_layers_arrive_as_they_are_computed():
    findings = run(LayerwiseTrial(FSMKV_SHM, SMALL), LayerwiseTrial(FSMKV_TCP, SMALL))
    assert findings.failed == []
    assert [each.contender for each in findings.figures] == ["fsmkv-shm", "fsmkv-tcp"]
    for each in findings.figures:
        assert each.compute_seconds >= each.serial_seconds, "compute must be at least as slow as the link"
        assert each.share == each.left_seconds / each.serial_seconds > 0
