"""Engines on the real UCX, NIXL and MPI."""

import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.cli.bench.contenders import MpiLauncher
from support import hosts
from support.contents import LAYOUT, blank, eventually, is_blank_outside, outcome_of, scramble, tokens
from support.libraries import each, needs

pytestmark = pytest.mark.usefixtures("ucx_before_mpi")
every_library = pytest.mark.parametrize("library", each("ucx", "nixl", "mpi"))

PRELUDE = """
import os, sys, fsmkv
from support.contents import LAYOUT, blank, outcome_of, scramble, tokens
"""


def python(script, *arguments):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments]


def start(command):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        command,
        env=variables,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def output_of(command):
    with start(command) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.terminate()
    assert (process.returncode, err) == (0, "")
    return out


def transfer(prefill, decode, key="key", layout=LAYOUT):
    source, target = scramble(prefill.allocate(layout, 8)), blank(decode.allocate(layout, 8))
    offer = prefill.offer(key, source, [7, 3, 4])
    assert outcome_of(decode.pull(prefill.address, key, target, [0, 5, 2])).ok
    assert outcome_of(offer).ok
    assert (tokens(source, [7, 3, 4]) == tokens(target, [0, 5, 2])).all()
    assert is_blank_outside(target, [0, 5, 2])
    source.close()
    target.close()


@pytest.mark.parametrize(
    ("library", "extra"), [("ucx", "ucx"), ("nixl", "nixl"), ("nixl-direct", "nixl"), ("mpi", "mpi")]
)
def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch, library, extra):
    for name in [name for name in sys.modules if name.startswith(("ucxx", "nixl", "mpi4py"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if not folder.endswith("-packages")])
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(fsmkv.Error, match=rf"not installed.* pip install '\.\[{extra}\]'"):
        fsmkv.Engine(transport=library)
    assert len(os.listdir("/proc/self/fd")) <= before


@every_library
def test_engines_share_a_process_and_link_again_and_to_themselves(make_engine, library):
    first, second, third = (make_engine(transport=library) for _ in range(3))
    for number, (prefill, decode) in enumerate(
        [(first, second), (second, first), (third, first), (first, first)]
    ):
        transfer(prefill, decode, f"key-{number}")
    assert set(first.stats()["transports"].values()) == {library}
    fabric = "unknown" if library == "mpi" else "shm"
    assert {route.partition(":")[0] for route in first.stats()["routes"].values()} == {fabric}
    assert outcome_of(second.unlink(first.address)).ok
    third.close()
    transfer(first, second)
    eventually(lambda: first.stats()["staging"]["in_use"] == second.stats()["staging"]["in_use"] == 0)


@every_library
def test_peers_with_nothing_in_common_say_what_each_has(make_engine, library):
    outcome = outcome_of(make_engine(transport=library).link(make_engine().address, timeout=20))
    assert outcome.status is Status.INCOMPATIBLE
    assert f"this engine has transport {library} and the peer has shm/tcp" in outcome.reason


@every_library
def test_linked_engines_that_are_idle_do_not_wake(make_engine, library):
    prefill, decode = make_engine(transport=library), make_engine(transport=library)
    transfer(prefill, decode)
    threads = [engine._service._thread.native_id for engine in (prefill, decode)]

    def rests():
        before = [Path(f"/proc/self/task/{thread}/schedstat").read_text() for thread in threads]
        time.sleep(0.2)
        return before == [Path(f"/proc/self/task/{thread}/schedstat").read_text() for thread in threads]

    eventually(rests)


@every_library
def test_a_process_stays_on_loopback_survives_a_fork_and_exits_in_silence_with_work_open(library):
    script = """
        import ipaddress, socket
        prefill, decode = fsmkv.Engine(transport=sys.argv[1]), fsmkv.Engine(transport=sys.argv[1])
        big = fsmkv.Layout(8, 8, 128, "bfloat16", 16)
        source, target = scramble(prefill.allocate(big, 64)), decode.allocate(big, 64)
        prefill.offer("key", source, range(64), keep=True)
        assert outcome_of(decode.pull(prefill.address, "key", target, range(64))).ok

        for number in map(int, os.listdir("/proc/self/fd")):
            try:
                found = socket.socket(fileno=os.dup(number))
            except OSError:
                continue
            with found:
                if found.family in (socket.AF_INET, socket.AF_INET6) and found.getsockname()[1]:
                    assert ipaddress.ip_address(found.getsockname()[0]).is_loopback, found

        if not (child := os.fork()):
            try:
                decode.poll()
            except fsmkv.Error:
                sys.exit() if sys.argv[1] != "mpi" else os._exit(0)  # mpi4py would finalize
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert outcome_of(decode.pull(prefill.address, "key", blank(target), range(64))).ok
        assert (tokens(source, range(64)) == tokens(target, range(64))).all()
        decode.pull(prefill.address, "key", target, range(64))
    """
    assert output_of(python(script, library)) == ""


@pytest.mark.parametrize("library", each("ucx", "nixl"))
def test_ucx_keeps_its_complaints_off_standard_output(library):
    script = """
        os.environ["UCX_NET_DEVICES"] = "lo,absent0"
        fsmkv.Engine(transport=sys.argv[1]).close()
    """
    with start(python(script, library)) as process:
        out, err = process.communicate(timeout=100)
    assert (process.returncode, out) == (0, "")
    assert "absent0" in err


@needs("ucx")
@needs("mpi")
def test_ucx_names_an_older_ucx_that_was_loaded_first():
    script = """
        fsmkv.Engine(transport="mpi").close()
        try:
            fsmkv.Engine(transport="ucx").close()
        except fsmkv.Error as error:
            print(error)
    """
    if not (refusal := output_of(python(script))):
        pytest.skip("this MPI brings no UCX that conflicts")
    assert re.search(r"has already loaded another UCX, from \S+/mpich\. Import ucxx first", refusal)


RANKS = """
    engine = fsmkv.Engine(transport="mpi")
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    addresses = world.allgather(engine.address)
    if world.rank == 0:
        print(*addresses, flush=True)
"""


@needs("mpi")
def test_ranks_send_to_each_other_while_the_application_waits_on_a_wildcard():
    script = """
    wildcard, peer = world.irecv(), 1 - world.rank
    big = fsmkv.Layout(8, 8, 128, "bfloat16", 16)
    source, target = scramble(engine.allocate(big, 64), world.rank), engine.allocate(big, 64)
    for key in "first", "over a new link":
        offer = engine.offer(key, source, range(64))
        assert outcome_of(engine.pull(addresses[peer], key, blank(target), range(64))).ok
        assert outcome_of(offer).ok
        world.barrier()
        assert outcome_of(engine.unlink(addresses[peer])).ok
        world.barrier()
    assert (tokens(target, range(64)) == tokens(scramble(source, peer), range(64))).all()
    world.send("its own", peer)
    assert wildcard.wait() == "its own"
    """
    assert len(output_of([*MpiLauncher().command(), *python(RANKS + script)]).split()) == 2


@needs("mpi")
def test_a_link_that_one_rank_gave_up_leaves_no_thread_in_mpi_once_they_link_again():
    script = """
    import threading
    from fsmkv.transports.mpi import MpiTransport
    from support.contents import eventually

    def is_pairing():
        return any(thread.name == "fsmkv-mpi" for thread in threading.enumerate())

    if world.rank == 0:
        connect, MpiTransport.open_endpoint = MpiTransport.open_endpoint, lambda *_: 1 / 0
        abandoned = engine.link(addresses[1], timeout=60)
    else:
        eventually(is_pairing)
    world.barrier()
    if world.rank == 0:
        abandoned.cancel()
        MpiTransport.open_endpoint = connect
        assert outcome_of(engine.link(addresses[1], timeout=60)).ok
    world.barrier()
    eventually(lambda: not is_pairing())
    """
    assert len(output_of([*MpiLauncher().command(), *python(RANKS + script)]).split()) == 2


@needs("mpi")
def test_ranks_of_two_jobs_are_told_so(tmp_path):
    hosts.require_namespaces()  # MPICH's usual launcher listens on every interface
    dialling = """
    if world.rank == 0:
        outcome = outcome_of(engine.link(sys.argv[1], timeout=20))
        print(outcome.status.name, outcome.reason)
    """
    waiting = """
    if world.rank == 0:
        sys.stdin.read()
    world.barrier()
    """
    host = hosts.Host(1, tmp_path)
    launch = host.command(
        Path(MpiLauncher().command()[0]).with_suffix(".hydra"), "-localhost", "127.0.0.1", "-n", "2"
    )
    try:
        with start([*launch, *python(RANKS + waiting)]) as other:
            try:
                address = other.stdout.readline().split()[1]
                said = output_of([*launch, *python(RANKS + dialling, address)])
            finally:
                other.communicate("", timeout=100)
    finally:
        host.close()
    assert "INCOMPATIBLE" in said
    assert "rank 0 of 2 and rank 1 of 2 in different MPI jobs" in said


@needs("ucx")
def test_the_benchmarks_peer_gets_the_settings_that_fsmkv_gives_ucx():
    script = """
        from ucxx._lib import libucxx
        from benchmarks.packed import UcxxEndpoint
        make = libucxx.UCXContext
        libucxx.UCXContext = lambda settings, *more: print(*settings.items()) or make(settings, *more)
        UcxxEndpoint()
    """
    assert "('CMA_MEMORY_INVALIDATE', 'y')" in output_of(python(script))
