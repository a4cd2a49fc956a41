"""What one engine's entries can show of its groups' verdicts.

Rank 0 must tell every other rank what it announces, in the same step, and they must announce just what they
are told. A link keeps its order, so all then announce the same outcomes in the same order.
"""

from collections import Counter
from collections.abc import Callable

from fsmkv.entities import effects, events, messages
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.trace.format import Entry, Header


class GroupCheck:
    def __init__(self, header: Header, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self._is_whole = header.first == 0  # else calls and votes may have come before the trace began
        self._sizes: dict[str, int] = {}  # of the groups that it leads
        self._parts: dict[int, Outcome | None] = {}  # how each open call's own transfer ended
        self._ayes: Counter[tuple[str, str, str]] = Counter()

    def see(self, entry: Entry) -> None:
        event = entry.event
        heard = getattr(event, "message", None)
        if type(event) is events.GroupCalled and event.rank == 0:
            self._sizes[event.group] = len(event.addresses)
        elif type(heard) is messages.Enrol:
            self._sizes.setdefault(heard.group, heard.ranks)
        elif type(heard) is messages.Vote and heard.status is Status.OK:
            self._ayes[_request(heard.group, heard.kind, heard.key)] += 1
        elif isinstance(event, events.TransferCall) and event.group:
            self._parts[event.operation] = None
        for effect in entry.effects:
            if type(effect) is effects.Report and effect.operation in self._parts:
                self._parts[effect.operation] = effect.outcome
            elif type(effect) is effects.Adopt:
                self._parts.pop(effect.operation, None)
            elif type(effect) is effects.Announce:
                self._judge_own_part(effect)
                self._judge_verdict(entry, effect, heard)
            elif type(effect) is effects.Stopped and self._parts:
                self._complain("the engine stopped with no outcome for a call on its group")

    def _judge_own_part(self, announce: effects.Announce) -> None:
        key, ok = announce.outcome.key, announce.outcome.ok
        if announce.operation not in self._parts:
            if self._is_whole and (announce.operation or ok):
                self._complain(f"{key!r} was announced when it was not open")
        elif (part := self._parts.pop(announce.operation)) is None:
            self._complain(f"{key!r} was announced before this rank had drained")
        elif ok and not part.ok:
            self._complain(f"{key!r} succeeded though this rank's part had failed")

    def _judge_verdict(self, entry: Entry, announce: effects.Announce, heard: object) -> None:
        outcome = announce.outcome
        request = _request(announce.group, outcome.kind, outcome.key)
        ayes = self._ayes.pop(request, 0)
        if announce.group in self._sizes:
            others = self._sizes[announce.group] - 1
            said = (effect.message for effect in entry.effects if type(effect) is effects.Tell)
            told = [_status(message, request) for message in said].count(outcome.status)
            if self._is_whole and outcome.ok and ayes < others:
                self._complain(f"{outcome.key!r} succeeded with {ayes} of the other {others} ranks' votes")
            elif told != others and outcome.status not in _ALONE:
                self._complain(f"the verdict on {outcome.key!r} was told to {told} of {others} other ranks")
        elif self._is_whole and outcome.status not in (_status(heard, request), *_ALONE):
            self._complain(f"{outcome.key!r} ended {outcome.status} without rank 0's word")


_ALONE = (Status.PEER_LOST, Status.CANCELLED)  # how a rank fails when it has lost another, or is closed


def _request(group: str, kind: str, key: str) -> tuple[str, str, str]:
    return group, {"push": "offer", "expect": "pull"}.get(kind, kind), key


def _status(message: object, request: tuple[str, str, str]) -> Status | None:
    if type(message) is messages.Decision and _request(message.group, message.kind, message.key) == request:
        return message.status
    return None
