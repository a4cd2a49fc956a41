"""Production cores on one virtual clock. Nothing but a beat moves between them until a script says so."""

from __future__ import annotations

import itertools
from collections import deque

import attrs

from fsmkv.entities import effects, events, messages
from fsmkv.entities.records import NEVER, Core, Settings
from fsmkv.errors import Error
from fsmkv.handlers import dispatch
from fsmkv.testing.coverage import Row, rows_taken
from fsmkv.testing.races import narration

LEASE, TIMEOUT = 30.0, 60.0
_MOST_EVENTS = 100_000  # in one script, so that a core that never rests fails its script
HANG_UP = "hang-up"  # follows a connection's last message


class ScriptError(Exception):
    """A command that cannot be carried out where it stands."""


@attrs.define(eq=False)
class End:
    """One end of a connection."""

    engine: ScriptedEngine
    link: int
    other: End = attrs.field(init=False)
    arriving: deque[messages.AnyMessage | None] = attrs.Factory(deque)
    is_open: bool = True

    @property
    def next_name(self) -> str | None:
        if not self.arriving:
            return None
        return HANG_UP if self.arriving[0] is None else type(self.arriving[0]).__name__

    def deliver(self) -> None:
        message = self.arriving.popleft()
        if message is None:
            self.engine.submit(events.LinkBroke(self.link, "the connection was closed"))
        elif self.is_open or not isinstance(message, messages.BEATS):
            self.engine.submit(events.Received(self.link, message))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.other.arriving.append(None)


@attrs.define
class Job:
    operation: int
    end: End | None
    tag: int | None = None  # for a send
    awaits_frames: bool = False
    stopped: bool = False

    def flush(self) -> None:
        """A send's last frame reaches the receiver."""
        if self.end and self.tag is not None and (receive := self.end.other.engine.jobs.get(self.tag)):
            receive.awaits_frames = False


class ScriptedEngine:
    """A core, with the connections and jobs that a script moves by hand."""

    def __init__(self, cluster: Cluster, name: str, incarnation: int) -> None:
        self.cluster = cluster
        self.name = name
        self.core = Core(Settings(LEASE, TIMEOUT))
        self.identity = events.Peer(f"{name}_{incarnation}", name, LEASE, "script")
        self.new_number = itertools.count(2, 2).__next__
        self.operations: dict[str, int] = {}  # the latest under each key
        self.dials: list[effects.Dial] = []
        self.ends: dict[int, End] = {}
        self.peers: dict[int, str] = {}  # by link
        self.jobs: dict[int, Job] = {}
        self.wake_at = NEVER
        self.paused = False

    def submit(self, event: events.Event) -> None:
        self.cluster.events_taken += 1
        if self.cluster.events_taken > _MOST_EVENTS:
            raise ScriptError(f"the engines were still busy after {_MOST_EVENTS:,} events")
        names = narration.names_in(self.core)
        try:
            turn = dispatch.step(self.core, self.cluster.now, event)
        except Error as mistake:
            self._say(f"raises: {mistake}")
            return
        names = {**names, **narration.names_in(self.core)}
        self.cluster.rows |= rows_taken(turn.steps)
        for step in turn.steps:
            passing = getattr(event, "key", None) if step.machine in ("offer", "pull", "copy") else None
            self._say(narration.of_step(step, names.get((step.machine, step.entity), passing)))
        answers = []
        for effect in turn.effects:
            self._say(narration.of_effect(effect, self.peers))
            answers.append(self._perform(effect))
        for answer in filter(None, answers):
            self.submit(answer)

    def connect(self, dial: effects.Dial) -> None:
        self.dials.remove(dial)
        server = self.cluster.engine(dial.address)
        near, far = End(self, dial.link), End(server, server.new_number())
        near.other, far.other = far, near
        self.ends[near.link], server.ends[far.link], server.peers[far.link] = near, far, self.name
        self.submit(events.Connected(near.link, server.identity))
        server.submit(events.Accepted(far.link, self.identity))

    def can_end(self, job: Job) -> bool:
        return job.stopped or not job.awaits_frames or not (job.end and job.end.is_open)

    def end_job(self, number: int, failure: str | None = None) -> None:
        job = self.jobs.pop(number)
        if job.stopped or job.awaits_frames:
            failure = failure or "it was cut short"
        elif failure is None:
            job.flush()
        self.submit(events.JobEnded(number, failure))

    def _perform(self, effect: effects.Effect) -> events.Event | None:
        match effect:
            case effects.Dial():
                self.dials.append(effect)
                self.peers[effect.link] = effect.address
            case effects.LookUp():
                return events.LookedUp(effect.operation, {})
            case effects.SendMessage():
                self.ends[effect.link].other.arriving.append(messages.decode(messages.encode(effect.message)))
            case effects.Disconnect() if effect.link in self.ends:
                self.ends[effect.link].close()
            case effects.Read():
                streamed = self.cluster.streamed
                self.jobs[effect.job] = Job(effect.operation, self.ends[effect.link], awaits_frames=streamed)
                return events.SendNeeded(effect.job) if streamed else None
            case effects.Send():
                self.jobs[effect.job] = Job(effect.operation, self.ends[effect.link], effect.tag)
            case effects.CopyLocally():
                self.jobs[effect.job] = Job(effect.operation, None)
            case effects.Stop():
                self.jobs[effect.job].stopped = True
            case effects.Wake():
                self.wake_at = effect.at
        return None

    def _say(self, words: str | None) -> None:
        if words:
            self.cluster.said.append(f"{self.name} {words}")


class Cluster:
    def __init__(self) -> None:
        self.now = 0.0
        self.streamed = False
        self.events_taken = 0
        self.engines: dict[str, ScriptedEngine] = {}
        self.said: list[str] = []
        self.rows: set[Row] = set()
        self._incarnations = itertools.count()

    def engine(self, name: str) -> ScriptedEngine:
        """An engine starts when it is first named, and again when it is named after a crash."""
        if name not in self.engines:
            self.engines[name] = ScriptedEngine(self, name, next(self._incarnations))
        return self.engines[name]

    def running(self) -> list[ScriptedEngine]:
        return [engine for engine in self.engines.values() if not engine.paused]

    def deliver_beats(self) -> None:
        for engine in 2 * self.running():  # a ping is answered
            for end in engine.ends.values():
                while end.arriving and isinstance(end.arriving[0], messages.BEATS):
                    end.deliver()

    def run_timers(self, until: float) -> None:
        self.deliver_beats()
        announced = self.now
        while due := [engine for engine in self.running() if engine.wake_at <= until]:
            engine = min(due, key=lambda engine: engine.wake_at)
            self.now, engine.wake_at = max(self.now, engine.wake_at), NEVER
            place = len(self.said)
            engine.submit(events.Tick())
            if len(self.said) > place and self.now != announced:
                announced = self.now
                self.said.insert(place, f"at {self.now:g} s")
            self.deliver_beats()
        self.now = until

    def take_one_step(self) -> bool:
        """Connect a dial, deliver a message or end a job, in that order of preference."""
        for engine in self.running():
            for dial in engine.dials:
                engine.connect(dial)
                return True
        for engine in self.running():
            for end in engine.ends.values():
                if not end.is_open:
                    end.arriving.clear()
                elif end.arriving:
                    end.deliver()
                    return True
        for engine in self.running():
            for number, job in engine.jobs.items():
                if engine.can_end(job):
                    engine.end_job(number)
                    return True
        return False
