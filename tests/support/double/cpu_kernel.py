"""The kernel's own source, built for the CPU."""

import ctypes
import functools
import subprocess
from pathlib import Path

import fsmkv.gpu

SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1")


def build(folder, flags=("-O2",)):
    built = folder / f"kernel{flags[-1]}.so"
    if not built.exists():
        sources = Path(__file__).with_suffix(".cpp"), f"-I{Path(fsmkv.gpu.__file__).parent}"
        subprocess.run(
            ["c++", "-shared", "-fPIC", "-fno-strict-aliasing", *flags, *sources, "-o", built], check=True
        )
    return built


@functools.cache
def load(path):
    kernel = ctypes.CDLL(path)
    kernel.launch.argtypes = (ctypes.c_uint,) * 3 + (ctypes.c_bool, ctypes.c_void_p)
    kernel.stores.restype = ctypes.POINTER(ctypes.c_uint64)
    return kernel
