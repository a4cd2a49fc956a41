"""How a command starts a process of its own, and says how that ended."""

import os
import signal
import sys


def python(module: str) -> list[str]:
    """The command that runs a module of this very fsmkv, given `environment()`."""
    return [sys.executable, "-P", "-m", module]


def environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}


def ending(status: int) -> str:
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
