"""The simulated world: production cores, and everything that is pending around them.

Outside the real driver, this is the only code that carries out effects. It turns each into something that is
pending: a dial, a message in flight, the board's news, a job, a timer or an outcome. It also has the steps
that turn those into events, but takes none itself. A subclass of `Process` chooses which comes next, and how
a job's bytes move:

- in `seeded`, a seed chooses, and the bytes are real;
- in `races`, a script chooses, and there are no bytes;
- `search` tries every choice, with two named tokens;
- the fuzzer, in the repository's tests, chooses from its input, and has the C extension move the bytes.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Literal

import attrs

from fsmkv.entities import effects, events, messages
from fsmkv.entities.effects import Dial, Effect
from fsmkv.entities.events import Event
from fsmkv.entities.messages import AnyMessage
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.entities.records import NEVER, Core, Settings
from fsmkv.errors import Error
from fsmkv.handlers import dispatch
from fsmkv.handlers.context import EngineContext
from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.completions import Completions
from fsmkv.testing.board import Board, BoardEffect, Channel
from fsmkv.testing.breach import BreachError
from fsmkv.transports.framing import CorruptionError

CONNECTION_BROKE = "its connection broke"
CUT_SHORT = "it was cut short"

_DRIVERS_NEWS = (events.Connected, events.Accepted, events.DataConnectionBroke)


class Process:
    """One engine's core, with what is pending around it."""

    def __init__(self, incarnation: str, address: str, settings: Settings) -> None:
        self.incarnation = incarnation
        self.address = address
        self.core = Core(settings)
        self.now = 0.0  # by its own clock
        self.memories: dict[int, Any] = {}  # by cache, in the form in which the subclass moves bytes
        self.completions: Completions | None = None  # if an `Engine` collects its outcomes
        self.partitions = 0  # that cut it off now
        self.last_number = 0

        self.board = Board()
        self.dials: dict[int, Dial] = {}  # by link
        self.ends: dict[int, End] = {}  # by link, until the core disconnects it
        self.jobs: dict[int, Job] = {}  # until the core hears that they have ended
        self.uncollected: list[int] = []  # its groups' requests that ended without a call of its own
        self.wake_at = NEVER
        self.is_drained = self.has_stopped = False
        self._effects: deque[Effect] = deque()

    def new_number(self) -> int:
        """For an operation or an accepted link. The core's own numbers are odd."""
        self.last_number += 2
        return self.last_number

    def is_cut_off_from(self, other: Process) -> bool:
        return other is not self and bool(self.partitions or other.partitions)

    def pending(self) -> tuple[Any, ...]:
        """As plain data. Beside the core, this is how the search tells two states of a process apart."""
        ends = [
            (end.link, end.is_broken, [*end.arriving], [*end.exposed], [*end.attached])
            for end in self.ends.values()
        ]
        jobs = [(job.number, job.sources, job.targets, job.tag, job.is_stopped) for job in self.jobs.values()]
        return self.now, self.last_number, self.board, self.dials, ends, jobs, self.uncollected, self.wake_at

    # The steps to choose from. Those of a connection are methods of `End`.

    def submit(self, event: Event) -> None:
        """A caller's mistake raises `Error`."""
        self._effects += self.step(event).effects
        self.perform()

    def hear_news(self) -> None:
        """The core takes all that the board has for it, before any of the effects is carried out."""
        if self.board.inbox:
            for event in self.take_news():
                self._effects += self.step(event).effects
            self.perform()

    def connect(self, dial: Dial, server: Process, transport: str, *, boards_send: bool = True) -> End:
        """The first thing to arrive at each end is the news of the connection.

        Unless the `boards_send`, they leave that to the cores, as with a GPU or a library.
        """
        del self.dials[dial.link]
        streams = transport == "tcp"
        near, far = End(self, dial.link, streams), End(server, server.new_number(), streams)
        near.other, far.other = far, near
        self.ends[near.link], server.ends[far.link] = near, far
        for end in near, far:
            end.process.board.channels[end.link] = Channel(boards_send)
        near.arrive(events.Connected(near.link, server._as_peer(transport)))
        far.arrive(events.Accepted(far.link, self._as_peer(transport)))
        return near

    def fail_dial(self, dial: Dial, status: Status, cause: str, *, is_silent: bool = False) -> None:
        del self.dials[dial.link]
        symptom: Literal["silent", "refused"] = "silent" if is_silent else "refused"
        self.submit(events.DialFailed(dial.link, status, cause, symptom))

    def end_job(self, job: Job, failure: str | None = None, *, is_local: bool = False) -> None:
        """The board's news comes first, as it may have begun the job."""
        self.hear_news()
        del self.jobs[job.number]
        self.submit(events.JobEnded(job.number, failure, is_local))

    def pass_fence(self, fence: int, failure: str | None = None) -> None:
        self.answer(events.FencePassed(fence, failure))

    def collect(self) -> None:
        while self.uncollected:
            self.submit(events.Collected(self.uncollected.pop(0)))

    def tick(self) -> None:
        self.wake_at = NEVER
        self.submit(events.Tick())

    def exit(self) -> None:
        """The process ends, and its host closes its connections."""
        self.dials.clear()
        while self.ends:
            self.ends.pop(next(iter(self.ends))).hang_up()

    # What a subclass may change.

    def step(self, event: Event) -> EngineContext:
        try:
            return dispatch.step(self.core, self.now, event)
        except Error:
            raise
        except Exception as bug:
            raise BreachError(f"the core of {self.address} raised {bug!r} on {event!r:.300}") from bug

    def perform(self) -> None:
        """As in the real driver, the effects of an event that comes meanwhile go to the back of the queue."""
        while self._effects:
            effect = self._effects.popleft()
            try:
                self._carry_out(effect)
            except LookupError as bug:
                raise BreachError(f"{self.address} has no such link, cache or job: {effect!r:.300}") from bug
        if self.board.inbox:
            self.on_news()

    def take_news(self) -> list[Event]:
        news, self.board.inbox = self.board.inbox, []
        return news

    def on_news(self) -> None:
        """The board has some. Until `hear_news`, it goes on answering peers without the core."""
        self.hear_news()

    def pass_on(self, answer: effects.SendMessage | effects.Send) -> None:
        """What the board says or sends by itself."""
        self._carry_out(answer)

    def answer(self, event: Event) -> None:
        """For what needs neither a peer nor a job, and so is sure to come soon."""
        self.submit(event)

    def attach(self, end: End, cache: Geometry) -> Any:
        """The memory of a peer's cache, or None if it cannot be read in place."""
        return end.other.exposed.pop(cache.id)

    # What a subclass is told.

    def on_dial(self, dial: Dial) -> None:
        pass

    def on_arrival(self, end: End) -> None:
        pass

    def on_hang_up(self, end: End) -> None:
        """The other end has closed. The core hears of that in its turn."""

    def on_job(self, job: Job) -> None:
        pass

    def on_stop(self, job: Job) -> None:
        pass

    def on_stream_lost(self, end: End, cause: str) -> None:
        """No more of any job's bytes will pass at this end."""

    def on_timer(self) -> None:
        """`wake_at` has been set."""

    def on_report(self, operation: int, outcome: Outcome) -> None:
        """This engine's part in the operation is over."""

    def on_group_outcome(self, operation: int, outcome: Outcome) -> None:
        pass

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case effects.SendMessage():
                self.ends[effect.link].send(effect.message)
            case effects.Wake():
                self.wake_at = effect.at
                self.on_timer()

            case _ if isinstance(effect, BoardEffect):
                for answer in self.board.carry_out(effect, self.core.offered_caches):
                    self.pass_on(answer)

            case effects.Read():
                end = self.ends[effect.link]
                is_streamed = end.streams or any(end.attached[plan.cache] is None for plan in effect.sources)
                self._start(
                    Job(effect.job, effect.operation, effect.sources, effect.targets, end, is_streamed)
                )
                if is_streamed:
                    self._effects += self.step(events.SendNeeded(effect.job)).effects
            case effects.Send():
                end = self.ends[effect.link]
                self._start(Job(effect.job, effect.operation, effect.sources, (), end, True, effect.tag))
            case effects.CopyLocally():
                self._start(Job(effect.job, effect.operation, effect.sources, effect.targets))
            case effects.Stop():
                if effect.job % 2:  # else it is a fence, and the core will ignore its passing
                    self.jobs[effect.job].is_stopped = True
                    self.on_stop(self.jobs[effect.job])

            case effects.Report():
                self._require_no_job(effect.operation, effect.outcome)
                if self.completions:
                    self.completions.on_report(effect)
                self.on_report(effect.operation, effect.outcome)
            case effects.Announce():
                if self.completions:
                    self.completions.on_announce(effect)
                elif not effect.operation:
                    self.uncollected.append(effect.request)
                self.on_group_outcome(effect.operation, effect.outcome)
            case effects.Adopt():
                if self.completions:
                    self.completions.on_adopt(effect)
                self.on_group_outcome(effect.operation, effect.outcome)
            case effects.Drained():
                self.is_drained = True
            case effects.Stopped():
                self.is_drained = self.has_stopped = True

            case effects.Dial():
                self.dials[effect.link] = effect
                self.on_dial(effect)
            case effects.LookUp():
                self.answer(events.LookedUp(effect.operation, {}))  # an address stands only for itself
            case effects.Disconnect():
                if effect.link in self.ends:
                    del self.board.channels[effect.link]
                    self.ends.pop(effect.link).hang_up()
            case effects.Expose():
                self.ends[effect.link].exposed[effect.cache] = self.memories[effect.cache]
            case effects.Attach():
                end = self.ends[effect.link]
                end.attached[effect.cache.id] = self.attach(end, effect.cache)
            case effects.Detach():
                del self.ends[effect.link].attached[effect.cache]

            case _:
                raise NotImplementedError(f"the simulated world does not know {type(effect).__name__}")

    def _start(self, job: Job) -> None:
        self.jobs[job.number] = job
        self.on_job(job)

    def _require_no_job(self, operation: int, outcome: Outcome) -> None:
        if any(job.operation == operation for job in self.jobs.values()):
            raise BreachError(f"invariant 3: a job of {self.address} outlived this outcome: {outcome.reason}")

    def _as_peer(self, transport: str) -> events.Peer:
        return events.Peer(self.incarnation, self.address, self.core.settings.lease, transport)


@attrs.define(eq=False, slots=False)  # without slots, the search copies it faster
class End:
    """One end of a link's connections. What is on its way here keeps its order."""

    process: Process
    link: int
    streams: bool  # the source sends the bytes; or else the receiver reads them in place
    other: End = attrs.field(init=False)
    arriving: deque[Event] = attrs.Factory(deque)
    exposed: dict[int, Any] = attrs.Factory(dict)  # this engine's memories, until the peer attaches them
    attached: dict[int, Any] = attrs.Factory(dict)  # the peer's
    is_broken: bool = False  # nothing more leaves from here
    has_data_connection: bool = True
    has_spoken: bool = True  # since the peer's last beat

    @property
    def is_open(self) -> bool:
        """Whether the core has yet to disconnect it, though it may be broken."""
        return self.process.ends.get(self.link) is self

    @property
    def is_cut_off(self) -> bool:
        return self.process.is_cut_off_from(self.other.process)

    @property
    def is_held_up(self) -> bool:
        """Whether a partition keeps the next thing from arriving. The driver's own news crosses none."""
        return self.is_cut_off and not isinstance(self.arriving[0], _DRIVERS_NEWS)

    def send(self, message: AnyMessage) -> None:
        decoded = messages.decode(messages.encode(message))
        if decoded != message:
            raise BreachError(f"{message!r:.300} would arrive as {decoded!r:.300}")
        self.has_spoken = True
        if not self.is_broken:
            self.other.arrive(self.other.received(decoded))

    def arrive(self, event: Event) -> None:
        self.arriving.append(event)
        self.process.on_arrival(self)

    def deliver(self) -> None:
        """Even after a disconnect, as a driver may have read it already."""
        self.hear(self.arriving.popleft())

    def hear(self, event: Event) -> None:
        """It all goes by the board, which answers what it can."""
        process = self.process
        if isinstance(event, events.LinkBroke):
            process.on_stream_lost(self, CONNECTION_BROKE)
        if process.ends.get(self.link, self) is not self:
            return  # The link has been dialled again.
        if (message := message_in(event)) is None:
            process.board.inbox.append(event)
        else:
            self._answer_heartbeat(message)
            for answer in process.board.hear(self.link, message):
                process.pass_on(answer)
        process.on_news()

    def _answer_heartbeat(self, message: AnyMessage) -> None:
        """A beat is answered too if the core has said nothing since the one before, as in a stall."""
        if type(message) in messages.BEATS and self.is_open:
            answers, self.has_spoken = type(message) is messages.Ping or not self.has_spoken, False
            if answers:
                self.send(messages.Beat())

    def hang_up(self) -> None:
        """What has been said still arrives."""
        if not self.is_broken:
            self.is_broken = True
            self.process.on_stream_lost(self, CONNECTION_BROKE)
            self.other.process.on_hang_up(self.other)
            self.other.arrive(self.other.closed())

    def cut(self) -> None:
        """The messages on their way are lost."""
        if not self.is_broken:
            for end in self, self.other:
                end.arriving = deque(event for event in end.arriving if not message_in(event))
            self.hang_up()
            self.other.is_broken = True
            self.arrive(self.closed())

    def break_data_connection(self, cause: str = CONNECTION_BROKE) -> None:
        """Messages still pass."""
        if self.has_data_connection and not self.is_broken:
            for end, why in (self, cause), (self.other, CONNECTION_BROKE):
                end.has_data_connection = False
                end.process.on_stream_lost(end, why)
                end.arrive(end.data_connection_broke(why))

    # What an end can hear: at once, with `hear`, or in its turn, with `arrive`.

    def received(self, message: AnyMessage) -> Event:
        return events.Received(self.link, message)

    def parsed(self, payload: bytes) -> Event:
        try:
            return self.received(messages.decode(payload))
        except messages.ProtocolError as violation:
            return events.LinkBroke(self.link, f"the peer sent {violation}", is_violation=True)

    def corrupted(self) -> Event:
        """A message fails its checksum, and nothing after it is read."""
        return events.LinkBroke(self.link, str(CorruptionError()), is_corrupt=True)

    def closed(self) -> Event:
        return events.LinkBroke(self.link, "the connection was closed")

    def data_connection_broke(self, cause: str) -> Event:
        return events.DataConnectionBroke(self.link, cause)


@attrs.define(eq=False, slots=False)
class Job:
    """A read, a send or a local copy. A stop takes time: until a job has ended, it may go on."""

    number: int
    operation: int
    sources: tuple[CopyPlan, ...]  # for a read, in the peer's caches
    targets: tuple[CopyPlan, ...]  # none for a send
    end: End | None = None  # none for a local copy
    is_streamed: bool = False  # its bytes pass on that connection
    tag: int | None = None  # of a send: the number of the peer's job that receives it
    is_stopped: bool = False


def message_in(event: Event) -> AnyMessage | None:
    return event.message if type(event) is events.Received else None


def is_beat(event: Event) -> bool:
    return type(message_in(event)) in messages.BEATS


def is_corruption(event: Event) -> bool:
    return type(event) is events.LinkBroke and event.is_corrupt


def is_heartbeat(event: Event) -> bool:
    """All that happens to an idle engine."""
    return type(event) is events.Tick or is_beat(event)
