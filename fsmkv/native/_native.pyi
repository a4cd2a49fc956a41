from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeAlias, TypeVar, final

from fsmkv.layout.dealing import Spacing

# layers, views, blocks, head, heads, start, end, grain, axes, spacing: see `layout.plan.CopyPlan`.
_Plan: TypeAlias = tuple[
    HostLayers,
    tuple[int, ...],
    bytes,
    int,
    int,
    int,
    int,
    int,
    tuple[int, int, int, int],
    Spacing | None,
]

RING_BYTES: int
_Result = TypeVar("_Result")

@final
class Mapping:
    """Memory that is mapped for as long as this object or a view of it lives. It holds no descriptor."""

    def __new__(
        cls, descriptor: int, size: int, writable: bool, check: Callable[[int], object] = ..., /
    ) -> Mapping:
        """A descriptor of -1 gives private memory. A forked child does not inherit a read-only mapping.

        Writable memory is made resident, and its file grown. That goes a slice at a time, and before each
        `check` is told the bytes that are still to come, and may raise.
        """
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class SignalWriter:
    """Delivers layer signals in the order in which they were issued, and never waits to."""

    def __new__(cls, *, queue: int = -1, step: int = -1, layer: int = -1) -> SignalWriter:
        """A System V queue's id, or the descriptors of the two words, which stay the caller's to close."""
    def issue(self, signal: bytes, launch: int, stream: int, /) -> int:
        """A message's text, or two int32: a layer, and a step or -1.

        It is due at once if `launch` is 0. Else that is the address of a function like `cuLaunchHostFunc`,
        whose result is returned. Unless that is 0, the signal is void.
        """
    def delivered(self) -> int:
        """Counts void signals too. Raises OSError once a delivery has failed."""
    def wait(self, delivered: int, seconds: float, /) -> None:
        """While that is still the count, and no delivery has failed. It may return early."""
    def close(self) -> None:
        """Nothing is delivered after this, though callbacks may still run."""

def uninterrupted(function: Callable[..., _Result], /, *arguments: object) -> _Result:
    """Make the call. Signals that come meanwhile are handled after it, and their exceptions raised then."""

@final
class BlockCounts:
    """A number for each block, which is 0 at first. Blocks are given as packed ids."""

    def add(self, blocks: bytes, amount: int, /) -> None:
        """A negative amount must undo an earlier call."""
    def among(self, blocks: bytes, /) -> list[int]:
        """Those whose number is not 0."""
    def __getitem__(self, block: int, /) -> int: ...

class Mutex:
    """A lock that is held for the length of one uninterrupted call, and that no exception can leak."""

    def __new__(cls, error: type[Exception], message: str, /) -> Mutex:
        """`run` raises that on a thread which already holds it."""
    def run(self, function: Callable[..., _Result], /, *arguments: object) -> _Result: ...
    def is_mine(self) -> bool: ...

@final
class Board:
    """An engine's control connections and published offers, and a thread that answers peers from those.

    Most methods carry out the effect of the same name. What it has answered, and each message that it has
    not, waits in order for `take`. The workers' descriptor says so, at once or after `patience` seconds.
    """

    def __new__(
        cls,
        workers: Workers,
        caches: dict[int, HostLayers],
        /,
        seed: int,
        patience: float,
        max_readers: int,
        max_message_bytes: int,
        max_backlog_bytes: int,
        max_unheard_bytes: int,
        stall_seconds: float,
    ) -> Board:
        """A cache must stay in `caches` while it is on offer or being sent. Close this before the workers."""
    @property
    def has_news(self) -> bool: ...
    def take(self) -> list[tuple[int, tuple[Any, ...]]]:
        """Each notice's kind, as in `channels.h`, and its fields."""
    def announce(self) -> None:
        """Leave the news to whoever watches the descriptor."""
    def watch(self) -> None:
        """Time stalls for the next half second, and ever after while news waits. `take` tells of them."""
    def catch_up(self) -> None:
        """Read what has arrived, without waiting for the thread to."""
    def connect(self, link: int, socket: int, stream: int, /) -> None:
        """The socket stays the caller's to close. `stream` is the link's among the workers', or -1."""
    def disconnect(self, link: int, /) -> bytes:
        """Returns what is still to be sent, unless that is very much."""
    def put(self, link: int, message: bytes, /) -> None:
        """The message leaves by the next `flush`. Neither blocks."""
    def flush(self, link: int, /) -> None: ...
    def ask(self, link: int, /) -> None:
        """As `flush`, and take the answer if it is there already."""

    def serve(self, link: int, peer: int, /) -> None: ...
    def publish(
        self, offer: int, key: str, turns: int, sources: bytes, final: bool, aux: bytes, /
    ) -> None: ...
    def extend(self, offer: int, sources: bytes, final: bool, aux: bytes, /) -> None: ...
    def admit(self, link: int, want: bytes, /) -> None: ...
    def dismiss(self, link: int, pull: int, /) -> None: ...
    def close_turn(self, offer: int, turn: int, reopens: bool, /) -> None: ...
    def forfeit(self, offer: int, rank: int, ranks: int, receiver: int, peer: int, /) -> None: ...
    def unpublish(self, offer: int, /) -> None: ...
    def close(self) -> None:
        """No peer is answered after this. In a forked child it only closes the descriptors."""

@final
class OutcomeCell:
    """Where one operation's outcome arrives. `when_polled` can only be set, and `poll` calls it."""

    when_polled: Callable[[], object] | None
    @property
    def outcome(self) -> Any: ...

@final
class OutcomeQueue:
    """Outcomes that nobody has collected, and for which nobody waits. Each method is one indivisible step."""

    def __new__(cls, poller: Poller = ..., /) -> OutcomeQueue:
        """Whoever waits here attends to the poller's news meanwhile."""
    def __len__(self) -> int: ...
    def put(self, cell: OutcomeCell, outcome: object, /) -> tuple[Callable[[], object], ...]:
        """Returns the cell's claims."""
    def replace(
        self, earlier: OutcomeCell, cell: OutcomeCell, outcome: object, /
    ) -> tuple[Callable[[], object], ...]:
        """As `put`, in the place of `earlier`. If that is not in the queue, this counts as collected."""
    def poll(self, timeout: float, at_least: int, at_most: int, /) -> list[Any]:
        """It waits no more once the queue is closed. If a signal's handler raises, it collects nothing."""
    def peek(self) -> list[Any]:
        """What `poll` would give, without collecting it."""
    def wait(self, cell: OutcomeCell, timeout: float, /) -> Any:
        """Collects the cell's outcome, which `poll` does not get meanwhile; or returns None."""
    def claim(self, cell: OutcomeCell, wake: Callable[[], object], /) -> None:
        """Keep the cell's outcome from `poll`, for a waiter that does not block."""
    def unclaim(self, cell: OutcomeCell, wake: Callable[[], object], /) -> None: ...
    def fileno(self) -> int | None:
        """Readable just while the queue is not empty. None once it is closed."""
    def close(self) -> None: ...

@final
class Poller:
    """What the progress thread waits for. Other threads use only `post`, `expect`, `catch_up` and `join`."""

    def __new__(cls, loop: int, /) -> Poller:
        """That is the descriptor of the event loop's selector."""
    def listen(
        self,
        board: Board,
        launches: CudaEventWaiter,
        mutex: Mutex,
        on_news: Callable[[bool], object],
        unless: Sized,
        /,
    ) -> None:
        """Callers that attend run `on_news` under the mutex, saying whether jobs may have ended.

        None begins to attend while `unless` holds anything.
        """
    def ignore(self) -> None:
        """Once this returns, no caller touches the board's or the workers' descriptors."""
    def wait(self, timeout: float, /) -> tuple[bool, bool]:
        """The calls taken so far are finished. Says whether the loop is ready, and whether there is news."""
    def expect(self, soon: float, give_way: float, /) -> None:
        """For so many seconds this thread spins before it sleeps, and the process's copies give way to it."""
    def take_calls(self) -> Sequence[tuple[Any, ...]]: ...
    def leave(self) -> bool:
        """Take no more calls. False, and no change, if some are still to be taken."""
    def post(self, *call: object) -> int:
        """Returns how many have been posted, or 0 after `leave`. It keeps the GIL."""
    def catch_up(self, spin_seconds: float, /) -> None:
        """Hear the news, and any answers to it that come within that time.

        Then let the thread finish its turn, unless that lately cost a switch interval.
        """

    def join(self) -> None:
        """Wait for `leave`."""
    def close(self) -> None: ...

@final
class HostLayers:
    """A cache's layers: five-dimensional buffers of one shape, which it keeps alive."""

    def __new__(cls, views: Sequence[Any], /) -> HostLayers: ...
    def rows(self) -> bytes:
        """For each layer, its address and five strides, as native 64-bit integers."""

def locate(owner: object, /) -> bytes:
    """The address and the length of its buffer, as native words."""

def remote_layers(
    pid: int, shape: tuple[int, int, int, int, int], itemsize: int, rows: bytes, /
) -> HostLayers:
    """A cache's layers in another process. Raises OSError if this one may not read there."""

def layers_at(shape: tuple[int, ...], itemsize: int, rows: bytes, /) -> HostLayers:
    """Only the addresses of a cache's layers, wherever they are, for `pair_pieces`. No job can copy them."""

def read_process(pid: int, address: int, size: int, /) -> bytes:
    """Raises OSError if this process may not read there."""

def catch_faults() -> None:
    """From now on, a job whose memory is gone or protected ends with EFAULT. Other faults are passed on."""

def copy_at_once(sources: list[_Plan], targets: list[_Plan], most: int = ..., /) -> bool:
    """Copy within this process, on this thread, keeping the GIL. False on a fault."""

def crc32c(data: bytes | bytearray | memoryview, crc: int = 0, method: int = 0, /) -> int:
    """Extends `crc`. Method 0 is the fastest, and one that this processor lacks raises ValueError."""

def list_pieces(plans: list[_Plan], offset: int, length: int, most: int, /) -> bytes | None:
    """The address and length of each piece of a window, as native words; None if there are too many."""

def pair_pieces(
    sources: list[_Plan], targets: list[_Plan], offset: int, length: int, most: int, /
) -> tuple[bytes, int, int]:
    """Up to `most` pieces that are contiguous on both sides; their bytes, up to `length`; and the longest's.

    Each is its address in the source, that in the target and its length, as native words.
    """

def number_pieces(
    pieces: bytes, length: int, sources: bytes, targets: bytes, /
) -> tuple[bytes, bytes, bytes]:
    """The 32-bit numbers in the source and in the target of the pieces that have both, and the other pieces.

    A side is runs of pieces of `length`, each as three words: its address, its count and its first number.
    """

def memcpy_pieces(
    destination: memoryview, written: memoryview, source: Mapping, read: memoryview, piece_bytes: int, /
) -> None:
    """The benchmark's plain copy, off the GIL: piece `read[i]` goes to `written[i]`. Indices are int64."""

def spin_until(flag: bytearray, /) -> None:
    """For the benchmark: keep a core busy, without the GIL, until the flag's one byte is set."""

@final
class Workers:
    """Runs jobs. Each is reported by `finished` exactly once, when no thread will touch its memory again.

    Every plan is checked against its layers before a job starts. Numbers name jobs and streams alike.
    """

    def __new__(cls, threads: int, /) -> Workers: ...
    def copy(self, job: int, sources: list[_Plan], targets: list[_Plan], /) -> None: ...
    def copy_window(
        self,
        job: int,
        sources: list[_Plan],
        targets: list[_Plan],
        offset: int,
        checksum: Any = None,
        following: int = 0,
        /,
    ) -> None:
        """Move the whole of the shorter side, to or from the longer side's bytes from `offset` on.

        `checksum` is a native 32-bit word that starts as 0. Once jobs have moved all of some bytes, each told
        how many are `following` its own, the word is their CRC-32C.
        """
    def open_stream(
        self,
        number: int,
        sockets: list[int],
        rings: int = -1,
        is_first: bool = False,
        is_checked: bool = True,
        /,
    ) -> int:
        """Start serving connected sockets, which stay the caller's to close. Returns the stream's handle.

        `rings` is a file that both ends map, of two `RING_BYTES` a socket. Just one of them `is_first`.
        The ends must agree on whether the payload in a socket `is_checked`. A mismatch is EBADMSG.
        """
    def send(self, job: int, stream: int, tag: int, sources: list[_Plan], offset: int = 0, /) -> None:
        """The sources are the fetch's bytes from `offset` on."""
    def receive(self, job: int, stream: int, targets: list[_Plan], /) -> None:
        """Fill the targets from the frames whose tag is `job`."""
    def set_receive_buffers(self, memory: Any, /) -> None:
        """Give it memory, 512 KiB a buffer, in which frames for a GPU wait. See `receive_buffers.h`."""
    def receive_buffered(self, job: int, stream: int, nbytes: int, /) -> None:
        """By the time that the job is reported, `filled_buffers` can give all that has come."""
    def filled_buffers(self) -> list[tuple[int, int, int, int]]:
        """Hands them over: for each, its job, the offset and length of its bytes, and their place."""
    def release_buffer(self, place: int, /) -> None: ...
    def close_stream(self, stream: int, /) -> None:
        """Fail the stream's jobs, and return once no thread will touch its sockets again."""
    def stop(self, job: int, /) -> None: ...
    def moved(self, job: int, /) -> int:
        """The bytes so far of a job that is running, or else 0."""
    def finished(self) -> list[tuple[int, int]]:
        """The number and errno (or 0) of each job that has ended and each stream that has broken."""
    def fileno(self) -> int:
        """Readable while `finished` has something to say."""
    def close(self) -> None:
        """End the threads. In a forked child, which has none, only close the descriptors."""

@final
class CudaEventWaiter:
    """Waits for CUDA events on threads of its own, and makes an eventfd readable as each passes."""

    def __new__(cls, news: int, /) -> CudaEventWaiter: ...
    def post(self, number: int, /) -> None:
        """Have `finished` give this number, with no wait."""
    def post_after(self, number: int, driver: bytes, context: int, event: int, /) -> None:
        """`driver` is the addresses of `gpu.cuda.WAITER_CALLS`. Raises OSError if no thread can start."""
    def launch(
        self,
        number: int,
        driver: bytes,
        context: int,
        stream: tuple[int, int, int],
        kernel: tuple[int, int, tuple[int, int], bytes],
        upload: tuple[int, int, int],
        may_block: object,
        /,
    ) -> int:
        """Enqueue a kernel, and then as `post_after`, unless CUDA's status is not 0.

        `stream` has a stream, an event, and a pinned word, which are this launch's until it is reported.
        `kernel` has a function, its count of blocks, their shape, and its one argument. `upload` has the
        target, source and size of a copy to make first, unless the size is 0. It keeps the GIL unless
        `may_block` is true, which it asks only once no other thread can change that.
        """
    def finished(self) -> list[tuple[int, int]]:
        """The number and CUDA status of each wait that has ended since the last call."""
    def close(self, waits: bool, /) -> None:
        """Unless it waits for the events, their threads end later, and leave the eventfd alone."""

@final
class Words:
    """Atomic access to a contiguous buffer, which it keeps alive. Offsets are in bytes, and are checked.

    Words of 32 bits are signed, and those of 64 unsigned. Every access is sequentially consistent.
    """

    def __new__(cls, memory: Any, /) -> Words: ...
    def load32(self, offset: int, /) -> int: ...
    def load64(self, offset: int, /) -> int: ...
    def store32(self, offset: int, value: int, /) -> None: ...
    def store64(self, offset: int, value: int, /) -> None: ...
    def compare_and_swap32(self, offset: int, expected: int, value: int, /) -> bool: ...
    def compare_and_swap64(self, offset: int, expected: int, value: int, /) -> bool: ...
    def select64(self, offset: int, stride: int, count: int, mask: int, /) -> dict[int, int]:
        """By index, those of a row of words that have any bit of `mask`. Each is loaded once, in order."""
    def wait(self, offset: int, expected: int, seconds: float, /) -> bool:
        """Sleep without the GIL while a 32-bit word is `expected`. False on timeout; it may end early."""
    def wake(self, offset: int, /) -> int:
        """Wake all that `wait` on a word, in any process. Returns how many there were."""

@final
class HeartbeatSender:
    """A thread that stores the monotonic clock, in microseconds, at `beat` while `owner` holds `name`."""

    def __new__(cls, words: Words, beat: int, owner: int, name: int, period: float, /) -> HeartbeatSender: ...
    def stop(self) -> None: ...

@final
class HeartbeatMonitor:
    """Samples words whose writers wake nobody, and notes those that have not changed for `timeout`."""

    def __new__(
        cls,
        words: Words,
        doorbell: int,
        watched: int,
        beat: int,
        monitored: tuple[int, ...],
        period: float,
        timeout: float,
        /,
    ) -> HeartbeatMonitor: ...
    def wait(self, seconds: float, rings: int, expected: int, /) -> bool:
        """Whether the doorbell or `watched` left these values, or a monitored word stopped or resumed.

        It stores the clock at `beat` each time that it looks, and returns early on a signal.
        """
    def unchanged(self) -> bytes:
        """For each monitored word, whether it had stopped when `wait` last looked."""
