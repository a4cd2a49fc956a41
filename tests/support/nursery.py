"""Child processes that run whatever function a test sends them.

They are forked from one process that has done the imports, so each starts in milliseconds.
"""

import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

import fsmkv
from support.contents import PATIENCE
from support.libraries import CHOSEN

_PR_SET_PDEATHSIG = 1
_PR_SET_PTRACER = 0x59616D61
_PRELOADED = "encodings.idna, numpy.random, pytest, support.resident"
_BOOT = f"import sys, {_PRELOADED}, support.nursery as n; n.main(int(sys.argv[1]))"


class Commanded:
    """The test's end of the connection to a process."""

    def __init__(self, end):
        self._connection = Connection(end.detach())

    def run(self, function, *arguments, **options):
        self.begin(function, *arguments, **options)
        return self.result()

    def begin(self, function, *arguments, **options):
        self._connection.send((function, arguments, options))

    def result(self):
        assert self._connection.poll(2 * PATIENCE), "a call in the child process did not return"
        returned, raised = self._connection.recv()
        if raised:
            raise raised
        return returned


class Nursery(Commanded):
    def __init__(self, **variables):
        ours, theirs = socket.socketpair()
        variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            command = [sys.executable, "-c", _BOOT, str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | variables)
        super().__init__(ours)

    def fork(self):
        ours, theirs = socket.socketpair()
        self.begin(_fork)
        with theirs, socket.socket(fileno=os.dup(self._connection.fileno())) as carrier:
            socket.send_fds(carrier, [b"."], [theirs.fileno()])
        return self.result(), ours

    def send_signal(self, pid, number):
        os.kill(pid, number)

    def close(self):
        self._connection.close()
        self._process.wait(PATIENCE)


class Child(Commanded):
    """Each signal has taken effect on every thread by the time that its method returns."""

    def __init__(self, nursery):
        self._nursery = nursery
        self.pid, end = nursery.fork()
        self.is_alive = True
        super().__init__(end)

    def pause(self):
        self._nursery.send_signal(self.pid, signal.SIGSTOP)
        self.await_pause()

    def await_pause(self):
        _, status = self._nursery.run(os.waitpid, self.pid, os.WUNTRACED)
        self.is_alive = os.WIFSTOPPED(status)
        assert self.is_alive, f"the process ended with {os.waitstatus_to_exitcode(status)}"

    def resume(self):
        self._nursery.send_signal(self.pid, signal.SIGCONT)

    def kill(self):
        if self.is_alive:
            self._nursery.send_signal(self.pid, signal.SIGKILL)
            self.is_alive = False
            self._nursery.run(os.waitpid, self.pid, 0)

    def dispose(self):
        self.kill()
        self._connection.close()


_commands = None  # in the nursery and its children, the connection to the test


def main(descriptor):
    for transport in CHOSEN:
        fsmkv.Engine(transport=transport).close()  # loads its library
    gc.freeze()  # or a child's first collection would copy every page
    _serve(descriptor)


def _serve(descriptor):
    global _commands
    _commands = Connection(descriptor)
    while True:
        try:
            function, arguments, options = _commands.recv()
        except (EOFError, ConnectionError):
            return
        try:
            answer = function(*arguments, **options), None
        except Exception as problem:
            problem.add_note(f"In the child process:\n{traceback.format_exc()}")
            answer = None, problem
        _commands.send(answer)


def _fork():
    with socket.socket(fileno=os.dup(_commands.fileno())) as carrier:
        (descriptor,) = socket.recv_fds(carrier, 1, 1)[1]
    return fork_serving(descriptor)


def fork_serving(descriptor):
    if pid := os.fork():
        os.close(descriptor)
        return pid
    try:
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # even a paused child ends with the tests
        prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()))  # under Yama, lets its siblings read its memory
        _serve(descriptor)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def wait_for_the_test_to_end():
    """For a process that a child has forked."""
    _commands.poll(2 * PATIENCE)
