"""Everything that can happen to one side: its caller's calls, its jobs' progress, time and faults."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fsmkv.entities import events, messages
from fsmkv.handlers import dispatch
from fsmkv.layout.extent import Progress
from fsmkv.testing.search import memory
from fsmkv.testing.search.configurations import Configuration
from fsmkv.testing.search.memory import Frame
from fsmkv.testing.search.side import AUX, HANG_UP, KEY, LEASE, TIMEOUT, BrokenPromiseError, Side


class Move(NamedTuple):
    """An action returns False if it turns out to change nothing."""

    action: Callable[..., bool | None]
    arguments: tuple[Any, ...] = ()


def linked_side(configuration: Configuration, *, is_source: bool) -> Side:
    """D has dialled P."""
    side = Side(configuration, is_source)
    peer = events.Peer("peer", side.peer_address, LEASE, "model")
    opening: list[events.Event] = [events.Accepted(0, peer)]
    if not is_source:
        call = events.LinkCalled(0, "", (side.peer_address,), TIMEOUT)
        opening = [call, events.Connected(1, peer), events.Received(1, messages.Welcome())]
    for event in opening:
        dispatch.step(side.core, side.now, event)
    (side.link,), side.wake_at = side.core.links, side.core.wake_at
    return side


def unaided(side: Side) -> Iterator[Move]:
    """The moves that take nothing from the peer."""
    if not side.alive:
        return
    configuration = side.configuration
    if side.operation is not None:
        yield Move(cancel)
    elif side.attempts < (configuration.offers if side.is_source else configuration.pulls):
        yield Move(offer if side.is_source else pull)
    if side.readies_left:
        yield Move(ready)
    if configuration.backing_out and not side.backed_out:
        yield Move(back_out)
    for number, job in side.jobs.items():
        if job.tag is not None and job.left:
            yield Move(send, (number,))
        if job.stopped or not job.left or (configuration.streamed and side.link is None):
            yield Move(Side.end_job, (number,))
    yield Move(Side.wait, (False,))
    yield Move(Side.wait, (True,))


def faults(side: Side) -> Iterator[Move]:
    if side.alive:
        yield Move(crash)
    if side.link is not None:
        yield Move(hear_nonsense)
    if not side.is_source:
        yield from (Move(Side.end_job, (n,)) for n, job in side.jobs.items() if job.left and not job.stopped)


def offer(side: Side) -> None:
    waits = side.configuration.source_waits
    operation = _begin(side, readies=len(memory.TOKENS) if waits else 0)
    side.deadline = side.now + TIMEOUT
    _write(side)
    destinations = (side.peer_address,) if side.configuration.push else ()
    extents = (memory.extent(side.blocks, final=not waits),)
    keep = side.configuration.keep
    side.submit(events.OfferCalled(operation, KEY, extents, AUX, keep, TIMEOUT, destinations))


def pull(side: Side) -> None:
    waits = side.configuration.receiver_waits
    operation = _begin(side, readies=int(waits))
    if not waits:
        side.deadline = side.now + TIMEOUT
    sources = () if side.configuration.push else (side.peer_address,)
    side.submit(events.PullCalled(operation, KEY, (memory.extent(side.blocks, final=not waits),), sources))


def ready(side: Side) -> None:
    side.readies_left -= 1
    if side.is_source:
        _write(side)
    else:
        side.deadline = side.now + TIMEOUT
    progress = Progress(end=len(memory.TOKENS) - side.readies_left)
    side.submit(events.ReadyCalled(_operation(side), (progress,), final=not side.readies_left))


def cancel(side: Side) -> None:
    side.submit(events.CancelCalled(_operation(side)))


def back_out(side: Side) -> None:
    side.backed_out = True
    side.submit(events.RefuseCalled(KEY) if side.is_source else events.DeclineCalled(side.peer_address, KEY))


def send(side: Side, number: int) -> None:
    job = side.jobs[number]
    offset = job.left[0]
    job.moved(offset)
    if job.tag is not None:
        side.output.frames.append((job.tag, offset, _declared(side.memory[job.blocks[offset]])))


def land(side: Side, frame: Frame) -> None:
    """A token reaches the receiver, whether read in place or streamed. One for no job is discarded."""
    number, offset, contents = frame
    if job := side.jobs.get(number):
        job.moved(offset)
        side.memory[job.blocks[offset]] = _declared(contents)


def crash(side: Side) -> None:
    was_linked = side.link is not None
    side.die()
    if was_linked:
        side.output.messages.append(HANG_UP)


def hear_nonsense(side: Side) -> None:
    if side.link is not None:
        side.submit(events.Received(side.link, messages.Welcome()))
    if side.link is not None:
        raise BrokenPromiseError(10, "a link outlived an illegal message")


def describe(side: Side, move: Move) -> str:
    """A move as a clause whose subject is the side."""
    push = side.configuration.push
    match move.action.__name__, move.arguments:
        case "receive", (payload,):
            return "finds its link closed" if payload == HANG_UP else f"receives {name_of(payload)}"
        case "land", ((_, _, contents),):
            return f"takes in {contents}"
        case "wait", (beats,):
            return "waits, and hears only beats" if beats else "waits, and hears nothing"
        case "end_job", (number,):
            return "sees its job cut short" if side.jobs[number].left else "sees its job finish"
        case name, _:
            return {
                "offer": "pushes" if push else "offers",
                "pull": "expects" if push else "pulls",
                "ready": "calls ready()",
                "cancel": "cancels",
                "back_out": "refuses" if side.is_source else "declines",
                "send": "sends a token",
                "crash": "crashes",
                "hear_nonsense": "receives an illegal message",
            }[name]


def name_of(payload: bytes) -> str:
    return type(messages.decode(payload)).__name__


def _begin(side: Side, readies: int) -> int:
    side.attempts += 1
    side.operation, side.readies_left = 2 * side.attempts, readies
    return side.operation


def _operation(side: Side) -> int:
    return 2 * side.attempts


def _write(side: Side) -> None:
    written = len(memory.TOKENS) - side.readies_left
    for block, token in zip(side.blocks, memory.TOKENS[:written], strict=False):
        side.memory[block] = token


def _declared(contents: str) -> str:
    if contents == memory.UNWRITTEN:
        raise BrokenPromiseError(5, "a token was read before it was declared written")
    return contents
