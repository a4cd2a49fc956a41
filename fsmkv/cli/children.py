"""How a command starts processes of its own, talks to them, and sees that none outlives it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

MAX_QUOTED_BYTES = 400

_CONNECTIONS_VARIABLE = "FSMKV_CONNECTIONS"

_Stream = IO[Any] | int | None


class Child(subprocess.Popen[bytes]):
    """A process in a group of its own, so that Ctrl-C reaches only its parent, which stops it in good order.

    It takes over `connections`, which are closed here, and finds them by `inherited`. Raises `OSError`.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        connections: Sequence[Connection] = (),
        variables: Mapping[str, str] = {},
        stdin: _Stream = subprocess.DEVNULL,
        stdout: _Stream = subprocess.DEVNULL,
        stderr: _Stream = None,
    ) -> None:
        with contextlib.ExitStack() as given_away:
            descriptors = [given_away.enter_context(connection).fileno() for connection in connections]
            super().__init__(
                command,
                env={**environment(), **variables, _CONNECTIONS_VARIABLE: " ".join(map(str, descriptors))},
                pass_fds=descriptors,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )

    def signal_group(self, number: signal.Signals) -> None:
        """Once the child has been waited for this does nothing, as its number may be a stranger's by then."""
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)


def wait(children: Sequence[Child], seconds: float) -> None:
    """Until all have ended, or for that long."""
    deadline = time.monotonic() + seconds
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(0.0, deadline - time.monotonic()))


def stop(children: Sequence[Child], grace: float = 0.0) -> None:
    """Kill the group of each child that has not ended within `grace`, or when the wait is interrupted."""
    try:
        if grace:
            wait(children, grace)
    finally:
        for child in children:
            child.signal_group(signal.SIGKILL)
        for child in children:
            child.wait()


def inherited() -> list[Connection]:
    """In a child: the connections that it was given, in their order."""
    return [Connection(int(descriptor)) for descriptor in os.environ.pop(_CONNECTIONS_VARIABLE).split()]


def hang_up(connection: Connection) -> None:
    """Unlike closing, this ends the connection for every thread and process that holds either end."""
    with contextlib.suppress(OSError), as_socket(connection) as end:
        end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def as_socket(connection: Connection) -> Iterator[socket.socket]:
    """The connection's own descriptor, on loan."""
    borrowed = socket.socket(fileno=connection.fileno())
    try:
        yield borrowed
    finally:
        borrowed.detach()


def python(module: str) -> list[str]:
    """The command that runs a module of this very fsmkv, given `environment()`."""
    return [sys.executable, "-P", "-m", module]


def environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}


def find_mpiexec() -> str | None:
    """One that pip has installed beside this Python comes first."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def ending(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def last_words(log: IO[Any]) -> str:
    """The end of the file that a child's output went to, on one line."""
    start = max(0, os.fstat(log.fileno()).st_size - MAX_QUOTED_BYTES)
    return " ".join(os.pread(log.fileno(), MAX_QUOTED_BYTES, start).decode(errors="replace").split())
