"""The benchmark's C, compiled as it is needed: one file needs a peer's headers, and no engine needs any."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from fsmkv.cli.bench.errors import UnavailableError

_SOURCES = Path(__file__).with_name("c")


def load(name: str, *options: str) -> ctypes.CDLL:
    """A call into the library lets go of the GIL."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(prefix="fsmkv-bench-") as folder:
        library = Path(folder, name).with_suffix(".so")
        command = [*compiler, "-O2", "-shared", "-fPIC", "-o", str(library), str(_SOURCES / name), *options]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise UnavailableError(f"{name} does not compile: {done.stderr.strip()}")
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise UnavailableError(f"needs a C compiler (CC) and a TMPDIR to run from: {error}") from None
