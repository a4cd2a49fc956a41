"""Comparisons of real processes, on small pools. Those processes import the faulty sides from here."""

import os
import signal
import socket

import attrs
import pytest

from fsmkv.cli.bench.contenders import CONTENDERS, Launcher, MemcpyReceiver, MemcpySender, load
from fsmkv.cli.bench.runner import Comparison, Results
from fsmkv.cli.bench.trials import SpeedTrial
from fsmkv.cli.bench.workloads import KIB, MIB, D, Workload

SMALL = Workload(name="small", layers=4, blocks=7, piece_bytes=8 * KIB, pool_bytes=MIB, transfers_per_round=2)
MEMCPY = CONTENDERS[0]


def run(*trials, rounds=1):
    results = Results()
    Comparison("small", list(trials), rounds).without_unavailable(results).run(results)
    return results


def figures_of(*trials, rounds=1):
    """Only what needs a package or a namespace may be skipped."""
    results = run(*trials, rounds=rounds)
    contenders = [trial.contender for trial in trials]
    if results.skipped and any(each.package or type(each.launcher) is not Launcher for each in contenders):
        pytest.skip(results.skipped[0].reason)
    assert (results.failed, results.skipped) == ([], [])
    return results.figures


def check_whole_blocks(contender):
    (speed,) = figures_of(SpeedTrial(contender, SMALL), rounds=2)
    assert (speed.contender, speed.pieces, speed.bytes) == (contender.name, 28, 28 * 8 * KIB)
    assert speed.transfers == 4, "two rounds of two, without the warm-up"


def check_a_quarter_of_the_heads(contender):
    (speed,) = figures_of(
        SpeedTrial(contender, attrs.evolve(D, layers=2, blocks=5, pool_bytes=MIB)), rounds=2
    )
    assert (speed.pieces, speed.bytes) == (160, 160 * 512)


def variant(**changes):
    return SpeedTrial(attrs.evolve(MEMCPY, name="variant", **changes), SMALL)


class Lazy(MemcpyReceiver):
    def pull(self, transfer):
        if transfer.key != "small-3":
            super().pull(transfer)


def crashing(*_):
    print("Out of luck", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def raising(*_):
    raise ValueError("no such option")


def unloadable(*_):
    load("no_such_rival", advice="get it")


class Witness(MemcpySender):
    """Writes down where it runs."""

    def __init__(self, workload, notes):
        super().__init__(workload)
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
            notes.write_text(f"{os.getppid()} {os.getpid()} {os.readlink('/proc/self/ns/net')}")
