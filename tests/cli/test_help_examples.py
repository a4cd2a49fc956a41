"""A shell runs each example of each `--help`: on loopback, under names of its own, and with less work."""

import contextlib
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import pytest

import fsmkv
from fsmkv.node.segment import NAME_VARIABLE
from support import double, runs, surface

pytestmark = pytest.mark.slow

EXAMPLES = [example for name, _ in surface.commands() for example in surface.examples(name)]
FAR_ADDRESS, SEGMENT = "10.0.0.1:7000", "/my-servers"
QUICK = "fsmkv diagram", "fsmkv replay", "fsmkv daemon"
# What is added to an example that has these words. The first match counts.
LESS_WORK = {
    "--faults": "--in-flight 2",
    "fsmkv run": "--model tiny --requests 20",
    "bench --device": "--workloads B --contenders copy --rounds 1",
    "bench --workloads": "--rounds 1",
    "fsmkv bench": "--workloads C --contenders memcpy --rounds 1",
}


class Shell:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._segment = f"/fsmkv-test-{secrets.token_hex(8)}"
        holder = stack.enter_context(socket.socket())  # so that the system gives the port to nobody else
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{holder.getsockname()[1]}"
        (folder / "fsmkv").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m fsmkv "$@"\n')
        (folder / "fsmkv").chmod(0o700)

    def start(self, example):
        line = example.partition("#")[0].replace(FAR_ADDRESS, self.address).replace(SEGMENT, self._segment)
        line += " " + next((options for words, options in LESS_WORK.items() if words in example), "")
        path = os.pathsep.join([str(self._folder), sysconfig.get_path("scripts"), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, NAME_VARIABLE: self._segment}
        command = ["sh", "-c", f"exec env {line}"]
        process = self._stack.enter_context(
            subprocess.Popen(command, cwd=self._folder, env=environment, **runs.PIPES)
        )
        self._stack.callback(process.terminate)
        return process

    def start_daemon(self, example):
        daemon = self.start(example)
        assert self._segment in daemon.stdout.readline(), daemon.stderr.read()
        return daemon


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    runs.result_of(*runs.TINY, "--requests=20", "--record", folder)
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "example", [it if it.startswith(QUICK) else pytest.param(it, marks=pytest.mark.long) for it in EXAMPLES]
)
def test_it_runs(example, tmp_path, request):
    with contextlib.ExitStack() as stack:
        shell = Shell(tmp_path, stack)
        runs.write_trace(tmp_path, *[(0, 100, [])] * 20)
        if "mpiexec" in example and not find_spec("mpi4py"):
            pytest.skip("the mpi extra is not installed")
        if "cuda" in example:
            stack.enter_context(double.installed(tmp_path))
        if "replay" in example:
            for folder in tmp_path, tmp_path / "traces":
                shutil.copytree(request.getfixturevalue("traces"), folder, dirs_exist_ok=True)
        if "daemon status" in example:
            shell.start_daemon("fsmkv daemon --host-memory --pool-size 1MiB")
        if f"doctor {FAR_ADDRESS}" in example:
            stack.enter_context(fsmkv.Engine(listen=shell.address, secret="..."))

        if "--side" in example:
            processes = [shell.start(it) for it in EXAMPLES if "--side" in it]
        elif "daemon" in example and "status" not in example:
            processes = [shell.start_daemon(example)]
            processes[0].terminate()
        else:
            processes = [shell.start(example)]
        for done in map(runs.finish, processes):
            assert done.returncode == 0, done.stdout + done.stderr
