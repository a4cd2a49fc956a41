"""Fuzz target: two cores in the middle of their transfers, and a wire between them that cannot be trusted.

Their own messages are dropped, repeated, spoiled and mixed with forgeries. A message may cost the link
that it came on. It may not raise, reach memory that was not listed, or cost any other link.
"""

import contextlib
import itertools

import attrs
import msgspec
import numpy as np
from choices import Choices
from live_core import LEASE, LiveCore
from spoiling import spoil, spoil_bytes

from fsmkv import Error, Layout, Status
from fsmkv.entities import events, messages
from fsmkv.layout.extent import Extent, Geometry, Progress

MAX_STEPS = 32
BYSTANDER = 1000  # a third engine's link
GROUP = "abc"
MOTIONS = (messages.Vote, messages.Abort, messages.Halt, messages.Decision)
KEYS = ("whole", "layered", "kept", "pushed", "pair", "queued", "unknown")
CACHES = (
    (
        Geometry(2000, Layout(2, 2, 2, "float16", 4), 8, (0, 1, 2, 3)),
        Geometry(2002, Layout(1, 1, 3, "uint8", 1, kv=1), 12, (0, 1, 2, 3)),
    ),
    (
        Geometry(2000, Layout(2, 2, 2, "float16", 3), 9, (0, 2, 1, 3)),
        Geometry(2002, Layout(1, 1, 3, "uint8", 2, kv=1), 10, (0, 1, 2, 3)),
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
    """An end is 0 or 1. End 0 dials, and either may send."""

    def __init__(self, mover, choices):
        self.choices = choices
        maps_peers = not choices.one_in(2)
        self.ends = [LiveCore(mover, caches, maps_peers=maps_peers) for caches in CACHES]
        self.operations = [[], []]
        self._heard = [[], []]
        self._numbers = itertools.count(2, 2)
        for live in self.ends:
            live.submit(events.Accepted(BYSTANDER, events.Peer("bystander", "third:1", LEASE, "tcp")))
        self._connect()

    def reconnect_if_broken(self):
        """Most faults cost the link, and the steps that are left would be wasted without one."""
        if not all(link in live.connected for link, live in zip(self._links, self.ends, strict=True)):
            for link, live in zip(self._links, self.ends, strict=True):
                live.submit(events.LinkBroke(link, "the other end closed it"))
            self._connect()

    def begin_transfer(self, source):
        key, target = self.choices.pick(KEYS[:-1]), 1 - source
        count = 2 if key == "pair" else 1
        offered = _extents(source, count, [5, 1, 7, 4], 1, 12, final=key != "layered")
        wanted = _extents(target, count, [6, 0, 3, 2], 2, None, final=key != "queued")
        destination = (_address(target),) if key == "pushed" else ()
        calls = [
            (source, events.OfferCalled, key, offered, b"aux", key == "kept", None, destination),
            (target, events.PullCalled, key, wanted, () if destination else (_address(source),)),
        ]
        for call in self.choices.sample(calls, self.choices.pick((2, 2, 2, 1))):
            self._call(*call)

    def act_as_a_group(self, end):
        """A copy of nothing succeeds at once, and an offer stays open."""
        with contextlib.suppress(Error):  # a forgery has given it another place, or it is closing
            self.ends[end].submit(events.GroupCalled(GROUP, end, (_address(0), _address(1))))
            nothing, key = _extents(end, 1, [], 0, 0, final=True), self.choices.pick(KEYS[:2])
            if self.choices.one_in(2):
                self._call(end, events.CopyCalled, key, nothing, nothing, 0, GROUP)
            else:
                self._call(end, events.OfferCalled, key, nothing, b"", False, None, (), 0, GROUP)

    def deliver(self, end):
        if message := self._next_for(end):
            self._hear(end, messages.encode(message))

    def deliver_spoiled(self, end):
        if message := self._next_for(end):
            self._hear(end, self._spoiled(message))

    def stretch(self, end):
        """Make a grant end one token later, which for end 1 is one past its blocks."""
        if message := self._next_for(end):
            if isinstance(message, messages.Grant):
                sources = [msgspec.structs.replace(s, end=s.end and s.end + 1) for s in message.sources]
                message = msgspec.structs.replace(message, sources=sources)
            self._hear(end, messages.encode(message))

    def lose(self, end):
        self._next_for(end)

    def repeat(self, end):
        if self._heard[end]:
            self._hear_maybe_spoiled(end, self.choices.pick(self._heard[end]))

    def forge(self, end):
        self._hear_maybe_spoiled(end, self.choices.pick(self._forgeries(end)))

    def redescribe(self, end):
        cache = self.choices.pick(CACHES[1 - end])
        self._hear(end, messages.encode(messages.Forget(cache.id)))
        changed = self.choices.pick(
            ({}, {"blocks": 1}, {"blocks": 1 << 30}, {"layout": CACHES[end][0].layout})
        )
        self._hear_maybe_spoiled(end, messages.Describe(attrs.evolve(cache, **changed)))

    def babble(self, end):
        self._hear(end, self.choices.blob())

    def end_job(self, end):
        if jobs := self.ends[end].jobs:
            self.ends[end].end_job(self.choices.pick(jobs), "it broke" if self.choices.one_in(8) else None)

    def declare_more(self, end):
        core = self.ends[end].core
        records = [*filter(None, (core.offers.get("layered"), core.pulls.get("queued")))]
        if numbers := [number for number, record in core.operations.items() if record in records]:
            last = self.choices.one_in(3)
            marks = Progress(layers=self.choices.between(1, 2), end=self.choices.between(2, 12))
            with contextlib.suppress(Error):  # the caller's mistake, such as a call after the last
                call = events.ReadyCalled(self.choices.pick(numbers), (Progress() if last else marks,), last)
                self.ends[end].submit(call)

    def back_out(self, end):
        key, live = self.choices.pick(KEYS), self.ends[end]
        match self.choices.below(6):
            case 0:
                live.submit(events.RefuseCalled(key))
            case 1:
                live.submit(events.DeclineCalled(_address(1 - end), key))
            case 2:
                self._call(end, events.UnlinkCalled, key, (_address(1 - end),), False, LEASE)
            case 3 if self.choices.one_in(2):
                live.submit(events.DrainCalled())
            case _:
                live.submit(events.CancelCalled(self.choices.pick([*self.operations[end], 0])))

    def pass_time(self, end):
        live = self.ends[end]
        live.now += LEASE * self.choices.pick((0.3, 1, 5, 100))
        live.submit(events.Received(BYSTANDER, messages.Beat()))
        live.submit(events.Tick())

    def take_turns(self, _=None):
        """Each end hears what waits for it, and ends its jobs."""
        for end, live in enumerate(self.ends):
            for job in list(live.jobs):
                live.end_job(job)
            for _ in range(len(self.ends[1 - end].told)):
                self.deliver(end)

    def settle(self):
        for _ in range(MAX_STEPS):
            if not any(live.told or live.jobs for live in self.ends):
                return
            self.take_turns()
        raise AssertionError("the two cores never stop answering each other")

    def shut_down(self):
        for live, operations in zip(self.ends, self.operations, strict=True):
            assert BYSTANDER in live.core.links, "another peer's link was closed"
            live.submit(events.ShutdownCalled())
            for job in list(live.jobs):
                live.end_job(job)
            assert sorted(live.outcomes) == operations, "an operation never ended"
            core = live.core
            assert not any(
                (
                    core.jobs,
                    core.group_requests,
                    core.pulls,
                    core.links,
                    core.routes,
                    core.peers,
                    core.invitations,
                )
            )
            assert core.readers == core.links_coming_up == 0
            assert core.offers.keys() == core.remembered.keys()

    def _connect(self):
        dialer, listener = self.ends
        self._call(0, events.LinkCalled, "link", (_address(1),), LEASE)
        if not dialer.dials:  # it is closing
            return
        self._links = dialer.dials.pop(), next(self._numbers)
        dialer.submit(events.Connected(self._links[0], _peer(1)))
        listener.submit(events.Accepted(self._links[1], _peer(0)))
        if not self.choices.one_in(16):
            self.deliver(0)
        for _ in range(self.choices.between(1, 3)):
            self.begin_transfer(self.choices.below(2))
        for _ in range(self.choices.below(3)):
            self.take_turns()

    def _call(self, end, kind, *arguments):
        number = next(self._numbers)
        with contextlib.suppress(Error):  # the key is still open, or the engine is closing
            self.ends[end].submit(kind(number, *arguments))
            self.operations[end].append(number)

    def _next_for(self, end):
        told = self.ends[1 - end].told
        while told:
            link, message = told.popleft()
            if link == self._links[1 - end]:
                self._heard[end].append(message)
                return message
        return None

    def _hear(self, end, payload):
        try:
            event = events.Received(self._links[end], messages.decode(payload))
        except messages.ProtocolError as violation:
            event = events.LinkBroke(self._links[end], f"the peer sent {violation}")
        self.ends[end].submit(event)

    def _hear_maybe_spoiled(self, end, message):
        self._hear(end, self._spoiled(message) if self.choices.one_in(2) else messages.encode(message))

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

    def _forgeries(self, end):
        """One of each message, about a transfer that may well be open."""
        pull = self.choices.pick([*self.ends[0].core.operations, *self.ends[1].core.operations, 0])
        key, status = self.choices.pick(KEYS), self.choices.pick(list(Status)[::-1])
        cache = CACHES[1 - end][0]
        final = not self.choices.one_in(2)
        # At their extremes, these ranges go just past what is allowed.
        blocks, tokens = _packed([5, 1, self.choices.between(6, 9)]), self.choices.pick((6, 7, 9, 10, 12, 13))
        source = messages.GrantedExtent(cache.id, blocks, 1, None, () if final else (tokens, 3))
        portion = messages.Portion(0, (0, 1), 0, 2, 2 - self.choices.below(3), tokens, 3, (0, 1, 2, 3))
        return (
            *(messages.Beat(), messages.Welcome(), messages.Notice(), messages.Goodbye("why\n")),
            *(messages.TurnAway(status, "why\n"), messages.Describe(cache), messages.Forget(cache.id)),
            *(messages.Invite(key), messages.Revoke(key, final), messages.Decline(key, status, "why\n")),
            messages.Want(pull, key, self.choices.below(2), 2),
            messages.Want(pull, key, 0, 1, final),
            messages.Invite(key, self.choices.below(2), 2),
            messages.Grant(pull, (source,), final, b""),
            messages.Fetch(pull, 1, (portion,)),
            *(messages.Follow(pull), messages.Confirm(pull, 0), messages.Confirmed(pull)),
            *(messages.Ended(pull, status, "why\n"), messages.Withdraw(pull, status, "why\n")),
            *(
                seating(GROUP, 1, self.choices.pick((2, 2, 3)))
                for seating in (messages.JoinRequest, messages.Join)
            ),
            *(
                motion(GROUP, self.choices.pick(("copy", "offer")), key, status, "why\n")
                for motion in MOTIONS
            ),
        )


def _extents(end, count, blocks, start, stop, *, final):
    listed = zip(CACHES[end], (blocks, range(CACHES[end][1].blocks - 1, 0, -1)), strict=True)
    return tuple(Extent(cache, _packed(ids), start, stop, final) for cache, ids in listed)[:count]


def _packed(blocks):
    return np.array(blocks, "<u4").tobytes()


def _address(end):
    return f"end{end}:1"


def _peer(end):
    return events.Peer(f"end{end}", _address(end), LEASE, "tcp")


STEPS = (
    *(Pair.deliver, Pair.deliver_spoiled, Pair.take_turns, Pair.forge, Pair.declare_more) * 2,
    *(Pair.stretch, Pair.lose, Pair.repeat, Pair.redescribe, Pair.babble, Pair.end_job),
    *(Pair.begin_transfer, Pair.back_out, Pair.pass_time, Pair.act_as_a_group, Pair.act_as_a_group),
)
