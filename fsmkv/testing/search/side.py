"""One production core with its clock, jobs and memory. It raises as soon as a promise is broken."""

from enum import StrEnum

import attrs

from fsmkv.entities import effects, events, limits, messages
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.entities.records import NEVER, Core, Link, Offer, Pull, Settings
from fsmkv.handlers import dispatch
from fsmkv.handlers.context import Step
from fsmkv.machines.link import LinkState, LinkTrigger
from fsmkv.testing.search import memory
from fsmkv.testing.search.configurations import Configuration
from fsmkv.testing.search.memory import Frame, Job
from fsmkv.trace.format import FINAL_STATES

KEY, AUX = "the key", b"aux"
LEASE, TIMEOUT = 16.0, 28.0  # long enough for a silent link to be closed before a deadline
HANG_UP = b""  # follows a link's last message

_LONGEST_TIMER = max(TIMEOUT, limits.MEMORY_OF_A_FAILURE_SECONDS)


class BrokenPromiseError(Exception):
    def __init__(self, invariant: int, problem: str) -> None:
        super().__init__(f"invariant {invariant}: {problem}")


@attrs.define
class Output:
    """What one move caused."""

    messages: list[bytes] = attrs.Factory(list)
    frames: list[Frame] = attrs.Factory(list)
    steps: list[Step] = attrs.Factory(list)
    outcomes: list[Outcome] = attrs.Factory(list)


@attrs.define
class Side:
    configuration: Configuration
    is_source: bool
    core: Core = attrs.Factory(lambda: Core(Settings(LEASE, TIMEOUT)))
    now: float = 0.0
    wake_at: float = NEVER
    link: int | None = None
    alive: bool = True
    jobs: dict[int, Job] = attrs.Factory(dict)
    memory: list[str] = attrs.Factory(lambda: [memory.UNWRITTEN] * memory.CACHE.blocks)
    output: Output = attrs.Factory(Output)

    # The caller's own view.
    attempts: int = 0
    operation: int | None = None
    deadline: float = NEVER
    readies_left: int = 0
    backed_out: bool = False

    @property
    def blocks(self) -> tuple[int, ...]:
        return memory.SOURCE_BLOCKS if self.is_source else memory.TARGET_BLOCKS

    @property
    def peer_address(self) -> str:
        return "D:1" if self.is_source else "P:1"

    def submit(self, event: events.Event) -> None:
        before = self._states()
        turn = dispatch.step(self.core, self.now, event)
        self.output.steps += turn.steps
        self._check_steps(before, turn.steps)
        for answer in [answer for effect in turn.effects if (answer := self._perform(effect))]:
            self.submit(answer)

    def receive(self, payload: bytes) -> None:
        if self.link is None:
            return
        if payload == HANG_UP:
            self.submit(events.LinkBroke(self.link, "the connection was closed"))
            return
        self.submit(events.Received(self.link, messages.decode(payload)))
        if any(step.trigger is LinkTrigger.VIOLATION for step in self.output.steps):
            raise BrokenPromiseError(10, "a message from a faithful peer was taken to be illegal")

    def tick(self, *, beats: bool) -> None:
        """Go to the next timer. Beats are not queued: the search supplies or withholds them."""
        self.now, self.wake_at = max(self.now, self.wake_at), NEVER
        if beats and self.link is not None:
            self.submit(events.Received(self.link, messages.Beat()))
        self.submit(events.Tick())
        if self.wake_at <= self.now:
            raise BrokenPromiseError(7, "a timer is due again as soon as it has fired")

    def wait(self, beats: bool) -> bool:
        """Let time pass until a timer ends something. False if none ever would."""
        horizon = self.now + _LONGEST_TIMER
        while self.wake_at <= horizon:
            self.tick(beats=beats)
            if any(step.source is not step.destination and self._matters(step) for step in self.output.steps):
                return True
        return False

    def end_job(self, number: int) -> None:
        job = self.jobs.pop(number)
        if job.tag is not None and len(job.left) < len(job.blocks):
            self.output.frames += [(job.tag, offset, memory.PADDING) for offset in job.left]
        self.submit(events.JobEnded(number, "it was cut short" if job.left else None))

    def die(self) -> None:
        """Nothing is left of a dead side, and its memory may hold anything."""
        blank = Side(
            self.configuration, self.is_source, alive=False, memory=[memory.REUSED] * len(self.memory)
        )
        for field in attrs.fields(Side):
            setattr(self, field.name, getattr(blank, field.name))

    def _matters(self, step: Step) -> bool:
        """A second link, which never comes up here, changes nothing while the first lasts."""
        return self.link is None or step.entity == self.link or not step.machine.endswith("link")

    def _perform(self, effect: effects.Effect) -> events.Event | None:
        match effect:
            case effects.Dial():
                return events.DialFailed(effect.link, Status.DENIED, "a search has only one link")
            case effects.SendMessage() if not isinstance(effect.message, messages.BEATS):
                self.output.messages.append(messages.encode(effect.message))
            case effects.Disconnect() if effect.link == self.link:
                self.link = None
                self.output.messages.append(HANG_UP)
            case effects.Read() if self.configuration.streamed:
                self._start(effect.job, memory.new_job(effect.targets))
                return events.SendNeeded(effect.job)
            case effects.Read():
                self._start(effect.job, memory.new_job(effect.targets, in_place=effect.sources))
            case effects.Send():
                self._start(effect.job, memory.new_job(effect.sources, tag=effect.tag))
            case effects.Stop() if effect.job in self.jobs:
                self.jobs[effect.job].stopped = True
            case effects.Wake():
                self.wake_at = effect.at
            case effects.Report():
                self._collect(effect.operation, effect.outcome)
        return None

    def _start(self, number: int, job: Job) -> None:
        if self.operation is None:
            raise BrokenPromiseError(3, "a job began after the outcome")
        if not set(job.blocks) <= set(self.blocks):
            raise BrokenPromiseError(9, f"a job uses blocks {job.blocks}, and the caller gave {self.blocks}")
        if self.readies_left and not self.is_source:
            raise BrokenPromiseError(9, "a copy began before the receiver's ready()")
        self.jobs[number] = job

    def _collect(self, operation: int, outcome: Outcome) -> None:
        self.output.outcomes.append(outcome)
        if operation != self.operation:
            raise BrokenPromiseError(1, f"the {outcome.kind} was reported twice")
        if self.jobs:
            raise BrokenPromiseError(3, f"the {outcome.kind} was reported while a job still used its blocks")
        if not outcome.ok and KEY not in outcome.reason:
            raise BrokenPromiseError(8, f"the reason {outcome.reason!r} does not name the key")
        received = tuple(self.memory[block] for block in self.blocks)
        if outcome.ok and not self.is_source and (received, outcome.aux) != (memory.TOKENS, AUX):
            raise BrokenPromiseError(2, f"the {outcome.kind} succeeded with {received} and {outcome.aux!r}")
        self.operation, self.deadline, self.readies_left = None, NEVER, 0
        self.memory = [memory.REUSED] * len(self.memory)

    def _states(self) -> dict[tuple[str, int], StrEnum]:
        core = self.core
        records: list[Link | Offer | Pull] = [*core.links.values(), *core.offers.values()]
        records += core.pulls.values()
        return {(record.table.name, record.id): record.state for record in records}

    def _check_steps(self, states: dict[tuple[str, int], StrEnum], steps: list[Step]) -> None:
        for step in steps:
            record = step.machine, step.entity
            if record in states:
                follows = states[record] is step.source
            else:
                follows = step.source in (LinkState.NEW, *FINAL_STATES)
            if not follows:
                raise BrokenPromiseError(6, f"the {step.machine} jumped to {step.source.name}")
            states[record] = step.destination
        for record, state in self._states().items():
            if states.get(record) is not state:
                raise BrokenPromiseError(6, f"the {record[0]} jumped to {state.name}")
