"""The simulated world under a script: its commands, and the words in which it tells what they cause.

`P offer k ready=False` is `offer(P, "k", ready=False)`. Only heartbeats move without a command.
"""

from __future__ import annotations

import ast
import inspect
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, cast

from fsmkv.entities import effects, events, messages
from fsmkv.entities.outcome import Status
from fsmkv.entities.records import Settings
from fsmkv.errors import Error
from fsmkv.handlers.context import EngineContext, Step
from fsmkv.layout.extent import Extent, Geometry, Progress
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import pack_blocks
from fsmkv.machines.link import LinkState, LinkTrigger
from fsmkv.testing import invariants
from fsmkv.testing.board import FIRST_JOB
from fsmkv.testing.world import CUT_SHORT, End, Job, Process, is_beat, message_in

_SETTINGS = Settings(lease=30.0, timeout=60.0)
_MOST_EVENTS = 100_000  # in one script, so that a core that never rests fails its script
_CACHE, _BLOCK_TOKENS, _BLOCKS = 0, 4, 2
_LINK_SECONDS = 3.0
_GROUP = "0"
_FILLERS = ("from", "to")
_KEYED_MACHINES = ("offer", "turn", "reader", "key", "pull", "pull source", "copy")

Command = Callable[..., None]

_OF_AN_ENGINE: dict[str, Command] = {}
_OF_THE_WORLD: dict[str, Command] = {}


class ScriptError(Exception):
    """A command that cannot be carried out where it stands."""


class ScriptedWorld:
    """Engines on one clock. `said` collects the lines that tell what they do."""

    def __init__(self) -> None:
        self.now = 0.0
        self.transport = "shm"
        self.boards_send = True
        self.events_taken = 0
        self.engines: dict[str, ScriptedProcess] = {}
        self.said: list[str] = []
        self.history = invariants.History()
        self._runs: Counter[str] = Counter()

    def perform(self, command: str) -> None:
        first, *words = [word for word in shlex.split(command) if word not in _FILLERS] or [""]
        subject: ScriptedWorld | ScriptedProcess = self
        action = _OF_THE_WORLD.get(first)
        if first[:1].isupper() and words:
            subject, action = self.engine(first), _OF_AN_ENGINE.get(words.pop(0))
        if action is None:
            raise ScriptError("there is no such command")
        arguments = [word for word in words if "=" not in word]
        options = {name: _value(text) for name, _, text in (word.partition("=") for word in words) if text}
        try:
            call = inspect.signature(action).bind(subject, *arguments, **options)
        except TypeError as problem:
            raise ScriptError(str(problem)) from None
        action(*call.args, **call.kwargs)
        self.deliver_beats()

    def engine(self, name: str) -> ScriptedProcess:
        """An engine starts when it is first named, and again when it is named after a crash."""
        if name not in self.engines:
            self._runs[name] += 1
            self.engines[name] = ScriptedProcess(self, name, self._runs[name])
        return self.engines[name]

    def running(self) -> list[ScriptedProcess]:
        return [engine for engine in self.engines.values() if not engine.is_paused]

    def deliver_beats(self) -> None:
        for engine in 2 * self.running():  # a ping is answered
            for end in engine.all_ends.values():
                while end.arriving and is_beat(end.arriving[0]):
                    beat = end.arriving.popleft()
                    if end.is_open:
                        end.hear(beat)

    def run_timers(self, until: float) -> None:
        self.deliver_beats()
        announced = self.now
        while due := [each for each in self.running() if each.wake_at <= until and not each.is_stalled]:
            engine = min(due, key=lambda engine: engine.wake_at)
            self.now, place = max(self.now, engine.wake_at), len(self.said)
            engine.tick()
            if len(self.said) > place and self.now != announced:
                announced = self.now
                self.said.insert(place, f"at {self.now:g} s")
            self.deliver_beats()
        self.now = until

    def take_one_step(self) -> bool:
        """Connect a dial, deliver a message or end a job, in that order of preference."""
        for engine in self.running():
            for dial in engine.dials.values():
                engine.complete_dial(dial)
                return True
        for engine in self.running():
            for end in engine.all_ends.values():
                if not end.is_open:
                    end.arriving.clear()
                elif end.arriving:
                    end.deliver()
                    return True
        for engine in self.running():
            for job in engine.jobs.values():
                if engine.can_end(job) and not engine.is_stalled:
                    engine.end_job(job)
                    return True
        return False


class ScriptedProcess(Process):
    """It tells of each step. A job moves everything at once, when a command ends or flushes it."""

    def __init__(self, world: ScriptedWorld, name: str, run: int) -> None:
        super().__init__(f"{name}_{run}", name, _SETTINGS)  # so that a script can spell its identity
        self.world = world
        self._record = world.history.add(f"{name}_{run}", name, _SETTINGS, world.now, world.now)
        self.memories[_CACHE] = b""
        self.is_paused = self.is_stalled = False
        self.group = ""  # on which it pulls
        self.operations: dict[str, int] = {}  # the latest under each key
        self.fences: dict[str, int] = {}  # of the latest ready() under each key
        self.all_ends: dict[int, End] = {}  # a script may deliver to one that is no longer open
        self._peers: dict[int, str] = {}  # by link
        self._awaiting_frames: set[int] = set()  # jobs
        self._unheard_ends: dict[int, events.JobEnded] = {}  # of jobs, during a stall

    def submit(self, event: events.Event) -> None:
        try:
            super().submit(event)
        except Error as mistake:
            self._say(f"raises: {mistake}")

    def step(self, event: events.Event) -> EngineContext:
        self.world.events_taken += 1
        if self.world.events_taken > _MOST_EVENTS:
            raise ScriptError(f"the engines were still busy after {_MOST_EVENTS:,} events")
        self.now, keys = self.world.now, invariants.keys(self.core)
        ctx = super().step(event)
        self._record(event, ctx)
        keys |= invariants.keys(self.core)
        named = getattr(message_in(event) or event, "key", None)  # for a record that lasted only this step
        for step in ctx.steps:
            passing = named if step.machine in _KEYED_MACHINES else None
            self._say(_describe_step(step, keys.get((step.machine, step.entity), passing)))
        self._peers |= {each.link: each.address for each in ctx.effects if isinstance(each, effects.Dial)}
        for effect in ctx.effects:
            self._say(_describe_effect(effect, self._peers))
        return ctx

    def on_news(self) -> None:
        if not self.is_stalled:
            self.hear_news()

    def resume(self) -> None:
        """As in the real driver, the ends of jobs follow the board's news, before any effect of either."""
        self.is_paused = self.is_stalled = False
        self.board.inbox += self._unheard_ends.values()
        self.hear_news()
        self._unheard_ends.clear()

    def pass_on(self, answer: effects.SendMessage | effects.Send) -> None:
        self.world.said.append(f"{self.address}'s board {_describe_effect(answer, self._peers)}")
        super().pass_on(answer)

    def on_job(self, job: Job) -> None:
        if job.is_streamed and job.targets:
            self._awaiting_frames.add(job.number)

    def complete_dial(self, dial: effects.Dial) -> None:
        server = self.world.engine(dial.address)
        near = self.connect(dial, server, self.world.transport, boards_send=self.world.boards_send)
        for engine, end in (self, near), (server, near.other):
            engine.all_ends[end.link], engine._peers[end.link] = end, end.other.process.address
            end.deliver()

    def can_end(self, job: Job) -> bool:
        return job.is_stopped or job.number not in self._awaiting_frames or not (job.end and job.end.is_open)

    def flush(self, job: Job) -> None:
        """A send's last frame reaches the receiver."""
        if job.end and job.tag is not None:
            cast(ScriptedProcess, job.end.other.process)._awaiting_frames.discard(job.tag)

    def end_job(self, job: Job, failure: str | None = None, *, is_local: bool = False) -> None:
        if job.is_stopped or job.number in self._awaiting_frames:
            failure = failure or CUT_SHORT
        elif failure is None:
            self.flush(job)
        if self.is_stalled:
            del self.jobs[job.number]
            self._unheard_ends[job.number] = events.JobEnded(job.number, failure, is_local)
        else:
            super().end_job(job, failure, is_local=is_local)

    def _carry_out(self, effect: effects.Effect) -> None:
        if not (isinstance(effect, effects.Stop) and effect.job in self._unheard_ends):
            super()._carry_out(effect)

    def _say(self, words: str | None) -> None:
        if words:
            self.world.said.append(f"{self.address} {words}")


def _listed_in(table: dict[str, Command]) -> Callable[[Command], Command]:
    return lambda action: table.setdefault(action.__name__.replace("_", "-"), action)


_engine_command, _world_command = _listed_in(_OF_AN_ENGINE), _listed_in(_OF_THE_WORLD)


# What a caller does.


@_engine_command
def offer(
    engine: ScriptedProcess,
    key: str,
    destination: str | None = None,
    *,
    ready: bool = True,
    keep: bool = False,
    receivers: int = 1,
    lease: float | None = None,
    timeout: float | None = None,
    **layout: Any,
) -> None:
    extents, number = (_extent(ready, **layout),), engine.new_number()
    terms = keep, timeout, _listed(destination)
    _begin(engine, events.OfferCalled(number, key, extents, b"", *terms, receivers=receivers, lease=lease))


@_engine_command
def push(engine: ScriptedProcess, key: str, destination: str, **options: Any) -> None:
    offer(engine, key, destination, **options)


@_engine_command
def pull(
    engine: ScriptedProcess,
    key: str,
    source: str | None,
    *,
    ready: bool = True,
    wait: bool = True,
    timeout: float | None = None,
    **layout: Any,
) -> None:
    extents, number = (_extent(ready, **layout),), engine.new_number()
    _begin(engine, events.PullCalled(number, key, extents, _listed(source), timeout, 0, engine.group, wait))


@_engine_command
def join(engine: ScriptedProcess, *ranks: str) -> None:
    """From now on, its pulls are those of a `Transceiver`."""
    engine.submit(events.GroupCalled(_GROUP, ranks.index(engine.address), ranks))
    engine.group = _GROUP


@_engine_command
def expect(engine: ScriptedProcess, key: str, **options: Any) -> None:
    pull(engine, key, None, **options)


@_engine_command
def copy(
    engine: ScriptedProcess, key: str, *, end: int | None = None, after: bool = False, **layout: Any
) -> None:
    sources, targets = (_extent(True, end),), (_extent(True, end, **layout),)
    fence = engine.fences[key] = engine.new_number() if after else 0
    _begin(engine, events.CopyCalled(engine.new_number(), key, sources, targets, fence))


@_engine_command
def link(engine: ScriptedProcess, *peers: str) -> None:
    _begin(engine, events.LinkCalled(engine.new_number(), "link", peers, _LINK_SECONDS))


@_engine_command
def unlink(engine: ScriptedProcess, *peers: str, force: bool = False, timeout: float = _LINK_SECONDS) -> None:
    _begin(engine, events.UnlinkCalled(engine.new_number(), "unlink", peers, force, timeout))


@_engine_command
def ready(engine: ScriptedProcess, key: str, *, end: int | None = None, after: bool = False) -> None:
    fence = engine.fences[key] = engine.new_number() if after else 0
    engine.submit(events.ReadyCalled(_operation(engine, key), (Progress(end=end),), end is None, fence=fence))


@_engine_command
def cancel(engine: ScriptedProcess, key: str) -> None:
    engine.submit(events.CancelCalled(_operation(engine, key)))


@_engine_command
def withdraw(engine: ScriptedProcess, key: str) -> None:
    engine.submit(events.WithdrawCalled(_operation(engine, key)))


@_engine_command
def decline(engine: ScriptedProcess, key: str, source: str) -> None:
    engine.submit(events.DeclineCalled(source, key, engine.group))


@_engine_command
def refuse(engine: ScriptedProcess, key: str) -> None:
    engine.submit(events.RefuseCalled(key))


@_engine_command
def poll(engine: ScriptedProcess) -> None:
    engine.collect()


@_engine_command
def drain(engine: ScriptedProcess) -> None:
    engine.submit(events.DrainCalled())


@_engine_command
def close(engine: ScriptedProcess) -> None:
    engine.submit(events.ShutdownCalled())


# What befalls an engine.


@_engine_command
def connect(engine: ScriptedProcess, peer: str) -> None:
    engine.complete_dial(_dial(engine, peer))


@_engine_command
def fail_dial(
    engine: ScriptedProcess,
    peer: str,
    *,
    status: str = "PEER_LOST",
    cause: str = "nobody listens",
    silent: bool = False,
) -> None:
    engine.fail_dial(_dial(engine, peer), Status(status), cause, is_silent=silent)


@_engine_command
def receive(engine: ScriptedProcess, *names: str) -> None:
    """Naming each message keeps a regenerated script from drifting away from its comments."""
    for name in names:
        waiting = [end for end in engine.all_ends.values() if end.arriving]
        named = [end for end in waiting if _name_of_next(end) == name]
        if not named:
            due = " or ".join(_name_of_next(end) for end in waiting) or "nothing"
            raise ScriptError(f"{name} is not next for {engine.address}: {due} is")
        named[0].deliver()
        engine.world.deliver_beats()


@_engine_command
def babble(engine: ScriptedProcess) -> None:
    """Send each peer a `TurnAway`, which is illegal on a link that is up."""
    for end in engine.ends.values():
        end.send(invariants.ILLEGAL_MESSAGES[1])


@_engine_command
def flush(engine: ScriptedProcess, key: str) -> None:
    """Deliver the frames of the operation's sends, whose ends are not yet reported."""
    for job in engine.jobs.values():
        if job.operation == _operation(engine, key):
            engine.flush(job)


@_engine_command
def finish(engine: ScriptedProcess, key: str, *, failure: str | None = None, local: bool = False) -> None:
    """End the operation's oldest job. A `local` failure is this host's."""
    for job in engine.jobs.values():
        if job.operation == _operation(engine, key) and (failure or engine.can_end(job)):
            engine.end_job(job, failure, is_local=local)
            return
    raise ScriptError(f"{engine.address} has no job for {key} that could end now")


@_engine_command
def pass_fence(engine: ScriptedProcess, key: str, *, failure: str | None = None) -> None:
    if not engine.fences.get(key):
        raise ScriptError(f"{engine.address}'s latest ready() for {key} had no `after`")
    engine.pass_fence(engine.fences.pop(key), failure)


@_engine_command
def lose_data(engine: ScriptedProcess) -> None:
    """Its data connections break."""
    for end in list(engine.ends.values()):
        end.hear(end.data_connection_broke("it was reset"))


@_engine_command
def vanish(engine: ScriptedProcess) -> None:
    """As a crash, but no connection closes."""
    del engine.world.engines[engine.address]


@_engine_command
def pause(engine: ScriptedProcess) -> None:
    engine.is_paused = True


@_engine_command
def stall(engine: ScriptedProcess) -> None:
    """Its board goes on, and its core hears none of the news until it resumes."""
    engine.is_stalled = True


@_engine_command
def resume(engine: ScriptedProcess) -> None:
    engine.resume()
    engine.world.run_timers(engine.world.now)


@_engine_command
def crash(engine: ScriptedProcess) -> None:
    engine.exit()
    del engine.world.engines[engine.address]


# What befalls them all.


@_world_command
def stream(world: ScriptedWorld, *, staged: bool = False) -> None:
    """From now on, receivers cannot read their sources' memory. If it is `staged`, nor can the boards."""
    world.transport, world.boards_send = "tcp", not staged
    for engine in world.engines.values():
        for end in engine.ends.values():
            end.streams, engine.board.channels[end.link].can_send = True, not staged


@_world_command
def wait(world: ScriptedWorld, seconds: str) -> None:
    world.run_timers(world.now + float(seconds))


@_world_command
def cut(world: ScriptedWorld) -> None:
    """Every connection breaks, and loses what is in flight."""
    for engine in world.engines.values():
        for end in engine.ends.values():
            end.cut()


@_world_command
def settle(world: ScriptedWorld) -> None:
    while world.take_one_step():
        pass


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _extent(
    final: bool, end: int | None = None, *, dtype: str = "int8", tp: int = 1, rank: int = 0
) -> Extent:
    layout = Layout(1, 2, 1, dtype, _BLOCK_TOKENS, tp=tp, tp_rank=rank)
    blocks = pack_blocks("blocks", range(_BLOCKS), _BLOCKS)
    return Extent(Geometry(_CACHE, layout, _BLOCKS, (0, 1, 2, 3)), blocks, 0, end, final)


def _begin(
    engine: ScriptedProcess, call: events.TransferCall | events.LinkCalled | events.UnlinkCalled
) -> None:
    engine.submit(call)
    if call.operation in invariants.open_operations(engine.core) or call.key not in engine.operations:
        engine.operations[call.key] = call.operation


def _operation(engine: ScriptedProcess, key: str) -> int:
    if key not in engine.operations:
        raise ScriptError(f"{engine.address} began nothing called {key}")
    return engine.operations[key]


def _dial(engine: ScriptedProcess, peer: str) -> effects.Dial:
    for dial in engine.dials.values():
        if dial.address == peer:
            return dial
    raise ScriptError(f"{engine.address} is not dialling {peer}")


def _listed(addresses: str | None) -> tuple[str, ...]:
    return tuple(addresses.split(",")) if addresses else ()


# The words of a script. Routine traffic, such as heartbeats and timers, has none.


def _describe_step(step: Step, key: str | None) -> str | None:
    if step.trigger is LinkTrigger.MESSAGE and step.source is not LinkState.CLOSED:
        return None
    subject = " ".join(filter(None, (step.machine, key)))
    if step.source is step.destination:
        return f"{subject} stays {step.source.name} on {step.trigger.name}"
    return f"{subject} {step.source.name} -> {step.destination.name} on {step.trigger.name}"


def _describe_effect(effect: effects.Effect, peers: Mapping[int, str]) -> str | None:
    match effect:
        case effects.Dial():
            return f"dials {effect.address}"
        case effects.SendMessage() if not isinstance(effect.message, messages.BEATS):
            return f"tells {peers[effect.link]}: {_describe_message(effect.message)}"
        case effects.Disconnect():
            return f"disconnects from {peers[effect.link]}"
        case effects.Read() | effects.Send() | effects.CopyLocally():
            verb = {effects.Read: "reads", effects.Send: "sends"}.get(type(effect), "copies")
            tokens = ", ".join(f"{plan.start} to {plan.end}" for plan in effect.sources)
            return f"{verb} tokens {tokens} as {_job(effect.job)}"
        case effects.Stop():
            return f"stops {_job(effect.job)}"
        case effects.Publish():
            return f"publishes {effect.key}"
        case effects.Forfeit():
            return "asks the board to forfeit a turn"
        case effects.Unpublish():
            return "takes it off the board"
        case effects.CloseTurn():
            return f"{'reopens' if effect.reopens else 'closes'} turn {effect.turn}"
        case effects.Report():
            return f"reports {effect.outcome.status}: {effect.outcome.reason}"
        case effects.Announce():
            return f"announces {effect.outcome.status}: {effect.outcome.reason}"
        case effects.Drained():
            return "has drained"
        case effects.Stopped():
            return "has stopped"
    return None


def _job(number: int) -> str:
    return f"job {number}" if number < FIRST_JOB else f"job B{(number - FIRST_JOB) // 2 + 1}"


def _describe_message(message: messages.Message) -> str:
    words = [type(message).__name__]
    if hasattr(message, "key"):
        words.append(message.key)
    if hasattr(message, "pull"):
        words.append(f"#{message.pull}")
    if hasattr(message, "status"):
        words.append(message.status)
    if isinstance(message, messages.Grant) and not message.final:
        words.append("(more to come)")
    return " ".join(words)


def _name_of_next(end: End) -> str:
    message = message_in(end.arriving[0])
    return "hang-up" if message is None else type(message).__name__
