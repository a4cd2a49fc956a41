"""A link over NIXL: it reads a job straight from the peer's cache if it can, and has it staged if not."""

import asyncio
import contextlib
import errno
import socket
import threading
from collections.abc import Callable, Mapping, Sequence

import msgspec

from fsmkv import native
from fsmkv.entities.limits import MAX_OPEN_CACHES
from fsmkv.gpu.memory import ROW
from fsmkv.layout.extent import Geometry
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.base import Connection
from fsmkv.transports.framing import HEADER_BYTES, CorruptionError, framed, read_header, verify
from fsmkv.transports.nixl.pieces import FEW_PIECES, HOST_MEMORY, Area, Place, Stretch
from fsmkv.transports.nixl.reader import Peer, Read, Reader, Region
from fsmkv.transports.shm import AT_ONCE_BYTES
from fsmkv.transports.staging import StagedConnection, Trigger

# Smaller pieces are quicker packed. Within a host each is a system call, and to a card only a descriptor.
MIN_PIECE_BYTES_WITHIN_A_HOST = 16 << 10
MIN_PIECE_BYTES_OVER_RDMA = 2 << 10
MAX_NOTE_BYTES = 1 << 20
MAX_UNSENT_NOTE_BYTES = 16 << 20

_READ_BYTES = 64 << 10


class Exposure(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Where one of the sender's caches lies, and the keys to it."""

    cache: int
    rows: bytes
    area: Area
    on_gpu: bool
    may_be_unmapped: bool
    keys: bytes


class Polling(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Whether the sender's reads now need the receiver to poll its library."""

    is_needed: bool


Note = Exposure | Polling


class NixlConnection(Connection):
    """`trusts_the_fabric` reads directly even where nothing is known of the lanes."""

    def __init__(
        self,
        staged: StagedConnection,
        reader: Reader,
        pool: Region,
        exposures: Mapping[int, Exposure],
        note_socket: socket.socket,
        *,
        is_local: bool,
        trusts_the_fabric: bool,
    ) -> None:
        self.sources: dict[int, Place] = {}
        self.on_fault = staged.on_fault
        self._staged, self._reader, self._exposures = staged, reader, exposures
        self._copy_engine, self._requests = staged.transport.copy_engine, staged.transport.requests
        self._trusts_the_fabric = trusts_the_fabric
        self._loop = asyncio.get_running_loop()
        self._notes = _NoteSocket(note_socket, self._on_note, self._on_bad_note)
        self._described: dict[int, Geometry] = {}  # whose exposures have yet to come, if they ever do
        self._exposed: dict[int, Exposure] = {}  # whose descriptions have
        self._pairing = threading.RLock()  # of those two
        self._asks_for_polling = self._is_asked_for_polling = False
        self._peer = Peer(self, pool)
        try:
            reader.connect(self._peer)
        except Exception:
            self._notes.close()
            raise
        lanes = self._peer.lanes
        self._is_by_processor = lanes.reads_within_a_host if lanes.names else is_local
        self.route = lanes.route()
        self._direct_route, self._staged_route = lanes.route("direct"), lanes.route("staged")

    def expose(self, cache: int) -> None:
        is_of_use = self._notes.has_room and not self._peer.lanes.only_emulate_reads
        if is_of_use and (exposure := self._exposures.get(cache)):
            self._notes.send(exposure)

    def attach(self, cache: Geometry) -> None:
        with self._pairing:
            self._described[cache.id] = cache
            self._pair(cache.id)

    def detach(self, cache: int) -> None:
        self._notes.catch_up()
        with self._pairing:
            self._described.pop(cache, None)
        if source := self.sources.pop(cache, None):
            self._loop.call_soon_threadsafe(self._reader.forget, self._peer, source)

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        stretches = self._stretches(sources, targets)
        if not (stretches and self._is_worth_reading(stretches)):
            self.route = self._staged_route
            return self._staged.read(job, sources, targets)
        self.route = self._direct_route
        read = Read(self._copy_engine.jobs, job, self._peer, stretches)
        self._loop.call_soon_threadsafe(self._reader.start, self._peer, read)
        return False

    def read_at_once(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """Only within a host, where no network can hold the caller up."""
        if len(sources) > 1 or not self._peer.lanes.reads_within_a_host or self._peer.lanes.reads_over_rdma:
            return False
        for stretch in self._stretches(sources, targets):
            if stretch.nbytes <= AT_ONCE_BYTES and not (stretch.source.on_gpu or stretch.target.on_gpu):
                window = stretch.window(0, FEW_PIECES)
                if window.nbytes == stretch.nbytes and self._reader.read_at_once(self._peer, window):
                    self.route = self._direct_route
                    return True
        return False

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        self._staged.send(job, tag, sources)

    def close(self) -> None:
        self._staged.close()
        self._loop.call_soon_threadsafe(self._close)

    def ask_for_polling(self, is_needed: bool) -> None:
        if is_needed != self._asks_for_polling:
            self._asks_for_polling = is_needed
            self._notes.send(Polling(is_needed))

    def _close(self) -> None:
        self._notes.close()
        self._is_asked_for_polling = False
        self._reader.disconnect(self._peer)
        self.sources.clear()

    # The choice.

    def _stretches(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> list[Stretch]:
        """None at all, unless every plan can be read without the source."""
        stretches: dict[tuple[int, int], Stretch] = {}
        for read, written in zip(sources, targets, strict=True):
            if (pair := (read.cache, written.cache)) not in stretches:
                if read.cache not in self.sources:
                    self._notes.catch_up()  # its exposure left before its description, but by another way
                source, target = self.sources.get(read.cache), self._reader.targets.get(written.cache)
                if not (source and target and self._is_safe(source, target)):
                    return []
                stretches[pair] = Stretch(source, target)
            stretches[pair].add(read, written, self._copy_engine.memory.nbytes(written))
        return list(stretches.values())

    def _is_safe(self, source: Place, target: Place) -> bool:
        """Within a host, UCX reports success for a READ that the kernel has cut short at a missing page."""
        may_be_cut_short = self._is_by_processor and (source.may_be_unmapped or target.may_be_unmapped)
        return not may_be_cut_short and self._is_one_sided(source.area, target.area)

    def _is_one_sided(self, source: Area, target: Area) -> bool:
        """Otherwise UCX emulates the READ with messages, which the source must answer, and nothing checks."""
        lanes = self._peer.lanes
        if lanes.reads_over_rdma or (self._trusts_the_fabric and not lanes.names):
            return True
        within = lanes.reads_within_a_host if source.kind == HOST_MEMORY else lanes.reads_between_gpus
        return within and source.kind == target.kind

    def _is_worth_reading(self, stretches: Sequence[Stretch]) -> bool:
        least = MIN_PIECE_BYTES_WITHIN_A_HOST if self._is_by_processor else MIN_PIECE_BYTES_OVER_RDMA
        return sum(stretch.estimate_pieces() - stretch.nbytes / least for stretch in stretches) <= FEW_PIECES

    # The peer's notes, on any thread.

    def _on_note(self, note: Note) -> None:
        if isinstance(note, Polling):
            self._loop.call_soon_threadsafe(self._poll_for_the_peer, note.is_needed)
            return
        with self._pairing:
            self._exposed[note.cache] = note
            self._pair(note.cache)
            if len(self._exposed) > MAX_OPEN_CACHES:
                del self._exposed[next(iter(self._exposed))]

    def _pair(self, number: int) -> None:
        if number in self._described and number in self._exposed:
            cache, exposure = self._described.pop(number), self._exposed.pop(number)
            if len(exposure.rows) == len(cache.layout.own_layers) * ROW.size:
                shape, itemsize = view_shape(cache.layout, cache.blocks), view_dtype(cache.layout).itemsize
                with contextlib.suppress(ValueError, OverflowError):
                    layers = native.layers_at(shape, itemsize, exposure.rows)
                    self.sources[number] = Place(
                        number,
                        exposure.area,
                        layers,
                        exposure.on_gpu,
                        exposure.may_be_unmapped,
                        exposure.keys,
                    )

    def _poll_for_the_peer(self, is_needed: bool) -> None:
        self._is_asked_for_polling = is_needed and self._notes.is_open
        self._requests.add(self._has_polled_enough, lambda _: None)

    def _has_polled_enough(self) -> bool:
        return not self._is_asked_for_polling

    def _on_bad_note(self, error: int) -> None:
        self._loop.call_soon_threadsafe(self._staged.fire, Trigger.FAULT, error)


_NOTE = msgspec.msgpack.Decoder(Note)


class _NoteSocket:
    """Any thread may call it. The header socket tells of the peer's end, so this one only falls silent."""

    def __init__(
        self, opened: socket.socket, on_note: Callable[[Note], object], on_fault: Callable[[int], object]
    ) -> None:
        self.is_open = True
        self._socket = opened
        self._on_note, self._on_fault = on_note, on_fault
        self._loop = asyncio.get_running_loop()
        self._unsent, self._unparsed = bytearray(), bytearray()
        self._lock = threading.RLock()
        self._loop.add_reader(opened, self._on_readable)

    @property
    def has_room(self) -> bool:
        return len(self._unsent) < MAX_UNSENT_NOTE_BYTES

    def send(self, note: Note) -> None:
        body = msgspec.msgpack.encode(note)
        if len(body) <= MAX_NOTE_BYTES:
            with self._lock:
                self._unsent += framed(body)
                self._write()
                if self._unsent:
                    self._loop.call_soon_threadsafe(self._on_writable)

    def catch_up(self) -> None:
        """Hear what has come."""
        with self._lock:
            try:
                if self.is_open:
                    self._unparsed += (data := self._socket.recv(_READ_BYTES))
                    self.is_open = bool(data)
            except OSError as problem:
                self.is_open = isinstance(problem, BlockingIOError)
            if error := self._parse():
                self.is_open = False
                self._unparsed.clear()
                self._on_fault(error)

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def _parse(self) -> int:
        try:
            while len(self._unparsed) >= HEADER_BYTES:
                length, checksum = read_header(self._unparsed)
                if length > MAX_NOTE_BYTES:
                    return errno.EMSGSIZE
                if len(body := self._unparsed[HEADER_BYTES : HEADER_BYTES + length]) < length:
                    break
                verify(body, checksum)
                del self._unparsed[: HEADER_BYTES + length]
                self._on_note(_NOTE.decode(body))
        except CorruptionError:
            return errno.EBADMSG
        except (msgspec.DecodeError, UnicodeError):
            return errno.EPROTO
        return 0

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except OSError as problem:
            if not isinstance(problem, BlockingIOError):
                self._unsent.clear()

    def _on_readable(self) -> None:
        self.catch_up()
        if not self.is_open:
            self._loop.remove_reader(self._socket)

    def _on_writable(self) -> None:
        with self._lock:
            self._write()
            if self._unsent:
                self._loop.add_writer(self._socket, self._on_writable)
            elif self._socket.fileno() >= 0:
                self._loop.remove_writer(self._socket)
