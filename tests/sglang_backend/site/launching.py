"""What a child of the fork server runs."""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import sys


def launch(words, environment, log, *, afresh):
    """Run `python -m` with `words`, in a process group that ends when the tests' process does."""
    os.setsid()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    if not os.fork():
        multiprocessing.connection.wait([multiprocessing.parent_process().sentinel])
        os.killpg(0, signal.SIGKILL)
    if afresh:
        os.execv(sys.executable, [sys.executable, "-m", *words])
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.argv = list(words)
    runpy.run_module(words[0], run_name="__main__")
