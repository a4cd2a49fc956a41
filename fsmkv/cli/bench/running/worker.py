"""The program that a `Pair` starts. It becomes the decode process, and forks the prefill process.
Under `mpiexec` there are two of it, and rank 0 decodes.

It is sent a trial, then `True` for each turn and `False` at the end. A turn is answered with its sample,
or by either process with the error that ended it.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

from fsmkv.cli.bench.drivers import mpi
from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.running import isolation
from fsmkv.cli.bench.trials.trial import Trial

_PR_SET_PDEATHSIG = 1


def main(benchmark: Connection, *between_ranks: Connection) -> NoReturn:
    # If the benchmark is killed while this process is paused, wake up, find it gone, and leave.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    if between_ranks:
        _as_a_rank(benchmark, *between_ranks)
    else:
        _fork(benchmark)
    os._exit(0)  # The peers' destructors can hang or crash, and have nothing to save.


def _fork(benchmark: Connection) -> None:
    trial: Trial[object] = benchmark.recv()
    if trial.contender.isolated:
        isolation.bring_up(b"lo")

    to_prefill, to_decode = Pipe()
    if prefill := os.fork():
        to_decode.close()
        with to_prefill:
            _decode(trial, benchmark, to_prefill)
        with _reporting(benchmark):
            _wait_for(prefill)
    else:
        to_prefill.close()
        with _reporting(benchmark):
            trial.prefill(to_decode)


def _as_a_rank(benchmark: Connection, to_prefill: Connection, to_decode: Connection) -> None:
    if os.environ["PMI_RANK"] == "0":
        to_prefill.send(trial := benchmark.recv())
        _decode(trial, benchmark, to_prefill)
    else:
        with _reporting(benchmark):
            to_decode.recv().prefill(to_decode)
    # The launcher holds both ends open, so closing one would tell the other rank nothing.
    with socket.socket(fileno=os.dup(to_prefill.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
    mpi.start().Finalize()  # Or MPICH leaves a file in /dev/shm.


def _decode(trial: Trial[object], benchmark: Connection, prefill: Connection) -> None:
    with _reporting(benchmark), contextlib.closing(trial.decode(prefill)) as turns:
        while benchmark.recv():
            benchmark.send(next(turns))


def _wait_for(prefill: int) -> None:
    os.kill(prefill, signal.SIGCONT)
    if status := os.waitstatus_to_exitcode(os.waitpid(prefill, 0)[1]):
        raise TrialError(f"the prefill process ended with status {status}")


@contextlib.contextmanager
def _reporting(benchmark: Connection) -> Iterator[None]:
    """Send the benchmark whatever goes wrong inside."""
    try:
        yield
    except (SystemExit, EOFError, BrokenPipeError, ConnectionResetError):
        pass  # Told to stop, or another process has left and will say why.
    except Exception as error:
        expected = isinstance(error, TrialError | UnavailableError)
        with contextlib.suppress(OSError):
            benchmark.send(error if expected else TrialError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
