"""`Simulation` as a user meets it."""

import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import fsmkv
from fsmkv import Status
from fsmkv.testing import Faults, Simulation
from fsmkv.transports.tcp import TcpTransport

LAYOUT = fsmkv.Layout(layers=3, kv_heads=4, head_dim=2, dtype="int32", block_tokens=4)
EXAMPLE = Path(__file__).parents[2] / "examples" / "test_my_scheduler.py"


class Pair:
    def __init__(self, simulation, **options):
        self.prefill, self.decode = simulation.engine(**options), simulation.engine(**options)
        self.source, self.target = (
            self.prefill.allocate(LAYOUT, 8),
            self.decode.allocate(LAYOUT, 8, order="NHD"),
        )
        for number, layer in enumerate(self.source.layers):
            layer[...] = np.arange(1, layer.size + 1).reshape(layer.shape) + 1000 * number

    def start(self, key="k", **options):
        offer = self.prefill.offer(key, self.source, [7, 3, 5], aux=b"first token")
        return offer, self.decode.pull(self.prefill.address, key, self.target, [0, 1, 2], **options)


@pytest.fixture
def simulation():
    with Simulation(seed=1) as simulation:
        yield simulation


@pytest.fixture
def pair(simulation, transport):
    return Pair(simulation, transport=transport)


def run_until(simulation, operation, state):
    while operation.state != state:
        assert not operation.outcome
        simulation.run(1e-6)


def test_bytes_really_move(pair, transport):
    offer, pull = pair.start()
    assert pull.wait().aux == b"first token"
    assert offer.wait().ok
    assert isinstance(pair.decode, fsmkv.Engine)
    assert pair.decode.stats()["transports"] == {pair.prefill.address: transport}
    for source, target in zip(pair.source.layers, pair.target.layers, strict=True):
        assert (target[:3] == source[[7, 3, 5]]).all()
        assert not target[3:].any()


def test_block_sizes_and_ranks_may_differ(simulation, pair):
    layout = fsmkv.Layout(3, 4, 2, "int32", block_tokens=6, tp=2, tp_rank=1)
    half = pair.decode.allocate(layout, 2)
    pair.prefill.offer("k", pair.source, [7, 3, 5], keep=True)
    assert pair.decode.pull(pair.prefill.address, "k", half, [0, 1]).wait().ok
    sent = np.concatenate(pair.source.layers[2][[7, 3, 5]], axis=2)
    assert (np.concatenate(half.layers[2], axis=2) == sent[:, 2:]).all()


def test_it_needs_no_thread_socket_or_clock(monkeypatch):
    with monkeypatch.context() as patch:
        for owner, name in ((threading.Thread, "start"), (socket, "socket"), (time, "monotonic")):
            patch.setattr(owner, name, None)
        pair = Pair(Simulation())
        outcome = pair.start()[1].wait()
        pair.decode.close()
    assert outcome.ok


def test_waiting_lets_virtual_time_pass(simulation, pair):
    pull = pair.decode.pull(pair.prefill.address, "never offered", pair.target, [0], timeout=100)
    assert pair.decode.poll(timeout=10) == []
    assert pull.wait(timeout=20) is None
    assert simulation.now == 30
    assert pull.wait().status is Status.TIMEOUT
    assert 90 < simulation.now < 110


def test_a_loop_that_only_polls_gets_its_outcome_once(pair):
    pair.start()
    assert [outcome.ok for _ in range(100) for outcome in pair.decode.poll()] == [True]


def test_a_wait_that_could_never_end_raises(pair):
    with pytest.raises(fsmkv.Error, match="no timeout"):
        pair.decode.poll(timeout=None)


def test_close_lets_old_work_finish_for_as_long_as_it_is_told(pair):
    _, pull = pair.start()
    stuck = pair.decode.expect("never pushed", pair.target, [4])
    pair.decode.close(timeout=2)
    assert (pull.outcome.status, stuck.outcome.status) == (Status.OK, Status.CANCELLED)
    assert not pair.decode.crashed
    with pytest.raises(fsmkv.Error, match="closed"):
        pair.decode.expect("more", pair.target, [4])


def test_a_crash_fails_both_sides_and_a_restart_serves_again(simulation, pair):
    offer, pull = pair.start()
    run_until(simulation, pull, "COPYING")
    simulation.crash(pair.prefill)
    assert (offer.outcome.status, pull.wait().status) == (Status.FAILED, Status.PEER_LOST)
    assert pair.prefill.crashed
    with pytest.raises(fsmkv.Error, match="crashed"):
        pair.start()

    address, pair.prefill = pair.prefill.address, simulation.restart(pair.prefill)
    pair.source = pair.prefill.allocate(LAYOUT, 8)
    assert pair.prefill.address == address
    assert pair.start()[1].wait().ok


def test_a_paused_engine_acts_on_its_calls_once_it_resumes(simulation, pair):
    simulation.pause(pair.decode)
    _, pull = pair.start()
    assert pull.wait(timeout=5) is None
    simulation.resume(pair.decode)
    assert pull.wait().ok


def test_a_pause_can_end_by_itself(simulation, pair):
    simulation.pause(pair.prefill, seconds=2)
    assert pair.start()[1].wait().ok
    assert 2 < simulation.now < 3


def test_a_cut_fails_one_link_which_the_next_call_makes_again(simulation, pair):
    bystander = simulation.engine()
    assert pair.decode.link(bystander.address).wait().ok
    _, pull = pair.start()
    run_until(simulation, pull, "COPYING")
    simulation.cut(pair.decode, pair.prefill)
    assert pull.wait().status is Status.PEER_LOST
    assert pair.start("next")[1].wait().ok
    assert bystander.stats()["links"] == 1


def test_one_copy_can_be_made_to_fail(simulation, pair):
    simulation.fail_copy(pair.decode)
    assert "the copy broke" in pair.start()[1].wait().reason
    assert pair.start("next")[1].wait().ok


def test_healing_stops_every_fault(simulation, pair):
    simulation.faults = Faults(crash=1)
    simulation.pause(pair.prefill)
    pair.prefill.refuse("another")  # draws a crash, which waits for the pause to end
    simulation.fail_copy(pair.decode)
    simulation.heal()
    assert pair.start()[1].wait().ok


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("cut", Status.PEER_LOST),
        ("crash", Status.FAILED),
        ("cancel", Status.CANCELLED),
        ("failed_copy", Status.PEER_LOST),
    ],
)
def test_a_certain_fault_strikes(simulation, pair, fault, status):
    simulation.faults = Faults(**{fault: 1})
    assert pair.start()[1].wait().status is status


@pytest.mark.parametrize(
    ("options", "status"),
    [({"secret": "another"}, Status.DENIED), ({"transport": "tcp"}, Status.INCOMPATIBLE)],
)
def test_engines_that_disagree_do_not_link(simulation, options, status):
    one, other = simulation.engine(transport="shm"), simulation.engine(**options)
    assert one.link(other.address).wait().status is status


class OwnTransport(TcpTransport):
    name = "own"


@pytest.mark.parametrize(("option", "name"), [("auto", "shm"), ("ucx", "ucx"), (OwnTransport, "own")])
def test_any_transport_may_be_named(simulation, option, name):
    pair = Pair(simulation, transport=option)
    assert pair.start()[1].wait().ok
    assert pair.decode.stats()["transports"] == {pair.prefill.address: name}


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda _: Simulation(seed=-1), "seed"),
        (lambda _: Simulation(faults=0.1), "faults"),
        (lambda _: Faults(cut=2), "cut"),
        (lambda simulation: simulation.run(-1), "seconds"),
        (lambda simulation: simulation.engine(lease=0), "lease"),
        (lambda simulation: simulation.engine(transport="pigeon"), "transport"),
        (lambda simulation: [simulation.engine(listen="a:1") for _ in range(2)], "already listens"),
        (lambda simulation: simulation.crash(Simulation().engine()), "not an engine of this simulation"),
    ],
)
def test_a_mistake_is_named(simulation, mistake, named):
    with pytest.raises(fsmkv.Error, match=named):
        mistake(simulation)


def test_port_0_passes_over_a_port_that_was_asked_for(simulation):
    named = simulation.engine(listen="127.0.0.1:7001")
    assert (named.address, simulation.engine().address) == ("127.0.0.1:7001", "127.0.0.1:7002")


@pytest.mark.not_under_sanitizers  # their allocator reports the refusal
@pytest.mark.parametrize("head_dim", [128, 1024])  # the second size is beyond NumPy's integers
def test_a_cache_too_large_for_the_host_is_an_error(simulation, head_dim):
    with pytest.raises(fsmkv.Error, match="real memory, and the system refused"):
        simulation.engine().allocate(fsmkv.Layout(1024, 64, head_dim, "bfloat16", 64), 10**9)


def test_a_failing_test_is_told_its_seed_and_where_its_traces_are(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def failing_test():
        with Simulation(seed=77) as simulation:
            Pair(simulation).start()[1].wait()
            raise KeyError("a bug in the scheduler")

    with pytest.raises(KeyError) as failure:
        failing_test()
    (folder,) = tmp_path.iterdir()
    assert failure.value.__notes__ == [f"The simulation's seed was 77. Its traces are in {folder}"]
    assert len(list(folder.iterdir())) == 2


def test_fsmkv_does_not_load_it_and_it_needs_no_extra():
    program = (
        "import sys; sys.modules.update(pytest=None, hypothesis=None)\n"
        "import fsmkv; assert 'fsmkv.testing' not in sys.modules\n"
        "import fsmkv.testing; fsmkv.testing.Simulation().engine().close()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_example_passes():
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE], check=True)
