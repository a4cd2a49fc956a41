"""What lies behind `Engine`, `Cache` and `Operation`: a core with some driver, live or simulated."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fsmkv.entities import events
from fsmkv.entities.limits import MAX_OPEN_CACHES
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Core, Settings
from fsmkv.errors import Error
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import Layout
from fsmkv.runtime.completions import Completion, Completions
from fsmkv.transports.memory import Memory, Order

Answer = TypeVar("Answer")


class Fence(NamedTuple):
    """A caller's `after`, and the number by which the core knows it."""

    number: int
    event: Any


NO_FENCE = Fence(0, None)


class Service(ABC):
    address: str

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.new_number = itertools.count(2, 2).__next__
        self.closing = False
        self._inbox = Completions()

    @abstractmethod
    def feed(self, event: events.Event) -> bool:
        """Give the core an event; False if the engine has stopped. A caller's mistake raises `Error`."""

    @abstractmethod
    def look(self, question: Callable[[Core], Answer]) -> Answer: ...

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

    @property
    def inbox(self) -> Completions:
        return self._inbox

    @property
    def fault(self) -> str | None:
        """Why the engine stopped by itself."""
        return None

    def poll(self, group: str, timeout: float | None, at_least: int, at_most: int | None) -> list[Outcome]:
        inbox = self.inbox
        if timeout != 0:
            return self._hand_over(inbox.tray(group).take_when(at_least, at_most, timeout, inbox.waiting))
        inbox.waiting.glance()
        return self.collect(group, at_most)

    def collect(self, group: str, at_most: int | None) -> list[Outcome]:
        return self._hand_over(self.inbox.take(group, at_most))

    def _hand_over(self, slots: list[Completion]) -> list[Outcome]:
        for slot in slots:
            if not slot.is_asked:
                self.feed(events.Collected(slot.number))
        return [slot.outcome for slot in slots if slot.outcome]

    def wait(self, slot: Completion, timeout: float | None) -> Outcome | None:
        return self.inbox.wait(slot, timeout)

    def statistics(self) -> dict[str, Any]:
        return self.inbox.summary() | self.look(_link_statistics)

    def require_open(self) -> None:
        if self.fault or self.closing:
            raise Error(self.fault or "the engine is closed")

    def submit(self, event: events.Event) -> None:
        if not self.feed(event):
            raise Error(self.fault or "the engine is closed")

    def start(self, slot: Completion, event: events.Event) -> None:
        self.require_open()
        try:
            self.inbox.open(slot)
            self.submit(event)
            self.inbox.begin(slot)
        except BaseException:  # a mistake, the engine's end, or an interrupt at any point
            if self.look(lambda core: core.record_of(slot.number)):
                self.inbox.begin(slot)
            else:
                self.inbox.abandon(slot)
            raise

    def new_fence(self, after: object) -> Fence:
        return NO_FENCE if after is None else Fence(self.new_number(), self.as_event(after))

    def watch(self, fence: Fence) -> None:
        if fence.number:
            self.watch_event(fence)

    def add_cache(self, memory: Memory, footprint: Footprint) -> int:
        if self.inbox.open_caches >= MAX_OPEN_CACHES:
            memory.close()
            raise Error(f"the limit of {MAX_OPEN_CACHES:,} open caches is reached")
        number = self.new_number()
        try:
            # Allocating may take seconds, and an engine that ends meanwhile would never let go of the memory.
            self.require_open()
            self.hold_memory(number, memory)
            self.require_open()
        except Error:
            self.drop_memory(number)
            memory.close()
            raise
        self.inbox.add_cache(number, footprint)
        return number

    def close_when_dropped(self, cache: object, number: int) -> None:
        """A simulated engine does not, as the garbage collector would then have a say in its run."""
        return

    def close_cache(self, number: int) -> None:
        if self.inbox.remove_cache(number):
            self.feed(events.CacheClosed(number))
            self.drop_memory(number)


def _link_statistics(core: Core) -> dict[str, Any]:
    links = [link for links in core.peers.values() for link in links]
    transports = {link.address: link.peer.transport for link in links if link.peer}
    return {"links": len(core.peers), "transports": transports}
