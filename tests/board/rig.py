"""The board in C, with the test as its core and as every one of its peers."""

import contextlib
import select
import socket
import time

from msgspec.structs import replace

from fsmkv import native
from fsmkv.entities import effects, limits, messages
from fsmkv.runtime import connection
from fsmkv.transports.framing import CorruptionError, header_for, read_header
from support import frames
from support.contents import PATIENCE

HEADER_BYTES = len(header_for(b""))
LIMITS = {
    "max_readers": limits.MAX_READERS,
    "max_message_bytes": limits.MAX_MESSAGE_BYTES,
    "max_backlog_bytes": connection.MAX_BACKLOG_BYTES,
    "max_unheard_bytes": connection.MAX_UNHEARD_BYTES,
    "stall_seconds": 10 * PATIENCE,
}


def framed(*said):
    """Each is a message or a payload."""
    payloads = (each if isinstance(each, bytes) else messages.encode(each) for each in said)
    return b"".join(header_for(payload) + payload for payload in payloads)


def unframed(data):
    """The payloads of the whole messages, and what is left. Raises at a wrong checksum."""
    payloads, at = [], 0
    while len(data) - at >= HEADER_BYTES:
        header, start = data[at : at + HEADER_BYTES], at + HEADER_BYTES
        size, _ = read_header(header)
        if len(data) - start < size:
            break
        payloads.append(data[start : (at := start + size)])
        if header != header_for(payloads[-1]):
            raise CorruptionError
    return payloads, data[at:]


class Rig:
    def __init__(self, caches, **changed_limits):
        self.workers = native.Workers(1)
        self.board = native.Board(self.workers, caches, seed=1, patience=0.0, **LIMITS | changed_limits)
        self.peers = {}

    def close(self):
        self.board.close()
        self.workers.close()
        for peer in self.peers.values():
            peer.close()

    def connect(self, link, *, can_send=True, engine=None):
        """`engine` is its number for the board: by default one of its own, and 0 if it is not served."""
        peer = self.peers[link] = Peer(self, link, can_send)
        self.board.connect(link, peer.boards_control.fileno(), peer.stream)
        self.board.serve(link, link if engine is None else engine)
        return peer

    def disconnect(self, link):
        unsent, peer = self.board.disconnect(link), self.peers.pop(link)
        self.workers.close_stream(peer.stream)
        peer.close()
        return unsent

    def carry_out(self, effect):
        board, encode = self.board, messages.encode
        match effect:
            case effects.Serve(link, serves, peer):
                board.serve(link, peer if serves else 0)
            case effects.Publish(offer, key, turns, sources, final, aux):
                board.publish(offer, key, turns, encode(sources), final, aux)
            case effects.Extend(offer, sources, final, aux):
                board.extend(offer, encode(sources), final, aux)
            case effects.Admit(link, want):
                board.admit(link, encode(want))
            case effects.Dismiss(link, pull):
                board.dismiss(link, pull)
            case effects.CloseTurn(offer, turn, reopens):
                board.close_turn(offer, turn, reopens)
            case effects.Forfeit(offer, rank, ranks, receiver, peer):
                board.forfeit(offer, rank, ranks, receiver, peer)
            case effects.Unpublish(offer):
                board.unpublish(offer)
            case _:
                raise NotImplementedError(effect)

    def news(self):
        """As the core hears it, but for the ages."""
        news = [connection.EVENT_FOR_A_NOTICE[kind](*fields) for kind, fields in self.board.take()]
        return [replace(event, ago=0.0) if hasattr(event, "ago") else event for event in news]

    def next_news(self):
        """Only the board's own thread works meanwhile."""
        return self._await(lambda: self.workers.finished() + self.news())

    def ended_jobs(self):
        return self._await(self.workers.finished)

    def _await(self, look):
        deadline = time.monotonic() + PATIENCE
        while not (found := look()):
            assert _is_readable(self.workers, deadline - time.monotonic()), "nothing was announced"
        return found


class Peer:
    def __init__(self, rig, link, can_send):
        self.link, self._board = link, rig.board
        self.control, self.boards_control = socket.socketpair()
        self.data, self.boards_data = socket.socketpair()
        self.stream = rig.workers.open_stream(link, [self.boards_data.fileno()]) if can_send else -1
        self._unparsed = b""

    def close(self):
        for each in self.control, self.boards_control, self.data, self.boards_data:
            each.close()

    def write(self, data):
        """On return, the board has read all that it is willing to."""
        self.control.sendall(data)
        self._board.catch_up()

    def say(self, *said):
        self.write(framed(*said))

    def hang_up(self):
        self.control.shutdown(socket.SHUT_WR)
        self._board.catch_up()

    def answers(self):
        """All that the board has for this peer, however little of it the socket takes at a time."""
        received = [self._unparsed]
        with contextlib.suppress(BlockingIOError):
            while True:
                received.append(self.control.recv(1 << 16, socket.MSG_DONTWAIT))
                self._board.flush(self.link)
        payloads, self._unparsed = unframed(b"".join(received))
        return [messages.decode(payload) for payload in payloads]

    def receive(self, tag, size):
        """The bytes of one send, which must be next on the data connection."""
        received = b""
        while len(received) < size:
            header = self._read(frames.DELIMITER_BYTES)
            rest = self._read(frames.words_of(header)[2] + frames.DELIMITER_BYTES)
            payload = rest[: -frames.DELIMITER_BYTES]
            assert header + rest == frames.frame(tag, len(received), payload)
            received += payload
        return received

    def has_data(self):
        return _is_readable(self.data, 0)

    def _read(self, size):
        data = b""
        while len(data) < size:
            assert _is_readable(self.data, PATIENCE), "the bytes never came"
            data += self.data.recv(size - len(data))
        return data


def _is_readable(file, seconds):
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(max(0, seconds) * 1000))
