"""The program that a `Pair` starts. It becomes the decode process, and forks the prefill process.

It is sent a trial, then `True` for each turn and `False` at the end. A turn is answered with its sample,
or by either process with the error that ended it.
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

from fsmkv.cli.bench import isolation
from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.trial import Trial

_PR_SET_PDEATHSIG = 1


def main(benchmark: Connection) -> NoReturn:
    # If the benchmark is killed while this process is paused, wake up, find it gone, and leave.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())

    trial: Trial[object] = benchmark.recv()
    if trial.contender.binds_every_interface:
        isolation.bring_up_loopback()

    to_prefill, to_decode = Pipe()
    if prefill := os.fork():
        to_decode.close()
        with to_prefill, _reporting(benchmark), contextlib.closing(trial.decode(to_prefill)) as turns:
            while benchmark.recv():
                benchmark.send(next(turns))
        with _reporting(benchmark):
            _wait_for(prefill)
    else:
        to_prefill.close()
        with _reporting(benchmark):
            trial.prefill(to_decode)
    os._exit(0)  # The peers' destructors can hang or crash, and have nothing to save.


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
    main(Connection(int(sys.argv[1])))
