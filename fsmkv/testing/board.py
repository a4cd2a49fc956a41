"""The board of `native/offers.c`, as plain Python that the search can copy. `tests/board` compares them.

It answers a message only if the answer follows from what the core has published, and leaves the rest in its
inbox, among the news of what it has answered. Each method returns the messages and sends that it has begun.
It has no sockets and never hears that a send has ended, so the limits on what is unread are only in C.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs
from msgspec.structs import astuple, replace

from fsmkv.entities import effects, events, limits, messages
from fsmkv.entities.effects import Send, SendMessage
from fsmkv.entities.messages import GrantedExtent, Want
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.plan import plan_within

FIRST_JOB = (1 << 52) + 1
EVERY_PEER = -1

Answers = list[SendMessage | Send]
BoardEffect = (effects.Serve | effects.Publish | effects.Extend | effects.Admit) | (
    effects.Dismiss | effects.CloseTurn | effects.Forfeit | effects.Unpublish
)


@attrs.define(slots=False)
class Channel:
    can_send: bool  # as it can from host memory, on the transports that are in C
    peer: int = 0  # names its engine, once the board may answer its Wants


@attrs.define(slots=False)
class Turn:
    ranks: int = 0  # of the server that has it
    receiver: int = 0
    places: list[int] = attrs.Factory(list)  # the ranks that have come
    committed: int = 0
    generation: int = 0
    since: int = 0
    is_closed: bool = False
    # By link and pull, its admitted readers when it last closed. The core may still take them for contenders.
    evicted: tuple[tuple[int, int], ...] = ()

    @property
    def is_complete(self) -> bool:
        return 0 < self.ranks == self.committed

    def lacks(self, want: Want) -> bool:
        return self.ranks == want.ranks and want.rank not in self.places


@attrs.define(slots=False)
class Offer:
    number: int
    key: str
    extents: tuple[Extent, ...]
    aux: bytes
    turns: list[Turn]  # none if it is kept
    turns_begun: int = 0
    absent: int = 0  # a peer that has backed out, whose Wants go to the core; after a second, EVERY_PEER

    @property
    def is_final(self) -> bool:
        return self.extents[0].final

    def turn_for(self, want: Want) -> int | None:
        """A group's own; or the oldest that has the rank's server's size and lacks it; or a vacant one."""
        begun = [
            (turn.since, number)
            for number, turn in enumerate(self.turns)
            if turn.ranks and not turn.is_complete and turn.receiver == want.receiver
            if want.receiver or turn.lacks(want)
        ]
        vacant = (number for number, turn in enumerate(self.turns) if not (turn.ranks or turn.is_closed))
        return min(begun)[1] if begun else next(vacant, None)

    def take_place(self, turn: Turn, want: Want) -> None:
        if not turn.ranks:
            turn.ranks, turn.receiver, turn.since = want.ranks, want.receiver, self.turns_begun
            self.turns_begun += 1
        if turn.lacks(want):
            turn.places = sorted([*turn.places, want.rank])

    def note_absence(self, peer: int) -> None:
        """One that is not yet served has no number, and could be any."""
        self.absent = peer if peer and self.absent in (0, peer) else EVERY_PEER

    def vacate(self, number: int) -> None:
        turn = self.turns[number]
        self.turns[number] = Turn(generation=turn.generation, is_closed=turn.is_closed, evicted=turn.evicted)


@attrs.define(slots=False)
class Reader:
    link: int
    want: Want
    offer: int
    turn: int | None
    known: list[int]  # how much of each list of blocks it has been sent
    is_admitted: bool


@attrs.define(slots=False)
class Board:
    channels: dict[int, Channel] = attrs.Factory(dict)
    offers: dict[int, Offer] = attrs.Factory(dict)
    readers: list[Reader] = attrs.Factory(list)
    inbox: list[events.Event] = attrs.Factory(list)
    next_job: int = FIRST_JOB
    max_readers: int = attrs.Factory(lambda: limits.MAX_READERS)

    # What the core decides.

    def carry_out(self, effect: BoardEffect, caches: Mapping[int, Geometry]) -> Answers:
        offer = self.offers.get(getattr(effect, "offer", -1))
        match effect:
            case effects.Serve(link, serves, peer):
                self.channels[link].peer = peer if serves else 0
            case effects.Publish(number, key, turns, sources, final, aux):
                extents = tuple(_extent(caches[each.cache], b"", each, final) for each in sources)
                self.offers[number] = Offer(number, key, extents, aux, [Turn() for _ in range(turns)])
            case effects.Extend() if offer:
                return self._extend(offer, effect)
            case effects.Admit(link, want) if link in self.channels and (offer := self._named(want.key)):
                if not any((link, want.pull) in turn.evicted for turn in offer.turns):
                    return self._find(link, offer, want, is_admitted=True) or []
            case effects.Dismiss(link, pull) if reader := self._reader(link, pull):
                self._dismiss(reader)
            case effects.CloseTurn(_, turn, reopens) if offer:
                if not offer.turns[turn].is_closed:  # The core has heard of a later reader, and so of these.
                    offer.turns[turn].evicted = ()
                self._close_turn(offer, turn, reopens=reopens)
            case effects.Forfeit(number, rank, ranks, receiver, peer):
                want = Want(0, "", rank, ranks, receiver=receiver)
                self.inbox.append(self._forfeit(offer, want, peer) if offer else events.Forfeited(number))
            case effects.Unpublish(number):
                self._drop(number)
                self.inbox.append(events.Unpublished(number))
        return []

    def _extend(self, offer: Offer, more: effects.Extend) -> Answers:
        changes = zip(offer.extents, more.sources, strict=True)
        offer.extents = tuple(_extent(old.cache, old.blocks, new, more.final) for old, new in changes)
        offer.aux = more.aux if more.final else offer.aux
        readers = [each for each in self.readers if each.offer == offer.number and each.link in self.channels]
        return [self._grant(each, is_first=False) for each in readers if more.final or each.want.follows]

    def _dismiss(self, reader: Reader) -> None:
        self.readers.remove(reader)
        if reader.turn is not None:
            offer = self.offers[reader.offer]
            offer.turns[reader.turn].places.remove(reader.want.rank)
            if not offer.turns[reader.turn].places:
                offer.vacate(reader.turn)

    def _close_turn(self, offer: Offer, number: int, *, reopens: bool) -> None:
        for reader in [each for each in self.readers if (each.offer, each.turn) == (offer.number, number)]:
            self.readers.remove(reader)
            if reader.is_admitted:
                offer.turns[number].evicted += ((reader.link, reader.want.pull),)
        offer.turns[number].is_closed = not reopens
        if reopens:
            offer.turns[number].generation += 1
            offer.vacate(number)

    def _forfeit(self, offer: Offer, want: Want, peer: int) -> events.Forfeited:
        offer.note_absence(peer)
        if (number := offer.turn_for(want)) is None:
            return events.Forfeited(offer.number)
        offer.take_place(offer.turns[number], want)
        self._close_turn(offer, number, reopens=False)
        return events.Forfeited(offer.number, number, offer.turns[number].generation)

    def _drop(self, offer: int) -> None:
        self.offers.pop(offer, None)
        self.readers = [reader for reader in self.readers if reader.offer != offer]

    # What peers say: find, read and commit.

    def hear(self, link: int, message: messages.AnyMessage) -> Answers:
        answers = self._answer(link, message) if link in self.channels else None
        if answers is None:
            self.inbox.append(events.Received(link, message))
        return answers or []

    def _answer(self, link: int, message: messages.AnyMessage) -> Answers | None:
        reader = self._reader(link, getattr(message, "pull", -1))
        match message:
            case Want() if offer := self._named(message.key):
                # One that has moved may have a place by another link, of which only the core knows.
                is_plain = (peer := self.channels[link].peer) and not message.moves
                has_backed_out = offer.absent in (peer, EVERY_PEER)
                on_link = sum(each.link == link for each in self.readers)
                has_room = len(self.readers) < self.max_readers and on_link < self.max_readers // 2
                if is_plain and has_room and not has_backed_out:
                    return self._find(link, offer, message, is_admitted=False)
            case messages.Decline() if offer := self._named(message.key):
                offer.note_absence(self.channels[link].peer)
            case messages.Follow() if reader and not reader.want.follows:
                has_missed_some = self.offers[reader.offer].extents[0].marks
                reader.want = replace(reader.want, follows=True)
                return [self._grant(reader, is_first=False)] if has_missed_some else []
            case messages.Fetch() if reader and self.channels[link].can_send:
                return self._send(reader, message)
            case messages.Confirm() if reader and self.offers[reader.offer].is_final:
                return self._commit(reader, message)
        return None

    def _find(self, link: int, offer: Offer, want: Want, *, is_admitted: bool) -> Answers | None:
        """A rank whose turn is closed takes its place there, and no other. The core tells it why."""
        number = offer.turn_for(want)
        turn = Turn() if number is None else offer.turns[number]
        has_a_place = number is not None and (turn.is_closed or not turn.ranks or turn.lacks(want))
        if self._reader(link, want.pull) or (offer.turns and not has_a_place):
            return None
        if offer.turns:
            offer.take_place(turn, want)
        place = number or 0, turn.generation, want.rank, want.ranks
        self.inbox.append(
            events.Found(link, want.pull, offer.number, *place, want.receiver, want.moves, is_admitted)
        )
        if turn.is_closed:
            return []
        self.readers.append(Reader(link, want, offer.number, number, [0] * len(offer.extents), is_admitted))
        return [self._grant(self.readers[-1], is_first=True)]

    def _grant(self, reader: Reader, *, is_first: bool) -> SendMessage:
        offer = self.offers[reader.offer]
        sources = tuple(
            GrantedExtent(
                each.cache.id, each.blocks[known:], each.start, each.end, each.marks, each.name * is_first
            )
            for each, known in zip(offer.extents, reader.known, strict=True)
        )
        reader.known = [len(extent.blocks) for extent in offer.extents]
        aux = offer.aux if is_first or offer.is_final else b""
        return SendMessage(reader.link, messages.Grant(reader.want.pull, sources, offer.is_final, aux))

    def _send(self, reader: Reader, fetch: messages.Fetch) -> Answers | None:
        extents, plans = self.offers[reader.offer].extents, []
        for position, *fields in map(astuple, fetch.portions):
            if not (plan := plan_within(extents[position], *fields) if position < len(extents) else None):
                return None
            plans.append(plan)
        job, self.next_job = self.next_job, self.next_job + 2
        self.inbox.append(events.Sending(reader.link, fetch.pull, reader.offer, job))
        return [Send(job, reader.offer, reader.link, fetch.tag, tuple(plans))]

    def _commit(self, reader: Reader, confirm: messages.Confirm) -> Answers:
        """A reader leaves the board with its offer, so one that is still here read blocks that were held."""
        offer, want = self.offers[reader.offer], reader.want
        turn = Turn() if reader.turn is None else offer.turns[reader.turn]
        place = reader.turn or 0, turn.generation, want.rank, want.ranks
        self.inbox.append(events.Committed(reader.link, want.pull, offer.number, *place, confirm.nbytes))
        self.readers.remove(reader)
        turn.committed += 1
        if offer.turns and all(turn.is_complete for turn in offer.turns):
            self._drop(offer.number)
        return [SendMessage(reader.link, messages.Confirmed(want.pull))]

    def _named(self, key: str) -> Offer | None:
        return next((offer for offer in self.offers.values() if offer.key == key), None)

    def _reader(self, link: int, pull: int) -> Reader | None:
        return next((each for each in self.readers if each.link == link and each.want.pull == pull), None)


def _extent(cache: Geometry, known: bytes, news: GrantedExtent, final: bool) -> Extent:
    return Extent(cache, known + news.blocks, news.start, news.end, final, news.marks, news.name)
