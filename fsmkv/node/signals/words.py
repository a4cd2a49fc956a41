"""The step and layer words: both ends, and the shared memory between them."""

from __future__ import annotations

import contextlib
import fcntl
import io
import mmap
import os
import secrets
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import posix_ipc

from fsmkv.entities.checks import flag
from fsmkv.entities.signals import (
    HALF_THE_STEPS,
    STEPS,
    UNSET,
    ProducerFound,
    ProducerLost,
    RelayEvent,
    StepFollowed,
    WordsRead,
)
from fsmkv.errors import Error, shown
from fsmkv.layout.extent import MAX_TOKEN
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import whole
from fsmkv.native import SignalWriter, Words
from fsmkv.node.processes import Process
from fsmkv.node.signals.producer import (
    LARGEST_INT32,
    PRIVATE_MODE,
    Producer,
    checked_mode,
    require_own,
)
from fsmkv.node.signals.relay import Followable, Relay
from fsmkv.trace.record import MAX_TRACE_BYTES
from fsmkv.transports import descriptors

CLAIM_SECONDS = 1.0

_WORD_BYTES = 4
_OWNER_BYTES = 8
_WRITES = struct.Struct("=ii")  # the layer word; then the step word, unless it is UNSET


class WordNames(NamedTuple):
    step: str
    layer: str
    owner: str  # our addition, which FastDeploy neither needs nor sees


class WordOwner(NamedTuple):
    """The latest of our producers."""

    incarnation: int
    first_step: int


class LayerWords:
    """Names one rank's words, as FastDeploy does in this environment. It opens nothing yet.

    `names.step` and `names.layer` name the shared memory, which is the host's, and lasts until `unlink`.
    """

    def __init__(
        self, rank: int = 0, device: int = 0, *, uuid: str | None = None, mode: int = PRIVATE_MODE
    ) -> None:
        """A `uuid` selects the names that `ENABLE_EP_DP=1` would, and replaces `SHM_UUID`."""
        rank, device = whole("rank", rank, 0, LARGEST_INT32), whole("device", device, 0, LARGEST_INT32)
        if uuid is None and os.environ.get("ENABLE_EP_DP") == "1":
            uuid = os.environ.get("SHM_UUID", "")
        if uuid is not None and (not isinstance(uuid, str) or "/" in uuid or not uuid.isprintable()):
            raise Error(f"uuid, or SHM_UUID, must be printable text without a slash, not {shown(uuid)}")
        suffix = f"{rank}.{device}" if uuid is None else f"tprank0_dprank{rank}_{uuid}"
        self.names = WordNames(
            step=f"splitwise_complete_prefilled_step_{suffix}",
            layer=f"splitwise_complete_prefilled_layer_{suffix}",
            owner=f"fsmkv_signal_owner_{suffix}",
        )
        self._mode = checked_mode(mode)

    def producer(self) -> WordProducer:
        """Prefill's end. It makes the words if there are none, and raises if another producer has them."""
        return WordProducer(self.names.step, SharedWords(self.names, self._mode))

    def relay(
        self,
        layout: Layout,
        *,
        resume: bool | None = None,
        timeout: float = 60.0,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
    ) -> WordRelay:
        """The sender's end, for caches of this layout.

        It unsets both words, unless it is to `resume`: by default, if one of our producers is running.
        """
        resume = None if resume is None else flag("resume", resume)
        return WordRelay(
            lambda: WordReader(self.names.step, SharedWords(self.names, self._mode), resume),
            layout,
            timeout,
            record,
            record_limit,
        )

    def unlink(self) -> None:
        """Remove the words. Neither end does, so that either can restart."""
        for name in self.names:
            with _system_errors(name, "removed"), contextlib.suppress(posix_ipc.ExistentialError):
                posix_ipc.unlink_shared_memory(f"/{name}")

    def __repr__(self) -> str:
        return f"<fsmkv LayerWords {self.names.step!r}>"


class WordProducer(Producer):
    """Made by `LayerWords.producer`, for one thread at a time. No signal waits for the GPU or the relay."""

    def __init__(self, name: str, shared: SharedWords) -> None:
        super().__init__(shared.open_writer())
        self._resources.callback(shared.lock.close)
        if not shared.lock.claim():
            self.close()
            raise Error(f"another producer is signalling through {name!r}")
        self._shared = shared
        self._step: int | None = None
        self._step_issued = 0  # the count of signals, when the latest step was begun
        shared.set_owner(self._next_step())

    def begin_step(self, *, keep: bool = False) -> int:
        """The step's number, with which its requests are followed. `keep` stays in the present step.

        The words change only after every signal before this call. That says that the last step is written.
        """
        self._open_writer()
        if not flag("keep", keep) or self._step is None:
            step = self._next_step()
            self._issue(_WRITES.pack(UNSET, step), None)
            self._step, self._step_issued = step, self._issued
        return self._step

    def _next_step(self) -> int:
        if self._step is not None and self._delivered() < self._step_issued:
            return (self._step + 1) % STEPS  # the word has yet to catch up
        return (self._shared.read_step() + 1) % STEPS

    def _signal_for(self, layer: int) -> bytes:
        if self._step is None:
            raise Error("begin_step() must come before layer_done()")
        return _WRITES.pack(layer, UNSET)


class WordRelay(Relay):
    """Made by `LayerWords.relay`. Thread-safe. It cancels a transfer whose signals cannot be trusted."""

    _reader: WordReader

    def follow(
        self, operation: Followable, step: int, *, end: int | None = None, last: bool = True
    ) -> Future[None]:
        """Declare each layer of an offer or a push, up to token `end`, as `step` writes it.

        With `last=False` the operation is left unfinished, for more chunks or for its `aux`. The future ends
        when all is declared, or with an `Error` that says why the operation was cancelled.

        Blocks are prefill's until they are signalled, and then the engine's until the outcome.
        """
        stamp, is_last = whole("step", step, 0, STEPS - 1), flag("last", last)
        token = None if end is None else whole("end", end, 0, MAX_TOKEN)
        return self._follow(
            operation, lambda number: StepFollowed(number, operation.key, stamp, token, is_last)
        )

    def watch(self, pid: int) -> None:
        """Name the process of a producer that is not ours, and of each successor, so that deaths are seen."""
        process = Process(whole("pid", pid, 1, LARGEST_INT32))
        if process.has_ended():
            raise Error(f"there is no process {pid} to watch")
        self._when_up_to_date(lambda: self._reader.watch(process))


class WordReader:
    """Reads the words, and works out whose they are.

    A successor's first step would make a dead producer's last look complete, so none is taken for it.
    """

    def __init__(self, name: str, shared: SharedWords, resume: bool | None) -> None:
        self.name = name
        self._shared = shared
        self._producer: ProducerLock | Process | None = None
        self._is_lost = False
        self._seen = UNSET, UNSET
        self._layer = UNSET  # as last read, whoever wrote it
        self._events: list[RelayEvent] = []
        with shared.lock.keeping_producers_out() as is_free:
            self._owner = shared.owner()
            if resume is False or (is_free and (resume is None or shared.is_new)):
                shared.unset()
                if not is_free:
                    self._producer = shared.lock
            elif is_free:  # the caller vouches for what came before
                self._adopt(None, shared.read_step() - HALF_THE_STEPS)
            else:
                self._adopt(shared.lock, self._owner.first_step)

    def watch(self, process: Process) -> None:
        if isinstance(self._producer, ProducerLock) or (self._producer and self._producer.pid == process.pid):
            return
        if self._producer or self._is_lost:
            self._adopt(process, self._shared.read_step() + 1)
        self._producer = process

    def read(self) -> Iterator[RelayEvent]:
        # In this order: words that are read while the owner stays the same are that owner's.
        has_ended = self._producer is not None and self._producer.has_ended()
        words = read_pair(self._shared.read_step, self._shared.read_layer)
        self._layer = words[1]
        if (owner := self._shared.owner()) != self._owner:
            self._owner = owner
            self._adopt(self._shared.lock, owner.first_step)
        if self._events:
            events, self._events = self._events, []
            yield from events
            yield from self.read()
            return
        has_new_step = words[0] != self._seen[0]
        if has_new_step and isinstance(self._producer, Process) and self._producer.has_ended():
            has_ended, words = True, self._seen  # the new step may be a successor's
        if words != self._seen:
            self._seen = words
            yield WordsRead(*words)
        if has_ended:
            self._producer, self._is_lost = None, True
            yield ProducerLost("the producer has ended")

    def wait(self, timeout: float) -> None:
        """Our own producers end the wait at once."""
        self._shared.layer.wait(0, self._layer, timeout)

    def close(self) -> None:
        self._shared.lock.close()

    def _adopt(self, producer: ProducerLock | Process | None, first_step: int) -> None:
        if self._producer:
            self._events.append(ProducerLost("the producer was replaced"))
        self._events.append(ProducerFound(self._shared.read_step(), first_step % STEPS))
        self._producer, self._is_lost, self._seen = producer, False, (UNSET, UNSET)


def read_pair(read_step: Callable[[], int], read_layer: Callable[[], int]) -> tuple[int, int]:
    """A step, and a layer that is that step's or else unset.

    The producer unsets the layer before it moves the step. So a layer that is read after a step is not an
    earlier step's, and one that is read before the same step again is not a later step's.
    """
    step, layer, step_again = read_step(), read_layer(), read_step()
    return step_again, layer if step_again == step else UNSET


class SharedWords:
    """The shared-memory objects. Each is created if it is missing, whichever end comes first."""

    def __init__(self, names: WordNames, mode: int) -> None:
        self._names, self._mode = names, mode
        self.step, is_step_new = self._map(names.step, _WORD_BYTES)
        self.layer, is_layer_new = self._map(names.layer, _WORD_BYTES)
        self._owner, _ = self._map(names.owner, _OWNER_BYTES)
        self.is_new = is_step_new or is_layer_new
        self.lock = ProducerLock(self._open(names.owner, _OWNER_BYTES)[0])

    def read_step(self) -> int:
        return self.step.load32(0)

    def read_layer(self) -> int:
        return self.layer.load32(0)

    def unset(self) -> None:
        self.step.store32(0, UNSET)
        self.layer.store32(0, UNSET)

    def owner(self) -> WordOwner:
        return WordOwner(*divmod(self._owner.load64(0), 1 << 32))

    def set_owner(self, first_step: int) -> None:
        """Only for the holder of the lock."""
        self._owner.store64(0, (secrets.randbits(32) | 1) << 32 | first_step)

    def open_writer(self) -> SignalWriter:
        with (
            self._open(self._names.step, _WORD_BYTES)[0] as step,
            self._open(self._names.layer, _WORD_BYTES)[0] as layer,
            _system_errors(self._names.step, "mapped"),
        ):
            return SignalWriter(step=step.fileno(), layer=layer.fileno())

    def _map(self, name: str, size: int) -> tuple[Words, bool]:
        file, is_new = self._open(name, size)
        with file, _system_errors(name, "mapped"):
            return Words(mmap.mmap(file.fileno(), size)), is_new

    def _open(self, name: str, size: int) -> tuple[io.FileIO, bool]:
        with _system_errors(name, "opened"), contextlib.ExitStack() as on_failure:
            with descriptors.no_fork:  # a child would keep the producer's lock
                memory, is_new = _open_or_create(f"/{name}", self._mode)
                file = on_failure.enter_context(descriptors.as_file(memory.fd))
            status = os.fstat(memory.fd)
            require_own(f"the shared memory {name!r}", status.st_uid, self._mode)
            if status.st_size not in (0, size):
                raise Error(f"the shared memory {name!r} has {status.st_size:,} bytes, not {size}")
            if is_new:
                os.fchmod(memory.fd, self._mode)  # whatever the umask
            os.posix_fallocate(memory.fd, 0, size)  # so that a full folder is an error, and no SIGBUS
            on_failure.pop_all()
            return file, is_new


class ProducerLock:
    """One of our producers holds it for as long as it lives. It shows across PID namespaces."""

    def __init__(self, file: io.FileIO) -> None:
        """The file must not be mapped, as a mapping would keep the lock."""
        self._file = file

    def claim(self) -> bool:
        """A relay takes it too, for a moment at a time, and `flock` has no timeout."""
        deadline = time.monotonic() + CLAIM_SECONDS
        while not self._try(fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    @contextlib.contextmanager
    def keeping_producers_out(self) -> Iterator[bool]:
        """False if one is in already."""
        try:
            yield self._try(fcntl.LOCK_SH)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def has_ended(self) -> bool:
        with self.keeping_producers_out() as is_free:
            return is_free

    def close(self) -> None:
        self._file.close()

    def _try(self, operation: int) -> bool:
        try:
            fcntl.flock(self._file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


@contextlib.contextmanager
def _system_errors(name: str, use: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, MemoryError, posix_ipc.Error) as problem:
        raise Error(f"the shared memory {name!r} cannot be {use}: {problem}") from None


def _open_or_create(name: str, mode: int) -> tuple[posix_ipc.SharedMemory, bool]:
    try:
        return posix_ipc.SharedMemory(name, posix_ipc.O_CREX, mode), True
    except posix_ipc.ExistentialError:
        return posix_ipc.SharedMemory(name), False
