"""One side of the exhaustive search: the moves that it can make, and the promises that it must keep.

It is a process of the simulated world with its caller, and a memory of two named tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import attrs
import msgspec

from fsmkv.entities import events, limits, messages
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.entities.records import NEVER, Settings
from fsmkv.handlers.context import EngineContext, Step
from fsmkv.layout.extent import Extent, Geometry, Progress
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import pack_blocks, unpack_blocks
from fsmkv.layout.plan import CopyPlan
from fsmkv.machines import TABLES_BY_NAME
from fsmkv.machines.link import LinkTrigger
from fsmkv.testing import invariants
from fsmkv.testing.breach import BreachError
from fsmkv.testing.world import CUT_SHORT, End, Job, Process, is_beat, message_in
from fsmkv.trace import kinds
from fsmkv.trace.format import FINAL_STATES

_MOST_TICKS = 64

_KEY, _AUX = "the key", b"aux"
_NONSENSE = messages.Welcome()
_LEASE, _TIMEOUT = 16.0, 28.0  # long enough for a silent link to be closed before a deadline
_SETTINGS = Settings(_LEASE, _TIMEOUT)
_LONGEST_TIMER = max(_TIMEOUT, limits.MEMORY_OF_A_FAILURE_SECONDS)

# A block holds one token, and its contents are a name.
_CACHE = Geometry(1, Layout(1, 1, 1, "int8", 1, kv=1), 3, (0, 1, 2, 3))
_SOURCE_BLOCKS, _TARGET_BLOCKS = (1, 0), (2, 1)
_TOKENS = ("token 0", "token 1")
_UNWRITTEN, _REUSED, _PADDING = "unwritten bytes", "another request's bytes", "padding"

# No decision depends on these fields of a record: they are an outcome's timings, and an index of the timers.
_INCIDENTAL = ("began_at", "phase_began_at", "copying", "confirming", "_heap", "soonest")

Frame = tuple[int, int, str]  # tag, offset and contents


@attrs.frozen(kw_only=True)
class Configuration:
    """What the two callers may do. Each may always cancel, and either clock may run out."""

    streamed: bool = False  # else the receiver reads the source's memory in place
    staged: bool = False  # the source's core must send, as from a GPU
    push: bool = False
    keep: bool = False
    receivers: int = 1
    withdrawing: bool = False  # the receiver may, and its pulls do not wait for the offer
    source_waits: bool = False  # it offers with ready=False, and declares a token at a time
    receiver_waits: bool = False
    backing_out: bool = False  # decline() and refuse(), at any time
    offers: int = 1  # attempts under the one key
    pulls: int = 1
    faults: int = 1  # crashes, cut links, failed copies and illegal messages, together

    @property
    def name(self) -> str:
        traits = {
            "streamed" if self.streamed else "in place": True,
            "staged": self.staged,
            "push": self.push,
            "kept": self.keep,
            f"{self.receivers} receivers": self.receivers > 1,
            "withdrawals": self.withdrawing,
            "source not ready": self.source_waits,
            "receiver not ready": self.receiver_waits,
            "decline and refuse": self.backing_out,
            f"{self.offers} offers": self.offers > 1,
            f"{self.pulls} pulls": self.pulls > 1,
            f"{self.faults or 'no'} faults": self.faults != 1,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)


class Arrival:
    """An event on its way to a side. Equal events share one, so that a pair is quick to hash."""

    def __init__(self, event: events.Event) -> None:
        self.event = event
        message = message_in(event)
        self.name = None if message is None else type(message).__name__  # none for a hang-up


arrival_of: Callable[[Any], Arrival] = functools.cache(Arrival)
Arrivals = tuple[Arrival, ...]


class Move(NamedTuple):
    """A method of `Side`, which returns False if it turns out to change nothing."""

    action: Callable[..., bool | None]
    arguments: tuple[Any, ...] = ()


@attrs.define(slots=False)
class CallerState:
    attempts: int = 0
    operation: int | None = None
    deadline: float = NEVER
    readies_left: int = 0
    has_backed_out: bool = False
    has_failed: bool = False  # P's only offer, which had one turn
    has_succeeded: bool = False  # one of D's pulls


@attrs.define(slots=False)
class Output:
    """What one move caused."""

    sent: Arrivals = ()
    frames: list[Frame] = attrs.Factory(list)
    steps: list[Step] = attrs.Factory(list)
    outcomes: list[Outcome] = attrs.Factory(list)
    states: dict[invariants.RecordId, StrEnum] | None = None  # after its latest step


def linked_sides(configuration: Configuration) -> tuple[Side, Side]:
    """D dials P. Then the two are parted, as each is stored once for all the states of the other."""
    p, d = Side(configuration, is_source=True), Side(configuration, is_source=False)
    p.core.offered_caches[_CACHE.id] = _CACHE  # so that its description is not in flight as well
    Process.submit(d, events.LinkCalled(d.new_number(), "", (p.address,), _TIMEOUT))
    (dial,) = d.dials.values()
    at_d = d.connect(
        dial, p, "tcp" if configuration.streamed else "shm", boards_send=not configuration.staged
    )
    at_p = at_d.other
    for end in at_d, at_p, at_d, at_d:
        end.deliver()
        end.process.hear_news()
    for side, end, far_link in (p, at_p, at_d.link), (d, at_d, at_p.link):
        side.outbox = End(side, far_link, end.streams)
        end.other, side.outbox.other = side.outbox, end
        side.take_output()
    return p, d


class Side(Process):
    """A process, its caller and its memory. It raises as soon as a promise is broken."""

    def __init__(self, configuration: Configuration, *, is_source: bool) -> None:
        name, self.peer_address = ("P", "D:1") if is_source else ("D", "P:1")
        super().__init__(name, f"{name}:1", _SETTINGS)
        self.configuration = configuration
        self.is_source = is_source
        self.is_alive = True
        self.last_number = -2  # so P's link is 0, and its timer is the first of any that are due together
        self.blocks = _SOURCE_BLOCKS if is_source else _TARGET_BLOCKS
        self.memory = self.memories[_CACHE.id] = [_UNWRITTEN] * _CACHE.blocks
        self.unmoved: dict[int, list[int]] = {}  # each job's offsets
        self.caller = CallerState()
        self.outbox: End | None = None  # stands for the peer's end, once the search has begun
        self.output = Output()

    def fingerprint(self) -> bytes:
        records = kinds.take(self.core)
        for _, fields in records:
            for name in _INCIDENTAL:
                fields.pop(name, None)
        own = self.address, self.is_alive, self.memory, self.unmoved, self.caller
        return msgspec.msgpack.encode((records, self.pending(), own))

    def take_output(self) -> Output:
        """Heartbeats are not sent on: each wait supplies or withholds them."""
        output, self.output = self.output, Output()
        if self.outbox:
            output.sent = tuple(arrival_of(event) for event in self.outbox.arriving if not is_beat(event))
            self.outbox.arriving.clear()
        return output

    def remains(self) -> Side:
        """Nothing is left of a dead side, and its memory may hold anything."""
        dead = Side(self.configuration, is_source=self.is_source)
        dead.is_alive = False
        dead._reuse_memory()
        return dead

    def unaided_moves(self) -> Iterator[Move]:
        """Those that take nothing from the peer."""
        if not self.is_alive:
            return
        inbox = self.board.inbox
        if inbox:
            yield Move(Side.hear_news)
        for number, job in self.jobs.items():
            if job.tag is not None and self.unmoved[number]:
                yield Move(Side.send, (number,))
            is_over = job.is_stopped or not self.unmoved[number] or (job.is_streamed and not self.ends)
            if is_over and not inbox:
                yield Move(Side.finish, (number,))
        if all(map(_can_cross_a_call, inbox)):
            yield from self._calls()
        if not inbox or isinstance(inbox[-1], events.Committed):
            yield Move(Side.wait, (False,))
        if not inbox:
            yield Move(Side.wait, (True,))

    def _calls(self) -> Iterator[Move]:
        configuration, caller = self.configuration, self.caller
        if caller.operation is not None:
            yield Move(Side.cancel)
            if configuration.withdrawing and not self.is_source:
                yield Move(Side.withdraw)
        elif caller.attempts < (configuration.offers if self.is_source else configuration.pulls):
            yield Move(Side.offer if self.is_source else Side.pull)
        if caller.readies_left:
            yield Move(Side.ready)
        if configuration.backing_out and not caller.has_backed_out:
            yield Move(Side.back_out)

    def faulty_moves(self) -> Iterator[Move]:
        if self.is_alive:
            yield Move(Side.crash)
        if self.ends:
            yield Move(Side.hear_nonsense)
        for number, job in self.jobs.items():
            if job.targets and self.unmoved[number] and not job.is_stopped:
                yield Move(Side.finish, (number,))

    def reads_in_place(self) -> Iterator[tuple[int, int, int]]:
        """Each token that it could read now: its job, its offset, and the peer's block."""
        for number, job in self.jobs.items():
            if not job.is_streamed:
                yield from ((number, at, _blocks(job.sources)[at]) for at in self.unmoved[number])

    # The caller's moves.

    def offer(self) -> None:
        configuration = self.configuration
        operation, extents = self._begin(readies=len(_TOKENS) if configuration.source_waits else 0)
        self.caller.deadline = self.now + _TIMEOUT
        self._write()
        destinations = (self.peer_address,) if configuration.push else ()
        terms = configuration.keep, _TIMEOUT, destinations
        self.submit(
            events.OfferCalled(operation, _KEY, extents, _AUX, *terms, receivers=configuration.receivers)
        )

    def pull(self) -> None:
        operation, extents = self._begin(readies=int(self.configuration.receiver_waits))
        if not self.configuration.receiver_waits:
            self.caller.deadline = self.now + _TIMEOUT
        sources = () if self.configuration.push else (self.peer_address,)
        self.submit(
            events.PullCalled(operation, _KEY, extents, sources, waits=not self.configuration.withdrawing)
        )

    def ready(self) -> None:
        caller = self.caller
        caller.readies_left -= 1
        if self.is_source:
            self._write()
        else:
            caller.deadline = self.now + _TIMEOUT
        progress = Progress(end=len(_TOKENS) - caller.readies_left)
        self.submit(events.ReadyCalled(self.last_number, (progress,), final=not caller.readies_left))

    def cancel(self) -> None:
        self.submit(events.CancelCalled(self.last_number))

    def withdraw(self) -> None:
        self.submit(events.WithdrawCalled(self.last_number))

    def back_out(self) -> None:
        self.caller.has_backed_out = True
        self.submit(
            events.RefuseCalled(_KEY) if self.is_source else events.DeclineCalled(self.peer_address, _KEY)
        )

    def _begin(self, readies: int) -> tuple[int, tuple[Extent]]:
        self.caller.attempts += 1
        self.caller.operation, self.caller.readies_left = self.new_number(), readies
        blocks = pack_blocks("blocks", list(self.blocks), _CACHE.blocks)
        return self.last_number, (Extent(_CACHE, blocks, 0, len(self.blocks), not readies),)

    def _write(self) -> None:
        for block, token in zip(
            self.blocks, _TOKENS[: len(_TOKENS) - self.caller.readies_left], strict=False
        ):
            self.memory[block] = token

    # The world's moves.

    def receive(self, arrival: Arrival) -> None:
        for end in list(self.ends.values()):
            end.hear(arrival.event)

    def send(self, number: int) -> None:
        job, offset = self.jobs[number], self.unmoved[number].pop(0)
        if job.tag is not None:
            self.output.frames.append((job.tag, offset, _declared(self.memory[_blocks(job.sources)[offset]])))

    def land(self, frame: Frame) -> None:
        """A token reaches the receiver, whether read in place or streamed. One for no job is discarded."""
        number, offset, contents = frame
        if job := self.jobs.get(number):
            self.unmoved[number] = [other for other in self.unmoved[number] if other != offset]
            self.memory[_blocks(job.targets)[offset]] = _declared(contents)

    def finish(self, number: int) -> None:
        job, unmoved = self.jobs[number], self.unmoved.pop(number)
        if job.tag is not None and len(unmoved) < len(_blocks(job.sources)):
            self.output.frames += [(job.tag, offset, _PADDING) for offset in unmoved]
        self.end_job(job, CUT_SHORT if unmoved else None)

    def finish_stopped_jobs(self) -> None:
        self._hear_all()
        while stopped := [job for job in self.jobs.values() if job.is_stopped]:
            self.finish(stopped[0].number)
            self._hear_all()

    def wait(self, beats: bool) -> bool:
        """Let time pass until a timer ends something. False if none ever would."""
        horizon = self.now + (_TIMEOUT if invariants.times_only_links(self.core) else _LONGEST_TIMER)
        while self.wake_at <= horizon:
            seen = len(self.output.steps)
            self.go_to_the_timer(beats=beats)
            if any(map(self._matters, self.output.steps[seen:])):
                return True
        return False

    def go_to_the_timer(self, *, beats: bool) -> None:
        self.now = max(self.now, self.wake_at)
        if beats:
            self._hear(messages.Beat())
        self.tick()
        if self.wake_at <= self.now:
            raise breach_of(7, "a timer is due again as soon as it has fired")

    def crash(self) -> None:
        self.is_alive = False
        self.exit()

    def hear_nonsense(self) -> None:
        self._hear(_NONSENSE)
        if self.ends:
            raise breach_of(10, "a link outlived an illegal message")

    def _hear(self, message: messages.AnyMessage) -> None:
        for end in list(self.ends.values()):
            end.hear(end.received(message))
        self._hear_all()

    def _hear_all(self) -> None:
        while self.board.inbox:
            self.hear_news()

    def _matters(self, step: Step) -> bool:
        """A second link, which never comes up here, changes nothing while the first lasts."""
        is_a_second_link = self.ends and step.entity not in self.ends and step.machine.endswith("link")
        return step.source is not step.destination and not is_a_second_link

    # What the world asks of it, and tells it.

    def on_news(self) -> None:
        """As a driver does, it hears at once how its board has answered it.

        So it does with a message that the board leaves to it, unless a later one could overtake that. To
        leave it in the inbox would be the same as to leave it in flight. With two offers as well as two
        pulls, there would be too many states, and overtaking is left out.
        """
        inbox, configuration = self.board.inbox, self.configuration
        can_be_overtaken = configuration.pulls > configuration.offers or configuration.backing_out
        is_answered = any(isinstance(news, events.Unpublished | events.Forfeited) for news in inbox)
        if is_answered or not (self.is_source and (can_be_overtaken or all(map(_can_cross_a_call, inbox)))):
            self.hear_news()

    def perform(self) -> None:
        super().perform()
        while self.dials and self.outbox:
            self.fail_dial(next(iter(self.dials.values())), Status.DENIED, "a search has only one link")

    def step(self, event: events.Event) -> EngineContext:
        before = self.output.states or invariants.states(self.core)
        ctx = super().step(event)
        steps, self.output.states = ctx.steps, invariants.states(self.core)
        self.output.steps += steps
        if any(step.trigger is LinkTrigger.VIOLATION for step in steps) and message_in(event) != _NONSENSE:
            raise breach_of(10, "a message from a faithful peer was taken to be illegal")
        if self.outbox:
            _require_no_jump(before, steps, self.output.states)
        return ctx

    def attach(self, end: End, cache: Geometry) -> str:
        return "the peer's memory, which only the pair can read"

    def on_job(self, job: Job) -> None:
        blocks = _blocks(job.targets or job.sources)
        if self.caller.operation is None:
            raise breach_of(3, "a job began after the outcome")
        if not set(blocks) <= set(self.blocks):
            raise breach_of(9, f"a job uses blocks {blocks}, and the caller gave {self.blocks}")
        if self.caller.readies_left and not self.is_source:
            raise breach_of(9, "a copy began before the receiver's ready()")
        self.unmoved[job.number] = list(range(len(blocks)))

    def on_report(self, operation: int, outcome: Outcome) -> None:
        if not self.outbox:
            return
        self.output.outcomes.append(outcome)
        if operation != self.caller.operation:
            raise breach_of(1, f"the {outcome.kind} was reported twice")
        if not outcome.ok and _KEY not in outcome.reason:
            raise breach_of(8, f"the reason {outcome.reason!r} does not name the key")
        received = tuple(self.memory[block] for block in self.blocks)
        if outcome.ok and not self.is_source and (received, outcome.aux) != (_TOKENS, _AUX):
            raise breach_of(2, f"the {outcome.kind} succeeded with {received} and {outcome.aux!r}")
        configuration = self.configuration
        if configuration.offers == configuration.receivers == 1 and not configuration.keep:
            self.caller.has_failed |= self.is_source and not outcome.ok
            self.caller.has_succeeded |= outcome.ok and not self.is_source
        self.caller.operation, self.caller.deadline, self.caller.readies_left = None, NEVER, 0
        self._reuse_memory()

    def _reuse_memory(self) -> None:
        self.memory[:] = [_REUSED] * len(self.memory)


def _can_cross_a_call(news: events.Event) -> bool:
    """What the board has done, or would have done after the call."""
    is_done = isinstance(news, events.Found | events.Sending | events.Committed)
    return is_done or isinstance(message_in(news), messages.Want)


def _blocks(plans: Sequence[CopyPlan]) -> list[int]:
    return [block for plan in plans for block in unpack_blocks(plan.blocks).tolist()]


def _declared(contents: str) -> str:
    if contents == _UNWRITTEN:
        raise breach_of(5, "a token was read before it was declared written")
    return contents


def _require_no_jump(
    before: dict[invariants.RecordId, StrEnum], steps: list[Step], after: dict[invariants.RecordId, StrEnum]
) -> None:
    states = dict(before)
    for step in steps:
        record = step.machine, step.entity
        if record in states:
            follows = states[record] is step.source
        else:
            follows = step.source in (TABLES_BY_NAME[step.machine].initial, *FINAL_STATES)
        if not follows:
            raise breach_of(6, f"the {step.machine} jumped to {step.source.name}")
        states[record] = step.destination
    for record, state in after.items():
        if states.get(record) is not state:
            raise breach_of(6, f"the {record[0]} jumped to {state.name}")


# From every position, a side can finish with no help from its peer. A job that has not been told to stop is
# taken to be stuck for ever, as it would be behind a paused peer.


def _a_cancel_is_enough(side: Side) -> None:
    if side.caller.operation is not None:
        side.cancel()
        side.finish_stopped_jobs()
    if side.caller.operation is not None:
        raise breach_of(4, "if cancelled now, it would get no outcome without its peer")


def _beats_do_not_hold_off_the_deadline(side: Side) -> None:
    side.finish_stopped_jobs()
    if side.caller.deadline == NEVER:
        return
    while side.caller.operation is not None and side.wake_at <= side.caller.deadline:
        side.go_to_the_timer(beats=True)
        side.finish_stopped_jobs()
    if side.caller.operation is not None:
        raise breach_of(1, "if its peer sent only beats from now on, it would miss its deadline")


def _silence_leaves_nothing(side: Side) -> None:
    if side.caller.operation is not None and side.caller.deadline == NEVER:
        side.cancel()
    for _ in range(_MOST_TICKS):
        side.finish_stopped_jobs()
        if side.wake_at == NEVER:
            break
        side.go_to_the_timer(beats=False)
    for held_by in invariants.held_for_work, invariants.held_for_peers, invariants.held_until_it_lapses:
        if held := held_by(side.core):
            raise breach_of(7, f"if its peer were silent from now on, it would keep {held[0]} for ever")


PROMISES_ALONE = (_a_cancel_is_enough, _beats_do_not_hold_off_the_deadline, _silence_leaves_nothing)


def breach_of(invariant: int, problem: str) -> BreachError:
    return BreachError(f"invariant {invariant}: {problem}")


def describe(side: Side, move: Move) -> str:
    """A move as a clause whose subject is the side."""
    push = side.configuration.push
    match move.action.__name__, move.arguments:
        case "receive", (arrival,):
            return f"receives {arrival.name}" if arrival.name else "finds its link closed"
        case "land", ((_, _, contents),):
            return f"takes in {contents}"
        case "wait", (beats,):
            return "waits, and hears only beats" if beats else "waits, and hears nothing"
        case "finish", (number,):
            return "sees its job cut short" if side.unmoved[number] else "sees its job finish"
        case name, _:
            return {
                "offer": "pushes" if push else "offers",
                "pull": "expects" if push else "pulls",
                "ready": "calls ready()",
                "cancel": "cancels",
                "withdraw": "withdraws",
                "hear_news": "hears from its board",
                "back_out": "refuses" if side.is_source else "declines",
                "send": "sends a token",
                "crash": "crashes",
                "hear_nonsense": "receives an illegal message",
            }[name]
