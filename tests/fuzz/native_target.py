"""Fuzz target: any series of calls into the C extension, with any bytes on its sockets."""

import contextlib
import itertools
import socket
import weakref

import attrs
import native_calls
from choices import Choices
from heap_pools import Cargo, Side
from native_jobs import REFUSALS, Job, Jobs
from spoiling import spoil, spoil_bytes

from fsmkv import native
from support.frames import DELIMITER_BYTES, delimiter, frame

MAX_STEPS = 24


@attrs.define
class Wire:
    """Socket pairs. The workers serve the near ends, and the far ones too if there are two handles."""

    near: tuple
    far: tuple
    is_checked: bool
    handles: list = attrs.Factory(list)
    jobs: list = attrs.Factory(list)
    is_sound: bool = True


def play(data):
    choices = Choices(data)
    session = Session(choices)
    try:
        for _ in range(MAX_STEPS):
            if choices:
                choices.pick(STEPS)(session)
        if not choices.one_in(4):
            session.finish_every_job()
    finally:
        session.close()
    session.jobs.require_no_late_writes()
    session.jobs = session.wires = None
    assert not any(allocation() is not None for allocation in session.allocations), "a pool was leaked"


class Session:
    def __init__(self, choices):
        self.choices = choices
        self.workers = native.Workers(choices.between(1, 3))
        self.jobs = Jobs(self.workers)
        self.wires = []
        self.allocations = []
        # With the larger step, every job falls in one bucket of the extension's table.
        self._numbers = itertools.count(1, choices.pick((2, 1 << 13)))

    def copy(self):
        sources, targets, spoiled = self._sides()
        plans, job = _plans(sources), Job(sources, targets)
        is_told_truly = True
        if self.choices.one_in(3):
            is_told_truly = not self.choices.one_in(4)
            pools = [native_calls.as_remote(self.choices, s.pool, spoiled=not is_told_truly) for s in sources]
            plans = [(pool or plan[0], *plan[1:]) for pool, plan in zip(pools, plans, strict=True)]
            spoiled |= not (is_told_truly and all(pools))
        if not is_told_truly:
            job.sources, job.may_fail = [], True  # only the kernel follows a remote pool's addresses
        number = next(self._numbers)
        started = self.jobs.start(
            number, job, lambda: self.workers.copy(number, plans, _plans(targets)), spoiled=spoiled
        )
        if started and is_told_truly:
            job.expected = _contents(sources)

    def transfer(self):
        """From one end of a stream to the other."""
        wire = self._wire(looped=True)
        sources, targets, spoiled = self._sides()
        sender, receiver = self.choices.sample(wire.handles, 2)
        tag, receive = self._receive(wire, receiver, targets, spoiled)
        number, send = self._send(wire, sender, tag, sources, spoiled)
        if spoiled or not wire.is_sound:
            self._distrust(wire)
        elif self.choices.one_in(4):
            self.jobs.stop(number)  # an open frame is then void, so the receiver never has its padding
            receive.expected = _contents(sources)
        else:
            receive.expected = _contents(sources)
            receive.ends_alone = send.ends_alone = True

    def feed(self):
        """Frames written here, in any order and on any lane, to a job that waits for them."""
        wire = self._wire(looped=False)
        sources, targets, spoiled = self._sides()
        tag, job = self._receive(wire, wire.handles[0], targets, spoiled)
        payload = b"stray" if spoiled else _contents(sources)
        cuts = sorted({0, len(payload), *(self.choices.below(len(payload)) for _ in range(2))})
        for start, end in self.choices.sample(itertools.pairwise(cuts), len(cuts) - 1):
            header = [tag, start, end - start]
            if self.choices.one_in(6):
                field = self.choices.below(3)
                header[field] = self.choices.near(header[field]) % (1 << 64)
                spoiled = True
            rest = frame(*header[:2], payload[start:end], checked=wire.is_checked)[DELIMITER_BYTES:]
            self._write(wire, delimiter(*header) + rest, spoiled=spoiled)
        if job and wire.is_sound:
            job.expected, job.ends_alone = payload, True

    def babble(self):
        header = delimiter(self._some_job(), self.choices.below(8), self.choices.below(64))
        words = spoil_bytes(self.choices, header) + self.choices.blob()
        self._write(self._wire(looped=False), words, spoiled=True)

    def send_unread(self):
        """To a peer that reads little or nothing, so that a stop finds a frame half sent."""
        wire = self._wire(looped=False)
        sources, _, spoiled = self._sides()
        self._send(wire, wire.handles[0], self.choices.below(256), sources, spoiled)

    def drain(self):
        for lane in self._wire(looped=False).far:
            with contextlib.suppress(OSError):
                lane.recv(self.choices.pick((1 << 20, 1, 25)))

    def hang_up(self):
        wire = self._wire(looped=self.choices.one_in(2))
        self._distrust(wire)
        self.choices.pick(wire.far).shutdown(self.choices.pick((socket.SHUT_RDWR, socket.SHUT_RD)))

    def close_stream(self):
        wire = self._wire(looped=self.choices.one_in(2))
        self._distrust(wire)
        for handle in wire.handles:
            self.workers.close_stream(handle)
        self.wires.remove(wire)
        _close_sockets(wire)
        for job in wire.jobs:
            job.ends_alone = True

    def stop(self):
        number = self._some_job()
        self.jobs.stop(number)
        for wire in self.wires:
            if any(job is self.jobs.running.get(number) for job in wire.jobs):
                self._distrust(wire)

    def misuse(self):
        """Calls that must be refused, and leave the rest as it was."""
        lanes = [lane.fileno() for lane in self._wire(looped=False).near]
        sources, targets, _ = self._sides()
        remote = native_calls.as_remote(self.choices, sources[0].pool, spoiled=False)
        read_only = [(remote, *sources[0].fields)]
        call, *arguments = self.choices.pick(
            (
                (self.workers.open_stream, 0, lanes),
                (self.workers.open_stream, 0, self.choices.pick(([], lanes * 9, [-1], [None], [2**31 - 1]))),
                (self.workers.send, 0, self.choices.pick((-1, 2**31 - 1)), 0, _plans(sources)),
                (self.workers.send, 0, lanes[0], 0, read_only),
                (self.workers.receive, 0, lanes[0], self.choices.pick((read_only, [], [[]], None))),
                (self.workers.copy, 0, _plans(sources), _plans(targets) * 256),
                (native_calls.start_twice, _plans(targets)),
                (native_calls.start_after_closing, _plans(sources), _plans(targets)),
                (native.Workers, self.choices.pick((0, -1, 17, 1 << 32))),
            )
        )
        with contextlib.suppress(*REFUSALS, OSError):
            call(*arguments)
            raise AssertionError(f"{call.__name__} took what it should refuse")

    def finish_every_job(self):
        self.jobs.settle()
        for number in list(self.jobs.running):
            self.jobs.stop(number)
        self.jobs.settle()

    def close(self):
        self.workers.close()
        for wire in self.wires:
            _close_sockets(wire)

    def _sides(self):
        cargoes = [Cargo.choose(self.choices) for _ in range(self.choices.pick((1, 1, 1, 2, 3)))]
        sources = [Side(self.choices, cargo, noisy=True) for cargo in cargoes]
        targets = [Side(self.choices, cargo, noisy=False) for cargo in cargoes[:: self.choices.pick((1, -1))]]
        self.allocations += [weakref.ref(side.pool.allocations[0]) for side in sources + targets]
        if spoiled := self.choices.one_in(4):
            side = self.choices.pick(sources + targets)
            if self.choices.one_in(2):
                side.overstep(self.choices)
            else:
                fields = spoil(self.choices, side.fields)
                side.fields = fields if isinstance(fields, tuple) else (fields,)
        return sources, targets, spoiled

    def _some_job(self):
        return self.choices.pick([*reversed(self.jobs.running), 0])

    def _wire(self, *, looped):
        wires = [wire for wire in self.wires if (len(wire.handles) == 2) == looped]
        if wires and not self.choices.one_in(4):
            return self.choices.pick(wires)
        pairs = [socket.socketpair() for _ in range(self.choices.between(1, 3))]
        wire = Wire(*zip(*pairs, strict=True), is_checked=not self.choices.one_in(4))
        self.wires.append(wire)
        for lane in wire.near + wire.far:
            lane.setblocking(False)
        if self.choices.one_in(2):
            wire.near[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # for partial writes
        for lanes in (wire.near, wire.far) if looped else (wire.near,):
            number = next(self._numbers) + 1
            self.jobs.stream_numbers.add(number)
            sockets = [lane.fileno() for lane in lanes]
            wire.handles.append(self.workers.open_stream(number, sockets, -1, False, wire.is_checked))
        return wire

    def _receive(self, wire, handle, targets, spoiled):
        def call(number):
            self.workers.receive(number, handle, _plans(targets))

        return self._start_on(wire, Job([], targets), call, spoiled)

    def _send(self, wire, handle, tag, sources, spoiled):
        def call(number):
            self.workers.send(number, handle, tag, _plans(sources))

        return self._start_on(wire, Job(sources, []), call, spoiled)

    def _start_on(self, wire, job, call, spoiled):
        number = next(self._numbers)
        job.ends_alone, job.may_fail = False, not wire.is_sound
        if not self.jobs.start(number, job, lambda: call(number), spoiled=spoiled):
            return number, None
        wire.jobs.append(job)
        return number, job

    def _write(self, wire, words, *, spoiled):
        if spoiled:
            self._distrust(wire)
        with contextlib.suppress(OSError):
            if self.choices.pick(wire.far).send(words) == len(words):
                return
        self._distrust(wire)

    def _distrust(self, wire):
        """From here on its jobs may fail, stall or get any bytes, but must still keep to their plans."""
        wire.is_sound = False
        for job in wire.jobs:
            job.expected, job.ends_alone, job.may_fail = None, False, True


def _plans(sides):
    return [side.plan() for side in sides]


def _contents(sides):
    return b"".join(side.read() for side in sides)


def _close_sockets(wire):
    for lane in wire.near + wire.far:
        lane.close()


STEPS = (
    *(Session.copy, Session.transfer, Session.feed) * 2,
    *(Session.babble, Session.send_unread, Session.drain, Session.hang_up, Session.close_stream),
    *(Session.stop, Session.misuse),
    lambda session: session.jobs.settle(),
    lambda session: session.jobs.collect(),
    lambda session: native_calls.stop_mid_frame(session.choices),
    lambda session: native_calls.copy_at_once(session.choices),
    lambda session: native_calls.list_a_window(session.choices),
    lambda session: native_calls.copy_a_window(session.choices),
    lambda session: native_calls.make_pool(session.choices),
    lambda session: native_calls.make_mapping(session.choices),
)
