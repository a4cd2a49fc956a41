"""How a pull fails: its sources are told and its copies stopped. And how any pull is reported."""

from fsmkv.entities.effects import Stop
from fsmkv.entities.messages import Abandon, Withdraw
from fsmkv.entities.outcome import Outcome, Result, Status
from fsmkv.entities.records import Pull, PullSource
from fsmkv.handlers import extents, fences, reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.receiving import feeds
from fsmkv.layout.layout import rank_among_all
from fsmkv.machines.link import LinkState
from fsmkv.machines.pull import PullState, PullTrigger

_KNOWN_AT_THE_SOURCE = (PullTrigger.OFFER_ENDED, PullTrigger.LINK_LOST)


def fail(
    turn: EngineContext, pull: Pull, trigger: PullTrigger, result: Result, culprit: PullSource | None = None
) -> None:
    """The first failure is the one reported, once no copy is running."""
    was = pull.state
    turn.advance(pull, trigger)
    if was is PullState.DRAINING:
        return
    if was is PullState.CONFIRMING:
        pull.confirming = turn.now - pull.phase_began_at
    pull.result = result
    pull.peer = culprit.link.address if culprit else pull.peer
    fences.abandon(turn, pull)
    for feed in _unconfirmed(pull):
        if feed is not culprit or trigger not in _KNOWN_AT_THE_SOURCE:
            _withdraw(turn, feed, culprit)
    if pull.state is PullState.DRAINING:
        turn.core.timers.clear(pull)
        for feed in pull.feeds.values():
            for job in feed.jobs:
                turn.emit(Stop(job))
    else:
        finish(turn, pull)


def on_due(turn: EngineContext, pull: Pull) -> None:
    unconfirmed = _unconfirmed(pull)
    for feed in unconfirmed:
        is_owed = feed.jobs or pull.state is PullState.CONFIRMING
        if is_owed and feed.link.heard_at <= pull.phase_began_at:
            feed.link.is_suspect = True
    laggard = max(unconfirmed, key=_lag, default=None)
    within = f"within its timeout of {reasons.seconds(pull.timeout)}"
    if laggard and pull.id in laggard.link.unsent and (laggard.link.dial_failure or laggard.link.loss):
        cause = f"no link was made {within}: {laggard.link.dial_failure or 'the peer did not answer'}"
        result = Result(Status.PEER_LOST, reasons.after_loss(laggard.link, cause))
    else:
        result = Result(Status.TIMEOUT, f"{_awaited(pull, laggard)} {within}")
    fail(turn, pull, PullTrigger.DEADLINE, result, laggard)


def abandonment(key: str, rank: int | None, result: Result) -> Abandon:
    """It must not pass for a decline, which is remembered."""
    status = Status.CANCELLED if result.status is Status.DECLINED else result.status
    return Abandon(key, rank, status, result.cause)


def let_go(turn: EngineContext, feed: PullSource) -> None:
    del feed.link.feeds[feed.pull.id]
    feed.link.unsent.pop(feed.pull.id, None)
    turn.release(feed.link)


def finish(turn: EngineContext, pull: Pull) -> None:
    del turn.core.pulls[pull.key]
    turn.core.timers.clear(pull)
    ok = pull.result.status is Status.OK
    for feed in _unconfirmed(pull):
        let_go(turn, feed)
    peer_bytes = feeds.bytes_by_peer(pull) if ok else {}
    ranges = feeds.ranges(pull) if ok else extents.asked(fences.declared(pull))
    outcome = Outcome(
        key=pull.key,
        kind=pull.kind,
        status=pull.result.status,
        reason=reasons.sentence(pull.kind, pull.key, pull.peer, pull.result, len(peer_bytes)),
        peer=pull.peer,
        aux=feeds.aux(pull) if ok else b"",
        ranges=ranges,
        nbytes=sum(peer_bytes.values()),
        waiting=max(0.0, turn.now - pull.began_at - pull.copying - pull.confirming),
        copying=pull.copying,
        confirming=pull.confirming,
    )
    pull.feeds.clear()  # they point back, and a server may have turned the garbage collector off
    turn.report(pull.id, outcome, peer_bytes)


def _unconfirmed(pull: Pull) -> list[PullSource]:
    return [feed for feed in pull.feeds.values() if pull.id in feed.link.feeds]


def _withdraw(turn: EngineContext, feed: PullSource, culprit: PullSource | None) -> None:
    pull, link, result = feed.pull, feed.link, feed.pull.result
    if culprit and culprit is not feed:
        result = Result(result.status, f"the pull from {culprit.link.address} failed: {result.cause}")
    was_retracted = link.state is LinkState.FAILING and pull.kind == "pull" and not feed.extents
    if not (pull.id in link.unsent or was_retracted):
        turn.tell(link, Withdraw(pull.id, result.status, result.cause, bool(feed.extents)))
    else:
        # An unsent Want is taken back, since by the time that the link is up it could match a later offer.
        link.unsent.pop(pull.id, None)
        turn.tell(link, abandonment(pull.key, rank_among_all(pull.extents[0].cache.layout)[0], result))


def _lag(feed: PullSource) -> tuple[bool, ...]:
    is_written = bool(feed.extents) and feed.extents[0].final
    is_linked = feed.pull.id not in feed.link.unsent
    return bool(feed.link.dial_failure), not is_linked, not feed.extents, not is_written, bool(feed.jobs)


def _awaited(pull: Pull, laggard: PullSource | None) -> str:
    if laggard is None:
        return "nobody pushed that key"
    if len(pull.feeds) < pull.sources:
        return f"only {len(pull.feeds)} of {pull.sources} ranks pushed that key"
    if pull.id in laggard.link.unsent:
        return "the source did not answer the request for a link"
    if not laggard.extents:
        return "the source did not offer that key"
    if pull.state is PullState.COPYING:
        return "the copy did not finish"
    if pull.state is PullState.CONFIRMING:
        return "the source did not confirm the copy"
    if not laggard.extents[0].final:
        return "the source's last ready() did not come"
    return "the receiver's event did not pass" if pull.held else "the receiver's last ready() did not come"
