"""A test double of CuPy and the CUDA driver, with two GPUs, for machines that have none.

Its streams are threads, its kernel is the real source built for the CPU, and its device memory is files that
another process can map. It is strict: a call with no context, on the default stream, or on memory that the
device could not reach is noted in `machine.violations`.
"""

import contextlib
import gc
import os
import sys
import tempfile
import weakref
from pathlib import Path
from unittest import mock

from fsmkv.gpu import background, cuda, kernel
from support.double import library, machine
from support.double.cpu_kernel import build

FOLDER = "FSMKV_DOUBLE"


def install():
    """In this process, for good."""
    machine.reset(Path(os.environ[FOLDER]))
    sys.modules["cupy"] = library.cupy
    cuda.open_library = lambda keep_gil: library.driver


@contextlib.contextmanager
def installed(builds):
    """In this process and in those that it starts, which find `on_path/cupy.py`."""
    path = [str(Path(__file__).with_name("on_path")), *sys.path]
    with (
        tempfile.TemporaryDirectory(prefix="fsmkv-double-", dir="/dev/shm") as folder,
        mock.patch.dict(
            os.environ,
            {FOLDER: folder, "PYTHONPATH": os.pathsep.join(path), machine.KERNEL: str(build(builds))},
        ),
        mock.patch.object(sys, "path", path),
        mock.patch.object(cuda, "open_library"),
    ):
        before = sys.modules.get("cupy")
        forget()
        install()
        try:
            yield library.cupy
        finally:
            settle()
            _disown_what_is_left()
            forget()
            del sys.modules["cupy"]
            if before:
                sys.modules["cupy"] = before


def settle():
    background.wait(10)
    gc.collect()
    background.wait(10)


def _disown_what_is_left():
    """pytest holds the last test's caches a little longer, and freeing them then would look for real CUDA."""
    for finalizer in list(weakref.finalize._registry):
        if (pending := finalizer.peek()) and getattr(pending[1], "__module__", None) == background.__name__:
            finalizer.detach()


def forget():
    for remembered in *vars(cuda).values(), kernel._compiled:
        if hasattr(remembered, "cache_clear"):
            remembered.cache_clear()
