"""UCX called from C: one tagged message a transfer, with a scatter list at each end."""

import ctypes
from pathlib import Path

from fsmkv.cli.bench import compiled
from fsmkv.cli.bench.drivers import base, scattered
from fsmkv.cli.bench.errors import TrialError


class Carrier(scattered.Carrier):
    def __init__(self) -> None:
        wheel = Path(base.load("libucx", advice="try installing it again").__path__[0])
        paths = f"-I{wheel}/include", f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib"
        self._library = compiled.load("ucx.c", *paths, "-lucp")
        address, size = ctypes.c_void_p(), ctypes.c_size_t()
        _require_ok(self._library.start(ctypes.byref(address), ctypes.byref(size)))
        self.contact = ctypes.string_at(address, size.value)

    def meet(self, contact: bytes, *, is_source: bool) -> None:
        _require_ok(self._library.meet(contact))

    def move(self, pieces: scattered.Pieces, *, sending: bool) -> None:
        _require_ok(self._library.move_pieces(ctypes.c_void_p(pieces.ctypes.data), len(pieces), sending))


def _require_ok(status: int) -> None:
    if status:
        raise TrialError(f"UCX gave status {status}")
