"""Pairs the two sides of each transfer by their messages, and checks that each heard what the other said.

An attempt is named by its receiver's incarnation and pull number, so no clock is needed to pair them. One
with several sources has two halves for each.
"""

import math
from collections import OrderedDict
from collections.abc import Callable

import attrs

from fsmkv.entities import effects, events
from fsmkv.entities.messages import Confirm, Confirmed, Ended, Fetch, Follow, Grant, Retract, Want, Withdraw
from fsmkv.trace.format import Entry, Header

MAX_UNPAIRED_ATTEMPTS = 1 << 16

# The attempt's name, the source's incarnation, and how often it has moved.
_PairName = tuple[str, int, str, int]

_FROM_THE_RECEIVER = {Want, Retract, Follow, Fetch, Confirm, Withdraw}
_ABOUT_A_PULL = _FROM_THE_RECEIVER | {Grant, Confirmed, Ended}
_LAST_WORDS = {Withdraw, Retract, Confirmed, Ended}


@attrs.define(eq=False)
class Half:
    """One side's view of an attempt: a hash of each message, and the time."""

    side: "Side"
    peer: "Side"
    name: _PairName
    key: str
    is_receiver: bool
    said: list[tuple[int, float]] = attrs.Factory(list)
    heard: list[tuple[int, float]] = attrs.Factory(list)
    is_over: bool = False


class Side:
    """One engine's part in a pairing."""

    def __init__(self, pairing: "Pairing", header: Header, complain: Callable[[str], None]) -> None:
        self.header = header
        self.complain = complain
        self.lead = 0  # how many of its attempts wait for the peer's trace to catch up
        self.is_finished = self.is_complete = False
        self.first_pulls: dict[tuple[str, bool], int] = {}  # the first seen with each peer, in each role
        self._pairing = pairing
        self._peers = {each.link: each.peer.incarnation for each in header.links if each.peer}
        self._open: dict[int, dict[tuple[bool, int], Half]] = {}

    def see(self, entry: Entry) -> None:
        event = entry.event
        if type(event) is events.Received:
            self._note(event.link, event.message, entry.time, said=False)
        elif type(event) is events.Connected or type(event) is events.Accepted:
            self._peers[event.link] = event.peer.incarnation
        for effect in entry.effects:
            if type(effect) is effects.SendMessage:
                self._note(effect.link, effect.message, entry.time, said=True)
            elif type(effect) is effects.Disconnect:
                self._peers.pop(effect.link, None)
                for half in self._open.pop(effect.link, {}).values():
                    half.is_over = True
                    self._pairing.hand_in(half)

    def finish(self, *, is_closed: bool = False) -> None:
        """There are no more entries. Unless the engine was closed, it may have said more than they show."""
        if not self.is_finished:
            for halves in self._open.values():
                for half in halves.values():
                    self._pairing.hand_in(half)
            self._open.clear()
            self.is_finished, self.is_complete = True, is_closed and self.header.first == 0
            self._pairing.stop_waiting_for(self)

    def _note(self, link: int, message: object, time: float, *, said: bool) -> None:
        kind = type(message)
        if kind not in _ABOUT_A_PULL or (peer := self._pairing.sides.get(self._peers.get(link, ""))) is None:
            return
        is_receiver, pull = said == (kind in _FROM_THE_RECEIVER), message.pull  # type: ignore[attr-defined]
        halves = self._open.setdefault(link, {})
        if isinstance(message, Want) and (is_receiver, pull) not in halves:
            receiver, source = (self, peer) if is_receiver else (peer, self)
            name = receiver.header.incarnation, pull, source.header.incarnation, message.moves
            halves[is_receiver, pull] = Half(self, peer, name, message.key, is_receiver)
            self.first_pulls.setdefault((peer.header.incarnation, is_receiver), pull)
        if half := halves.get((is_receiver, pull)):
            (half.said if said else half.heard).append((hash(message), time))
            if kind in _LAST_WORDS:
                half.is_over = True
                self._pairing.hand_in(halves.pop((is_receiver, pull)))


class Pairing:
    def __init__(self) -> None:
        self.sides: dict[str, Side] = {}
        self.paired = 0
        self._unpaired: OrderedDict[_PairName, Half] = OrderedDict()
        self._least_delays: dict[tuple[str, str], float] = {}  # from one clock to another

    def add_side(self, header: Header, complain: Callable[[str], None]) -> Side:
        side = self.sides[header.incarnation] = Side(self, header, complain)
        return side

    def hand_in(self, half: Half) -> None:
        if other := self._unpaired.pop(half.name, None):
            other.side.lead -= 1
            self.paired += 1
            self._compare(half, other)
            self._compare(other, half)
        elif half.peer.is_finished:
            self._judge_alone(half)
        elif not _was_rotated_away(half):
            self._unpaired[half.name] = half
            half.side.lead += 1
            if len(self._unpaired) > MAX_UNPAIRED_ATTEMPTS:
                self._unpaired.popitem(last=False)[1].side.lead -= 1

    def stop_waiting_for(self, side: Side) -> None:
        for half in [half for half in self._unpaired.values() if half.peer is side]:
            del self._unpaired[half.name]
            half.side.lead -= 1
            self._judge_alone(half)

    def finish(self) -> None:
        for side in self.sides.values():
            side.finish()

    def clock_offsets(self) -> dict[str, float]:
        """What to add to each engine's times so that, on one axis, no message precedes its sending.

        Wall clocks are trusted unless the messages contradict them. Then the quickest message each way is
        taken to have been equally quick.
        """
        by_wall = {name: side.header.wall_time - side.header.time for name, side in self.sides.items()}
        offsets: dict[str, float] = {}
        for root in self.sides:
            placed = [] if root in offsets else [root]
            offsets.setdefault(root, by_wall[root])
            for here in placed:  # grows as it is read
                for there in self.sides:
                    forth, back = self._least_delays.get((here, there)), self._least_delays.get((there, here))
                    if there not in offsets and forth is not None and back is not None:
                        shift = by_wall[there] - by_wall[here]
                        shift = shift if -forth <= shift <= back else (back - forth) / 2
                        offsets[there] = offsets[here] + shift
                        placed.append(there)
        return offsets

    def _compare(self, speaker: Half, hearer: Half) -> None:
        way = speaker.side.header.incarnation, hearer.side.header.incarnation
        agreed = not (speaker.is_over and len(hearer.heard) > len(speaker.said))
        for (said, said_at), (heard, heard_at) in zip(speaker.said, hearer.heard, strict=False):
            agreed &= said == heard
            self._least_delays[way] = min(self._least_delays.get(way, math.inf), heard_at - said_at)
        if not agreed:
            _complain(hearer)

    def _judge_alone(self, half: Half) -> None:
        if half.heard and half.peer.is_complete:
            _complain(half)


def _was_rotated_away(half: Half) -> bool:
    """Whether the peer's trace begins after this attempt. Pull numbers rise."""
    first = half.peer.first_pulls.get((half.side.header.incarnation, not half.is_receiver), 0)
    return half.peer.header.first > 0 and half.name[1] < first


def _complain(hearer: Half) -> None:
    peer = hearer.peer.header.address
    hearer.side.complain(f"of {hearer.key!r} it heard something that {peer!r}, by its own trace, never said")
