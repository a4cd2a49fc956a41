"""Threads for the calls that may wait for a device: pinning, mapping and freeing.

Whoever runs the engine may be the model's own thread, and holds the engine's lock.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial

from fsmkv.gpu import cuda
from fsmkv.native import threads


class _Thread(threading.Thread):
    """No daemon, so that CUDA does not shut down under it."""


def start(work: Callable[[], object], name: str) -> bool:
    """False if the interpreter is ending, or has no thread left."""
    try:
        threads.start(_Thread(target=work, name=f"fsmkv-{name}", daemon=False))
    except RuntimeError:
        return False
    return True


def run(work: Callable[[], object], name: str) -> None:
    """For work that a job waits for, and that is therefore done here if it can have no thread."""
    if not start(work, name):
        work()


def release_with(owner: object, device: int, release: Callable[[], object]) -> None:
    """Once `owner` is collected, give its memory back."""
    weakref.finalize(owner, _start_in, os.getpid(), partial(_release, device, release)).atexit = False


def wait(seconds: float) -> None:
    """Until the threads have ended, and those that they start, or for that long."""
    deadline = time.monotonic() + seconds
    while others := [thread for thread in threading.enumerate() if _is_another_of_ours(thread)]:
        if (left := deadline - time.monotonic()) <= 0:
            return
        others[0].join(left)


def _is_another_of_ours(thread: threading.Thread) -> bool:
    return isinstance(thread, _Thread) and thread.is_alive() and thread is not threading.current_thread()


def _start_in(process: int, release: Callable[[], object]) -> None:
    if os.getpid() == process:
        start(release, "release")


def _release(device: int, release: Callable[[], object]) -> None:
    with contextlib.suppress(cuda.CudaError), cuda.on(device):  # after a fault, only an exit frees anything
        release()
