"""A real daemon and real workers, on a segment of their own, which is read by the documented offsets."""

import contextlib
import mmap
import os
import secrets
import select
import shlex
import signal
import struct
import subprocess
from pathlib import Path

from fsmkv.cli.main import app
from fsmkv.node import Worker
from support.contents import PATIENCE, eventually
from support.nursery import Child, Nursery

HELD = 1 << 32
WELL_PAST_THE_TIMEOUT = 0.15

_here = {}  # in a child


def start_nursery():
    nursery = Nursery()
    nursery.run(exec, "import support.daemons")
    return nursery


def compile_plain_worker(folder):
    source, program = Path(__file__).with_name("plain_worker.c"), folder / "plain_worker"
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), "-pthread", source, "-o", program], check=True)
    return program


def serve(name, options):
    os.environ["VLLM_VNPU_SHM_NAME"] = name
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return app(["daemon", *options], standalone_mode=False)


def register(name, **options):
    _here["worker"] = Worker(name=name, **options)
    return _here["worker"].slot


def lock(**options):
    _here["hold"] = _here["worker"].lock(**options)
    return _here["hold"].__enter__().disturbed


def unlock():
    _here["hold"].__exit__(None, None, None)


def worker_here():
    return _here["worker"]


class PlainWorker:
    """The worker in `plain_worker.c`."""

    def __init__(self, command, name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(command, env=os.environ | {"VLLM_VNPU_SHM_NAME": name}, **pipes)
        self.tgid = self.do("pid")
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        self.pid = self.tgid if len(command) == 1 else int(children.read_text())

    def do(self, *commands, number=0):
        for command in commands:
            self.begin(command, number)
            answer = self.result()
        return answer

    def begin(self, command, number=0):
        self.process.stdin.write(f"{command} {number}\n".encode())

    def result(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the plain worker did not answer"
        return int(self.process.stdout.readline())

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        with self.process:
            self.process.kill()


class DaemonHost:
    def __init__(self, nursery, program):
        self.name = f"/fsmkv-test-{secrets.token_hex(6)}"
        self.path = Path("/dev/shm" + self.name)
        self.daemon = self.memory = None
        self._nursery, self.program = nursery, program
        self._exits = contextlib.ExitStack()
        self._exits.callback(lambda: [path.unlink() for path in self.files()])

    def start(self, *options, host=True, prelude=""):
        self.daemon = self.child()
        self.daemon.run(exec, prelude)
        self.daemon.begin(serve, self.name, ["--host-memory"] * host + [str(option) for option in options])
        eventually(lambda: self.path.exists() and self.path.stat().st_size == 8192)
        self.map()
        eventually(lambda: self.word(4296) == self.daemon.pid)
        began = self.word(4304)
        eventually(lambda: self.word(4304) != began and self.word(0))  # its heartbeat: it is serving
        return self

    def map(self):
        with self.path.open("r+b") as file:
            self.memory = mmap.mmap(file.fileno(), 0)

    def stop(self):
        os.kill(self.daemon.pid, signal.SIGTERM)
        return self.daemon.result()

    def files(self):
        return sorted(self.path.parent.glob(self.path.name + "*"))

    def child(self):
        self._exits.callback((child := Child(self._nursery)).dispose)
        return child

    def remote(self, **options):
        """One of fsmkv's workers, in a process of its own."""
        child = self.child()
        child.slot = child.run(register, self.name, **options)
        return child

    def worker(self, *devices, **options):
        return self._exits.enter_context(Worker(*devices, name=self.name, **options))

    def plain(self, *launcher):
        self._exits.callback((plain := PlainWorker([*launcher, self.program], self.name)).kill)
        return plain

    def word(self, offset):
        return struct.unpack_from("Q", self.memory, offset)[0]

    @property
    def mailbox(self):
        return self.word(384)

    @property
    def lock(self):
        return self.word(256)

    @property
    def slots(self):
        owners = (struct.unpack_from("i", self.memory, 456 + 64 * slot)[0] for slot in range(60))
        return {slot: tgid for slot, tgid in enumerate(owners) if tgid}

    def ask(self, tgid, kind=1, device=0):
        """Register in another's name, while nobody else is asking."""
        struct.pack_into("=QIiQ", self.memory, 384, 1, kind, tgid, device)
        self.memory[384] = 2
        eventually(lambda: self.mailbox == 3)
        (response,) = struct.unpack_from("q", self.memory, 408)
        self.memory[384] = 0
        return response

    def close(self):
        self._exits.close()
