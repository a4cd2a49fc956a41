"""The example transport keeps the contract, and each way of spoiling it is caught."""

import errno
import os
import runpy
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import fsmkv
from fsmkv.testing import BreachError
from fsmkv.testing.contract import TransportContract, suite
from fsmkv.testing.contract.suite import check_transport
from fsmkv.transports import TRANSPORTS, Transport, tcp
from support import clock
from support.contents import LAYOUT, outcome_of, scramble, tokens

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_transport.py"
example = runpy.run_path(str(EXAMPLE))
Piecewise, PiecewisePath = example["Piecewise"], example["PiecewisePath"]


class WritesAfterAStop(PiecewisePath):
    def read(self, job, sources, targets):
        super().read(job, sources, targets)
        self.host.jobs.begin(job, stop=lambda: self.disown(job))
        return True

    def disown(self, job):
        with self.lock:
            self.reads[job].append(self.reads[job][0])  # so that it never ends a second time
            self.host.jobs.report(job, errno.ECANCELED)


class ReadsAfterAStop(PiecewisePath):
    def send(self, job, tag, sources):
        super().send(job, tag, sources)
        self.host.jobs.begin(job, stop=lambda: self.disown(job))

    def disown(self, job):
        with self.lock:
            self.sends[-job] = self.sends.pop(job)
            self.host.jobs.report(job, errno.ECANCELED)


class MisplacesBytes(PiecewisePath):
    def send(self, job, tag, sources):
        super().send(job, tag, [msgspec.structs.replace(walk, views=walk.views[::-1]) for walk in sources])


class WritesPastTheRange(PiecewisePath):
    def read(self, job, sources, targets):
        self.host.memory.caches[targets[0].cache].views[0][-1] = 0
        return super().read(job, sources, targets)


class NeedsItsPeerToStop(PiecewisePath):
    def read(self, job, sources, targets):
        super().read(job, sources, targets)
        self.host.jobs.begin(job, stop=lambda: None)
        return True


class ServesInOrder(PiecewisePath):
    def send(self, job, tag, sources):
        for piece in example["pieces"](self.host, sources):
            self.connection.sendall(example["HEADER"].pack(tag, piece.nbytes) + piece.tobytes())
        self.host.jobs.report(job)


class ReportsTwice(PiecewisePath):
    def end(self, job, error=0):
        with self.lock:
            self.host.jobs.report(job, error)
            super().end(job, error)


class LeaksADescriptor(PiecewisePath):
    def close(self):
        self.leaked.append(os.dup(0))
        super().close()


def contract_of(path, patience=TransportContract.patience):
    class Spoiled(Transport):
        async def connect(self, meeting):
            return path(self.context.copy_engine, await meeting.another_connection())

    return type("Contract", (TransportContract,), {"open_path": Spoiled, "patience": patience})()


def check_named(contract, words):
    (name,) = [name for name in dir(contract) if words in name]
    return getattr(contract, name)


def test_the_example_passes_as_its_docstring_says_to_run_it():
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", EXAMPLE], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "14 passed" in run.stdout


def test_the_example_can_carry_an_engine(monkeypatch):
    monkeypatch.setitem(TRANSPORTS, "piecewise", f"{__name__}:Piecewise")
    with fsmkv.Engine(transport="piecewise") as prefill, fsmkv.Engine(transport="piecewise") as decode:
        source, target = scramble(prefill.allocate(LAYOUT, 4)), decode.allocate(LAYOUT, 4)
        prefill.offer("k", source, [3, 1])
        assert outcome_of(decode.pull(prefill.address, "k", target, [0, 2])).ok
        assert (tokens(source, [3, 1]) == tokens(target, [0, 2])).all()


@pytest.mark.parametrize(
    ("path", "check", "complaint"),
    [
        (WritesAfterAStop, "discards_what_comes_later", "a read wrote after its report"),
        (ReadsAfterAStop, "a_stopped_send", "a send read its blocks after its report"),
        (MisplacesBytes, "exactly_a_range", "bytes were misplaced"),
        (WritesPastTheRange, "exactly_a_range", "outside the range"),
        (ReportsTwice, "many_jobs", "reported twice"),
    ],
)
def test_a_broken_transport_fails(path, check, complaint):
    with pytest.raises(BreachError, match=complaint):
        check_named(contract_of(path), check)()


def test_a_stop_that_needs_the_peer_fails_and_does_not_hang():
    """The wait for a report is in real time, and the meeting's is not."""
    with clock.stopped(), pytest.raises(BreachError, match="was not reported"):
        check_named(contract_of(NeedsItsPeerToStop, patience=1.0), "with_no_help")()


def test_a_queue_in_place_of_turns_fails(monkeypatch):
    monkeypatch.setattr(suite, "ENDLESS_LAPS", 2)
    with pytest.raises(BreachError, match="a small job waited"):
        contract_of(ServesInOrder).test_a_small_job_overtakes_large_ones()


def test_a_leaked_descriptor_fails():
    LeaksADescriptor.leaked = []
    with pytest.raises(BreachError, match="descriptors were left open"):
        contract_of(LeaksADescriptor).test_no_descriptor_is_left_open()
    for descriptor in LeaksADescriptor.leaked:
        os.close(descriptor)


def test_the_plain_function_names_each_check_and_what_went_wrong(monkeypatch):
    class NoPath(Transport):
        async def connect(self, meeting):
            return None

    monkeypatch.setattr(suite, "LAPS", 2)
    passed, failed = check_transport(tcp.TcpTransport), check_transport(NoPath)
    assert set(passed.values()) == {None}
    assert passed.keys() == failed.keys()
    assert "gave no path" in failed["either end reads exactly a range"]
