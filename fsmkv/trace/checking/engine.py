"""The invariants that one engine's entries can show."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from fsmkv.entities import effects, events, messages
from fsmkv.entities.limits import LEASES_IN_A_TIMEOUT
from fsmkv.trace.checking.account import Account
from fsmkv.trace.checking.breach import (
    ALONG_ROWS,
    BLOCKS_BACK,
    NAMES_THE_KEY,
    ONE_OUTCOME,
    ONE_VERDICT,
    RIGHT_BYTES,
    STOPS_ALONE,
    WRITTEN_FIRST,
    Breach,
    jump,
)
from fsmkv.trace.checking.groups import GroupCheck
from fsmkv.trace.checking.pairing import Pairing
from fsmkv.trace.format import FINAL_STATES, Entry, Header


@attrs.define
class _Reader:
    """A peer's pull, as its source sees it."""

    key: str
    granted: int | None = None  # the operation that it is reading


class EngineCheck:
    def __init__(self, header: Header, name: str, pairing: Pairing, note: Callable[[Breach], None]) -> None:
        self._name = name
        self._note = note
        self._settings = header.settings
        self._entry = Entry(header.first, header.time, events.Tick(), (), ())
        self._earliest_deadline = math.inf
        self._accounts = {each.operation: Account(each.key) for each in header.operations}
        self._offers = {e.key: e.operation for e in header.operations if e.kind in ("offer", "push")}
        self._owners: dict[int, int] = {}  # of jobs and gates
        self._readers = {  # by link and pull
            each.link: {pull: _Reader(key) for pull, key in each.readers.items()} for each in header.links
        }
        self._states: dict[int, str] = {}
        self._groups = GroupCheck(header, lambda detail: self._breach(ONE_VERDICT, detail))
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
        if (
            account
            and account.must_stop
            and account.call
            and not (account.jobs and all(account.jobs.values()))
        ):
            self._breach(STOPS_ALONE, f"{account.key!r} is cancelled or out of time, and still waits")

    # Events. Each may return the operations that it should have ended or begun to stop.

    def _on_call(self, call: Any) -> None:
        account = self._accounts[call.operation] = Account(call.key, call)
        self._note_gate(account, call)
        if isinstance(call, events.OfferCalled):
            self._offers.setdefault(call.key, call.operation)  # a group's late call opens no offer
            account.final = call.extents[0].final
            default = math.inf if call.keep else LEASES_IN_A_TIMEOUT * self._settings.lease
            self._set_deadline(account, default if call.timeout is None else call.timeout)
        elif isinstance(call, events.PullCalled):
            if call.extents[0].final:
                self._start_pull(account)
        elif not isinstance(call, events.CopyCalled):
            self._set_deadline(account, call.timeout)

    def _start_pull(self, account: Account) -> None:
        self._set_deadline(
            account, self._settings.timeout if account.call.timeout is None else account.call.timeout
        )

    def _set_deadline(self, account: Account, timeout: float) -> None:
        account.deadline = self._entry.time + timeout
        self._earliest_deadline = min(self._earliest_deadline, account.deadline)

    def _on_ready(self, call: events.ReadyCalled) -> None:
        if account := self._accounts.get(call.operation):
            account.final |= call.final
            self._note_gate(account, call)
            if isinstance(account.call, events.PullCalled) and account.deadline == math.inf:
                self._start_pull(account)

    def _note_gate(self, account: Account, call: Any) -> None:
        if gate := getattr(call, "gate", 0):
            account.gates.add(gate)
            self._owners[gate] = call.operation

    def _on_gate_passed(self, event: events.GatePassed) -> None:
        account = self._accounts.get(self._owners.pop(event.gate, 0))
        if account and event.failure is None:
            account.gates.discard(event.gate)

    def _expect_to_stop(self, operations: Iterable[int]) -> list[int]:
        still_open = [operation for operation in operations if operation in self._accounts]
        for operation in still_open:
            self._accounts[operation].must_stop = True
        return still_open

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
        elif type(message) is messages.Withdraw or type(message) is messages.Retract:
            self._forget_reader(event.link, message.pull)

    def _on_link(self, event: events.Connected | events.Accepted) -> None:
        self._readers[event.link] = {}

    # Effects.

    def _on_job(self, job: effects.Read | effects.Send | effects.CopyLocally) -> None:
        account = self._accounts.get(job.operation)
        if account is None or account.must_stop:
            self._breach(BLOCKS_BACK, f"job {job.job} began for operation {job.operation}, which is over")
            return
        self._owners[job.job] = job.operation
        account.jobs[job.job] = False
        if account.call and account.call.gate in account.gates:
            self._breach(WRITTEN_FIRST, f"job {job.job} began before the event of {account.key!r} had passed")
        if isinstance(job, effects.CopyLocally) or account.call is None:
            return
        if not account.was_granted(job):
            self._breach(WRITTEN_FIRST, f"job {job.job} reads more of {account.key!r} than was granted")
        if type(job) is effects.Read:
            account.cells += sum(
                len(walk.views) * walk.heads * (walk.end - walk.start) for walk in job.targets
            )
            if account.confirmations:
                self._breach(RIGHT_BYTES, f"{account.key!r} was read after it was confirmed")

    def _on_stop(self, stop: effects.Stop) -> None:
        account = self._accounts.get(self._owners.get(stop.job, 0))
        if account and stop.job in account.jobs:
            account.jobs[stop.job] = True

    def _on_tell(self, tell: effects.Tell) -> None:
        message = tell.message
        if type(message) is messages.Confirm:
            if account := self._accounts.get(message.pull):
                if account.jobs or account.spoilt:
                    self._breach(RIGHT_BYTES, f"{account.key!r} was confirmed before its copy was complete")
                account.confirmations[tell.link] = False
        elif type(message) is messages.Want:
            if account := self._accounts.get(message.pull):
                account.sources += not message.moves
        elif type(message) is messages.Grant:
            self._on_granting(tell.link, message)
        elif type(message) is messages.Confirmed:
            self._on_confirming(tell.link, message.pull)
        elif type(message) is messages.Ended:
            self._forget_reader(tell.link, message.pull)

    def _on_granting(self, link: int, grant: messages.Grant) -> None:
        reader = self._readers.get(link, {}).get(grant.pull)
        operation = self._offers.get(reader.key, 0) if reader else 0
        account = self._accounts.get(operation)
        if not (reader and account and reader.granted in (None, operation)):
            self._breach(RIGHT_BYTES, f"pull {grant.pull} was granted an offer that it had not asked for")
            return
        reader.granted, account.grants[link] = operation, grant
        if grant.final and (account.gates or not account.final):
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
        for gate in account.gates:
            self._owners.pop(gate, None)
        if account.jobs:
            self._breach(
                BLOCKS_BACK, f"{account.key!r} was reported while job {min(account.jobs)} was running"
            )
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
    events.ShutdownCalled: lambda check, _: check._expect_to_stop(check._accounts),
    events.Tick: EngineCheck._on_tick,
    events.GatePassed: EngineCheck._on_gate_passed,
    events.JobEnded: EngineCheck._on_job_ended,
    events.Received: EngineCheck._on_received,
    events.Connected: EngineCheck._on_link,
    events.Accepted: EngineCheck._on_link,
}

_ON_EFFECT: dict[type, Callable[[EngineCheck, Any], None]] = {
    effects.Read: EngineCheck._on_job,
    effects.Send: EngineCheck._on_job,
    effects.CopyLocally: EngineCheck._on_job,
    effects.Stop: EngineCheck._on_stop,
    effects.Tell: EngineCheck._on_tell,
    effects.Disconnect: EngineCheck._on_disconnect,
    effects.Report: EngineCheck._on_report,
    effects.Stopped: EngineCheck._on_stopped,
}
