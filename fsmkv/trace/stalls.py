"""Finds the times at which an engine, or one of its peers, did not run."""

import heapq
from typing import Literal

import attrs

from fsmkv.entities import effects, events, messages
from fsmkv.trace.format import Entry, Header

MAX_STALLS = 1000
LEAST_STALL_SECONDS = 0.25  # as in `native/board.c`

_FROM_A_PEER = (events.Received, events.Found, events.Sending, events.Committed)


@attrs.frozen
class Stall:
    """The `seconds` from `began_at`, on its process's clock, for which something did not run.

    Its `kind` is "frozen" if no thread of the process ran, and "python" if only its Python did not. It is
    "silent" if the process ran, but the `peer` at that address, with that `incarnation`, answered no ping.
    """

    kind: Literal["frozen", "python", "silent"]
    began_at: float
    seconds: float
    peer: str = ""
    incarnation: str = ""


class StallFinder:
    """For one engine's entries. It keeps the longest stalls."""

    def __init__(self, header: Header) -> None:
        self._now = header.time
        self._peers = {each.link: each.peer for each in header.links if each.peer}
        self._pinged_at: dict[int, float] = {}  # by link, until it answers
        self._stalls: list[Stall] = []

    def see(self, entry: Entry) -> None:
        self._now, event = entry.time, entry.event
        if self._pinged_at and isinstance(event, _FROM_A_PEER):
            self._end_silence(event.link)
        elif type(event) is events.Stalled:
            self._on_stalled(event)
        elif type(event) is events.Connected or type(event) is events.Accepted:
            self._peers[event.link] = event.peer
        for effect in entry.effects:
            if type(effect) is effects.SendMessage and type(effect.message) is messages.Ping:
                self._pinged_at.setdefault(effect.link, self._now)
            elif type(effect) is effects.Disconnect:
                self._end_silence(effect.link)
                self._peers.pop(effect.link, None)

    def finish(self) -> tuple[Stall, ...]:
        for link in list(self._pinged_at):
            self._end_silence(link)
        self._keep_the_longest()
        return tuple(sorted(self._stalls, key=lambda stall: stall.began_at))

    def _on_stalled(self, event: events.Stalled) -> None:
        began_at = self._now - event.seconds
        frozen_at = began_at + event.frozen_after
        thawed_at = frozen_at + event.frozen_for
        self._add(Stall("python", began_at, event.frozen_after))
        self._add(Stall("frozen", frozen_at, event.frozen_for))
        self._add(Stall("python", thawed_at, self._now - thawed_at))
        for link in list(self._pinged_at):  # The answers may have come at any time since.
            self._end_silence(link, began_at)

    def _end_silence(self, link: int, time: float | None = None) -> None:
        pinged_at, peer = self._pinged_at.pop(link, None), self._peers.get(link)
        if pinged_at is not None and peer:
            seconds = (self._now if time is None else time) - pinged_at
            self._add(Stall("silent", pinged_at, seconds, peer.address, peer.incarnation))

    def _add(self, stall: Stall) -> None:
        if stall.seconds >= LEAST_STALL_SECONDS:
            self._stalls.append(stall)
            if len(self._stalls) > 2 * MAX_STALLS:
                self._keep_the_longest()

    def _keep_the_longest(self) -> None:
        self._stalls = heapq.nlargest(MAX_STALLS, self._stalls, key=lambda stall: stall.seconds)
