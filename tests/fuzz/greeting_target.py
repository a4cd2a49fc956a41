"""Fuzz target: what a connection says before it is a link. It may be refused, and nothing worse."""

import contextlib
import io
import struct
from types import SimpleNamespace

import msgspec
from choices import Choices
from spoiling import spoil, spoil_bytes

from fsmkv.entities import events, limits
from fsmkv.entities.records import Core, Settings
from fsmkv.handlers.dispatch import step
from fsmkv.runtime import handshake, negotiation
from fsmkv.runtime.handshake import DataHello, Hello, RefusedError
from fsmkv.transports.framing import header_for

GREETINGS = (Hello("00ff", "127.0.0.1:7", 30.0, ("shm", "tcp"), b"ticket"), DataHello(b"ticket"))
# With no transport of its own, every negotiation ends in a refusal before it needs a socket.
IDENTITY = negotiation.Identity(Hello("ff00", "127.0.0.1:8", 30.0, ()), [b"secret"], transports=())
DECODER = msgspec.msgpack.Decoder(Hello | DataHello)


class ScriptedLine(handshake.Line):
    def __init__(self, script):
        self._script = io.BytesIO(script)
        self.socket = SimpleNamespace(getpeername=lambda: ("::1", 7), getsockname=lambda: ("::1", 8))

    async def write(self, data):
        """Nobody listens."""

    async def read(self, size):
        assert size <= handshake.MAX_GREETING_BYTES, "a stranger chose how much is read"
        if len(data := self._script.read(size)) < size:
            raise ConnectionError
        return data


def play(data):
    choices = Choices(data)
    with contextlib.suppress(RefusedError, ConnectionError, StopIteration):
        # A scripted line never waits, so one step runs the coroutine to its end.
        choices.pick((_greet, _greet, _guess_the_secret))(choices).send(None)


async def _guess_the_secret(choices):
    preamble = handshake.MAGIC + struct.pack("<H", handshake.PROTOCOL_VERSION) + _packet(bytes(32))
    prove = choices.pick((handshake.prove_as_listener, handshake.prove_as_dialer))
    script = spoil_bytes(choices, preamble + _packet(bytes(32))) + choices.blob()
    await prove(ScriptedLine(script), *IDENTITY.secrets)
    raise AssertionError("the secret was proved without it")


async def _greet(choices):
    line = ScriptedLine(_framed_greeting(choices))
    theirs = await line.greeting(DECODER)
    if isinstance(theirs, Hello):
        assert limits.MIN_LEASE_SECONDS <= theirs.lease <= limits.MAX_SECONDS
        core = Core(Settings(lease=30.0, timeout=60.0))
        step(core, 0.0, events.Accepted(2, events.Peer(theirs.incarnation, "end:1", theirs.lease, "tcp")))
        assert core.wake_at > 0.0, "the peer's lease makes the heartbeat spin"
        await negotiation.answer(IDENTITY, 2, line, theirs, b"ticket", SimpleNamespace(take=None))


def _packet(words):
    return header_for(words) + words


def _framed_greeting(choices):
    fields = msgspec.msgpack.decode(msgspec.msgpack.encode(choices.pick(GREETINGS)))
    if choices.one_in(3):
        fields[choices.pick(("address", "incarnation"))] = choices.blob().decode(errors="replace")
    try:
        words = msgspec.msgpack.encode(spoil(choices, fields) if choices.one_in(2) else fields)
    except OverflowError:  # MessagePack has no such integer
        words = choices.blob()
    if choices.one_in(3):
        words = spoil_bytes(choices, words)
    framed = _packet(words)
    return spoil_bytes(choices, framed) if choices.one_in(8) else framed
