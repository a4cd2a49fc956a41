"""Judges runs, recorded or simulated, by `specs/invariants.md`.

A check sees only what goes into a core and what comes out, and keeps books of its own. It never consults a
table or a record, since those always agree with themselves.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from fsmkv.entities import effects, events, messages
from fsmkv.entities.limits import LEASES_IN_A_TIMEOUT
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.layout.layout import Layout
from fsmkv.layout.plan import CopyPlan, row_count
from fsmkv.trace.format import FINAL_STATES, Entry, Header
from fsmkv.trace.pairing import Pairing

MAX_BREACHES = 1000

ONE_OUTCOME = "One outcome"
RIGHT_BYTES = "Success means the right bytes"
BLOCKS_BACK = "An outcome hands the blocks back"
STOPS_ALONE = "Stopping needs no peer"
WRITTEN_FIRST = "Nothing is read before it is declared written"
ALONG_ROWS = "States move only along rows"
NAMES_THE_KEY = "A failure's reason names the key"
ONE_RESULT = "A group has one result"


@attrs.frozen
class Breach:
    """An `invariant` that a `process` broke at the `event` of that number, with the `detail` in words."""

    process: str
    event: int
    invariant: str
    detail: str

    def __str__(self) -> str:
        return f"{self.process}, event {self.event}: {self.detail}. ({self.invariant}.)"


def jump(machine: str, entity: int, source: str, was: str) -> str:
    """The detail of a breach of `ALONG_ROWS`."""
    return f"{machine} {entity} stepped from {source.upper()} while it was in {was.upper()}"


class Checker:
    """Checks several engines: each alone, and what they said to each other."""

    def __init__(self) -> None:
        self.breaches: list[Breach] = []
        self.pairing = Pairing()

    def add_engine(self, header: Header, name: str = "") -> "EngineCheck":
        """Start on one engine. Do so for all before they talk to each other."""
        return EngineCheck(header, name or header.address, self.pairing, self.note)

    def finish(self) -> list[Breach]:
        self.pairing.finish()
        return self.breaches

    def note(self, breach: Breach) -> None:
        if len(self.breaches) < MAX_BREACHES:
            self.breaches.append(breach)


@attrs.define
class _Account:
    """What the check notes of an open operation."""

    key: str
    call: Any = None  # None if it began before the trace did, and then less can be checked
    deadline: float = math.inf
    final: bool = True  # its caller has declared all
    must_stop: bool = False  # cancelled or out of time
    jobs: dict[int, bool] = attrs.Factory(dict)  # whether each has been told to stop
    fences: set[int] = attrs.Factory(set)  # that have not been passed
    grants: dict[int, messages.Grant] = attrs.Factory(dict)  # the latest on each link
    cells: int = 0  # layers times heads times rows, of the reads begun
    states: dict[tuple[int, bytes, int, int], tuple[int, int | None]] = attrs.Factory(dict)  # see `note_read`
    slots: set[int] = attrs.Factory(set)  # the positions of the caches for which it has listed a block
    spoilt: bool = False  # a read did not finish
    confirmations: dict[int, bool] = attrs.Factory(dict)  # whether each link that was asked has answered
    sources: int = 0  # that were asked
    published: effects.Publish | effects.Extend | None = None  # the latest, until it is off the board
    is_unpublishing: bool = False
    turns: int = 0
    uncommitted: dict[int, int] = attrs.Factory(dict)  # how many ranks, in each turn that has had a commit
    generations: dict[int, int] = attrs.Factory(dict)  # how often each turn has been given back

    def was_granted(self, job: effects.Read | effects.Send) -> bool:
        grant = self.published or self.grants.get(job.link)
        own = job.targets if isinstance(job, effects.Read) else job.sources
        return grant is not None and all(
            _is_written(read, plan, self._layout_of(plan), grant)
            for read, plan in zip(job.sources, own, strict=True)
        )

    def note_read(self, job: effects.Read) -> None:
        """State may be read again as its offer grows, so each part's heads are kept with the latest `end`."""
        for read, plan in zip(job.sources, job.targets, strict=True):
            if not self._layout_of(plan).shape:
                self.cells += len(plan.views) * plan.heads * row_count(plan.start, plan.end, plan.spacing)
            elif grant := self.grants.get(job.link):
                end = next((each.end for each in grant.sources if each.cache == read.cache), None)
                self.states |= {
                    (plan.cache, plan.blocks, view, plan.head): (plan.heads, end) for view in plan.views
                }

    def _layout_of(self, plan: CopyPlan) -> Layout:
        layout: Layout = next(each.cache.layout for each in self.call.extents if each.cache.id == plan.cache)
        return layout

    def flaw_in_success(self, outcome: Outcome) -> str | None:
        """Why a pull had no right to this OK."""
        ends = {None, *(end for _, end in outcome.ranges)}
        read, cells = self.cells + sum(heads for heads, end in self.states.values() if end in ends), 0
        for position, (extent, (start, end)) in enumerate(
            zip(self.call.extents, outcome.ranges, strict=False)
        ):
            layout = extent.cache.layout
            rows = position in self.slots if layout.shape else _own_rows(layout, start, end)
            cells += len(layout.own_layers) * len(layout.own_heads) * rows
        grants = [grant for link, grant in self.grants.items() if link in self.confirmations]
        if sum(self.confirmations.values()) < max(1, self.sources, len(self.call.sources)):
            return "without the source's confirmation"
        if not (all(grant.final for grant in grants) and any(grant.aux == outcome.aux for grant in grants)):
            return "without the source's last grant and its aux"
        return None if read == cells else f"after reading {read} of {cells} cells"


def _own_rows(layout: Layout, start: int, end: int) -> int:
    """How many of a rank's rows a range of tokens touches."""
    size, turn = layout.tokens_per_row, layout.interleave * layout.cp

    def own_tokens(before: int) -> int:
        in_turn = before % turn - layout.cp_rank * layout.interleave
        return before // turn * layout.interleave + sorted((0, in_turn, layout.interleave))[1]

    return (own_tokens(end + -end % size) - own_tokens(start - start % size)) // size if start < end else 0


def _first_token(layout: Layout, row: int) -> int:
    turns, in_turn = divmod(row * layout.tokens_per_row, layout.interleave)
    return (turns * layout.cp + layout.cp_rank) * layout.interleave + in_turn


def _is_written(
    read: CopyPlan, own: CopyPlan, layout: Layout, grant: messages.Grant | effects.Publish | effects.Extend
) -> bool:
    """`own` is this engine's side of the copy, and so tells which tokens these are."""
    first, last = _first_token(layout, own.start), _first_token(layout, own.end - 1)
    for source in grant.sources:
        marks = [source.marks[view] if view < len(source.marks) else 0 for view in read.views]
        if layout.shape:
            is_written = grant.final or bool(source.marks)
        elif grant.final:
            is_written = source.end is None or last < source.end
        else:
            is_written = last + layout.tokens_per_row <= min(marks)
        if (
            source.cache == read.cache
            and is_written
            and (layout.shape or source.start < first + layout.tokens_per_row)
        ):
            return True
    return False


@attrs.define
class _Reader:
    """A peer's pull, for a trace of format 1, whose core granted and confirmed by itself."""

    key: str
    granted: int | None = None  # the operation that it is reading


class EngineCheck:
    """The invariants that one engine's entries can show."""

    def __init__(self, header: Header, name: str, pairing: Pairing, note: Callable[[Breach], None]) -> None:
        self._name = name
        self._note = note
        self._settings = header.settings
        self._entry = Entry(header.first, header.time, events.Tick(), (), ())
        self._earliest_deadline = math.inf
        self._accounts = {each.operation: _Account(each.key) for each in header.operations}
        self._offers = {e.key: e.operation for e in header.operations if e.kind in ("offer", "push")}
        self._owners: dict[int, int] = {}  # of jobs and fences
        self._readers = {  # by link and pull
            each.link: {pull: _Reader(key) for pull, key in each.readers.items()} for each in header.links
        }
        self._states: dict[int, str] = {}
        self._groups = _GroupCheck(header, lambda detail: self._breach(ONE_RESULT, detail))
        self.side = pairing.add_side(header, lambda detail: self._breach(RIGHT_BYTES, detail))

    def see(self, entry: Entry) -> None:
        self._entry = entry
        event = entry.event
        self.side.see(entry)
        self._groups.see(entry)
        touched = _ON_EVENT[type(event)](self, event) if type(event) in _ON_EVENT else ()
        for effect in entry.effects:
            if type(effect) in _ON_EFFECT:
                _ON_EFFECT[type(effect)](self, effect)
        for operation in touched or ():
            self._require_stopping(operation)
        self._follow_steps(entry)

    def _breach(self, invariant: str, detail: str) -> None:
        self._note(Breach(self._name, self._entry.number, invariant, detail))

    def _follow_steps(self, entry: Entry) -> None:
        states = self._states
        for machine, entity, source, _, destination in entry.steps:
            if source in FINAL_STATES:
                continue  # a late event, whose number may be a peer's
            if (was := states.pop(entity, source)) != source:
                self._breach(ALONG_ROWS, jump(machine, entity, source, was))
            if destination not in FINAL_STATES:
                states[entity] = destination

    def _require_stopping(self, operation: int) -> None:
        account = self._accounts.get(operation)
        if not (account and account.must_stop and account.call) or account.is_unpublishing:
            return
        if not (account.jobs and all(account.jobs.values())):
            self._breach(STOPS_ALONE, f"{account.key!r} is cancelled or out of time, and still waits")

    # Events. Each may return the operations that it should have ended or begun to stop.

    def _on_call(self, call: Any) -> None:
        account = self._accounts[call.operation] = _Account(call.key, call)
        self._note_fence(account, call)
        if isinstance(call, events.OfferCalled):
            self._offers.setdefault(call.key, call.operation)  # a group's late call opens no offer
            account.final = call.extents[0].final
            default = math.inf if call.keep else LEASES_IN_A_TIMEOUT * (call.lease or self._settings.lease)
            self._set_deadline(account, default if call.timeout is None else call.timeout)
        elif isinstance(call, events.PullCalled):
            account.slots = {position for position, each in enumerate(call.extents) if each.blocks}
            if call.extents[0].final:
                self._start_pull(account)
        elif not isinstance(call, events.CopyCalled):
            self._set_deadline(account, call.timeout)

    def _start_pull(self, account: _Account) -> None:
        self._set_deadline(
            account, self._settings.timeout if account.call.timeout is None else account.call.timeout
        )

    def _set_deadline(self, account: _Account, timeout: float) -> None:
        account.deadline = self._entry.time + timeout
        self._earliest_deadline = min(self._earliest_deadline, account.deadline)

    def _on_ready(self, call: events.ReadyCalled) -> None:
        if account := self._accounts.get(call.operation):
            account.final |= call.final
            account.slots |= {position for position, each in enumerate(call.progress) if each.blocks}
            self._note_fence(account, call)
            if isinstance(account.call, events.PullCalled) and account.deadline == math.inf:
                self._start_pull(account)

    def _note_fence(self, account: _Account, call: Any) -> None:
        if fence := getattr(call, "fence", 0):
            account.fences.add(fence)
            self._owners[fence] = call.operation

    def _on_fence_passed(self, event: events.FencePassed) -> None:
        account = self._accounts.get(self._owners.pop(event.fence, 0))
        if account and event.failure is None:
            account.fences.discard(event.fence)

    def _expect_to_stop(self, operations: Iterable[int]) -> list[int]:
        still_open = [operation for operation in operations if operation in self._accounts]
        for operation in still_open:
            self._accounts[operation].must_stop = True
        return still_open

    def _on_withdraw(self, call: events.WithdrawCalled) -> list[int]:
        """Once a pull has asked for confirmation, only its sources can say whether this came too late."""
        account = self._accounts.get(call.operation)
        is_in_time = account and isinstance(account.call, events.PullCalled) and not account.confirmations
        return self._expect_to_stop([call.operation] if is_in_time else [])

    def _on_tick(self, _: events.Tick) -> list[int]:
        now = self._entry.time
        if now < self._earliest_deadline:
            return []
        deadlines = {number: each.deadline for number, each in self._accounts.items() if not each.must_stop}
        self._earliest_deadline = min((at for at in deadlines.values() if at > now), default=math.inf)
        return self._expect_to_stop(number for number, at in deadlines.items() if at <= now)

    def _on_job_ended(self, event: events.JobEnded) -> list[int]:
        operation = self._owners.pop(event.job, 0)
        if account := self._accounts.get(operation):
            account.spoilt |= account.jobs.pop(event.job) or event.failure is not None
        return [operation]

    def _on_received(self, event: events.Received) -> None:
        message = event.message
        if type(message) is messages.Want:
            if event.link in self._readers:
                self._readers[event.link].setdefault(message.pull, _Reader(message.key))
        elif type(message) is messages.Grant:
            if account := self._accounts.get(message.pull):
                account.grants[event.link] = message
        elif type(message) is messages.Confirmed:
            account = self._accounts.get(message.pull)
            if account and event.link in account.confirmations:
                account.confirmations[event.link] = True
        elif isinstance(message, messages.PullFailed | messages.Retract | messages.GiveBack):
            self._forget_reader(event.link, message.pull)

    def _on_link(self, event: events.Connected | events.Accepted) -> None:
        self._readers[event.link] = {}

    def _on_the_board(self, operation: int) -> _Account | None:
        """One that began before the trace did may have been published before it too."""
        account = self._accounts.get(operation)
        return account if account and (account.published or account.call is None) else None

    def _on_sending(self, event: events.Sending) -> list[int]:
        if account := self._on_the_board(event.offer):
            self._owners[event.job], account.jobs[event.job] = event.offer, False
        else:
            self._breach(BLOCKS_BACK, f"job {event.job} began for operation {event.offer}, which is over")
        return [event.offer]

    def _on_committed(self, event: events.Committed) -> None:
        self._forget_reader(event.link, event.pull)
        account = self._on_the_board(event.offer)
        if not (account and account.final):
            self._breach(RIGHT_BYTES, f"pull {event.pull} was confirmed by an offer that did not stand")
        elif account.turns and event.generation == account.generations.get(event.turn, 0):
            account.uncommitted[event.turn] = account.uncommitted.get(event.turn, event.ranks) - 1
            is_used_up = len(account.uncommitted) == account.turns and not any(account.uncommitted.values())
            account.published = None if is_used_up else account.published

    def _on_unpublished(self, event: events.Unpublished) -> list[int]:
        if account := self._accounts.get(event.offer):
            account.published, account.is_unpublishing = None, False
        return [event.offer]

    # Effects.

    def _on_publish(self, news: effects.Publish | effects.Extend) -> None:
        account = self._accounts.get(news.offer)
        if account is None or account.must_stop:
            self._breach(BLOCKS_BACK, f"operation {news.offer} was published when it was over")
            return
        account.published, account.turns = news, getattr(news, "turns", account.turns)
        if news.final and (account.fences or not account.final):
            self._breach(WRITTEN_FIRST, f"{account.key!r} was granted in full before its last ready()")

    def _on_close_turn(self, close: effects.CloseTurn) -> None:
        if close.reopens and (account := self._accounts.get(close.offer)):
            account.uncommitted.pop(close.turn, None)
            account.generations[close.turn] = account.generations.get(close.turn, 0) + 1

    def _on_unpublish(self, unpublish: effects.Unpublish) -> None:
        if account := self._accounts.get(unpublish.offer):
            account.is_unpublishing = True

    def _on_job(self, job: effects.Read | effects.Send | effects.CopyLocally) -> None:
        account = self._accounts.get(job.operation)
        if account is None or account.must_stop:
            self._breach(BLOCKS_BACK, f"job {job.job} began for operation {job.operation}, which is over")
            return
        self._owners[job.job] = job.operation
        account.jobs[job.job] = False
        if account.call and account.call.fence in account.fences:
            self._breach(WRITTEN_FIRST, f"job {job.job} began before the event of {account.key!r} had passed")
        if isinstance(job, effects.CopyLocally) or account.call is None:
            return
        if not account.was_granted(job):
            self._breach(WRITTEN_FIRST, f"job {job.job} reads more of {account.key!r} than was granted")
        if type(job) is effects.Read:
            account.note_read(job)
            if account.confirmations:
                self._breach(RIGHT_BYTES, f"{account.key!r} was read after it was confirmed")

    def _on_stop(self, stop: effects.Stop) -> None:
        account = self._accounts.get(self._owners.get(stop.job, 0))
        if account and stop.job in account.jobs:
            account.jobs[stop.job] = True

    def _on_message(self, sent: effects.SendMessage) -> None:
        message = sent.message
        if type(message) is messages.Confirm:
            if account := self._accounts.get(message.pull):
                if account.jobs or account.spoilt:
                    self._breach(RIGHT_BYTES, f"{account.key!r} was confirmed before its copy was complete")
                account.confirmations[sent.link] = False
        elif type(message) is messages.Want:
            if account := self._accounts.get(message.pull):
                account.sources += not message.moves
        elif type(message) is messages.Grant:
            self._on_granting(sent.link, message)
        elif type(message) is messages.Confirmed:
            self._on_confirming(sent.link, message.pull)
        elif type(message) is messages.Ended:
            self._forget_reader(sent.link, message.pull)

    def _on_granting(self, link: int, grant: messages.Grant) -> None:
        reader = self._readers.get(link, {}).get(grant.pull)
        operation = self._offers.get(reader.key, 0) if reader else 0
        account = self._accounts.get(operation)
        if not (reader and account and reader.granted in (None, operation)):
            self._breach(RIGHT_BYTES, f"pull {grant.pull} was granted an offer that it had not asked for")
            return
        reader.granted, account.grants[link] = operation, grant
        if grant.final and (account.fences or not account.final):
            self._breach(WRITTEN_FIRST, f"{reader.key!r} was granted in full before its last ready()")

    def _on_confirming(self, link: int, pull: int) -> None:
        reader = self._forget_reader(link, pull)
        if not (reader and self._still_stands(reader)):
            key = reader and reader.key
            self._breach(RIGHT_BYTES, f"pull {pull} of {key!r} was confirmed by an offer that did not stand")

    def _still_stands(self, reader: _Reader) -> bool:
        operation = self._offers.get(reader.key, 0)
        account = self._accounts.get(operation)
        if account is None or account.must_stop or not account.final:
            return False
        # The grant of an offer that began before the trace did may have come before it too.
        return reader.granted == operation or (reader.granted is None and account.call is None)

    def _forget_reader(self, link: int, pull: int) -> _Reader | None:
        return self._readers.get(link, {}).pop(pull, None)

    def _on_disconnect(self, disconnect: effects.Disconnect) -> None:
        self._readers.pop(disconnect.link, None)

    def _on_report(self, report: effects.Report) -> None:
        outcome = report.outcome
        account = self._accounts.pop(report.operation, None)
        if account is None:
            self._breach(ONE_OUTCOME, f"{outcome.key!r} was reported when it was not open")
            return
        if self._offers.get(account.key) == report.operation:
            del self._offers[account.key]
        for fence in account.fences:
            self._owners.pop(fence, None)
        if account.jobs:
            self._breach(
                BLOCKS_BACK, f"{account.key!r} was reported while job {min(account.jobs)} was running"
            )
        if account.published and account.call:
            self._breach(BLOCKS_BACK, f"{account.key!r} was reported while it was still on the board")
        if not (outcome.ok or outcome.kind in ("link", "unlink") or repr(account.key) in outcome.reason):
            self._breach(NAMES_THE_KEY, f"{account.key!r} failed with the reason {outcome.reason!r}")
        is_pull = isinstance(account.call, events.PullCalled)
        if outcome.ok and is_pull and (flaw := account.flaw_in_success(outcome)):
            self._breach(RIGHT_BYTES, f"{account.key!r} succeeded {flaw}")

    def _on_stopped(self, _: effects.Stopped) -> None:
        for account in self._accounts.values():
            self._breach(ONE_OUTCOME, f"the engine stopped with no outcome for {account.key!r}")


_ON_EVENT: dict[type, Callable[[EngineCheck, Any], list[int] | None]] = {
    events.OfferCalled: EngineCheck._on_call,
    events.PullCalled: EngineCheck._on_call,
    events.CopyCalled: EngineCheck._on_call,
    events.LinkCalled: EngineCheck._on_call,
    events.UnlinkCalled: EngineCheck._on_call,
    events.ReadyCalled: EngineCheck._on_ready,
    events.CancelCalled: lambda check, call: check._expect_to_stop([call.operation]),
    events.WithdrawCalled: EngineCheck._on_withdraw,
    events.ShutdownCalled: lambda check, _: check._expect_to_stop(check._accounts),
    events.Tick: EngineCheck._on_tick,
    events.FencePassed: EngineCheck._on_fence_passed,
    events.JobEnded: EngineCheck._on_job_ended,
    events.Received: EngineCheck._on_received,
    events.Sending: EngineCheck._on_sending,
    events.Committed: EngineCheck._on_committed,
    events.Unpublished: EngineCheck._on_unpublished,
    events.Connected: EngineCheck._on_link,
    events.Accepted: EngineCheck._on_link,
}

_ON_EFFECT: dict[type, Callable[[EngineCheck, Any], None]] = {
    effects.Publish: EngineCheck._on_publish,
    effects.Extend: EngineCheck._on_publish,
    effects.CloseTurn: EngineCheck._on_close_turn,
    effects.Unpublish: EngineCheck._on_unpublish,
    effects.Read: EngineCheck._on_job,
    effects.Send: EngineCheck._on_job,
    effects.CopyLocally: EngineCheck._on_job,
    effects.Stop: EngineCheck._on_stop,
    effects.SendMessage: EngineCheck._on_message,
    effects.Disconnect: EngineCheck._on_disconnect,
    effects.Report: EngineCheck._on_report,
    effects.Stopped: EngineCheck._on_stopped,
}


class _GroupCheck:
    """What one engine's entries can show of its groups' results.

    Rank 0 must tell every other rank what it announces, in the same step, and they must announce just what
    they are told. A link keeps its order, so all then announce the same outcomes in the same order.
    """

    def __init__(self, header: Header, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self._is_whole = header.first == 0  # else calls and votes may have come before the trace began
        self._sizes: dict[str, int] = {}  # of the groups that it leads
        self._parts: dict[int, Outcome | None] = {}  # how each open call's own transfer ended
        self._ok_votes: Counter[tuple[str, str, str]] = Counter()

    def see(self, entry: Entry) -> None:
        event = entry.event
        heard = getattr(event, "message", None)
        if type(event) is events.GroupCalled and event.rank == 0:
            self._sizes[event.group] = len(event.addresses)
        elif type(heard) is messages.Join:
            self._sizes.setdefault(heard.group, heard.ranks)
        elif type(heard) is messages.Vote and heard.status is Status.OK:
            self._ok_votes[_request(heard.group, heard.kind, heard.key)] += 1
        elif isinstance(event, events.TransferCall) and event.group:
            self._parts[event.operation] = None
        for effect in entry.effects:
            if type(effect) is effects.Report and effect.operation in self._parts:
                self._parts[effect.operation] = effect.outcome
            elif type(effect) is effects.Adopt:
                self._parts.pop(effect.operation, None)
            elif type(effect) is effects.Announce:
                self._judge_own_part(effect)
                self._judge_result(entry, effect, heard)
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

    def _judge_result(self, entry: Entry, announce: effects.Announce, heard: object) -> None:
        outcome = announce.outcome
        request = _request(announce.group, outcome.kind, outcome.key)
        votes = self._ok_votes.pop(request, 0)
        if announce.group in self._sizes:
            others = self._sizes[announce.group] - 1
            said = (effect.message for effect in entry.effects if type(effect) is effects.SendMessage)
            told = [_status(message, request) for message in said].count(outcome.status)
            if self._is_whole and outcome.ok and votes < others:
                self._complain(f"{outcome.key!r} succeeded with {votes} of the other {others} ranks' votes")
            elif told != others and outcome.status not in _ALONE:
                self._complain(f"the result on {outcome.key!r} was told to {told} of {others} other ranks")
        elif self._is_whole and outcome.status not in (_status(heard, request), *_ALONE):
            self._complain(f"{outcome.key!r} ended {outcome.status} without rank 0's word")


_ALONE = (Status.PEER_LOST, Status.CANCELLED)  # how a rank fails when it has lost another, or is closed


def _request(group: str, kind: str, key: str) -> tuple[str, str, str]:
    return group, {"push": "offer", "expect": "pull"}.get(kind, kind), key


def _status(message: object, request: tuple[str, str, str]) -> Status | None:
    if type(message) is messages.Decision and _request(message.group, message.kind, message.key) == request:
        return message.status
    return None
