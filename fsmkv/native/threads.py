"""Starts a Python thread, or says that it cannot.

If a new thread has room for its stack and none for its first frame, it dies before it has said that it runs,
and `Thread.start` waits for it for ever.
"""

import mmap
import resource
import threading

_SPARE_BYTES = 2 << 20  # for its frames, and for one more arena of Python's objects
_USUAL_STACK_BYTES = 8 << 20


def start(thread: threading.Thread) -> None:
    """Raises `RuntimeError` if there is no thread to be had, or too little memory to run one."""
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    stack = _USUAL_STACK_BYTES if limit == resource.RLIM_INFINITY else limit
    try:
        mmap.mmap(-1, stack + _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        raise RuntimeError("there is too little memory for a new thread") from None
    thread.start()
