"""The example transport keeps the contract, and each way of spoiling it is caught."""

import ast
import errno
import os
import runpy
import subprocess
import sys
import zlib
from pathlib import Path

import msgspec
import pytest

import fsmkv
from fsmkv.testing import BreachError, contract
from fsmkv.testing.contract import TransportContract, check_transport
from fsmkv.transports import Transport, tcp
from support import clock, surface

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_transport.py"
example = runpy.run_path(str(EXAMPLE))
PiecewiseConnection = example["PiecewiseConnection"]


class WritesAfterAStop(PiecewiseConnection):
    def read(self, job, sources, targets):
        super().read(job, sources, targets)
        self.context.begin(job, stop=lambda: self.disown(job))
        return True

    def disown(self, job):
        with self.lock:
            self.reads[job].append(self.reads[job][0])  # so that it never ends a second time
            self.context.report(job, errno.ECANCELED)


class ReadsAfterAStop(PiecewiseConnection):
    def send(self, job, tag, sources):
        super().send(job, tag, sources)
        self.context.begin(job, stop=lambda: self.disown(job))

    def disown(self, job):
        with self.lock:
            self.sends[-job] = self.sends.pop(job)
            self.context.report(job, errno.ECANCELED)


class MisplacesBytes(PiecewiseConnection):
    def send(self, job, tag, sources):
        super().send(job, tag, [msgspec.structs.replace(plan, views=plan.views[::-1]) for plan in sources])


class WritesPastTheRange(PiecewiseConnection):
    def read(self, job, sources, targets):
        self.context.layers(targets[0].cache)[0][-1] = 0
        return super().read(job, sources, targets)


class NeedsItsPeerToStop(PiecewiseConnection):
    def read(self, job, sources, targets):
        super().read(job, sources, targets)
        self.context.begin(job, stop=lambda: None)
        return True


class ServesInOrder(PiecewiseConnection):
    def send(self, job, tag, sources):
        for piece in self.context.pieces(sources):
            payload = piece.tobytes()
            self.peer.sendall(example["HEADER"].pack(tag, len(payload), zlib.crc32(payload)) + payload)
        self.context.report(job)


class ReportsTwice(PiecewiseConnection):
    def end(self, job, error=0):
        with self.lock:
            self.context.report(job, error)
            super().end(job, error)


class LeaksADescriptor(PiecewiseConnection):
    def close(self):
        self.leaked.append(os.dup(0))
        super().close()


def contract_of(spoiled, patience=TransportContract.patience):
    class Spoiled(Transport):
        async def connect(self, negotiation):
            return spoiled(self.context, negotiation.link, await negotiation.new_socket())

    return type("Contract", (TransportContract,), {"transport": Spoiled, "patience": patience})()


def check_named(contract, words):
    (name,) = [name for name in dir(contract) if words in name]
    return getattr(contract, name)


def test_the_example_passes_as_its_docstring_says_to_run_it():
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", EXAMPLE], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "15 passed" in run.stdout


def test_the_example_serves_a_pull_when_it_is_run():
    run = subprocess.run([sys.executable, "-W", "error", EXAMPLE], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("Pulled 65,536 bytes over piecewise.\n", "")


def test_the_example_imports_only_public_names():
    for node in ast.walk(ast.parse(EXAMPLE.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fsmkv"):
            assert node.module in surface.MODULES
            assert {name.name for name in node.names} <= set(sys.modules[node.module].__all__)


def test_a_contract_with_no_transport_says_what_to_set():
    with pytest.raises(fsmkv.Error, match=r"TransportContract\.transport must be a subclass"):
        TransportContract().test_a_send_is_reported_too()


@pytest.mark.parametrize(
    ("spoiled", "check", "complaint"),
    [
        (WritesAfterAStop, "discards_what_comes_later", "a read wrote after its report"),
        (ReadsAfterAStop, "a_stopped_send", "a send read its blocks after its report"),
        (MisplacesBytes, "exactly_a_range", "bytes were misplaced"),
        (WritesPastTheRange, "exactly_a_range", "outside the range"),
        (ReportsTwice, "many_jobs", "reported twice"),
    ],
)
def test_a_broken_transport_fails(spoiled, check, complaint):
    with pytest.raises(BreachError, match=complaint):
        check_named(contract_of(spoiled), check)()


def test_a_stop_that_needs_the_peer_fails_and_does_not_hang():
    """The wait for a report is in real time, and the negotiation's is not."""
    with clock.stopped(), pytest.raises(BreachError, match="was not reported"):
        check_named(contract_of(NeedsItsPeerToStop, patience=1.0), "with_no_help")()


def test_a_queue_in_place_of_turns_fails(monkeypatch):
    monkeypatch.setattr(contract, "ENDLESS_LAPS", 2)
    with pytest.raises(BreachError, match="a small job waited"):
        contract_of(ServesInOrder).test_a_small_job_overtakes_large_ones()


def test_a_leaked_descriptor_fails():
    LeaksADescriptor.leaked = []
    with pytest.raises(BreachError, match="descriptors were left open"):
        contract_of(LeaksADescriptor).test_no_descriptor_is_left_open()
    for descriptor in LeaksADescriptor.leaked:
        os.close(descriptor)


def test_the_plain_function_names_each_check_and_what_went_wrong(monkeypatch):
    class NoConnection(Transport):
        async def connect(self, negotiation):
            return None

    monkeypatch.setattr(contract, "LAPS", 2)
    passed, failed = check_transport(tcp.TcpTransport), check_transport(NoConnection)
    assert set(passed.values()) == {None}
    assert passed.keys() == failed.keys()
    assert "gave no Connection" in failed["either end reads exactly a range"]
