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


_CONFIRMING = "ctx.send(source.link, Confirm(pull.id, _payload_bytes(source)))"
_DISMISSING = "_tell_ended(ctx, reader.link, reader.pull, _for_others(result))"

# Without any one of these, the promises break on some transport.
NECESSARY_RULES = {
    "no confirming after the copy": _change(
        "handlers/pulls",
        _CONFIRMING,
        f"{_CONFIRMING}; on_confirmed(ctx, source.link, Confirmed(pull.id))",
    ),
    "an ended offer still confirms": [
        *_remove("handlers/offers", _DISMISSING),
        *_change(
            "handlers/offers",
            "    if reader := _sender(ctx, link, confirm.pull",
            "    if confirm.pull not in link.readers:\n"
            "        ctx.send(link, Confirmed(confirm.pull))\n"
            "    if reader := _sender(ctx, link, confirm.pull",
        ),
    ],
    "the source does not stop its sends": _remove("handlers/offers", "ctx.emit(Stop(job))"),
    "the receiver does not stop alone": _remove("handlers/pulls", "ctx.emit(Stop(job))"),
    "readers renew the deadline": _change(
        "handlers/offers",
        "offer.lease_ends_at = max((offer.lease_ends_at, *renewals))",
        "offer.lease_ends_at = max((offer.lease_ends_at, *renewals))\n"
        "        offer.deadline = max(offer.deadline, offer.lease_ends_at)",
    ),
}

TABLES = {
    "a cancelled pull ends before its copy": _change(
        "machines/pull", "(PT.CANCEL, [PS.COPYING], PS.DRAINING)", "(PT.CANCEL, [PS.COPYING], PS.ENDED)"
    ),
    "a pull that lost its link ends before its copy": _change(
        "machines/pull", "(PT.LINK_LOST, [PS.COPYING], PS.DRAINING)", "(PT.LINK_LOST, [PS.COPYING], PS.ENDED)"
    ),
    "a drained pull carries on": _change(
        "machines/pull", "(PT.COPIED, [PS.DRAINING], PS.ENDED)", "(PT.COPIED, [PS.DRAINING], PS.MATCHED)"
    ),
    "no row for a late Confirmed": _change("machines/pull", "(PT.CONFIRMED, [PS.ENDED], STAY),", ""),
    "no row for a send that ends while stopping": _change(
        "machines/offer", "(OT.SENT, [*OPEN, OS.STOPPING], STAY)", "(OT.SENT, OPEN, STAY)"
    ),
    "no row for a fetch during prefill": _change(
        "machines/offer", "(RT.FETCH, GRANTED, STAY)", "(RT.FETCH, [RS.FINISHING], STAY)"
    ),
    "an offer whose lease ran out goes on": _change(
        "machines/offer",
        "(OT.LEASE_OUT, [OS.OFFERED, OS.SERVING], OS.STOPPING)",
        "(OT.LEASE_OUT, [OS.OFFERED, OS.SERVING], STAY)",
    ),
    "the last grant is not noted": _change(
        "machines/offer", "READING], RS.FINISHING)", "READING], RS.READING)"
    ),
    "a failed pull lets go of a source that is being read": _change(
        "machines/pull",
        "(ST.PULL_FAILED, [SS.COPYING], SS.STOPPING)",
        "(ST.PULL_FAILED, [SS.COPYING], SS.ENDED)",
    ),
    "a revoked invitation still holds its link": _change(
        "machines/pull", "(IT.PUSH_FAILED, [IS.INVITED], IS.REVOKED)", "(IT.PUSH_FAILED, [IS.INVITED], STAY)"
    ),
    "a refusal ends the next offer": _change(
        "machines/offer",
        "KS.AWAITED, KS.REMEMBERED], KS.REMEMBERED)",
        "KS.AWAITED, KS.REMEMBERED], KS.DECLINED)",
    ),
    "a closing engine goes on running": _change(
        "machines/shutdown", "(T.DRAIN, [S.RUNNING], S.DRAINING)", "(T.DRAIN, [S.RUNNING], STAY)"
    ),
    "no row for a connection after its link closed": _change(
        "machines/link", "(T.CONNECTED, (S.CLOSED,), STAY),", ""
    ),
}

HANDLERS = {
    "an offer ends before its sends": _change(
        "handlers/offers", "OfferState.STOPPING or offer.sends:", "OfferState.STOPPING:"
    ),
    "a failed copy counts as done": _change(
        "handlers/pulls", "if event.failure is not None and pull.state", "if False and pull.state"
    ),
    "a failed local copy succeeds": _remove(
        "handlers/copies", "copy.result = Result(Status.FAILED, event.failure)"
    ),
    "a cancelled local copy succeeds": _remove(
        "handlers/copies", "copy.result = result\n        ctx.emit(Stop(copy.job))"
    ),
    "a pull confirms before the last ready()": _change(
        "handlers/pulls", "    if not source.extents[0].final:\n", "    if False:\n"
    ),
    "a pull confirms when one layer is copied": _change(
        "handlers/pulls", "min(claim.copied) <", "max(claim.copied) <"
    ),
    "a pull reads what is not yet written": _change(
        "layout/plan", "min(written[layer], room[layer])", "min(source.stop, source.capacity, room[layer])"
    ),
    "a pull writes past its range": _change(
        "layout/plan", "min(written[layer], room[layer])", "written[layer]"
    ),
    "a plan starts in the wrong block": _change(
        "layout/plan", "origin = extent.start // layout.block_tokens", "origin = 0"
    ),
    "every rank reads the first heads": _change(
        "layout/plan", "head = part.head - layout.own_heads[0]", "head = 0"
    ),
    "a grant repeats known blocks": _change(
        "handlers/offers", "extent.blocks[reader.known[position] :]", "extent.blocks"
    ),
    "the last ready() loses its aux": _change("handlers/offers", "if call.aux is not None:", "if False:"),
    "layouts are not compared": _change(
        "handlers/extents", "if cause := layout.disagreement(", "if cause := None and layout.disagreement("
    ),
    "the first rank releases the offer": _change(
        "handlers/offers", "offer.released == offer.ranks and", "offer.released and offer.ranks and"
    ),
    "a withdrawing pull tells nobody": _remove(
        "handlers/pulls",
        "ctx.send(link, PullFailed(pull.id, status, cause, bool(source.extents)))",
    ),
    "a pull that had no grant ends a later offer": _change(
        "handlers/offers", "if withdraw.was_granted or reader.state not in GRANTED:", "if True:"
    ),
    "a retraction leaves its rank taken": _remove("handlers/offers", "offer.claimed.remove(reader.rank)"),
    "a quiet link is never doubted": _change("handlers/links", "        _doubt(ctx, link)", "        pass"),
    "a push to two servers succeeds": _change(
        "handlers/offers", "_left_out(offer) if offer.destinations else SUCCESS", "SUCCESS"
    ),
    "waiting readers do not renew the lease": _change(
        "handlers/offers", "max((offer.lease_ends_at, *renewals))", "offer.lease_ends_at"
    ),
    "a lease never runs out": _remove(
        "handlers/offers", "offer.lease_ends_at = ctx.now + ctx.core.settings.lease"
    ),
    "a pull's ready() starts no timeout": _change("handlers/pulls", "if not before[0].begun:", "if False:"),
    "nothing wakes the core": _remove("handlers/dispatch", "ctx.emit(Wake(due))"),
    "a failure is remembered for ever": _remove(
        "handlers/offers", "ctx.core.timers.set(key, ctx.now + duration)"
    ),
    "a lost link leaves its readers": _remove("handlers/links", "offers.fail_reader(ctx, reader, result)"),
    "a lost link leaves its invitations": _remove("handlers/links", "pulls.drop_invitation(ctx, invitation)"),
    "a closed link keeps its route": _remove("handlers/links", "del core.routes[link.address]"),
    "a silent peer is never given up": _remove("handlers/links", "routes.count_silence(ctx, link)"),
    "a cache is not exposed to its reader": _remove(
        "handlers/offers", "ctx.emit(Expose(link.id, extent.cache.id))"
    ),
    "one source's confirmation is enough": _change(
        "handlers/pulls", "if pull.confirmed == pull.source_count:", "if True:"
    ),
    "a pull confirms before every source has granted": _change(
        "handlers/pulls",
        "if pull.jobs or pull.held or pull.granted < pull.source_count:",
        "if pull.jobs or pull.held:",
    ),
    "a chosen source is not followed": _remove("handlers/pulls", "ctx.send(source.link, Follow(pull.id))"),
    "an event holds nothing back": _change("handlers/extents", "if not (fence or record.held):", "if True:"),
    "a later event opens an earlier one": _change(
        "handlers/extents", "while record.held and not record.held[0].fence:", "while record.held:"
    ),
    "a group decides at the first vote": _change(
        "handlers/groups", "    if tally.awaited:\n", "    if 0 in tally.awaited:\n"
    ),
    "a group agrees only on being finished": _change(
        "handlers/groups", "if vote.status is not Status.OK:", "if False:"
    ),
    "a lost rank does not fail its group": _remove(
        "handlers/groups", "_write_off(ctx, tally, member, result)"
    ),
    "a rank that never calls is awaited for ever": _change(
        "handlers/groups", "    if outcome.ok:\n", "    if False:\n"
    ),
    "a late rank is not halted": _remove("handlers/groups", "_tell_member(ctx, tally, member, Halt)"),
    "losing rank 0 fails nothing": _remove("handlers/groups", "_fail_alone(ctx, group, result, sparing)"),
    "close() cancels nothing": _remove("handlers/dispatch", "_cancel(ctx, operation, reasons.SHUT_DOWN)"),
}

MUTATIONS = NECESSARY_RULES | TABLES | HANDLERS
