"""Bugs to plant, as edits to the source. Each edit's old text must occur exactly once in its file."""

from pathlib import Path
from typing import NamedTuple


class Edit(NamedTuple):
    file: str  # within the package
    old: str
    new: str


class StaleMutationError(Exception):
    pass


def plant(name: str, package: Path) -> dict[Path, str]:
    """The new text of each file that the mutation changes. Nothing is written."""
    texts = {}
    for edit in MUTATIONS[name]:
        path = package / edit.file
        text = texts.get(path) or path.read_text()
        if (count := text.count(edit.old)) != 1:
            raise StaleMutationError(
                f"{name!r} no longer applies: {edit.file} has {edit.old!r} {count} times"
            )
        texts[path] = text.replace(edit.old, edit.new)
        compile(texts[path], edit.file, "exec")
    return texts


def _change(file, old, new):
    return [Edit(f"{file}.py", old, new)]


def _remove(file, statement):
    return _change(file, statement, "pass")


_CONFIRMING = "turn.tell(feed.link, Confirm(pull.id, feeds.payload_bytes(feed)))"
_DISMISSING = "turn.tell(reader.link, Ended(reader.pull, result.status, result.cause))"

# Without any one of these, the promises break on some transport.
NECESSARY_RULES = {
    "no confirming after the copy": _change(
        "handlers/receiving/pulls",
        _CONFIRMING,
        f"{_CONFIRMING}; on_confirmed(turn, feed.link, Confirmed(pull.id))",
    ),
    "an ended offer still confirms": [
        *_remove("handlers/sending/offer_endings", _DISMISSING),
        *_change(
            "handlers/sending/readers",
            "    if reader := _sender(turn, link, confirm.pull",
            "    if confirm.pull not in link.readers:\n"
            "        turn.tell(link, Confirmed(confirm.pull))\n"
            "    if reader := _sender(turn, link, confirm.pull",
        ),
    ],
    "the source does not stop its sends": _remove("handlers/sending/offer_endings", "turn.emit(Stop(job))"),
    "the receiver does not stop alone": _remove("handlers/receiving/pull_endings", "turn.emit(Stop(job))"),
    "readers renew the deadline": _change(
        "handlers/sending/offers",
        "offer.lease_ends_at = max((offer.lease_ends_at, *renewals))",
        "offer.lease_ends_at = max((offer.lease_ends_at, *renewals))\n"
        "        offer.deadline = max(offer.deadline, offer.lease_ends_at)",
    ),
}

TABLES = {
    "a cancelled pull ends before its copy": _change(
        "machines/pull", "(T.CANCEL, [S.COPYING], S.DRAINING)", "(T.CANCEL, [S.COPYING], S.ENDED)"
    ),
    "a pull that lost its link ends before its copy": _change(
        "machines/pull", "(T.LINK_LOST, [S.COPYING], S.DRAINING)", "(T.LINK_LOST, [S.COPYING], S.ENDED)"
    ),
    "a drained pull carries on": _change(
        "machines/pull", "(T.COPIED, [S.DRAINING], S.ENDED)", "(T.COPIED, [S.DRAINING], S.MATCHED)"
    ),
    "no row for a late Confirmed": _change("machines/pull", "(T.CONFIRMED, [S.ENDED], STAY),", ""),
    "no row for a send that ends while stopping": _change(
        "machines/offer", "(T.SENT, [*OPEN, S.STOPPING], STAY)", "(T.SENT, OPEN, STAY)"
    ),
    "no row for a fetch during prefill": _change(
        "machines/offer", "(T.FETCH, [S.WRITING, S.SERVING], STAY)", "(T.FETCH, [S.SERVING], STAY)"
    ),
    "an offer whose lease ran out goes on": _change(
        "machines/offer",
        "(T.LEASE_OUT, [S.OFFERED, S.SERVING], S.STOPPING)",
        "(T.LEASE_OUT, [S.OFFERED, S.SERVING], STAY)",
    ),
    "no row for a connection after its link closed": _change(
        "machines/link", "(T.CONNECTED, (S.CLOSED,), STAY),", ""
    ),
}

HANDLERS = {
    "an offer ends before its sends": _change(
        "handlers/sending/offer_endings", "OfferState.STOPPING or offer.sends:", "OfferState.STOPPING:"
    ),
    "a failed copy counts as done": _change(
        "handlers/receiving/pulls", "if event.failure is not None and pull.state", "if False and pull.state"
    ),
    "a failed local copy succeeds": _remove(
        "handlers/copies", "copy.result = Result(Status.FAILED, event.failure)"
    ),
    "a cancelled local copy succeeds": _remove(
        "handlers/copies", "copy.result = result\n        turn.emit(Stop(copy.job))"
    ),
    "a pull confirms before the last ready()": _change(
        "handlers/receiving/feeds", "return feed.extents[0].final and all(", "return all("
    ),
    "a pull confirms when one layer is copied": _change(
        "handlers/receiving/feeds", "min(claim.copied) >=", "max(claim.copied) >="
    ),
    "a pull reads what is not yet written": _change(
        "layout/plan", "min(written[layer], room[layer])", "min(source.stop, source.capacity, room[layer])"
    ),
    "a pull writes past its range": _change(
        "layout/plan", "min(written[layer], room[layer])", "written[layer]"
    ),
    "a walk starts in the wrong block": _change(
        "layout/plan", "origin = extent.start // layout.block_tokens", "origin = 0"
    ),
    "every rank reads the first heads": _change(
        "layout/plan", "head = part.head - layout.own_heads[0]", "head = 0"
    ),
    "a grant repeats known blocks": _change(
        "handlers/sending/readers", "extent.blocks[offset:]", "extent.blocks"
    ),
    "the last ready() loses its aux": _change(
        "handlers/sending/offers", "if call.aux is not None:", "if False:"
    ),
    "layouts are not compared": _change(
        "handlers/extents", "if cause := layout.disagreement(", "if cause := None and layout.disagreement("
    ),
    "the first rank releases the offer": _change(
        "handlers/sending/readers", "offer.released == offer.ranks and", "offer.released and offer.ranks and"
    ),
    "a withdrawing pull tells nobody": _remove(
        "handlers/receiving/pull_endings",
        "turn.tell(link, Withdraw(pull.id, result.status, result.cause, bool(feed.extents)))",
    ),
    "a pull that had no grant ends a later offer": _change(
        "handlers/sending/readers", "if withdraw.was_granted or not reader.known:", "if True:"
    ),
    "a retraction leaves its rank taken": _remove(
        "handlers/sending/readers", "offer.claimed.remove(reader.rank)"
    ),
    "a quiet link is never doubted": _remove("handlers/links/unlinking", "relinking.doubt(turn, link)"),
    "a push to two servers succeeds": _change(
        "handlers/sending/readers", "_left_out(offer) if offer.destinations else SUCCESS", "SUCCESS"
    ),
    "waiting readers do not renew the lease": _change(
        "handlers/sending/offers", "max((offer.lease_ends_at, *renewals))", "offer.lease_ends_at"
    ),
    "a lease never runs out": _remove(
        "handlers/sending/offers", "offer.lease_ends_at = turn.now + turn.core.settings.lease"
    ),
    "a pull's ready() starts no timeout": _change(
        "handlers/receiving/pulls", "if not before[0].begun:", "if False:"
    ),
    "nothing wakes the core": _remove("handlers/dispatch", "turn.emit(Wake(due))"),
    "a failure is remembered for ever": _remove(
        "handlers/sending/offer_endings", "turn.core.timers.set(offer, turn.now + duration)"
    ),
    "a lost link leaves its readers": _remove(
        "handlers/links/unlinking", "readers.fail(turn, reader, result)"
    ),
    "a lost link leaves its invitations": _remove(
        "handlers/links/unlinking", "invitations.drop(turn, invitation)"
    ),
    "a closed link keeps its route": _remove("handlers/links/unlinking", "del core.routes[link.address]"),
    "a silent peer is never given up": _remove(
        "handlers/links/unlinking", "heartbeats.count_silence(turn, link)"
    ),
    "a cache is not exposed to its reader": _remove(
        "handlers/links/caches", "turn.emit(Expose(link.id, cache.id))"
    ),
    "one source's confirmation is enough": _change(
        "handlers/receiving/pulls", "is_last = pull.confirmed + 1 == pull.sources", "is_last = True"
    ),
    "a pull confirms before every source has granted": _change(
        "handlers/receiving/pulls",
        "if pull.jobs or pull.held or pull.granted < pull.sources:",
        "if pull.jobs or pull.held:",
    ),
    "a chosen source is not followed": _remove(
        "handlers/receiving/pulls", "turn.tell(feed.link, Follow(pull.id))"
    ),
    "an event holds nothing back": _change("handlers/fences", "if not (fence or record.held):", "if True:"),
    "a later event opens an earlier one": _change(
        "handlers/fences", "while record.held and not record.held[0].fence:", "while record.held:"
    ),
    "a group decides at the first vote": _change(
        "handlers/groups/tallies", "    if tally.awaited:\n", "    if 0 in tally.awaited:\n"
    ),
    "a group agrees only on being finished": _change(
        "handlers/groups/tallies", "if vote.status is not Status.OK:", "if False:"
    ),
    "a lost rank does not fail its group": _remove(
        "handlers/groups/losses", "tallies.on_rank_lost(turn, seat, result)"
    ),
    "a rank that never calls is awaited for ever": _change(
        "handlers/groups/ballots", "    if outcome.ok:\n", "    if False:\n"
    ),
    "a late rank is not halted": _remove("handlers/groups/joining", "tallies.on_rank_seated(turn, seat)"),
    "losing rank 0 fails nothing": _remove(
        "handlers/groups/losses", "ballots.on_rank_0_lost(turn, seat.group, result)"
    ),
    "close() cancels nothing": _remove("handlers/dispatch", "cancel(turn, operation, reasons.SHUT_DOWN)"),
}

MUTATIONS = NECESSARY_RULES | TABLES | HANDLERS
