"""An engine's connections: it dials, answers the door, and holds each link's channel and path."""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal

import attrs

from fsmkv.entities.events import Accepted, Connected, DialFailed, LookedUp
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.messages import AnyMessage
from fsmkv.entities.outcome import Status
from fsmkv.runtime.control import dialing, meeting
from fsmkv.runtime.control.channel import Channel, Submit
from fsmkv.runtime.control.door import Door
from fsmkv.runtime.control.handshake import RefusedError
from fsmkv.runtime.control.meeting import Identity, Met
from fsmkv.runtime.switchboard import Switchboard
from fsmkv.transports.base import Path
from fsmkv.transports.host import explain


@attrs.frozen
class Connection:
    channel: Channel
    path: Path


class Network:
    """Made on the progress thread. Its public methods, but for `close`, are for any thread."""

    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        board: Switchboard,
        submit: Submit,
    ) -> None:
        self._connections: dict[int, Connection] = {}
        self._identity = identity
        self._board = board
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._look_ups: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._door = Door(
            listener, identity, new_number, lambda link, met: self._keep(met, Accepted(link, met.peer))
        )

    def dial(self, link: int, address: str) -> None:
        self._loop.call_soon_threadsafe(self._start_dial, link, address)

    def look_up(self, operation: int, addresses: Sequence[str]) -> None:
        self._loop.call_soon_threadsafe(self._start_look_up, operation, addresses)

    def send(self, link: int, messages: Sequence[AnyMessage]) -> None:
        self._connections[link].channel.send(messages)

    def path(self, link: int) -> Path:
        return self._connections[link].path

    def disconnect(self, link: int) -> None:
        if connection := self._connections.pop(link, None):
            connection.path.close()
            self._loop.call_soon_threadsafe(self._start, connection.channel.close())
        else:
            self._loop.call_soon_threadsafe(self._cancel_dial, link)

    def catch_up(self, link: int) -> None:
        if connection := self._connections.get(link):
            connection.channel.catch_up()

    async def close(self) -> None:
        await self._door.close()
        for link in [*self._dials, *self._connections]:
            self.disconnect(link)
        await asyncio.sleep(0)  # lets the last disconnections begin
        for look_up in self._look_ups:
            look_up.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _start_dial(self, link: int, address: str) -> None:
        self._dials[link] = self._start(self._dial(link, address))

    def _start_look_up(self, operation: int, addresses: Sequence[str]) -> None:
        async def look_up() -> None:
            self._submit(LookedUp(operation, await dialing.spell_out(addresses)))

        self._look_ups.add(task := self._start(look_up()))
        task.add_done_callback(self._look_ups.discard)

    def _cancel_dial(self, link: int) -> None:
        if dial := self._dials.pop(link, None):
            dial.cancel()

    async def _dial(self, link: int, address: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                met = await meeting.dial(self._identity, link, address)
        except RefusedError as refusal:
            failure = DialFailed(link, refusal.status, str(refusal))
        except (OSError, UnicodeError) as problem:
            failure = DialFailed(link, Status.PEER_LOST, _describe(problem), _symptom(problem))
        except Exception as problem:  # such as having no thread to look a name up on
            failure = DialFailed(link, Status.FAILED, repr(problem))
        else:
            self._dials.pop(link, None)
            self._keep(met, Connected(link, met.peer))
            return
        self._dials.pop(link, None)
        self._submit(failure)

    def _keep(self, met: Met, event: Connected | Accepted) -> None:
        with self._board.lock:  # the core must hear of the link before any of its messages
            channel = Channel(event.link, met.control, self._board, self._submit)
            self._connections[event.link] = Connection(channel, met.path)
            self._submit(event)


def _symptom(problem: Exception) -> Literal["refused", "unreachable", "silent"]:
    if isinstance(problem, TimeoutError):
        return "silent"
    return "refused" if isinstance(problem, ConnectionError) else "unreachable"


def _describe(problem: Exception) -> str:
    number = getattr(problem, "errno", None)
    if number and number > 0:
        return explain(number)
    return str(problem) or f"the peer did not finish the handshake within {HANDSHAKE_SECONDS:.0f} s"
