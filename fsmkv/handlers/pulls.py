"""The receiving side: ask, copy what is written, then confirm."""

from typing import Literal

from fsmkv.entities import limits
from fsmkv.entities.effects import Read, Stop
from fsmkv.entities.events import JobEnded, PullCalled, ReadyCalled, SendNeeded
from fsmkv.entities.messages import Confirm, Confirmed, Decline, Ended, Fetch, Grant, Portion, Want, Withdraw
from fsmkv.entities.outcome import SUCCESS, Outcome, Status, Verdict
from fsmkv.entities.records import Link, Pull
from fsmkv.errors import Error
from fsmkv.handlers import caches, extents, reasons, routes
from fsmkv.handlers.turn import Turn
from fsmkv.layout import plan
from fsmkv.machines.pull import PULL, PullState, PullTrigger

_OWED_AN_ANSWER = (PullState.COPYING, PullState.CONFIRMING)
_KNOWN_AT_THE_SOURCE = (PullTrigger.OFFER_ENDED, PullTrigger.LINK_LOST)


def open_pull(turn: Turn, call: PullCalled) -> Pull:
    core = turn.core
    if call.key in core.pulls:
        raise Error(f"key {call.key!r} is still open: its {core.pulls[call.key].kind} has no outcome yet")
    kind: Literal["pull", "expect"] = "expect" if call.source is None else "pull"
    timeout = core.settings.timeout if call.timeout is None else call.timeout
    pull = Pull(call.operation, call.key, kind, call.extents, turn.now, timeout, peer=call.source or "")
    core.operations[pull.id] = core.pulls[pull.key] = pull
    if pull.targets[0].final:
        core.timers.set(pull, turn.now + timeout)
    return pull


def ask_address(turn: Turn, pull: Pull, address: str) -> None:
    link = routes.reach(turn, address)
    if isinstance(link, Verdict):
        fail(turn, pull, PullTrigger.LINK_LOST, link)
    else:
        ask(turn, pull, link)


def ask(turn: Turn, pull: Pull, link: Link) -> None:
    turn.advance(pull, PullTrigger.ASK)
    pull.link, pull.peer = link, link.address
    link.pulls[pull.id] = pull
    layout = pull.targets[0].cache.layout
    rank = layout.pp_rank * layout.tp + layout.tp_rank
    turn.tell(link, Want(pull.id, pull.key, rank, layout.tp * layout.pp), pull.id)


def require_room(turn: Turn, pull: Pull) -> None:
    """A pull that could never fit does not wait for its offer. An expect does, so that the push is told."""
    if pull.state is PullState.ASKING:
        causes = (plan.shortfall(target, target.end or 0) for target in pull.targets)
        if cause := next(filter(None, causes), None):
            fail(turn, pull, PullTrigger.MISMATCH, Verdict(Status.INVALID, cause))


def on_ready(turn: Turn, pull: Pull, call: ReadyCalled) -> None:
    settled = pull.state in (PullState.CONFIRMING, PullState.DRAINING)
    if not settled and not extents.repeats_the_last(pull.targets, call):
        targets = extents.advanced(pull.targets, call if call.final else extents.within(pull.targets, call))
        if not pull.targets[0].begun:
            turn.core.timers.set(pull, turn.now + pull.timeout)
        pull.targets = targets
    turn.advance(pull, PullTrigger.READY)
    require_room(turn, pull)
    _proceed(turn, pull)


def on_grant(turn: Turn, link: Link, grant: Grant) -> None:
    if pull := _addressee(turn, link, grant.pull, PullTrigger.GRANT):
        sources = caches.granted_extents(link, pull.sources, grant)
        turn.advance_for_peer(pull, PullTrigger.GRANT)
        pull.sources, pull.aux = sources, grant.aux
        _proceed(turn, pull)


def on_send_needed(turn: Turn, event: SendNeeded) -> None:
    pull = turn.core.jobs.get(event.job)  # on a broken path it may have ended already
    if isinstance(pull, Pull) and pull.link and pull.state is PullState.COPYING:
        turn.tell(pull.link, Fetch(pull.id, event.job, pull.jobs[event.job]))


def on_job_ended(turn: Turn, pull: Pull, event: JobEnded) -> None:
    del pull.jobs[event.job]
    if event.failure is not None and pull.state is PullState.COPYING:
        verdict = Verdict(Status.PEER_LOST, f"the copy broke: {event.failure}")
        fail(turn, pull, PullTrigger.COPY_FAILED, verdict)
    turn.advance(pull, PullTrigger.PART_COPIED if pull.jobs else PullTrigger.COPIED)
    if not pull.jobs:
        pull.copying += turn.now - pull.phase_began_at
    if pull.state is PullState.ENDED:
        _end(turn, pull)
    else:
        _proceed(turn, pull)


def on_confirmed(turn: Turn, link: Link, message: Confirmed) -> None:
    if pull := _addressee(turn, link, message.pull, PullTrigger.CONFIRMED):
        turn.advance_for_peer(pull, PullTrigger.CONFIRMED)
        pull.confirming = turn.now - pull.phase_began_at
        pull.verdict = SUCCESS
        _end(turn, pull)


def on_ended(turn: Turn, link: Link, message: Ended) -> None:
    if pull := _addressee(turn, link, message.pull, PullTrigger.OFFER_ENDED):
        verdict = Verdict(message.status, f"at the source, {reasons.printable(message.cause)}")
        fail(turn, pull, PullTrigger.OFFER_ENDED, verdict)


def on_due(turn: Turn, pull: Pull) -> None:
    if pull.link and pull.state in _OWED_AN_ANSWER and pull.link.heard_at <= pull.phase_began_at:
        pull.link.is_suspect = True
    within = f"within its timeout of {reasons.seconds(pull.timeout)}"
    if pull.link and pull.link.dial_failure:
        verdict = Verdict(Status.PEER_LOST, f"no link was made {within}: {pull.link.dial_failure}")
    else:
        verdict = Verdict(Status.TIMEOUT, f"{_awaited(pull)} {within}")
    fail(turn, pull, PullTrigger.DEADLINE, verdict)


def fail(turn: Turn, pull: Pull, trigger: PullTrigger, verdict: Verdict) -> None:
    """The first failure is the one reported, once no copy is running."""
    was = pull.state
    turn.advance(pull, trigger)
    if was is PullState.DRAINING:
        return
    if was is PullState.CONFIRMING:
        pull.confirming = turn.now - pull.phase_began_at
    pull.verdict = verdict
    if pull.link and trigger not in _KNOWN_AT_THE_SOURCE:
        _withdraw(turn, pull, pull.link)
    if pull.state is PullState.DRAINING:
        turn.core.timers.clear(pull)
        for job in pull.jobs:
            turn.emit(Stop(job))
    else:
        _end(turn, pull)


def _withdraw(turn: Turn, pull: Pull, link: Link) -> None:
    status, cause = pull.verdict.status, pull.verdict.cause
    if pull.id not in link.unsent:
        turn.tell(link, Withdraw(pull.id, status, cause))
    elif not link.dial_failure:
        # Its Want is taken back, since by the time that the link is up it could match a later offer.
        turn.tell(link, Decline(pull.key, status, cause))


def _addressee(turn: Turn, link: Link, number: int, trigger: PullTrigger) -> Pull | None:
    pull = link.pulls.get(number)
    if pull is None:
        turn.late(PULL, PullState.ENDED, trigger, number)
    return pull


def _proceed(turn: Turn, pull: Pull) -> None:
    """Do whatever the two sides' declarations now allow."""
    can_copy = pull.state in (PullState.MATCHED, PullState.COPYING)
    if not (can_copy and pull.link) or len(pull.jobs) >= limits.MAX_JOBS_A_PULL:
        return
    if verdict := extents.mismatch(pull.sources, pull.targets):
        if not pull.jobs:  # else it is found again when they have ended
            fail(turn, pull, PullTrigger.MISMATCH, verdict)
    elif not (pull.sources[0].begun and pull.targets[0].begun):
        return
    elif batch := _next_batch(pull):
        _copy(turn, pull, pull.link, batch)
    elif not pull.jobs and _is_complete(pull):
        # The offer may have ended, and its blocks been reused, at any time during the copy.
        turn.advance(pull, PullTrigger.CONFIRM)
        pull.phase_began_at = turn.now
        ranges = extents.moved(pull.sources, pull.targets)
        turn.tell(pull.link, Confirm(pull.id, extents.payload_bytes(ranges, pull.targets)))


def _next_batch(pull: Pull) -> list[tuple[int, plan.Slice]]:
    """Move the frontiers forward, and return the slices that they passed over."""
    batch: list[tuple[int, plan.Slice]] = []
    for position, (source, target) in enumerate(zip(pull.sources, pull.targets, strict=True)):
        goal = plan.frontier(source, target)
        copied = pull.copied.get(position) or (target.start,) * len(goal)
        slices = plan.slices_between(target, copied, goal)
        if len(batch) + len(slices) > limits.MAX_SLICES_A_FETCH:
            break
        batch += [(position, part) for part in slices]
        pull.copied[position] = goal
    return batch


def _is_complete(pull: Pull) -> bool:
    return pull.sources[0].final and all(
        min(pull.copied[position]) >= end
        for position, (_, end) in enumerate(extents.moved(pull.sources, pull.targets))
    )


def _copy(turn: Turn, pull: Pull, link: Link, batch: list[tuple[int, plan.Slice]]) -> None:
    turn.advance(pull, PullTrigger.COPY)
    if not pull.jobs:
        pull.phase_began_at = turn.now
    job = turn.core.new_number()
    turn.core.jobs[job] = pull
    walks = [plan.walks(pull.sources[position], pull.targets[position], part) for position, part in batch]
    pull.jobs[job] = tuple(
        Portion(position, part.layers, part.head, part.heads, part.start, part.end, read.grain, read.axes)
        for (position, part), (read, _) in zip(batch, walks, strict=True)
    )
    turn.emit(Read(job, pull.id, link.id, *zip(*walks, strict=True)))


def _awaited(pull: Pull) -> str:
    match pull.state:
        case PullState.EXPECTING:
            return "nobody pushed that key"
        case PullState.ASKING if pull.link and pull.link.unsent:
            return "the source did not answer the request for a link"
        case PullState.ASKING:
            return "the source did not offer that key"
        case PullState.MATCHED if pull.sources[0].final:
            return "the receiver's last ready() did not come"
        case PullState.MATCHED:
            return "the source's last ready() did not come"
        case PullState.COPYING:
            return "the copy did not finish"
        case _:
            return "the source did not confirm the copy"


def _end(turn: Turn, pull: Pull) -> None:
    del turn.core.pulls[pull.key]
    turn.core.timers.clear(pull)
    if pull.link:
        del pull.link.pulls[pull.id]
        pull.link.unsent.pop(pull.id, None)
        turn.release(pull.link)
    ok = pull.verdict.status is Status.OK
    ranges = extents.moved(pull.sources, pull.targets) if ok else extents.asked(pull.targets)
    outcome = Outcome(
        key=pull.key,
        kind=pull.kind,
        status=pull.verdict.status,
        reason=reasons.sentence(pull.kind, pull.key, pull.peer, pull.verdict),
        peer=pull.peer,
        aux=pull.aux if ok else b"",
        ranges=ranges,
        nbytes=extents.payload_bytes(ranges, pull.targets) if ok else 0,
        waiting=max(0.0, turn.now - pull.began_at - pull.copying - pull.confirming),
        copying=pull.copying,
        confirming=pull.confirming,
    )
    turn.report(pull.id, outcome)
