"""The commands of a story. `P offer k ready=False` is `offer(P, "k", ready=False)`."""

import ast
import inspect
import shlex
from collections import deque
from collections.abc import Callable
from typing import Any

from fsmkv.entities import effects, events, messages
from fsmkv.entities.outcome import Status
from fsmkv.layout.extent import Extent, Geometry, Progress
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import BLOCK_ID_BYTES
from fsmkv.testing.stories.stage import Actor, Stage, StoryError

_BLOCK_TOKENS, _BLOCKS = 4, 2
_LINK_SECONDS = 3.0
_GROUP = "0"
_FILLERS = ("from", "to")

_OF_AN_ENGINE: dict[str, Callable[..., None]] = {}
_OF_THE_STAGE: dict[str, Callable[..., None]] = {}


def perform(stage: Stage, command: str) -> None:
    first, *words = [word for word in shlex.split(command) if word not in _FILLERS] or [""]
    subject: Stage | Actor = stage
    action = _OF_THE_STAGE.get(first)
    if first[:1].isupper() and words:
        subject, action = stage.actor(first), _OF_AN_ENGINE.get(words.pop(0))
    if action is None:
        raise StoryError("there is no such command")
    arguments = [word for word in words if "=" not in word]
    options = {name: _value(text) for name, _, text in (word.partition("=") for word in words) if text}
    try:
        call = inspect.signature(action).bind(subject, *arguments, **options)
    except TypeError as problem:
        raise StoryError(str(problem)) from None
    action(*call.args, **call.kwargs)
    stage.deliver_beats()


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _listed_in(table: dict[str, Callable[..., None]]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda action: table.setdefault(action.__name__.replace("_", "-"), action)


_engine_command, _stage_command = _listed_in(_OF_AN_ENGINE), _listed_in(_OF_THE_STAGE)


# What a caller does.


@_engine_command
def offer(
    actor: Actor,
    key: str,
    destination: str | None = None,
    *,
    ready: bool = True,
    keep: bool = False,
    timeout: float | None = None,
    **layout: Any,
) -> None:
    extents = (_extent(ready, **layout),)
    _begin(
        actor, events.OfferCalled(actor.new_number(), key, extents, b"", keep, timeout, _listed(destination))
    )


@_engine_command
def push(actor: Actor, key: str, destination: str, **options: Any) -> None:
    offer(actor, key, destination, **options)


@_engine_command
def pull(
    actor: Actor,
    key: str,
    source: str | None,
    *,
    ready: bool = True,
    timeout: float | None = None,
    **layout: Any,
) -> None:
    extents, group = (_extent(ready, **layout),), _GROUP if _GROUP in actor.core.groups else ""
    _begin(actor, events.PullCalled(actor.new_number(), key, extents, _listed(source), timeout, group=group))


@_engine_command
def join(actor: Actor, *ranks: str) -> None:
    """From now on, its pulls are those of a `Transceiver`."""
    actor.submit(events.GroupCalled(_GROUP, ranks.index(actor.name), ranks))


@_engine_command
def expect(actor: Actor, key: str, **options: Any) -> None:
    pull(actor, key, None, **options)


@_engine_command
def copy(actor: Actor, key: str, *, end: int | None = None, **layout: Any) -> None:
    sources, targets = (_extent(True, end),), (_extent(True, end, **layout),)
    _begin(actor, events.CopyCalled(actor.new_number(), key, sources, targets))


@_engine_command
def link(actor: Actor, *peers: str) -> None:
    _begin(actor, events.LinkCalled(actor.new_number(), "link", peers, _LINK_SECONDS))


@_engine_command
def unlink(actor: Actor, *peers: str, force: bool = False, timeout: float = _LINK_SECONDS) -> None:
    _begin(actor, events.UnlinkCalled(actor.new_number(), "unlink", peers, force, timeout))


@_engine_command
def ready(actor: Actor, key: str, *, end: int | None = None) -> None:
    actor.submit(events.ReadyCalled(_operation(actor, key), (Progress(end=end),), final=end is None))


@_engine_command
def cancel(actor: Actor, key: str) -> None:
    actor.submit(events.CancelCalled(_operation(actor, key)))


@_engine_command
def decline(actor: Actor, key: str, source: str) -> None:
    actor.submit(events.DeclineCalled(source, key))


@_engine_command
def refuse(actor: Actor, key: str) -> None:
    actor.submit(events.RefuseCalled(key))


@_engine_command
def drain(actor: Actor) -> None:
    actor.submit(events.DrainCalled())


@_engine_command
def close(actor: Actor) -> None:
    actor.submit(events.ShutdownCalled())


# What befalls an engine.


@_engine_command
def connect(actor: Actor, peer: str) -> None:
    actor.connect(_dial(actor, peer))


@_engine_command
def fail_dial(actor: Actor, peer: str, *, status: str = "PEER_LOST", cause: str = "nobody listens") -> None:
    dial = _dial(actor, peer)
    actor.dials.remove(dial)
    actor.submit(events.DialFailed(dial.link, Status(status), cause))


@_engine_command
def receive(actor: Actor, *names: str) -> None:
    """Naming each message keeps a regenerated story from drifting away from its comments."""
    for name in names:
        waiting = [end for end in actor.ends.values() if end.arriving]
        named = [end for end in waiting if end.next_name == name]
        if not named:
            due = " or ".join(str(end.next_name) for end in waiting) or "nothing"
            raise StoryError(f"{name} is not next for {actor.name}: {due} is")
        named[0].deliver()
        actor.stage.deliver_beats()


@_engine_command
def babble(actor: Actor) -> None:
    """Send each peer a `Welcome`, which is illegal on a link that is up."""
    for end in actor.ends.values():
        if end.is_open:
            end.other.arriving.append(messages.Welcome())


@_engine_command
def flush(actor: Actor, key: str) -> None:
    """Deliver the frames of the operation's sends, whose ends are not yet reported."""
    for job in actor.jobs.values():
        if job.operation == _operation(actor, key):
            job.flush()


@_engine_command
def finish(actor: Actor, key: str, *, failure: str | None = None) -> None:
    """End the operation's oldest job."""
    for number, job in actor.jobs.items():
        if job.operation == _operation(actor, key) and (failure or actor.can_end(job)):
            actor.end_job(number, failure)
            return
    raise StoryError(f"{actor.name} has no job for {key} that could end now")


@_engine_command
def pause(actor: Actor) -> None:
    actor.paused = True


@_engine_command
def resume(actor: Actor) -> None:
    actor.paused = False
    actor.stage.run_timers(actor.stage.now)


@_engine_command
def crash(actor: Actor) -> None:
    for end in actor.ends.values():
        end.close()
    del actor.stage.actors[actor.name]


# What befalls them all.


@_stage_command
def stream(stage: Stage) -> None:
    """From now on, receivers cannot read their sources' memory."""
    stage.streamed = True


@_stage_command
def wait(stage: Stage, seconds: str) -> None:
    stage.run_timers(stage.now + float(seconds))


@_stage_command
def cut(stage: Stage) -> None:
    """Every connection breaks, and loses what is in flight."""
    for actor in stage.actors.values():
        for end in actor.ends.values():
            end.arriving = deque([None] if end.is_open else [])


@_stage_command
def settle(stage: Stage) -> None:
    while stage.take_one_step():
        pass


def _extent(
    final: bool, end: int | None = None, *, dtype: str = "int8", tp: int = 1, rank: int = 0
) -> Extent:
    layout = Layout(1, 2, 1, dtype, _BLOCK_TOKENS, tp=tp, tp_rank=rank)
    blocks = b"".join(block.to_bytes(BLOCK_ID_BYTES, "little") for block in range(_BLOCKS))
    return Extent(Geometry(0, layout, _BLOCKS, (0, 1, 2, 3)), blocks, 0, end, final)


def _begin(
    actor: Actor,
    call: events.OfferCalled
    | events.PullCalled
    | events.CopyCalled
    | events.LinkCalled
    | events.UnlinkCalled,
) -> None:
    actor.submit(call)
    if call.operation in actor.core.operations or call.key not in actor.operations:
        actor.operations[call.key] = call.operation


def _operation(actor: Actor, key: str) -> int:
    if key not in actor.operations:
        raise StoryError(f"{actor.name} began nothing called {key}")
    return actor.operations[key]


def _dial(actor: Actor, peer: str) -> effects.Dial:
    for dial in actor.dials:
        if dial.address == peer:
            return dial
    raise StoryError(f"{actor.name} is not dialling {peer}")


def _listed(addresses: str | None) -> tuple[str, ...]:
    return tuple(addresses.split(",")) if addresses else ()
