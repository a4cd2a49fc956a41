"""How a call gets to the core, and its outcome back, whatever interrupts it.

A caller checks its arguments, and then runs the core itself, so that no call waits for another thread to get
the GIL. Python may run a signal's handler on the main thread at almost any point, and the handler may raise.
So handlers are deferred for as long as the engine's lock is held: a call has wholly happened, or not at all.
An outcome is likewise collected in one step, the last of the call that returns it.
"""

import enum
import itertools
import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, get_args

from fsmkv import native
from fsmkv.entities import events
from fsmkv.entities.outcome import Kind, Offered, Outcome, Status
from fsmkv.entities.records import Copy, Core, Offer, Pull, Settings
from fsmkv.errors import Error
from fsmkv.handlers import extents, pulls
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import Layout
from fsmkv.runtime.completions import Completion, Completions
from fsmkv.transports.memory import Memory, Order

NESTED = "this call cannot be made from a finaliser or a log handler that has interrupted the engine"

Answer = TypeVar("Answer")


class Phase(enum.IntEnum):
    """An engine's life, which goes only forwards."""

    RUNNING = enum.auto()
    DRAINING = enum.auto()  # New work is refused, and the old has time to finish.
    FLUSHING = enum.auto()  # Messages that wait for a link have a moment to leave.
    CANCELLING = enum.auto()
    HALTED = enum.auto()  # The core takes no more events.
    FINISHED = enum.auto()  # Its board and its threads have gone.
    FORKED = enum.auto()  # This is a child's copy of the engine.


_HEALTH = {Phase.RUNNING: "running", Phase.HALTED: "closed", Phase.FINISHED: "closed"}
_REFUSALS = Status.DENIED, Status.INCOMPATIBLE, Status.LIMIT


class Fence(NamedTuple):
    """A caller's `after`, and the number by which the core knows it."""

    number: int
    event: Any


NO_FENCE = Fence(0, None)


class Handover(partial[Answer], Generic[Answer]):
    """A call into C that collects outcomes. It is made when `result` is read, and that must be returned.

    A handler may run, and raise, just after any call in Python, and the call's value is then lost. None runs
    between the reading of an attribute, a `return`, and the assignment in the function that it returns to.
    """

    if TYPE_CHECKING:
        result: Answer
    else:
        result = property(operator.call)


class Service(ABC):
    """What lies behind `Engine`, `Cache` and `Operation`."""

    address: str
    incarnation: str
    core: Core  # only under the lock
    fault: str | None  # why the engine stopped by itself

    def __init__(self, settings: Settings, completions: Completions) -> None:
        self.settings, self.completions = settings, completions
        self.phase = Phase.RUNNING
        self.new_number = itertools.count(2, 2).__next__
        self._refusals: Counter[Status] = Counter()

    # For callers, on any thread.

    def is_running(self) -> bool:
        return self.phase is Phase.RUNNING and not self.fault

    def require_open(self) -> None:
        if not self.is_running():
            self.require_own_process()
            raise Error(self.fault or "the engine is closed")

    def require_own_process(self) -> None:
        if self.phase is Phase.FORKED:
            raise Error("an engine cannot be used after a fork: make a new one in this process")

    def new_fence(self, after: object) -> Fence:
        return Fence(self.new_number(), self.as_event(after))

    def start(self, completion: Completion, call: events.Event, fence: Fence) -> None:
        """Begin an operation, or raise `Error` for a mistake."""
        if self.phase is not Phase.RUNNING:
            self.require_open()
        self.locked(self._start, completion, call, fence)

    def declare(self, completion: Completion, call: events.ReadyCalled, fence: Fence) -> None:
        """Pass on a `ready()`, or raise `Error` for a mistake."""
        self.require_own_process()
        self.locked(self._declare, completion, call, fence)

    def submit(self, *calls: events.Event) -> None:
        """Raises `Error` if the core will not take them, unless there is nobody to hear of that."""
        self.require_own_process()
        if self.is_nested():
            self.later(self.tell, *calls)
        else:
            self.locked(self._feed_all, calls)

    def tell(self, *calls: events.Event) -> None:
        """For calls that mean nothing once the core has stopped."""
        self.require_own_process()
        with suppress(Error):
            self.submit(*calls)

    def join_group(self, call: events.GroupCalled) -> None:
        self.require_own_process()
        self.locked(self.completions.add_queue, call.group)
        self.submit(call)

    def poll(self, group: str, timeout: float | None, at_least: int, at_most: int) -> Handover[list[Outcome]]:
        queue = self.completions.queues[group]
        return Handover(
            queue.poll, self.time_to_wait(timeout, lambda: len(queue) >= at_least), at_least, at_most
        )

    def wait(self, completion: Completion, timeout: float | None) -> Handover[Outcome | None]:
        queue, cell = self.completions.queues[completion.group], completion.cell
        return Handover(queue.wait, cell, self.time_to_wait(timeout, lambda: cell.outcome))

    def fileno(self, group: str) -> int:
        self.require_own_process()
        try:
            descriptor = self.completions.queues[group].fileno()
        except OSError as problem:
            if problem.errno is None:  # a handler's, such as TimeoutError
                raise
            raise Error(f"fileno() needs a new descriptor: {problem.strerror}") from None
        if descriptor is None:
            raise Error("the engine is closed")
        return descriptor

    def look(self, question: Callable[..., Answer], *arguments: object) -> Answer:
        """For a question that changes nothing."""
        self.require_own_process()
        return question(*arguments) if self.is_nested() else self.locked(question, *arguments)

    def add_cache(self, cache: object, number: int, memory: Memory, footprint: Footprint) -> None:
        """The engine holds the memory until `close_cache`, or until `cache` is dropped and unused.

        Beside a GPU either may take seconds, and so is done outside the lock.
        """
        native.uninterrupted(self._add_cache, cache, number, memory, footprint)

    def close_cache(self, number: int, then: Callable[[], object]) -> None:
        """`then` is called if the cache is closed, even though this call is interrupted."""
        self.require_own_process()
        if self.is_nested():
            self.later(self.close_cache_quietly, number, then)
        else:
            native.uninterrupted(self._close_cache, number, then)

    def close_cache_quietly(self, number: int, then: Callable[[], object]) -> None:
        with suppress(Error):
            self._close_cache(number, then)

    def _add_cache(self, cache: object, number: int, memory: Memory, footprint: Footprint) -> None:
        try:
            # Allocating may take seconds, and an engine that ends meanwhile would never let go of the memory.
            self.require_open()
            self.hold_memory(number, memory)
            self.locked(self._open_cache, cache, number, footprint)
        except Exception:
            self.drop_memory(number)
            memory.close()
            raise

    def _close_cache(self, number: int, then: Callable[[], object]) -> None:
        if self.locked(self._retire_cache, number):
            self.drop_memory(number)
        then()

    # Under the lock.

    def statistics(self) -> dict[str, Any]:
        links = [link for links in self.core.peers.values() for link in links]
        return {
            "health": "failed" if self.fault else _HEALTH.get(self.phase, "closing"),
            "fault": self.fault,
            **self.completions.summary(),
            "oldest": self._oldest(),
            "links": len(self.core.peers),
            "transports": {link.address: link.peer.transport for link in links if link.peer},
            "routes": {it.address: self.route_of(it.id) or it.peer.transport for it in links if it.peer},
            "refused": {status.name: self._refusals[status] for status in _REFUSALS},
        }

    def count_refusal(self, status: Status) -> None:
        """Of a connection that a peer or a stranger has made."""
        self._refusals[status] += 1

    def _oldest(self) -> dict[str, float]:
        """By kind, so that an offer which is kept on purpose hides no pull that is stuck."""
        ages, now = dict.fromkeys(get_args(Kind), 0.0), self.now()
        for completion in self.completions.oldest_of_each_kind():
            if record := self.core.record_of(completion.number):
                ages[completion.kind] = now - record.began_at
        return ages

    def state_of(self, completion: Completion) -> str:
        record = self.core.record_of(completion.number)
        return "ENDED" if record is None or completion.cell.outcome else record.state.name

    def offered_to(self, completion: Completion) -> Offered | None:
        return pulls.offered(completion.record) if isinstance(completion.record, Pull) else None

    def bytes_moved_by(self, completion: Completion) -> int:
        """It never falls, though a job that has ended counts for nothing until the core has heard."""
        match record := completion.record:
            case Pull():
                jobs = [job for source in record.sources.values() for job in source.jobs]
                nbytes = record.nbytes + sum(map(self.progress_of, jobs))
            case Copy():
                nbytes = self.progress_of(record.job)
            case _:
                nbytes = record.nbytes if isinstance(record, Offer) else 0
        outcome = completion.cell.outcome
        completion.nbytes = max(completion.nbytes, nbytes, outcome.nbytes if outcome else 0)
        return completion.nbytes

    def on_polled(self, request: int) -> None:
        self.completions.forget_unasked(request)
        self.feed(events.Collected(request))

    def _start(self, completion: Completion, call: events.Event, fence: Fence) -> None:
        if self.phase is not Phase.RUNNING or self.fault:
            self.require_open()
        self.completions.open(completion)
        try:
            self.feed(call)
        except Error:
            self.completions.forget(completion)
            raise
        completion.record = self.core.operations.get(completion.number)
        if fence.number:
            self.watch_event(fence)

    def _declare(self, completion: Completion, call: events.ReadyCalled, fence: Fence) -> None:
        if not completion.cell.outcome:
            if isinstance(completion.record, Offer | Pull):
                extents.require_room(completion.record)
            self.completions.reservations.extend(completion, call)
            if self.feed(call) and fence.number:
                self.watch_event(fence)

    def _feed_all(self, calls: Sequence[events.Event]) -> None:
        for call in calls:
            if not self.feed(call):
                raise Error(self.fault or "the engine is closed")

    def _open_cache(self, cache: object, number: int, footprint: Footprint) -> None:
        self.require_open()
        self.completions.add_cache(number, footprint)
        self.close_when_dropped(cache, number)

    def _retire_cache(self, number: int) -> bool:
        """False if it was closed already."""
        if was_open := self.completions.remove_cache(number):
            self.feed(events.CacheClosed(number))
        return was_open

    # What a driver with threads does otherwise.

    def locked(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        """Make a call under the lock, and carry out the effects of whatever it feeds the core."""
        return action(*arguments)

    def is_nested(self) -> bool:
        """Whether this thread has the lock already, as in a finaliser."""
        return False

    def later(self, action: Callable[..., object], *arguments: object) -> None:
        """Make a call that a nested one cannot."""
        action(*arguments)

    def catch_up(self) -> None:
        """Hear what has happened, unless that would keep a caller waiting."""
        return

    def progress_of(self, job: int) -> int:
        return 0

    def route_of(self, link: int) -> str | None:
        return None

    def require_same_memory(self, cache: int, name: str) -> None:
        """Raises `Error`, with that name, if peers would map memory that a device cache no longer has."""
        return

    def close_when_dropped(self, cache: object, number: int) -> None:
        """A simulated engine does not, as the garbage collector would then have a say in its run."""
        return

    # What every driver provides.

    @abstractmethod
    def now(self) -> float:
        """By the core's clock."""

    @abstractmethod
    def feed(self, event: events.Event) -> bool:
        """Give the core an event. False if it has stopped; a mistake raises `Error`."""

    @abstractmethod
    def time_to_wait(self, timeout: float | None, is_over: Callable[[], object]) -> float:
        """The real seconds for which a caller should now block."""

    @abstractmethod
    def allocate(self, layout: Layout, blocks: int, order: Order) -> Memory: ...

    @abstractmethod
    def hold_memory(self, cache: int, memory: Memory) -> None: ...

    @abstractmethod
    def drop_memory(self, cache: int) -> None: ...

    @abstractmethod
    def as_event(self, after: object) -> Any:
        """Raises `Error` for what is not a GPU event."""

    @abstractmethod
    def watch_event(self, fence: Fence) -> None:
        """Feed `FencePassed` when it has."""

    @abstractmethod
    def close(self, timeout: float | None) -> None: ...
