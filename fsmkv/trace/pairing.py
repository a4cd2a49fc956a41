"""Pairs the two sides of each transfer by their messages, and checks that each heard what the other said.

An attempt is named by its receiver's incarnation and pull number, so no clock is needed to pair them. One
with several sources has two halves for each.

A source's trace does not show what its board said, but that follows from what was published and from the
news.
"""

import math
import zlib
from collections import OrderedDict
from collections.abc import Callable
from itertools import zip_longest

import attrs

from fsmkv.entities import effects, events
from fsmkv.entities.messages import Confirm, Confirmed, Ended, GiveBack, Grant, PullFailed, Retract, Want
from fsmkv.trace.format import FINAL_STATES, Entry, Header

MAX_UNPAIRED_ATTEMPTS = 1 << 16

# The attempt's name, the source's incarnation, and how often it has moved.
_PairName = tuple[str, int, str, int]

_FROM_THE_RECEIVER = {Want, Retract, GiveBack, Confirm, PullFailed}
_ABOUT_A_PULL = _FROM_THE_RECEIVER | {Grant, Confirmed, Ended}
_LAST_WORDS = {PullFailed, Retract, GiveBack, Confirmed, Ended}

Words = dict[int, float]  # a hash of each message, and when it first came


@attrs.define(eq=False)
class Grants:
    """Each way that an offer has stood, however its blocks were divided among messages."""

    words: Words = attrs.Factory(dict)
    _blocks: list[int] = attrs.Factory(list)  # a checksum of each cache's so far

    def add(self, news: Grant | effects.Publish | effects.Extend, time: float) -> None:
        earlier = zip_longest(news.sources, self._blocks[: len(news.sources)], fillvalue=0)
        self._blocks = [zlib.crc32(source.blocks, checksum) for source, checksum in earlier]  # type: ignore
        spans = [(each.cache, each.start, each.end, each.marks) for each in news.sources]
        self.words.setdefault(hash((*self._blocks, *spans, news.aux if news.final else None)), time)


@attrs.define(eq=False)
class Half:
    """One side's view of an attempt."""

    side: "Side"
    peer: "Side"
    name: _PairName
    key: str
    is_receiver: bool
    said: Words = attrs.Factory(dict)
    heard: Words = attrs.Factory(dict)
    grants: Grants | None = attrs.Factory(Grants)  # None if its offer began before the trace did
    offer: "_Offer | None" = None  # from which the board may answer it
    is_over: bool = False


@attrs.define(eq=False)
class _Offer:
    key: str
    grants: Grants | None
    readers: dict[tuple[int, int], None] = attrs.Factory(dict)  # by link and pull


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
        sending = [each for each in header.operations if each.kind in ("offer", "push")]
        self._offers = {each.operation: _Offer(each.key, None) for each in sending}
        self._offers_by_key = {offer.key: offer for offer in self._offers.values()}

    def see(self, entry: Entry) -> None:
        match event := entry.event:
            case events.Received() if not _is_late(entry):
                self._note(event.link, event.message, entry.time, said=False)
            case events.Found() if offer := self._offers.get(event.offer):
                if not event.is_admitted:
                    want = Want(event.pull, offer.key, event.rank, event.ranks, moves=event.moves)
                    self._note(event.link, want, entry.time - event.ago, said=False)
                self._attach(event.link, event.pull, offer)
            case events.Committed():
                self._note(event.link, Confirm(event.pull, event.nbytes), entry.time - event.ago, said=False)
                self._note(event.link, Confirmed(event.pull), entry.time - event.ago, said=True)
            case events.Connected() | events.Accepted():
                self._peers[event.link] = event.peer.incarnation
        for effect in entry.effects:
            self._see_effect(effect, entry.time)

    def _see_effect(self, effect: effects.Effect, time: float) -> None:
        match effect:
            case effects.SendMessage():
                self._note(effect.link, effect.message, time, said=True)
            case effects.Publish():
                grants = Grants()
                grants.add(effect, time)
                self._offers[effect.offer] = self._offers_by_key[effect.key] = _Offer(effect.key, grants)
            case effects.Extend() if (offer := self._offers.get(effect.offer)) and offer.grants:
                offer.grants.add(effect, time)
            case effects.Admit() if offer := self._offers_by_key.get(effect.want.key):
                self._attach(effect.link, effect.want.pull, offer)
            case effects.Report() if offer := self._offers.pop(effect.operation, None):
                self._offers_by_key.pop(offer.key, None)
                for link, pull in list(offer.readers):
                    self._end(link, (False, pull))
            case effects.Disconnect():
                for place, half in list(self._open.get(effect.link, {}).items()):
                    if not half.offer:
                        self._end(effect.link, place)

    def _attach(self, link: int, pull: int, offer: _Offer) -> None:
        """Until the offer ends, a commit may cross whatever the core does to this reader or its link."""
        if half := self._open.get(link, {}).get((False, pull)):
            half.offer, half.grants, offer.readers[link, pull] = offer, offer.grants, None

    def _end(self, link: int, place: tuple[bool, int]) -> None:
        half = self._open[link].pop(place)
        if not self._open[link]:
            del self._open[link]
        if half.offer:
            del half.offer.readers[link, place[1]]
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
        half = self._open.get(link, {}).get((is_receiver, pull))
        if isinstance(message, Want) and not half:
            receiver, source = (self, peer) if is_receiver else (peer, self)
            name = receiver.header.incarnation, pull, source.header.incarnation, message.moves
            half = Half(self, peer, name, message.key, is_receiver)
            self._open.setdefault(link, {})[is_receiver, pull] = half
            self.first_pulls.setdefault((peer.header.incarnation, is_receiver), pull)
        if half and half.grants and isinstance(message, Grant):
            half.grants.add(message, time)
        elif half:
            gist = (message.key, message.rank, message.ranks) if isinstance(message, Want) else message
            (half.said if said else half.heard).setdefault(hash((kind, gist)), time)
            if kind in _LAST_WORDS and not (kind is Ended and half.offer):
                self._end(link, (is_receiver, pull))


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
        pairs = [(speaker.said, hearer.heard)]
        if hearer.is_receiver and speaker.grants and hearer.grants:
            pairs.append((speaker.grants.words, hearer.grants.words))
        agreed = True
        for said, heard in pairs:
            for words, heard_at in heard.items():
                if words in said:
                    delay = heard_at - said[words]
                    self._least_delays[way] = min(self._least_delays.get(way, math.inf), delay)
                else:
                    agreed = not speaker.is_over
        if not agreed:
            _complain(hearer)

    def _judge_alone(self, half: Half) -> None:
        has_heard = half.heard or (half.is_receiver and half.grants and half.grants.words)
        if has_heard and half.peer.is_complete:
            _complain(half)


def _is_late(entry: Entry) -> bool:
    """Whether its message came on a link that was closed, and so went unheard."""
    return any(source in FINAL_STATES for _, _, source, trigger, _ in entry.steps if trigger == "message")


def _was_rotated_away(half: Half) -> bool:
    """Whether the peer's trace begins after this attempt. Pull numbers rise."""
    first = half.peer.first_pulls.get((half.side.header.incarnation, not half.is_receiver), 0)
    return half.peer.header.first > 0 and half.name[1] < first


def _complain(hearer: Half) -> None:
    peer = hearer.peer.header.address
    hearer.side.complain(f"of {hearer.key!r} it heard something that {peer!r}, by its own trace, never said")
