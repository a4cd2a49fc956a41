"""What a user is told on a host with RDMA, with the set-up that the docs give and without it."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import fsmkv
from support import resident
from support.contents import PATIENCE
from support.hosts import SECRET
from support.nodes import Node
from support.pairs import Pair
from support.rdma import inside
from support.rdma.guests import on_each


@pytest.mark.parametrize(
    ("transport", "remedy"),
    [("auto", 'transport="nixl"'), ("nixl", "LD_PRELOAD=libibverbs.so.1"), ("ucx", "conda-forge")],
)
def test_as_installed_an_engine_takes_tcp_and_says_so_once(guests, new_node, transport, remedy):
    pair = Pair(*on_each(guests, lambda guest: new_node(guest, transport, nursery=guest.nursery())))
    before = guests[1].run(inside.rdma_packets)
    for _ in range(2):
        pair.assert_works()
        assert pair.decode.stats()["routes"][pair.prefill.address].partition(":")[0] == "tcp"
        pair.decode.unlink(pair.prefill.address).wait(PATIENCE)
    assert guests[1].run(inside.rdma_packets) == before
    for node in pair.prefill, pair.decode:
        (warning,) = node.run(resident.logged)
        assert "takes TCP. This host has RDMA on rxe0:1" in warning
        assert remedy in warning


@pytest.mark.parametrize("transport", ["tcp", "ucx", "nixl"])
def test_nothing_is_said_when_the_bytes_go_as_asked(new_pair, transport):
    pair = new_pair(transport)
    pair.assert_works()
    assert pair.prefill.logged() == pair.decode.logged() == ""


@pytest.mark.parametrize("transport", ["ucx", "nixl"])
def test_a_low_limit_on_locked_memory_is_named(guests, nursery_for, transport):
    node = Node(nursery_for(guests[0], transport), transport)
    try:
        node.run(inside.limit_locked_memory, 64 << 10)
        cause = "ulimit -l allows only 64 KiB"
        # UCXX pins nothing until it is used.
        with pytest.raises(fsmkv.Error, match=cause) if transport == "nixl" else contextlib.nullcontext():
            node.start(secret=SECRET)
        assert cause in node.logged()
    finally:
        node.dispose()


def fsmkv_in(guest, variables, *arguments):
    """It starts the command, and gives a function that waits for its result."""
    pid = guest.run(inside.begin_fsmkv, [*arguments, "--json"], variables | {"FSMKV_SECRET": SECRET})

    def result():
        done = guest.run(inside.finish, pid, 1.5 * PATIENCE)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    return result


def test_the_doctor_tells_a_library_that_reaches_the_device_from_one_that_does_not(guests, set_up_for):
    checks = "--only=rdma", "--only=nixl-rdma", "--only=ucx-rdma", f"--timeout={PATIENCE}"
    results = [
        fsmkv_in(guest, set_up_for(one), "doctor", *checks)
        for guest, one in zip(guests, ["nixl", "ucx"], strict=True)
    ]
    with_nixl, with_ucx = ({each["name"]: each for each in result()["checks"]} for result in results)
    assert with_nixl["rdma"]["status"] == "ok"
    assert "rxe0:1" in with_nixl["rdma"]["detail"]
    assert "(rdma: direct, by rc_verbs/rxe0:1)" in with_nixl["nixl-rdma"]["detail"]
    assert "(rdma: staged, by rc_verbs/rxe0:1)" in with_ucx["ucx-rdma"]["detail"]
    assert with_nixl["ucx-rdma"]["status"] == with_ucx["nixl-rdma"]["status"] == "warning"
    assert "conda-forge" in with_nixl["ucx-rdma"]["remedy"]
    assert "LD_PRELOAD" in with_ucx["nixl-rdma"]["remedy"]


@pytest.mark.parametrize("transport", ["tcp", "ucx", "nixl"])
def test_fsmkv_run_reshards_between_two_hosts(guests, set_up_for, transport):
    run = (
        "run",
        "--model=tiny",
        "--requests=10",
        "--prefill=tp=2",
        "--decode=pp=2",
        f"--transport={transport}",
    )
    address, before = f"{guests[0].address}:7000", guests[1].run(inside.rdma_packets)
    sides = ("--side=prefill", f"--listen={address}"), ("--side=decode", f"--peer={address}")
    results = [
        fsmkv_in(guest, set_up_for(transport), *run, *side) for guest, side in zip(guests, sides, strict=True)
    ]
    result, same = (each() for each in results)
    assert result == same
    assert (result["transport"], result["requests"]) == (transport, 10)
    packets = guests[1].run(inside.rdma_packets) - before
    assert packets == 0 if transport == "tcp" else packets >= result["bytes"] // 4096


def test_an_mpi_job_spans_the_two_hosts(guests):
    """MPICH's wheel has verbs. Its launcher prints the command that is to be run on each host."""
    hosts = ",".join(guest.address for guest in guests)
    launcher = f"{Path(sys.prefix).resolve()}/bin/mpiexec.hydra", "-launcher", "manual", "-iface", "eth0"
    run = "-m", "fsmkv", "run", "--model=tiny", "--requests=10", "--transport=mpi", "--json"
    before = guests[1].run(inside.rdma_packets)
    job = guests[0].run(inside.begin, [*launcher, "-hosts", hosts, "-n", "2", inside.PYTHON, *run], {})
    for guest in guests:
        _, *proxy = guests[0].run(inside.next_line, job).split()
        guest.run(inside.begin, proxy, {})
    try:
        assert guests[0].run(inside.next_line, job) == "HYDRA_LAUNCH_END"
        result = json.loads(guests[0].run(inside.next_line, job))
    finally:  # Here MPICH's own MPI_Finalize often hangs in one rank, once the other has left it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            guests[0].run(inside.finish, job, 5)
    assert (result["transport"], result["ok"], result["error"]) == ("mpi", 10, None)
    assert guests[1].run(inside.rdma_packets) - before >= result["bytes"] // 4096
