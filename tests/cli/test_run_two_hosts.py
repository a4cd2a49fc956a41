"""`fsmkv run --side`, with each side on a host of its own."""

import contextlib
import json
import os
import signal

import pytest

from fsmkv.cli.run.launch import agree
from fsmkv.cli.run.messages import Proposal
from fsmkv.cli.run.models import Parallelism
from fsmkv.cli.run.plan import Options, Plan, PlanError, Role
from fsmkv.trace import replay
from support import hosts, runs
from support.nursery import Nursery
from support.runs import ENDLESS, TINY, finish, success
from support.wire import Wire

WITH_SECRET = os.environ | {"FSMKV_SECRET": hosts.SECRET}
SHORT = [*TINY, "--requests=20", "--json"]


@pytest.fixture
def play():
    with contextlib.ExitStack() as stack:

        def start(host, side, *arguments, env=WITH_SECRET):
            return stack.enter_context(
                runs.started("--side", side, *arguments, under=host.command(), env=env)
            )

        yield start


@pytest.fixture
def wire(two_hosts):
    with contextlib.closing(Nursery()) as nursery:
        started = Wire(nursery, *two_hosts)
        yield started
        started.dispose()


@pytest.mark.slow
def test_two_hosts_with_clocks_of_their_own_give_one_result_over_a_poor_network(
    two_hosts, wire, play, tmp_path
):
    one, other = two_hosts
    wire.degrade(loss=0.002, delay=0.002)
    one.know_names({"decode.test": [other.ipv6]})
    clock = "import time\nnow = time.monotonic\ntime.monotonic = lambda: now() + 1e6\n"
    booted_earlier = WITH_SECRET | runs.with_startup_code(tmp_path, clock)
    both = [*SHORT, "--prefill=pp=2", "--decode=tp=2", "--record", tmp_path / "traces"]

    caller = play(one, "prefill", "--peer=decode.test:7000", *both, env=booted_earlier)
    listener = play(other, "decode", "--listen=[::]:7000", *both)
    result = success(finish(listener))
    assert success(finish(caller)) == result
    assert (result["transport"], result["requests"]) == ("tcp", 20)
    assert 0.002 <= result["latency_seconds"]["p50"] <= result["end_to_end_seconds"]["max"] < 120
    assert replay(tmp_path / "traces").ok
    assert not wire.has_carried(hosts.SECRET.encode())


def test_a_stranger_is_turned_away_and_an_unlike_run_is_refused_on_both_hosts(two_hosts, play):
    one, other = two_hosts
    hosts.join_by_veth(one, other)
    address = f"{one.ipv4}:7000"
    listener = play(one, "prefill", "--listen", address, *SHORT)
    stranger = finish(play(other, "decode", "--peer", address, env=os.environ | {"FSMKV_SECRET": "a guess"}))
    assert (stranger.returncode, stranger.stdout) == (2, "")
    assert "the same secret" in stranger.stderr

    for done in map(finish, [play(other, "decode", "--peer", address, *SHORT, "--push"), listener]):
        assert (done.returncode, done.stdout) == (2, "")
        assert "--push is False for prefill and True for decode" in done.stderr


def test_any_address_but_loopback_needs_a_secret(two_hosts, play):
    host = two_hosts[0]
    done = finish(play(host, "prefill", f"--listen={host.ipv4}:7000", env=os.environ | {"FSMKV_SECRET": ""}))
    assert (done.returncode, done.stdout) == (2, "")
    assert "set FSMKV_SECRET" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("loss", ["a rank", "the caller", "the network"])
def test_a_loss_ends_the_run_on_both_hosts(two_hosts, wire, play, tmp_path, loss):
    one, other = two_hosts
    impatient = "from fsmkv.cli.run import launch\nlaunch.SILENCE_SECONDS = 1\n"
    env = WITH_SECRET | runs.with_startup_code(tmp_path, impatient) if loss == "the network" else WITH_SECRET
    both = [*ENDLESS, "--record", tmp_path]
    listener = play(one, "prefill", f"--listen={one.ipv4}:7000", *both, env=env)
    caller = play(other, "decode", f"--peer={one.ipv4}:7000", *both, env=env)
    runs.await_serving(caller, tmp_path / "decode.jsonl")
    ranks = runs.ranks_of(listener) | runs.ranks_of(caller)
    assert not any(hosts.SECRET in runs.read_proc(pid, "cmdline") for pid in ranks.values())

    if loss == "the network":
        wire.cut()
    else:
        os.kill(ranks["decode"] if loss == "a rank" else caller.pid, signal.SIGKILL)
    assert error_of(listener).startswith(f"the decode process (on {other.ipv4}) has ended")
    if loss != "the caller":
        assert ("died of signal 9" if loss == "a rank" else "can no longer be reached") in error_of(caller)
    runs.wait_until(lambda: not any(map(runs.is_running, ranks.values())))


def error_of(process):
    done = finish(process)
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout)["error"]


def proposal(role, blocks=100, workload=b"digest", **options):
    return Proposal(role, Plan(Options(model="tiny", **options), blocks, 60.0), workload)


def test_the_agreed_plan_fits_the_smaller_host():
    plan = agree(proposal(Role.PREFILL), proposal(Role.DECODE, 40))
    assert plan.pool_blocks == 40


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (proposal(Role.PREFILL), "both hosts have --side prefill"),
        (proposal(Role.DECODE, workload=b"another"), "their requests differ"),
        (
            proposal(Role.DECODE, decode=Parallelism(2, 1)),
            "--decode is tp=1,pp=1 for prefill and tp=2,pp=1 for",
        ),
        (proposal(Role.DECODE, layer_seconds=2.0), "--layer-seconds is 0.0 for prefill and 2.0 for decode"),
    ],
)
def test_a_disagreement_is_named(theirs, message):
    with pytest.raises(PlanError, match=message):
        agree(proposal(Role.PREFILL), theirs)
