"""A peer that speaks the wire protocol step by step, so that a test can make it say anything."""

import contextlib
import hmac
import os
import socket
import struct

import msgspec

from fsmkv.entities import messages
from fsmkv.native import crc32c
from fsmkv.runtime.handshake import MAGIC, PROTOCOL_VERSION, DataHello, Hello
from fsmkv.transports.tcp import LANES
from support.contents import PATIENCE

_NONCE_BYTES = 32


def preamble(version=PROTOCOL_VERSION):
    return MAGIC + struct.pack("<H", version) + framed(os.urandom(_NONCE_BYTES))


def framed(message):
    payload = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
    return header(len(payload), crc32c(payload)) + payload


def header(size, checksum=0):
    fields = struct.pack("<II", size, checksum)
    return fields + struct.pack("<I", crc32c(fields))


class Wire:
    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        self.socket = connection

    @classmethod
    def to(cls, address):
        host, port = address.rsplit(":", 1)
        return cls(socket.create_connection((host, int(port)), PATIENCE))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def write(self, data):
        with contextlib.suppress(ConnectionError):  # the engine need not hear bad input to its end
            self.socket.sendall(data)

    def read(self, size):
        data = b""
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            assert more, "the engine closed the connection"
            data += more
        return data

    def read_frame(self):
        said = self.read(len(header(0)))
        payload = self.read(*struct.unpack_from("<I", said))
        assert said + payload == framed(payload)
        return payload

    def last_words(self):
        """All that comes until the engine closes the connection."""
        data = b""
        with contextlib.suppress(ConnectionError):
            while more := self.socket.recv(1 << 16):
                data += more
        return data

    def prove(self, secret=b""):
        """Whether the engine admits it."""
        ours = preamble()
        self.write(ours)
        nonces = ours[-_NONCE_BYTES:] + self.read(len(ours))[-_NONCE_BYTES:]
        self.write(framed(hmac.digest(secret, MAGIC + b"dialer" + nonces, "sha256")))
        proof = self.read_frame()
        assert proof[:32] in (b"", hmac.digest(secret, MAGIC + b"listener" + nonces, "sha256"))
        return bool(proof)

    def show_user(self):
        """Whether an engine with no secret admits it."""
        challenge = self.read_frame()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
            side.connect(b"\0fsmkv-user-" + challenge[:16].hex().encode())
            side.send(challenge[16:])
            self.write(framed(b""))
            return self.read_frame() == b"y"


class ScriptedPeer(contextlib.ExitStack):
    """It dials the engine, which then knows it by `address`. It shares no memory, so bytes go as frames."""

    def __init__(self, node, address, secret=b""):
        super().__init__()
        self.address = address
        self.lanes = []
        self._node, self._secret = node, secret
        self.control = self.proved_connection()

    def proved_connection(self):
        wire = self.enter_context(Wire.to(self._node.address))
        assert wire.prove(self._secret)
        return wire

    def greet(self):
        self.control.write(framed(Hello(os.urandom(8).hex(), self.address, 600.0, (self._node.route[:3],))))
        assert self._secret or self.control.show_user()
        self.ticket = msgspec.msgpack.decode(self.control.read_frame(), type=Hello).ticket
        return self

    def join(self):
        if self._node.route == "tcp":
            self.lanes = [self.proved_connection() for _ in range(LANES)]
            self.control.write(framed(bytes([LANES])))
            for place, lane in reversed(list(enumerate(self.lanes))):
                lane.write(framed(DataHello(self.ticket, place)))
        else:
            self.hand_over_unix_sockets(self.control.read_frame())
        self.hear(messages.Welcome)
        return self

    def say(self, *said):
        self.control.write(b"".join(map(framed, said)))

    def hear(self, kind):
        """The next message of this kind."""
        while not isinstance(message := messages.decode(self.control.read_frame()), kind):
            assert not isinstance(message, messages.Goodbye), message
        return message

    def hand_over_unix_sockets(self, invitation):
        side = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        side.connect(b"\0fsmkv-" + invitation[:16].hex().encode())
        pairs = [socket.socketpair() for _ in range(LANES)]
        socket.send_fds(side, [invitation[16:32]], [theirs.fileno() for _, theirs in pairs])
        for ours, theirs in pairs:
            theirs.close()
            self.lanes.append(self.enter_context(Wire(ours)))
        self.control.write(framed(b"y"))
        assert self.control.read_frame() == b"y"
