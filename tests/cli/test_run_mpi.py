"""`fsmkv run` as an MPI job."""

import os
import re
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

from fsmkv.cli.run import launch
from fsmkv.cli.run.plan import Options, PlanError
from fsmkv.trace import replay
from support import hosts, runs
from support.libraries import needs
from support.runs import COMMAND, ENDLESS, PIPES, TINY, finish, result_of, run, success

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
needs_mpiexec = pytest.mark.skipif(not MPIEXEC, reason="there is no mpiexec; make extras gets it")


def job_of(size):
    return [MPIEXEC, "-n", str(size)]


@needs("mpi")
@needs_mpiexec
@pytest.mark.parametrize(
    ("transport", "under"),
    [
        pytest.param("mpi", [], id="mpi, by itself"),
        pytest.param("mpi", job_of(3), id="mpi", marks=pytest.mark.long),
        pytest.param("shm", job_of(3), id="shm", marks=pytest.mark.long),
    ],
)
def test_each_process_of_a_job_takes_one_rank(tmp_path, transport, under):
    options = [*TINY, "--requests=20", "--decode=tp=2", "--transport", transport]
    result = result_of(*options, "--record", tmp_path, under=under)
    assert (result["requests"], result["transport"]) == (20, transport)
    assert sorted(os.listdir(tmp_path)) == ["decode-0.jsonl", "decode-1.jsonl", "prefill.jsonl"]
    assert replay(tmp_path).ok


@needs("mpi")
@needs_mpiexec
@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "signal_number"),
    [("a rank", signal.SIGKILL), ("mpiexec", signal.SIGTERM), ("mpiexec", signal.SIGKILL)],
)
def test_a_job_that_the_run_starts_has_no_open_launcher_and_ends_as_one(tmp_path, victim, signal_number):
    with runs.started(*ENDLESS, "--transport=mpi", "--record", tmp_path) as mpiexec:
        runs.await_serving(mpiexec, tmp_path / "decode.jsonl")
        held = {os.readlink(path) for path in Path(f"/proc/{mpiexec.pid}/fd").iterdir()}
        tcp = [line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert not held & {f"socket:[{inode}]" for inode in tcp}
        ranks = runs.children_of(mpiexec.pid)
        os.kill(mpiexec.pid if victim == "mpiexec" else ranks[1], signal_number)
        assert finish(mpiexec).returncode != 0
    runs.wait_until(lambda: not any(map(runs.is_running, ranks)))


@needs("mpi")
@needs_mpiexec
def test_a_job_of_the_wrong_size_is_refused_once():
    done = run(*TINY, "--prefill=tp=2", "--json", under=job_of(2))
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.splitlines() == [
        "Error: this MPI job has 2 ranks, but --prefill tp=2,pp=1 and --decode tp=1,pp=1 need 2 and 1: "
        "use mpiexec -n 3"
    ]


@pytest.mark.parametrize(
    ("has_mpi4py", "command"), [(False, "pip install '.[mpi]'"), (True, "pip install mpich")]
)
def test_what_is_missing_comes_with_the_command_that_installs_it(monkeypatch, has_mpi4py, command):
    monkeypatch.setattr(launch, "find_spec", lambda _: has_mpi4py)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(PlanError, match=re.escape(command)):
        launch.start_again_under_mpiexec(Options(model="tiny"))


@needs("mpi")
@needs_mpiexec
@pytest.mark.long
def test_a_job_spans_hosts(two_hosts):
    hosts.join_by_veth(*two_hosts)
    names = dict(zip(["one.test", "other.test"], two_hosts, strict=True))
    command = [MPIEXEC]
    for host in two_hosts:
        # As on Debian, a host's own name stands for loopback there.
        host.know_names({known: ["127.0.1.1" if it is host else it.ipv4] for known, it in names.items()})
    for name in "one.test", "one.test", "other.test":
        renamed = ["unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "sh"]
        command += [
            "-n",
            "1",
            *names[name].command(*renamed),
            *COMMAND,
            *TINY,
            "--decode=tp=2",
            "--json",
            ":",
        ]
    assert success(subprocess.run(command[:-1], **PIPES))["transport"] == "shm+tcp"


@needs("mpi")
@needs_mpiexec
@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "signal_number"), [("a rank", signal.SIGKILL), ("mpiexec", signal.SIGINT)]
)
def test_a_signal_ends_the_whole_job(tmp_path, victim, signal_number):
    with runs.started(*ENDLESS, "--record", tmp_path, under=job_of(2)) as mpiexec:
        runs.await_serving(mpiexec, tmp_path / "decode.jsonl")
        (proxy,) = runs.children_of(mpiexec.pid)
        ranks = runs.children_of(proxy)
        assert len(ranks) == 2
        os.kill(mpiexec.pid if victim == "mpiexec" else ranks[1], signal_number)
        assert finish(mpiexec).returncode != 0
    runs.wait_until(lambda: not any(map(runs.is_running, ranks)))
