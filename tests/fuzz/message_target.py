"""Fuzz target: two cores in the middle of their transfers, and a wire between them that cannot be trusted.

Their own messages are dropped, repeated, spoiled and mixed with forgeries. A message may cost the link
that it came on. It may not raise, reach memory that was not listed, or cost any other link.
"""

import contextlib

import msgspec
import numpy as np
from choices import Choices
from fuzzed_process import LEASE, FuzzedProcess
from spoiling import spoil, spoil_bytes

from fsmkv import Error, Layout, Status
from fsmkv.entities import events, messages
from fsmkv.layout.dealing import Spacing
from fsmkv.layout.extent import Extent, Geometry, Progress
from fsmkv.testing import invariants
from fsmkv.testing.world import message_in

MAX_STEPS = 32
GROUP = "abc"
GROUP_MESSAGES = (messages.Vote, messages.Abort, messages.Halt, messages.Decision)
KEYS = ("whole", "layered", "kept", "pushed", "pair", "queued", "shared", "hybrid", "dealt", "unknown")
# Each cache that a key's calls list: its name and its place in CACHES.
LISTED = {"pair": (("", 0), ("", 1)), "hybrid": (("full", 0), ("state", 2)), "dealt": (("", 3),)}
CACHES = (
    (
        Geometry(2000, Layout(2, 2, 2, "float16", 4), 8, (0, 1, 2, 3)),
        Geometry(2002, Layout(1, 1, 3, "uint8", 1, kv=1), 12, (0, 1, 2, 3)),
        Geometry(2004, Layout.state(2, 2, (3, 2), "uint8"), 8, (0, 1, 2, 3)),
        Geometry(2006, Layout(1, 1, 2, "uint8", 4), 8, (0, 1, 2, 3)),
    ),
    (
        Geometry(2000, Layout(2, 2, 2, "float16", 3), 9, (0, 2, 1, 3)),
        Geometry(2002, Layout(1, 1, 3, "uint8", 2, kv=1), 10, (0, 1, 2, 3)),
        Geometry(2004, Layout.state(2, 2, (3, 2), "uint8"), 7, (1, 0, 2, 3)),
        Geometry(2006, Layout(1, 1, 2, "uint8", 2, cp=2, cp_rank=1), 8, (0, 1, 2, 3)),
    ),
)


def play(mover, data):
    choices = Choices(data)
    pair = Pair(mover, choices)
    for _ in range(MAX_STEPS):
        if choices:
            choices.pick(STEPS)(pair, choices.below(2))
            pair.reconnect_if_broken()
    pair.settle()
    pair.shut_down()
    return pair


class Pair:
    """A side is 0 or 1. Side 0 dials, and either may send."""

    def __init__(self, mover, choices):
        self.choices = choices
        self.processes = [FuzzedProcess(f"side{side}", mover, CACHES[side]) for side in (0, 1)]
        self.operations = [[], []]
        self._transport = "tcp" if choices.one_in(2) else "shm"
        self._unready = [[], []]
        self._heard = [[], []]
        self._bystanders = [process.accept_a_puppet("third") for process in self.processes]
        self._connect()

    def reconnect_if_broken(self):
        """Most faults cost the link, and the steps that are left would be wasted without one."""
        if not all(end.is_open for end in self._ends):
            for end in self._ends:
                end.hear(end.closed())
            self._connect()

    def begin_transfer(self, source):
        key, target = self.choices.pick(KEYS[:-1]), 1 - source
        is_written = key != "layered" and not (key in ("hybrid", "dealt") and self.choices.one_in(2))
        offered = _extents(source, key, [5, 1, 7, 4], 1, 12, final=is_written)
        wanted = _extents(target, key, [6, 0, 3, 2], 2, None, final=key != "queued")
        destination = (_address(target),) if key == "pushed" else ()
        sources, receivers = () if destination else (_address(source),), 2 if key == "shared" else 1
        offer = key, offered, b"aux", key == "kept", None, destination, 0, "", receivers
        pull = key, wanted, sources, None, 0, "", not (sources and self.choices.one_in(8))
        calls = [(source, events.OfferCalled, *offer), (target, events.PullCalled, *pull)]
        for call in self.choices.sample(calls, self.choices.pick((2, 2, 2, 1))):
            self._call(*call)

    def act_as_a_group(self, side):
        """A copy of nothing succeeds at once, and an offer stays open."""
        with contextlib.suppress(Error):  # a forgery has given it another place, or it is closing
            self.processes[side].submit(events.GroupCalled(GROUP, side, (_address(0), _address(1))))
            nothing, key = _extents(side, "whole", [], 0, 0, final=True), self.choices.pick(KEYS[:2])
            if self.choices.one_in(2):
                self._call(side, events.CopyCalled, key, nothing, nothing, 0, GROUP)
            else:
                self._call(side, events.OfferCalled, key, nothing, b"", False, None, (), 0, GROUP)

    def deliver(self, side):
        if message := self._next_for(side):
            self._hear(side, messages.encode(message))

    def deliver_spoiled(self, side):
        if message := self._next_for(side):
            self._hear(side, self._spoiled(message))

    def stretch(self, side):
        """Make a grant end one token later, which for side 1 is one past its blocks."""
        if message := self._next_for(side):
            if isinstance(message, messages.Grant):
                sources = [msgspec.structs.replace(s, end=s.end and s.end + 1) for s in message.sources]
                message = msgspec.structs.replace(message, sources=sources)
            self._hear(side, messages.encode(message))

    def lose(self, side):
        self._next_for(side)

    def repeat(self, side):
        if self._heard[side]:
            self._hear_maybe_spoiled(side, self.choices.pick(self._heard[side]))

    def forge(self, side):
        self._hear_maybe_spoiled(side, self.choices.pick(self.forgeries(side)))

    def redescribe(self, side):
        cache = self.choices.pick(CACHES[1 - side])
        self._hear(side, messages.encode(messages.Forget(cache.id)))
        changed = self.choices.pick(
            ({}, {"blocks": 1}, {"blocks": 1 << 30}, {"layout": CACHES[side][0].layout})
        )
        self._hear_maybe_spoiled(side, messages.Describe(msgspec.structs.replace(cache, **changed)))

    def babble(self, side):
        self._hear(side, self.choices.blob())

    def end_job(self, side):
        process = self.processes[side]
        if process.jobs:
            job = self.choices.pick(list(process.jobs.values()))
            process.end_job(job, "it broke" if self.choices.one_in(8) else None)

    def declare_more(self, side):
        process = self.processes[side]
        if numbers := [number for number in self._unready[side] if number not in process.outcomes]:
            last = self.choices.one_in(3)
            marks = Progress(layers=self.choices.between(1, 2), end=self.choices.between(2, 12))
            with contextlib.suppress(Error):  # the caller's mistake, such as a call after the last
                number = self.choices.pick(numbers)
                progress = (Progress() if last else marks,) * len(invariants.extents(process.core, number))
                process.submit(events.ReadyCalled(number, progress, last))

    def back_out(self, side):
        key, process = self.choices.pick(KEYS), self.processes[side]
        match self.choices.below(6):
            case 0:
                process.submit(events.RefuseCalled(key))
            case 1:
                process.submit(events.DeclineCalled(_address(1 - side), key))
            case 2:
                self._call(side, events.UnlinkCalled, key, (_address(1 - side),), False, LEASE)
            case 3 if self.choices.one_in(2):
                process.submit(events.DrainCalled())
            case 4:
                process.submit(events.WithdrawCalled(self.choices.pick([*self.operations[side], 0])))
            case _:
                process.submit(events.CancelCalled(self.choices.pick([*self.operations[side], 0])))

    def pass_time(self, side):
        process = self.processes[side]
        process.now += LEASE * self.choices.pick((0.3, 1, 5, 100))
        self._bystanders[side].hear(self._bystanders[side].received(messages.Beat()))
        process.tick()

    def stall(self, side):
        """The board answers what waits for it, and only then does the core hear of any of that."""
        with self.processes[side].stalled():
            for _ in range(self.choices.between(1, 4)):
                self.choices.pick((Pair.deliver, Pair.deliver, Pair.forge, Pair.repeat))(self, side)
                self.deliver(1 - side)

    def take_turns(self, _=None):
        """Each side ends its jobs, and hears what waits for it."""
        for side, process in enumerate(self.processes):
            _end_jobs(process)
            while process.answers:
                process.submit(process.answers.popleft())
            for _ in range(len(self._ends[side].arriving)):
                self.deliver(side)

    def settle(self):
        for _ in range(MAX_STEPS):
            if not any(end.arriving or end.process.jobs for end in self._ends):
                return
            self.take_turns()
        raise AssertionError("the two cores never stop answering each other")

    def shut_down(self):
        assert all(end.is_open for end in self._bystanders), "another peer's link was closed"
        for process, operations in zip(self.processes, self.operations, strict=True):
            process.submit(events.ShutdownCalled())
            _end_jobs(process)
            assert sorted(process.outcomes) == operations, "an operation never ended"
            assert invariants.held_for_work(process.core) + invariants.held_for_peers(process.core) == []

    def _connect(self):
        dialer, listener = self.processes
        self._call(0, events.LinkCalled, "link", (_address(1),), LEASE)
        if not dialer.dials:  # it is closing
            return
        near = dialer.connect(next(reversed(dialer.dials.values())), listener, self._transport)
        self._ends = near, near.other
        for end in self._ends:
            end.deliver()
        if not self.choices.one_in(16):
            self.deliver(0)
        for _ in range(self.choices.between(1, 3)):
            self.begin_transfer(self.choices.below(2))
        for _ in range(self.choices.below(3)):
            self.take_turns()

    def _call(self, side, kind, *arguments):
        call = kind(self.processes[side].new_number(), *arguments)
        with contextlib.suppress(Error):  # the key is still open, or the engine is closing
            self.processes[side].submit(call)
            self.operations[side].append(call.operation)
            if not all(extent.final for extent in getattr(call, "extents", ())):
                self._unready[side].append(call.operation)

    def _next_for(self, side):
        """Takes the next message off the wire. A hang-up is delivered as it is."""
        end = self._ends[side]
        if not end.arriving:
            return None
        event = end.arriving.popleft()
        if message := message_in(event):
            self._heard[side].append(message)
        else:
            end.hear(event)
        return message

    def _hear(self, side, payload):
        self._ends[side].hear(self._ends[side].parsed(payload))

    def _hear_maybe_spoiled(self, side, message):
        self._hear(side, self._spoiled(message) if self.choices.one_in(2) else messages.encode(message))

    def _spoiled(self, message):
        payload = messages.encode(message)
        if self.choices.one_in(8):
            return spoil_bytes(self.choices, payload)
        tag, *fields = msgspec.msgpack.decode(payload)
        for _ in range(self.choices.pick((1, 1, 2, 3))):
            changed = spoil(self.choices, fields)
            fields = changed if isinstance(changed, list) else [changed]
        try:
            return messages.encode([tag, *fields])
        except OverflowError:  # MessagePack has no such integer
            return payload

    def forgeries(self, side):
        """One of each message, about a transfer that may well be open."""
        pull = self.choices.pick(
            [*(n for each in self.processes for n in invariants.open_operations(each.core)), 0]
        )
        key, status = self.choices.pick(KEYS), self.choices.pick(list(Status)[::-1])
        cache, receiver = CACHES[1 - side][0], self.choices.pick((0, 0, 1, 2))
        final = not self.choices.one_in(2)
        # At their extremes, these ranges go just past what is allowed.
        blocks, tokens = _packed([5, 1, self.choices.between(6, 9)]), self.choices.pick((6, 7, 9, 10, 12, 13))
        marks = () if final else (tokens, 3)
        source = messages.GrantedExtent(cache.id, blocks, 1, None, marks)
        state = messages.GrantedExtent(CACHES[1 - side][2].id, blocks[-4:], 1, tokens, marks, "state")
        portion = messages.Portion(0, (0, 1), 0, 2, 2 - self.choices.below(3), tokens, 3, (0, 1, 2, 3))
        spaced = msgspec.structs.replace(portion, spacing=Spacing(2, 2, 5, 0, 1, 2))
        return (
            *(messages.Beat(), messages.Welcome(), messages.Notice(), messages.Goodbye("why\n")),
            *(messages.TurnAway(status, "why\n"), messages.Describe(cache), messages.Forget(cache.id)),
            *(messages.Invite(key), messages.Revoke(key, final), messages.Decline(key, receiver)),
            *(kind(key, status, "why\n") for kind in (messages.Reject, messages.GroupFailed)),
            messages.Abandon(key, self.choices.below(2), status, "why\n", 0.0, 2, receiver),
            *(messages.Retract(pull), messages.GiveBack(pull), messages.Queued(pull), messages.Ping()),
            messages.Want(pull, key, self.choices.below(2), 2, receiver=receiver),
            messages.Want(pull, key, 0, 1, final, self.choices.below(2), waits=not self.choices.one_in(4)),
            messages.Invite(key, self.choices.below(2), 2),
            messages.Grant(pull, (source,), final, b""),
            messages.Grant(pull, (state, msgspec.structs.replace(source, name="full")), final, b""),
            *(messages.Fetch(pull, 1, (each,)) for each in (portion, spaced)),
            *(messages.Follow(pull), messages.Confirm(pull, 0), messages.Confirmed(pull)),
            *(messages.Ended(pull, status, "why\n"), messages.PullFailed(pull, status, "why\n")),
            *(kind(GROUP, 1, self.choices.pick((2, 2, 3))) for kind in (messages.JoinRequest, messages.Join)),
            *(
                kind(GROUP, self.choices.pick(("copy", "offer")), key, status, "why\n")
                for kind in GROUP_MESSAGES
            ),
        )


def _extents(side, key, blocks, start, stop, *, final):
    ids = blocks, range(CACHES[side][1].blocks - 1, 0, -1), blocks[:1], blocks
    return tuple(
        Extent(CACHES[side][place], _packed(ids[place]), start, stop, final, name=name)
        for name, place in LISTED.get(key, [("", 0)])
    )


def _packed(blocks):
    return np.array(blocks, "<u4").tobytes()


def _address(side):
    return f"side{side}:1"


def _end_jobs(process):
    for job in list(process.jobs.values()):
        process.end_job(job)


STEPS = (
    *(Pair.deliver, Pair.deliver_spoiled, Pair.take_turns, Pair.forge, Pair.declare_more) * 2,
    *(Pair.stretch, Pair.lose, Pair.repeat, Pair.redescribe, Pair.babble, Pair.end_job, Pair.stall),
    *(Pair.begin_transfer, Pair.back_out, Pair.pass_time, Pair.act_as_a_group, Pair.act_as_a_group),
)
