"""The commands of a script. `P offer k ready=False` is `offer(P, "k", ready=False)`."""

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
from fsmkv.layout.numbers import pack_blocks
from fsmkv.testing.races.cluster import Cluster, ScriptedEngine, ScriptError

_BLOCK_TOKENS, _BLOCKS = 4, 2
_LINK_SECONDS = 3.0
_GROUP = "0"
_FILLERS = ("from", "to")

_OF_AN_ENGINE: dict[str, Callable[..., None]] = {}
_OF_THE_CLUSTER: dict[str, Callable[..., None]] = {}


def perform(cluster: Cluster, command: str) -> None:
    first, *words = [word for word in shlex.split(command) if word not in _FILLERS] or [""]
    subject: Cluster | ScriptedEngine = cluster
    action = _OF_THE_CLUSTER.get(first)
    if first[:1].isupper() and words:
        subject, action = cluster.engine(first), _OF_AN_ENGINE.get(words.pop(0))
    if action is None:
        raise ScriptError("there is no such command")
    arguments = [word for word in words if "=" not in word]
    options = {name: _value(text) for name, _, text in (word.partition("=") for word in words) if text}
    try:
        call = inspect.signature(action).bind(subject, *arguments, **options)
    except TypeError as problem:
        raise ScriptError(str(problem)) from None
    action(*call.args, **call.kwargs)
    cluster.deliver_beats()


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _listed_in(table: dict[str, Callable[..., None]]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda action: table.setdefault(action.__name__.replace("_", "-"), action)


_engine_command, _cluster_command = _listed_in(_OF_AN_ENGINE), _listed_in(_OF_THE_CLUSTER)


# What a caller does.


@_engine_command
def offer(
    engine: ScriptedEngine,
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
        engine,
        events.OfferCalled(engine.new_number(), key, extents, b"", keep, timeout, _listed(destination)),
    )


@_engine_command
def push(engine: ScriptedEngine, key: str, destination: str, **options: Any) -> None:
    offer(engine, key, destination, **options)


@_engine_command
def pull(
    engine: ScriptedEngine,
    key: str,
    source: str | None,
    *,
    ready: bool = True,
    timeout: float | None = None,
    **layout: Any,
) -> None:
    extents, group = (_extent(ready, **layout),), _GROUP if _GROUP in engine.core.groups else ""
    _begin(
        engine, events.PullCalled(engine.new_number(), key, extents, _listed(source), timeout, group=group)
    )


@_engine_command
def join(engine: ScriptedEngine, *ranks: str) -> None:
    """From now on, its pulls are those of a `Transceiver`."""
    engine.submit(events.GroupCalled(_GROUP, ranks.index(engine.name), ranks))


@_engine_command
def expect(engine: ScriptedEngine, key: str, **options: Any) -> None:
    pull(engine, key, None, **options)


@_engine_command
def copy(engine: ScriptedEngine, key: str, *, end: int | None = None, **layout: Any) -> None:
    sources, targets = (_extent(True, end),), (_extent(True, end, **layout),)
    _begin(engine, events.CopyCalled(engine.new_number(), key, sources, targets))


@_engine_command
def link(engine: ScriptedEngine, *peers: str) -> None:
    _begin(engine, events.LinkCalled(engine.new_number(), "link", peers, _LINK_SECONDS))


@_engine_command
def unlink(engine: ScriptedEngine, *peers: str, force: bool = False, timeout: float = _LINK_SECONDS) -> None:
    _begin(engine, events.UnlinkCalled(engine.new_number(), "unlink", peers, force, timeout))


@_engine_command
def ready(engine: ScriptedEngine, key: str, *, end: int | None = None) -> None:
    engine.submit(events.ReadyCalled(_operation(engine, key), (Progress(end=end),), final=end is None))


@_engine_command
def cancel(engine: ScriptedEngine, key: str) -> None:
    engine.submit(events.CancelCalled(_operation(engine, key)))


@_engine_command
def decline(engine: ScriptedEngine, key: str, source: str) -> None:
    engine.submit(events.DeclineCalled(source, key))


@_engine_command
def refuse(engine: ScriptedEngine, key: str) -> None:
    engine.submit(events.RefuseCalled(key))


@_engine_command
def drain(engine: ScriptedEngine) -> None:
    engine.submit(events.DrainCalled())


@_engine_command
def close(engine: ScriptedEngine) -> None:
    engine.submit(events.ShutdownCalled())


# What befalls an engine.


@_engine_command
def connect(engine: ScriptedEngine, peer: str) -> None:
    engine.connect(_dial(engine, peer))


@_engine_command
def fail_dial(
    engine: ScriptedEngine,
    peer: str,
    *,
    status: str = "PEER_LOST",
    cause: str = "nobody listens",
    silent: bool = False,
) -> None:
    dial = _dial(engine, peer)
    engine.dials.remove(dial)
    engine.submit(events.DialFailed(dial.link, Status(status), cause, "silent" if silent else "refused"))


@_engine_command
def receive(engine: ScriptedEngine, *names: str) -> None:
    """Naming each message keeps a regenerated script from drifting away from its comments."""
    for name in names:
        waiting = [end for end in engine.ends.values() if end.arriving]
        named = [end for end in waiting if end.next_name == name]
        if not named:
            due = " or ".join(str(end.next_name) for end in waiting) or "nothing"
            raise ScriptError(f"{name} is not next for {engine.name}: {due} is")
        named[0].deliver()
        engine.cluster.deliver_beats()


@_engine_command
def babble(engine: ScriptedEngine) -> None:
    """Send each peer a `Welcome`, which is illegal on a link that is up."""
    for end in engine.ends.values():
        if end.is_open:
            end.other.arriving.append(messages.Welcome())


@_engine_command
def flush(engine: ScriptedEngine, key: str) -> None:
    """Deliver the frames of the operation's sends, whose ends are not yet reported."""
    for job in engine.jobs.values():
        if job.operation == _operation(engine, key):
            job.flush()


@_engine_command
def finish(engine: ScriptedEngine, key: str, *, failure: str | None = None) -> None:
    """End the operation's oldest job."""
    for number, job in engine.jobs.items():
        if job.operation == _operation(engine, key) and (failure or engine.can_end(job)):
            engine.end_job(number, failure)
            return
    raise ScriptError(f"{engine.name} has no job for {key} that could end now")


@_engine_command
def lose_path(engine: ScriptedEngine) -> None:
    """Its data connections break."""
    for end in engine.ends.values():
        if end.is_open:
            engine.submit(events.PathBroke(end.link, "it was reset"))


@_engine_command
def vanish(engine: ScriptedEngine) -> None:
    """As a crash, but no connection closes."""
    del engine.cluster.engines[engine.name]


@_engine_command
def pause(engine: ScriptedEngine) -> None:
    engine.paused = True


@_engine_command
def resume(engine: ScriptedEngine) -> None:
    engine.paused = False
    engine.cluster.run_timers(engine.cluster.now)


@_engine_command
def crash(engine: ScriptedEngine) -> None:
    for end in engine.ends.values():
        end.close()
    del engine.cluster.engines[engine.name]


# What befalls them all.


@_cluster_command
def stream(cluster: Cluster) -> None:
    """From now on, receivers cannot read their sources' memory."""
    cluster.streamed = True


@_cluster_command
def wait(cluster: Cluster, seconds: str) -> None:
    cluster.run_timers(cluster.now + float(seconds))


@_cluster_command
def cut(cluster: Cluster) -> None:
    """Every connection breaks, and loses what is in flight."""
    for engine in cluster.engines.values():
        for end in engine.ends.values():
            end.arriving = deque([None] if end.is_open else [])


@_cluster_command
def settle(cluster: Cluster) -> None:
    while cluster.take_one_step():
        pass


def _extent(
    final: bool, end: int | None = None, *, dtype: str = "int8", tp: int = 1, rank: int = 0
) -> Extent:
    layout = Layout(1, 2, 1, dtype, _BLOCK_TOKENS, tp=tp, tp_rank=rank)
    blocks = pack_blocks("blocks", range(_BLOCKS), _BLOCKS)
    return Extent(Geometry(0, layout, _BLOCKS, (0, 1, 2, 3)), blocks, 0, end, final)


def _begin(
    engine: ScriptedEngine,
    call: events.OfferCalled
    | events.PullCalled
    | events.CopyCalled
    | events.LinkCalled
    | events.UnlinkCalled,
) -> None:
    engine.submit(call)
    if call.operation in engine.core.operations or call.key not in engine.operations:
        engine.operations[call.key] = call.operation


def _operation(engine: ScriptedEngine, key: str) -> int:
    if key not in engine.operations:
        raise ScriptError(f"{engine.name} began nothing called {key}")
    return engine.operations[key]


def _dial(engine: ScriptedEngine, peer: str) -> effects.Dial:
    for dial in engine.dials:
        if dial.address == peer:
            return dial
    raise ScriptError(f"{engine.name} is not dialling {peer}")


def _listed(addresses: str | None) -> tuple[str, ...]:
    return tuple(addresses.split(",")) if addresses else ()
