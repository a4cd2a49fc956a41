"""How a call gets from the caller's thread to the core, and its outcome back, whatever interrupts it.

Python runs a signal's handler on the main thread between any two calls or loops, and the handler may raise.
So a caller never runs the core. It checks its call, and posts it to the driver in one indivisible step:
before that step nothing has happened, and after it the driver sees to the rest. An outcome is likewise
collected in one step, the last of the call that returns it.

A live engine's driver is a thread. A simulated one runs what is posted at once.
"""

import enum
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from fsmkv.entities import events, limits
from fsmkv.entities.limits import MAX_OPEN_CACHES, MAX_OPEN_OPERATIONS, UNLINKS_PAST_THE_LIMIT
from fsmkv.entities.outcome import Outcome, Result, Status
from fsmkv.entities.records import Core, Settings
from fsmkv.errors import Error
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import Layout
from fsmkv.runtime.completions import Completion, Completions
from fsmkv.runtime.holds import Reach, Reservations, after_ready
from fsmkv.transports.memory import Memory, Order

MAX_UNCHECKED_POSTS = 1 << 14  # A caller that posts faster than the driver works waits at every so many.

NESTED = "this call cannot be made from a signal handler or a finaliser"

Answer = TypeVar("Answer")


class Phase(enum.IntEnum):
    """An engine's life, which goes only forwards."""

    RUNNING = enum.auto()
    DRAINING = enum.auto()  # New work is refused, and the old has time to finish.
    FLUSHING = enum.auto()  # Messages that wait for a link have a moment to leave.
    CANCELLING = enum.auto()
    HALTED = enum.auto()  # The core takes no more events.
    FORKED = enum.auto()  # This is a child's copy of the engine.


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


def _at_once(action: Callable[..., object], *arguments: object) -> int:
    action(*arguments)
    return 1


class Service(ABC):
    """What lies behind `Engine`, `Cache` and `Operation`.

    `post(action, *arguments)` has the driver make that call, after those posted earlier. It returns how many
    have been posted, or 0 if the driver has gone.
    """

    address: str
    core: Core  # for the driver alone

    def __init__(
        self, settings: Settings, clock: Callable[[], float], post: Callable[..., int] = _at_once
    ) -> None:
        self.settings = settings
        self.phase = Phase.RUNNING
        self.new_number = itertools.count(2, 2).__next__
        self._clock, self._post = clock, post
        self._reservations = Reservations()
        self.completions = Completions(self._reservations.ended, partial(post, self._on_polled))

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
        self.require_open()
        completion.called_at = self._clock()
        self._reserve(self._post_start, completion, call, fence)

    def declare(self, completion: Completion, call: events.ReadyCalled, fence: Fence) -> None:
        """Pass on a `ready()`, or raise `Error` for a mistake."""
        self.require_own_process()
        self._reserve(self._post_ready, completion, call, fence)

    def tell(self, *calls: events.Event) -> None:
        """Post calls in which the core can find no mistake, and that mean nothing once it has stopped."""
        self.require_own_process()
        if self._post(self._feed_quietly, calls) % MAX_UNCHECKED_POSTS == 0:
            self.flush()

    def submit(self, *calls: events.Event) -> None:
        """Wait for the core to take calls, and raise its `Error` if it will not."""
        if self.is_nested():
            self.tell(*calls)
        else:
            self.ask(self._feed_all, calls)

    def join_group(self, call: events.GroupCalled) -> None:
        if self.is_nested():
            raise Error(NESTED)
        self.ask(self.completions.add_queue, call.group)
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

    def look(self, question: Callable[[Core], Answer]) -> Answer:
        return self.ask(question, self.core)

    def add_cache(self, cache: object, number: int, memory: Memory, footprint: Footprint) -> None:
        """The engine holds the memory until `close_cache`, or until `cache` is dropped and unused."""
        self.exclusively(self._reservations.add_cache, footprint)
        self.change_memory(memory.device, self._add_cache, cache, number, memory)

    def close_cache(self, number: int, then: Callable[[], object]) -> None:
        """`then` is called if the cache is closed, even though this call is interrupted."""
        if self.is_nested():
            self._post(self._close_cache_quietly, number, then)
        else:
            self.change_memory(None, self._close_cache, number, then)

    def _reserve(self, post: Callable[..., str | None], *arguments: object) -> None:
        if self.exclusively(post, *arguments):
            self.flush()  # What is in the way may be ending, as after a `cancel()`.
            if obstacle := self.exclusively(post, *arguments):
                raise Error(obstacle)

    def _current_reservations(self) -> Reservations:
        reservations = self._reservations
        if not reservations.is_whole:
            reservations.rebuild(self.ask(self.completions.open_operations))
        if reservations.ended:
            reservations.release_ended()
        return reservations

    def _post_start(self, completion: Completion, call: events.Event, fence: Fence) -> str | None:
        """Returns what is in the way, if anything."""
        reservations, uncollected = self._current_reservations(), self.completions.count_uncollected()
        # An unlink may be the very call that makes room.
        limit = MAX_OPEN_OPERATIONS + (UNLINKS_PAST_THE_LIMIT if completion.kind == "unlink" else 0)
        if len(reservations.operations) + uncollected >= limit:
            return (
                f"the limit of {MAX_OPEN_OPERATIONS:,} open operations is reached; "
                f"{uncollected:,} of them only wait for poll() to collect their outcomes"
            )
        # Only the core knows if a key is free again, and the caller may record its event anew on return.
        must_wait = completion.topic in reservations.topics or fence.number
        reservations.is_whole, mistake = False, None
        obstacle = reservations.add(completion)
        if not obstacle and (must_wait or not self._post(self._start_or_fail, completion, call)):
            mistake = self.ask(self._start_or_forget, completion, call, fence)
        reservations.is_whole = True
        if mistake:
            raise Error(mistake)
        return obstacle

    def _post_ready(self, completion: Completion, call: events.ReadyCalled, fence: Fence) -> str | None:
        reservations = self._current_reservations()
        if (reservation := reservations.operations.get(completion.number)) is None:
            return None
        reaches = after_ready(reservation.reaches, call)
        reservations.is_whole = False
        if not (obstacle := reservations.extend(reservation, reaches)):
            completion.readies += 1
            if fence.number or completion.readies >= limits.MAX_HELD_READIES:  # as the core may refuse it
                self.ask(self._declare, completion, reaches, call, fence)
            else:
                self._post(self._declare, completion, reaches, call, fence)
        reservations.is_whole = True
        return obstacle

    def _add_cache(self, cache: object, number: int, memory: Memory) -> None:
        try:
            # Allocating may take seconds, and an engine that ends meanwhile would never let go of the memory.
            self.require_open()
            self.hold_memory(number, memory)
            self.ask(self._open_cache, cache, number)
        except Exception:
            self.drop_memory(number)
            memory.close()
            raise

    def _close_cache(self, number: int, then: Callable[[], object]) -> None:
        if self.ask(self._retire_cache, number):
            self.drop_memory(number)
        then()

    # Where the driver runs.

    def statistics(self) -> dict[str, Any]:
        links = [link for links in self.core.peers.values() for link in links]
        transports = {link.address: link.peer.transport for link in links if link.peer}
        return self.completions.summary() | {"links": len(self.core.peers), "transports": transports}

    def _start(self, completion: Completion, call: events.Event) -> str | None:
        """Returns the caller's mistake, if it made one."""
        if not self.completions.open(completion):
            return "cache is closed"
        try:
            return None if self.feed(call, completion.called_at) else self.fault or "the engine is closed"
        except Error as mistake:
            return str(mistake)

    def _start_or_forget(self, completion: Completion, call: events.Event, fence: Fence) -> str | None:
        if mistake := self._start(completion, call):
            self.completions.forget(completion)
        elif fence.number:
            self.watch_event(fence)
        return mistake

    def _start_or_fail(self, completion: Completion, call: events.Event) -> None:
        """The call has returned, so it is owed an outcome even if a `close` has overtaken it."""
        if mistake := self._start(completion, call):
            result = (
                Result(Status.INVALID, mistake) if self.is_running() else self.completions.ending(self.fault)
            )
            self.completions.cut_short(completion, result)

    def _declare(
        self, completion: Completion, reaches: Sequence[Reach], call: events.ReadyCalled, fence: Fence
    ) -> None:
        if self.feed(call) and fence.number:
            self.watch_event(fence)
        completion.reaches = reaches

    def _feed_all(self, calls: Sequence[events.Event]) -> None:
        for call in calls:
            if not self.feed(call):
                raise Error(self.fault or "the engine is closed")

    def _feed_quietly(self, calls: Sequence[events.Event]) -> None:
        with suppress(Error):  # There is nobody to tell.
            self._feed_all(calls)

    def _on_polled(self, request: int) -> None:
        self.completions.forget_unasked(request)
        self.feed(events.Collected(request))

    def _open_cache(self, cache: object, number: int) -> None:
        self.require_open()
        if len(self.completions.caches) >= MAX_OPEN_CACHES:
            raise Error(f"the limit of {MAX_OPEN_CACHES:,} open caches is reached")
        self.completions.caches.add(number)
        self.close_when_dropped(cache, number)

    def _retire_cache(self, number: int) -> bool:
        """False if it was closed already."""
        if was_open := self.completions.remove_cache(number):
            self.feed(events.CacheClosed(number))
        return was_open

    def _close_cache_quietly(self, number: int, then: Callable[[], object]) -> None:
        with suppress(Error):
            self.change_memory(None, self._close_cache, number, then)

    # What a driver with a thread of its own does otherwise.

    def ask(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        """Have the driver make a call, and wait for its answer."""
        return action(*arguments)

    def flush(self) -> None:
        """Wait until the driver has dealt with all that is posted."""
        return

    def catch_up(self) -> None:
        """The same, unless that would keep a caller waiting for the GIL."""
        return

    def exclusively(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        """Make a call that uses the reservations."""
        return action(*arguments)

    def change_memory(self, device: int | None, action: Callable[..., object], *arguments: object) -> None:
        """Make a call that adds or removes memory, where no signal can interrupt it."""
        action(*arguments)

    def is_nested(self) -> bool:
        """Whether this is a finaliser that has interrupted the driver, and so cannot wait for it."""
        return False

    def close_when_dropped(self, cache: object, number: int) -> None:
        """A simulated engine does not, as the garbage collector would then have a say in its run."""
        return

    # What every driver provides.

    @property
    @abstractmethod
    def fault(self) -> str | None:
        """Why the engine stopped by itself."""

    @abstractmethod
    def feed(self, event: events.Event, at: float | None = None) -> bool:
        """Give the core an event, by default as of now. False if it has stopped; a mistake raises `Error`."""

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
