"""What became of one operation: its states, the time in each, and how it ended or waits."""

from collections.abc import Callable, Iterator

import attrs

from fsmkv.entities import effects, events, messages
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.handlers.reasons import seconds
from fsmkv.handlers.routes import without_incarnation
from fsmkv.trace.format import Entry, Header

MAX_STATES_IN_A_STORY = 1024
MAX_ATTEMPTS_IN_A_STORY = 64
MAX_PARTS_IN_A_STORY = 64
MAX_REMARKS_IN_A_STORY = 64

BEFORE_THE_TRACE = "EARLIER EVENTS"  # in place of a trigger

AttemptName = tuple[str, int]  # the receiver's incarnation, and its number for the pull


@attrs.define
class Stay:
    """The `seconds` that an operation spent in a `state`, to which `trigger` led it at `began_at`.

    Both names are those of the machine's table, as `Operation.state` gives them. If the trace begins after
    the step, `trigger` is "EARLIER EVENTS".
    """

    state: str
    trigger: str
    began_at: float
    seconds: float = 0.0


@attrs.define(eq=False)
class Part:
    """The `states` of a pull's source or an offer's reader at that `peer`. `machine` says which it is."""

    machine: str
    peer: str
    states: list[Stay] = attrs.Factory(list)


@attrs.define
class Wait:
    """The `seconds` for which an operation awaited the `ready()` of the `peer` with that `incarnation`.

    That may be its own engine, which has no `peer`. If it `has_events`, they were awaited too.
    """

    incarnation: str
    peer: str = ""
    seconds: float = 0.0
    has_events: bool = False


@attrs.define(eq=False)
class Story:
    """One operation on `key` in one `process`: its `peer`, its `states`, and its `outcome` if it has one.

    `began_at` and `ended_at` are on the clock of that `incarnation` of the engine. If it is still open, the
    latter is the end of the trace, and `waits_for` says what it lacks. `attempts` names each pull
    that it took part in, by incarnation and number, so the two sides of a transfer have one in common.
    `parts` follows each of its sources or readers, and `remarks` has a sentence for each thing that its
    states do not show, such as a receiver that gave its turn back. `waits` says whose `ready()` held it up.

    Besides the kinds of operation, `kind` can be "decline" or "refuse", which are over at once, or
    "unoffered" for a key that peers asked for or declined and this engine never offered; or "unexpected" for
    a push that it never expected.
    """

    process: str
    incarnation: str
    kind: str
    key: str
    began_at: float
    peer: str = ""
    states: list[Stay] = attrs.Factory(list)
    attempts: list[AttemptName] = attrs.Factory(list)
    ended_at: float = 0.0
    outcome: Outcome | None = None
    waits_for: str | None = None
    parts: list[Part] = attrs.Factory(list)
    remarks: list[str] = attrs.Factory(list)
    waits: list[Wait] = attrs.Factory(list)

    @property
    def seconds(self) -> float:
        """From its call to its outcome, or to the end of the trace."""
        return self.ended_at - self.began_at

    @property
    def status(self) -> str:
        """The outcome's status; OPEN; or NONE for the kinds that have no outcome."""
        return self.outcome.status.name if self.outcome else "OPEN" if self.waits_for else "NONE"


@attrs.define(eq=False)
class Draft(Story):
    """A story while it is being told."""

    lacks_ready: bool = False
    has_asked: bool = False
    is_for_a_group: bool = False
    invitation: int = 0
    receivers: int = 1
    has_events: bool = False
    stalled: float = 0.0  # the seconds of its present state in which its engine could hear from no peer
    sources: dict[int, events.Peer | None] = attrs.Factory(dict)  # by link; None once it has written all

    def blame(self, peer: events.Peer | None, time: float) -> None:
        """Its present state has awaited the `ready()` of that peer until now, or else its own caller's."""
        whose = (peer.incarnation, peer.address) if peer else (self.incarnation, "")
        if (seconds := time - self.states[-1].began_at - (self.stalled if peer else 0.0)) > 0:
            wait = next((each for each in self.waits if (each.incarnation, each.peer) == whose), None)
            if wait is None and len(self.waits) < MAX_PARTS_IN_A_STORY:
                self.waits.append(wait := Wait(*whose))
            if wait:
                wait.seconds += seconds
                wait.has_events = self.has_events and not peer

    def remark(self, sentence: str) -> None:
        if len(self.remarks) < MAX_REMARKS_IN_A_STORY:
            self.remarks.append(sentence)

    def enter(self, state: str, trigger: str, time: float) -> None:
        self.ended_at, self.stalled = time, 0.0
        _enter(self.states, state, trigger, time)

    def stop_clock(self, time: float) -> None:
        self.ended_at = time
        _stop_clock(self.states, time)


def _enter(states: list[Stay], state: str, trigger: str, time: float) -> None:
    _stop_clock(states, time)
    if len(states) == MAX_STATES_IN_A_STORY:  # a kept offer can change state for ever
        states[-2].seconds += states.pop().seconds
    states.append(Stay(state.upper(), trigger.upper(), time))


def _stop_clock(states: list[Stay], time: float) -> None:
    if states:
        states[-1].seconds = time - states[-1].began_at


_ENDINGS = ("ended", "forgotten", "remembered")
_ADDRESSES_NAMED = 3
_AWAITED = {
    "EXPECTING": "a push of this key",
    "WAITING": "its caller's GPU event",
    "COPYING": "its copy to finish",
    "CONFIRMING": "the source to confirm the copy",
    "DRAINING": "its copy to stop",
    "AWAITED": "this engine's caller to offer the key, which a reader has asked for",
    "DECLINED": None,  # only a memory
    "INVITED": "this engine's caller to expect the key, which a peer is pushing",
    "UNWANTED": "its source to give up the push, which this engine's group has failed",
    "WRITING": "its caller's last ready()",
    "OFFERED": "a reader to pull it",
    "SERVING": "its reader to confirm",
    "CLOSING": "its board to let go of it",
    "STOPPING": "its sends to stop",
    "VOTED": "the other ranks of its group",
}


class Storyteller:
    """Makes the story of each operation on one engine, from its entries.

    It hands each on as it ends, and so holds only those that are open. In a trace of format 1, a key and its
    offers are one entity of the machine "offer", and invitations, sources and readers take no steps.
    """

    def __init__(self, header: Header, process: str, on_story: Callable[[Story], None]) -> None:
        self._process, self._incarnation = process, header.incarnation
        self._on_story = on_story
        self._now = header.time
        self._peers = {each.link: each.peer for each in header.links if each.peer}
        self._stories: dict[int, Draft] = {}  # by entity
        self._entities: dict[int, int] = {}  # by operation
        self._voted: dict[int, Draft] = {}  # by operation, until its group has decided
        self._sending: dict[str, Draft] = {}  # by key, from the first word of it to its offer's outcome
        self._invitations: dict[int, dict[str, Draft]] = {}  # by link and key
        self._parts: dict[int, Part] = {}  # by entity
        self._readers: dict[int, Draft] = {}  # the story of what each has asked for, by entity
        for each in header.operations:
            story = self._stories[each.entity] = self._new(each.kind, each.key, each.peer)
            story.began_at, story.has_asked = each.began_at, each.state != "expecting"
            story.lacks_ready, story.is_for_a_group = each.lacks_ready, each.is_for_a_group
            story.enter(each.state, BEFORE_THE_TRACE, each.began_at)
            self._entities[each.operation] = each.entity
            if each.kind in ("pull", "expect"):
                story.attempts.append((self._incarnation, each.operation))
            elif each.kind in ("offer", "push"):
                self._sending[each.key] = story

    def see(self, entry: Entry) -> None:
        self._now = entry.time
        event = entry.event
        if type(event) is not events.Received:
            self._on_event(entry)
            if isinstance(event, events.TransferCall):
                story = self._stories[self._entities[event.operation]]
                story.is_for_a_group, story.has_events = bool(event.group), bool(event.fence)
        elif type(event.message) is messages.Want or type(event.message) is messages.Decline:
            self._on_reader(entry, event.link, event.message)
        elif type(event.message) is messages.Invite:
            self._begin_invitation(entry, event.link, event.message.key)
        elif type(event.message) is messages.Revoke:
            self._end_invitation(event.link, event.message.key)
        elif type(event.message) is messages.GiveBack or type(event.message) is messages.PullFailed:
            self._on_leaving(entry, event.link, event.message)
        self._follow_steps(entry)
        if type(event) is events.Received and type(event.message) is messages.Grant:
            self._note_grant(event.link, event.message)
        self._follow_effects(entry)

    def finish(self) -> None:
        for part in self._parts.values():
            _stop_clock(part.states, self._now)
        for entity, story in list(self._stories.items()):
            story.waits_for = _awaited(story)
            self._note_wait(story, None)
            self._end(entity)
        for story in self._voted.values():
            story.waits_for = _awaited(story)
            self._tell(story)
        for link, stories in self._invitations.items():
            for story in list(stories.values()):
                story.waits_for = _awaited(story)
                self._end_invitation(link, story.key)

    def _follow_steps(self, entry: Entry) -> None:
        for place, (machine, entity, source, trigger, destination) in enumerate(entry.steps):
            if source == destination:
                continue
            if machine in ("pull source", "reader"):
                if source == "new" and entity not in self._parts:
                    self._begin_part(entry, machine, entity, stepped_before=entry.steps[place - 1][1])
                self._follow_part(entity, trigger, destination)
            elif destination == "unwanted":
                for stories in self._invitations.values():
                    for story in [story for story in stories.values() if story.invitation == entity]:
                        story.enter(destination, trigger, entry.time)
            elif draft := self._stories.get(entity):
                self._note_wait(draft, entry.event)
                if destination not in _ENDINGS:
                    draft.enter(destination, trigger, entry.time)
                elif draft.kind == "unoffered":
                    self._end(entity)

    def _note_grant(self, link: int, grant: messages.Grant) -> None:
        if story := self._stories.get(grant.pull):
            story.sources[link] = None if grant.final else self._peers.get(link)

    def _note_wait(self, story: Draft, event: events.Event | None) -> None:
        """Its state ends with this event. If that is not what it awaited, it awaited all that is missing."""
        state = story.states[-1] if story.states else Stay("", "", 0.0)
        if state.state == "WRITING":
            story.blame(None, self._now)
        elif state.state != "MATCHED":
            return
        elif isinstance(event, events.ReadyCalled | events.FencePassed):
            story.blame(None, self._now)
        elif type(event) is events.Received and type(event.message) is messages.Grant:
            # A source's first grant ends a wait for its offer.
            if event.link in story.sources or story.states[0].trigger == BEFORE_THE_TRACE:
                story.blame(self._peers.get(event.link), self._now)
        else:
            for peer in filter(None, story.sources.values()):
                story.blame(peer, self._now)
            if story.lacks_ready or (story.has_events and not any(story.sources.values())):
                story.blame(None, self._now)

    def _begin_part(self, entry: Entry, machine: str, entity: int, stepped_before: int) -> None:
        """A reader begins with its `Want` or its `Found`, and a source just after its pull has asked."""
        event = entry.event
        if machine == "reader":
            is_found = type(event) is events.Found
            story = self._stories.get(event.offer) if is_found else self._sending.get(event.message.key)
            peers = [self._address(event.link)]
            if story:
                self._readers[entity] = story
        else:
            story = self._stories.get(stepped_before)
            peers = list(map(without_incarnation, getattr(event, "sources", []))) or self._asked(entry)
        if story and len(story.parts) < MAX_PARTS_IN_A_STORY:
            place = sum(step[0] == machine and step[1] < entity and step[2] == "new" for step in entry.steps)
            story.parts.append(part := Part(machine, peers[place] if place < len(peers) else ""))
            self._parts[entity] = part

    def _asked(self, entry: Entry) -> list[str]:
        sent = (effect for effect in entry.effects if type(effect) is effects.SendMessage)
        return [self._address(each.link) for each in sent if type(each.message) is messages.Want]

    def _follow_part(self, entity: int, trigger: str, destination: str) -> None:
        if destination == "ended":
            self._readers.pop(entity, None)
        if destination == "ended" and (part := self._parts.pop(entity, None)):
            _stop_clock(part.states, self._now)
        elif part := self._parts.get(entity):
            _enter(part.states, destination, trigger, self._now)

    def _follow_effects(self, entry: Entry) -> None:
        for effect in entry.effects:
            if type(effect) is effects.Report and effect.operation in self._entities:
                self._on_report(effect)
            elif type(effect) is effects.Announce:
                self._on_announce(effect)
            elif type(effect) is effects.Adopt:
                self._voted.pop(effect.operation, None)  # its story was told when it was announced
            elif type(effect) is effects.SendMessage and type(effect.message) is messages.Want:
                self._invitations.get(effect.link, {}).pop(effect.message.key, None)
                if story := self._stories.get(effect.message.pull):
                    story.has_asked = True
                    story.peer = story.peer or self._address(effect.link)
            elif type(effect) is effects.Disconnect:
                self._peers.pop(effect.link, None)
                for key in list(self._invitations.get(effect.link, ())):
                    self._end_invitation(effect.link, key)
                self._invitations.pop(effect.link, None)

    def _on_report(self, report: effects.Report) -> None:
        entity = self._entities.pop(report.operation)
        if entity in self._stories and self._stories[entity].is_for_a_group:
            story = self._voted[report.operation] = self._take(entity)
            story.enter("voted", report.outcome.status.name.lower(), self._now)
        else:
            self._end(entity, report.outcome)

    def _on_announce(self, announce: effects.Announce) -> None:
        outcome = announce.outcome
        story = self._voted.pop(announce.operation, None)
        self._tell(story or self._new(outcome.kind, outcome.key), outcome)

    def _begin_invitation(self, entry: Entry, link: int, key: str) -> None:
        story = self._new("unexpected", key, self._address(link))
        story.invitation = _entity_entering(entry, "invited")
        story.enter("invited", "invite", self._now)
        self._invitations.setdefault(link, {})[key] = story

    def _end_invitation(self, link: int, key: str) -> None:
        if story := self._invitations.get(link, {}).pop(key, None):
            self._tell(story)

    def _on_event(self, entry: Entry) -> None:
        match entry.event:
            case events.JobEnded() | events.Tick():
                pass
            case events.Found() as found:
                self._note_reader(self._stories.get(found.offer), found.link, found.pull)
            case events.Committed() as commit:
                self._on_committed(commit)
            case events.Stalled() as stall:
                for story in self._stories.values():
                    story.stalled += min(stall.seconds, self._now - story.ended_at)
            case events.WithdrawCalled(operation):
                self._on_withdraw_called(operation)
            case events.PullCalled() as call:
                story = self._open(call.operation, call.operation, call.kind, call.key, _some(call.sources))
                story.lacks_ready = not call.extents[0].final
                story.attempts.append((self._incarnation, call.operation))
                story.remarks += _terms(call)
            case events.OfferCalled() as call:
                self._on_offer_called(entry, call)
            case events.CopyCalled() as call:
                self._open(call.operation, call.operation, "copy", call.key, None)
            case events.LinkCalled() | events.UnlinkCalled() as call:
                kind = "link" if isinstance(call, events.LinkCalled) else "unlink"
                story = self._open(call.operation, call.operation, kind, call.key, _some(call.addresses))
                story.enter("pending", kind, self._now)
            case events.ReadyCalled() as call if readied := self._stories.get(call.operation):
                readied.lacks_ready &= not call.final
                readied.has_events |= bool(call.fence)
            case events.DeclineCalled(source, key):
                self._tell(self._new("decline", key, without_incarnation(source)))
            case events.RefuseCalled(key):
                self._tell(self._new("refuse", key))
            case events.Connected(link, peer) | events.Accepted(link, peer):
                self._peers[link] = peer

    def _on_offer_called(self, entry: Entry, call: events.OfferCalled) -> None:
        """An offer takes over the story of the readers, or the decline, that came before it."""
        entity = _entity_entering(entry, "writing")  # or none, if its group has already failed the request
        for machine, earlier, *_ in entry.steps:
            if machine == "key" and earlier in self._stories:
                self._stories[entity] = self._stories.pop(earlier)
        peer = _some(call.destinations)
        story = self._open(call.operation, entity or call.operation, call.kind, call.key, peer)
        story.receivers = call.receivers
        story.remarks += _terms(call)
        if entity:
            self._sending[call.key] = story

    def _on_reader(self, entry: Entry, link: int, message: messages.Want | messages.Decline) -> None:
        entity = _entity_entering(entry, "awaited", "declined")
        if entity and entity not in self._stories:
            self._stories[entity] = self._sending[message.key] = self._new("unoffered", message.key)
        story, peer = self._sending.get(message.key), self._name(link)
        if _says(entry, Status.NOT_FOUND):  # which leaves no record, and no mark on any other story
            story = self._new("unoffered", message.key)
            story.remark(f"It told {peer}, which would not wait, that the key was not on offer.")
            self._note_reader(story, link, getattr(message, "pull", None))
            self._tell(story)
            return
        self._note_reader(story, link, getattr(message, "pull", None))
        if story and type(message) is messages.Decline:
            story.remark(f"{peer} declined it.")

    def _on_leaving(self, entry: Entry, link: int, message: messages.GiveBack | messages.PullFailed) -> None:
        """The reader's own step comes first."""
        story = next((self._readers.get(step[1]) for step in entry.steps if step[0] == "reader"), None)
        if story and type(message) is messages.GiveBack:
            had_a_turn = any(step[3] == "give_back" for step in entry.steps)
            story.remark(f"{self._name(link)} withdrew{', and gave its turn back' * had_a_turn}.")
            if story.kind == "offer" and story.peer == self._address(link):
                story.peer = ""
        elif story and type(message) is messages.PullFailed and story.receivers > 1:
            story.remark(f"The pull of {self._name(link)} ended {message.status.name}.")

    def _on_committed(self, commit: events.Committed) -> None:
        story = self._stories.get(commit.offer)
        if story and story.states[-1].state == "CLOSING":
            story.remark(f"{self._name(commit.link)} had already finished when it began to close.")
        elif story and story.receivers > 1:
            story.remark(f"{self._name(commit.link)} finished reading.")

    def _on_withdraw_called(self, operation: int) -> None:
        if story := self._stories.get(operation) or self._voted.get(operation):
            is_late = story.states[-1].state in ("CONFIRMING", "VOTED")
            story.remark(f"Its caller withdrew it{', after its copy had ended' * is_late}.")

    def _name(self, link: int) -> str:
        return self._address(link) or "A reader"

    def _note_reader(self, story: Draft | None, link: int, pull: int | None) -> None:
        if story and link in self._peers:
            story.peer = story.peer or self._address(link)
            if pull is not None and len(story.attempts) < MAX_ATTEMPTS_IN_A_STORY:
                attempt = self._peers[link].incarnation, pull
                if attempt not in story.attempts:  # as it is, if the pull has moved from another link
                    story.attempts.append(attempt)

    def _address(self, link: int) -> str:
        return self._peers[link].address if link in self._peers else ""

    def _open(self, operation: int, entity: int, kind: str, key: str, peer: str | None) -> Draft:
        story = self._stories[entity] = self._stories.get(entity) or self._new(kind, key)
        story.kind, story.peer = kind, peer or story.peer
        self._entities[operation] = entity
        return story

    def _new(self, kind: str, key: str, peer: str = "") -> Draft:
        return Draft(self._process, self._incarnation, kind, key, self._now, peer)

    def _end(self, entity: int, outcome: Outcome | None = None) -> None:
        if entity in self._stories:
            self._tell(self._take(entity), outcome)

    def _take(self, entity: int) -> Draft:
        story = self._stories.pop(entity)
        if self._sending.get(story.key) is story:
            del self._sending[story.key]
        return story

    def _tell(self, story: Draft, outcome: Outcome | None = None) -> None:
        story.stop_clock(self._now)
        story.outcome = outcome
        story.peer = story.peer or (outcome.peer if outcome else "")
        self._on_story(story)


def _some(addresses: tuple[str, ...]) -> str:
    named = ", ".join(map(without_incarnation, addresses[:_ADDRESSES_NAMED]))
    more = len(addresses) - _ADDRESSES_NAMED
    return named + (f" and {more:,} more" if more > 0 else "")


def _entity_entering(entry: Entry, *states: str) -> int:
    return next((step[1] for step in entry.steps if step[4] in states), 0)


def _says(entry: Entry, status: Status) -> bool:
    said = (effect.message for effect in entry.effects if type(effect) is effects.SendMessage)
    return any(type(message) is messages.Ended and message.status is status for message in said)


def _terms(call: events.OfferCalled | events.PullCalled) -> Iterator[str]:
    """What its caller asked for, beyond the usual."""
    if isinstance(call, events.OfferCalled):
        if call.receivers > 1:
            yield f"It is for {call.receivers:,} receivers."
        if call.lease:
            yield f"It has a lease of its own, of {seconds(call.lease)}."
    elif not call.waits:
        yield "It does not wait for the key to be offered."
    peers = call.destinations if isinstance(call, events.OfferCalled) else call.sources
    for peer in peers[:_ADDRESSES_NAMED]:
        if peer != without_incarnation(peer):
            yield f"It takes only the engine with the identity {peer}."


def _awaited(story: Draft) -> str | None:
    state = story.states[-1].state if story.states else ""
    if state == "ASKING":
        return "the source to offer this key" if story.has_asked else "a link to the source"
    if state == "MATCHED":
        return "its caller's ready()" if story.lacks_ready else "the source's last ready()"
    if state == "OFFERED" and story.receivers > 1:
        return f"those of its {story.receivers:,} receivers that have yet to pull it"
    if state == "PENDING":
        return "its peers to answer" if story.kind == "link" else "the link's transfers to end"
    return _AWAITED.get(state, f"something that ends the state {state!r}")
