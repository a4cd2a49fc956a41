"""What staging asks of a communication library. No call waits for the peer."""

import contextlib
import ctypes
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from fsmkv.errors import Error
from fsmkv.gpu.buffers import Buffer
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.memory import Memory
from fsmkv.transports.staging.pool import Parcel, SlotPool

# Whether the library has finished with a buffer. If it has failed it raises, and may yet write there.
Request = Callable[[], bool]

# Standard output is the application's.
QUIET_UCX = {"UCX_LOG_FILE": "stderr", "UCX_WARN_UNUSED_ENV_VARS": "n"}


class Wire(ABC):
    """One link's connection. A parcel that is lent at one end is fetched at the other, in the same order.

    `place` is where the parcel lies in the source's pool.
    """

    is_one_sided: ClassVar[bool] = False  # if so, a parcel that nobody wants need not be fetched
    can_lend_device_memory = True

    @abstractmethod
    def lend(self, place: int, parcel: Parcel) -> Request: ...

    @abstractmethod
    def fetch(self, place: int, parcel: Parcel) -> Request: ...

    def suits_device_memory(self, place: int) -> bool:
        """Whether the parcel that lies there is best fetched into a slot on the device."""
        return True

    def fetch_directly(
        self, place: int, targets: Sequence[CopyPlan], offset: int, length: int
    ) -> Request | None:
        """Fetch into the cache itself, or return None to have the parcel staged."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Abort whatever can be aborted."""


class Library(ABC):
    """One engine's instance. With `on_loopback` it opens no other interface."""

    name: ClassVar[str]
    is_kept_to_loopback = False  # by fsmkv, as against by the user's own variables

    @abstractmethod
    def __init__(self, host: CopyEngine, pool: SlotPool, *, on_loopback: bool) -> None: ...

    @abstractmethod
    def new_card(self) -> bytes:
        """What one peer needs in order to connect."""

    @abstractmethod
    async def connect(self, ours: bytes, theirs: bytes) -> Wire:
        """Both ends call it at once, with the two cards."""

    @abstractmethod
    def progress(self) -> None:
        """Let the library work. It is called only while parcels are on their way."""

    @abstractmethod
    def close(self) -> None: ...

    def explain(self, problem: str, *, is_peer_local: bool) -> str:
        """Why `connect` has failed. The library's own words never name the setting that is to blame."""
        if is_peer_local or not self.is_kept_to_loopback:
            return problem
        remedy = "give both a secret, or secret=False"
        return f"an engine with no secret keeps {self.name} to loopback: {remedy} ({problem})"

    def add_host_memory(self, memory: memoryview) -> None:
        """The pool has grown by this."""
        return

    def takes_device_memory(self) -> bool:
        """If not, a device cache's parcels go through host memory."""
        return False

    def add_device_memory(self, memory: Buffer) -> None:
        """From any thread: the pool is about to have slots here too."""
        return

    def add(self, cache: int, memory: Memory) -> None:
        """From any thread: the host has a new cache. This and `remove` may race with `close`."""
        return

    def remove(self, cache: int) -> None:
        return


def load(transport: str, *modules: str) -> Any:
    """The first of the modules that is installed."""
    install = f"pip install '.[{transport}]'"
    for module in modules:
        try:
            with default_variables(**QUIET_UCX):
                return importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as problem:
            if not (isinstance(problem, ModuleNotFoundError) and f"{module}.".startswith(f"{problem.name}.")):
                cause = f"{module} does not load ({' '.join(str(problem).split())})"
                raise Error(f'transport="{transport}" cannot start: {cause}. Try: {install}') from None
    raise Error(f'transport="{transport}" needs an extra that is not installed. Get it with: {install}')


def ucx_settings(*, on_loopback: bool) -> dict[str, str]:
    """For UCXX and NIXL. These give way to the user's own `UCX_` variables."""
    settings = {
        "MM_ERROR_HANDLING": "y",  # or UCX picks TCP even within one host
        "CMA_MEMORY_INVALIDATE": "y",  # or it copies twice there, to guard memory that a slot never gives up
        "TCP_CONN_NB": "y",  # or a peer that does not answer stops the engine's thread for minutes
        "TCP_TX_SEG_SIZE": "256k",
        "TCP_RX_SEG_SIZE": "256k",
    }
    if on_loopback:
        settings["NET_DEVICES"] = "lo"
    return {name: value for name, value in settings.items() if f"UCX_{name}" not in os.environ}


@contextlib.contextmanager
def default_variables(**variables: str) -> Iterator[None]:
    """For a library that reads its settings only from the environment, and only as it starts."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def words_of(problem: Exception) -> str:
    """The exception itself is not passed on, as its frames would keep the library's objects alive."""
    return str(problem) or type(problem).__name__


def keep_for_ever(thing: object) -> None:
    """Past even the interpreter's last collection."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
