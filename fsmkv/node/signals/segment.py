"""The shared-memory objects behind the step and layer words."""

import contextlib
import io
import mmap
import os
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

import posix_ipc

from fsmkv.entities.signals import UNSET
from fsmkv.errors import Error
from fsmkv.native import Outlet, Words
from fsmkv.node.signals.access import require_own
from fsmkv.node.signals.liveness import Lock

WORD_BYTES = 4
OWNER_BYTES = 8


class Names(NamedTuple):
    step: str
    layer: str
    owner: str  # our addition, which FastDeploy neither needs nor sees


class Owner(NamedTuple):
    """The latest of our producers."""

    incarnation: int
    first_step: int


def read_pair(read_step: Callable[[], int], read_layer: Callable[[], int]) -> tuple[int, int]:
    """A step, and a layer that is that step's or else unset.

    The producer unsets the layer before it moves the step. So a layer that is read after a step is not an
    earlier step's, and one that is read before the same step again is not a later step's.
    """
    step, layer, step_again = read_step(), read_layer(), read_step()
    return step_again, layer if step_again == step else UNSET


class Segment:
    """Each object is created if it is missing, whichever end comes first."""

    def __init__(self, names: Names, mode: int) -> None:
        self._names, self._mode = names, mode
        self.step, is_step_new = self._map(names.step, WORD_BYTES)
        self.layer, is_layer_new = self._map(names.layer, WORD_BYTES)
        self._owner, _ = self._map(names.owner, OWNER_BYTES)
        self.is_new = is_step_new or is_layer_new
        self.lock = Lock(self._open(names.owner, OWNER_BYTES)[0])

    def read_step(self) -> int:
        return self.step.load32(0)

    def read_layer(self) -> int:
        return self.layer.load32(0)

    def unset(self) -> None:
        self.step.store32(0, UNSET)
        self.layer.store32(0, UNSET)

    def owner(self) -> Owner:
        return Owner(*divmod(self._owner.load64(0), 1 << 32))

    def announce(self, first_step: int) -> None:
        """Only for the holder of the lock."""
        self._owner.store64(0, (secrets.randbits(32) | 1) << 32 | first_step)

    def outlet(self) -> Outlet:
        with (
            self._open(self._names.step, WORD_BYTES)[0] as step,
            self._open(self._names.layer, WORD_BYTES)[0] as layer,
            _refusals(self._names.step, "mapped"),
        ):
            return Outlet(step=step.fileno(), layer=layer.fileno())

    def _map(self, name: str, size: int) -> tuple[Words, bool]:
        file, is_new = self._open(name, size)
        with file, _refusals(name, "mapped"):
            return Words(mmap.mmap(file.fileno(), size)), is_new

    def _open(self, name: str, size: int) -> tuple[io.FileIO, bool]:
        with _refusals(name, "opened"), contextlib.ExitStack() as on_failure:
            memory, is_new = _open_or_create(f"/{name}", self._mode)
            file = on_failure.enter_context(io.FileIO(memory.fd, "r+"))
            status = os.fstat(memory.fd)
            require_own(f"the shared memory {name!r}", status.st_uid, self._mode)
            if status.st_size not in (0, size):
                raise Error(f"the shared memory {name!r} has {status.st_size:,} bytes, not {size}")
            if is_new:
                os.fchmod(memory.fd, self._mode)  # whatever the umask
            os.posix_fallocate(memory.fd, 0, size)  # so that a full folder is an error, and no SIGBUS
            on_failure.pop_all()
            return file, is_new


def unlink(names: Names) -> None:
    for name in names:
        with _refusals(name, "removed"), contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_shared_memory(f"/{name}")


@contextlib.contextmanager
def _refusals(name: str, use: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, MemoryError, posix_ipc.Error) as problem:
        raise Error(f"the shared memory {name!r} cannot be {use}: {problem}") from None


def _open_or_create(name: str, mode: int) -> tuple[posix_ipc.SharedMemory, bool]:
    try:
        return posix_ipc.SharedMemory(name, posix_ipc.O_CREX, mode), True
    except posix_ipc.ExistentialError:
        return posix_ipc.SharedMemory(name), False
