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


def _insert(file, line, before_it):
    return _change(file, line, before_it + line)


def _instead_of_confirming(statement):
    return [
        *_change("handlers/pulls", "ctx.send(source.link, Confirm(pull.id, source.nbytes))", statement),
        # The outcome empties the dictionary.
        *_change(
            "handlers/pulls",
            "pull.sources.values():\n        ctx.advance(source, SourceTrigger.CONFIRM)",
            "list(pull.sources.values()):\n        ctx.advance(source, SourceTrigger.CONFIRM)",
        ),
    ]


_AS_IF_CONFIRMED = "on_confirmed(ctx, source.link, Confirmed(pull.id))"
_ANSWERING_A_CONFIRM = "            case messages.Confirm() if reader and"
# Otherwise the news that an offer has ended reaches its reader ahead of any wrong answer.
_NO_DISMISSAL = _remove(
    "handlers/offers", "_tell_ended(ctx, reader.link, reader.want.pull, _for_others(result))"
)

# Without any one of these, the promises break on some transport.
NECESSARY_RULES = {
    "no confirming after the copy": _instead_of_confirming(_AS_IF_CONFIRMED),
    "an ended offer still confirms": [
        *_NO_DISMISSAL,
        *_insert(
            "testing/board",
            _ANSWERING_A_CONFIRM,
            "            case messages.Confirm() if not reader:\n"
            "                return [SendMessage(link, messages.Confirmed(message.pull))]\n",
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

# Each is whole enough to raise nothing and take only rows that exist, so that a broken promise must show it.
HAZARDS_OF_THE_BOARD = {
    "the receiver commits before the copy": [
        *_insert(
            "handlers/pulls",
            "    ctx.emit(Read(job,",
            "    ctx.send(source.link, Confirm(pull.id, 0))\n",
        ),
        # Negative `moves` stand for an answer that came during the copy.
        *_insert(
            "handlers/pulls",
            "        ctx.advance_for_peer(source, SourceTrigger.CONFIRMED)",
            "        if source.state is not SourceState.CONFIRMING:\n"
            "            source.moves = -1\n"
            "            return\n",
        ),
        *_instead_of_confirming(f"source.moves < 0 and {_AS_IF_CONFIRMED}"),
    ],
    "blocks go back before the board has closed": [
        *_change(
            "handlers/offers",
            "        _wind_up(ctx, offer, result)\n",
            "        _wind_up(ctx, offer, result)\n"
            "        ctx.advance(offer, OfferTrigger.UNPUBLISHED)\n"
            "        _report_if_stopped(ctx, offer)\n",
        ),
        *_insert("handlers/offers", '    """The board has settled the race', "    return\n"),
        *(
            edit
            for signature, news in [
                ("found: Found) -> None:\n    offer = cast", "found"),
                ("event: Committed) -> None:\n", "event"),
            ]
            for edit in _change(
                "handlers/offers",
                signature,
                signature.replace("\n", f"\n    if {news}.offer not in ctx.core.operations: return\n"),
            )
        ),
    ],
    "a reused slot takes an old reader's commit": [
        *_NO_DISMISSAL,
        *_insert("testing/board", "    next_job: int =", "    former: list[Reader] = attrs.Factory(list)\n"),
        *_insert(
            "testing/board",
            "        self.offers.pop(offer, None)\n",
            "        self.former += [reader for reader in self.readers if reader.offer == offer]\n",
        ),
        *_insert(
            "testing/board",
            _ANSWERING_A_CONFIRM,
            "            case messages.Confirm() if not reader:\n"
            "                for old in self.former:\n"
            "                    later = old.want.pull == message.pull and self._named(old.want.key)\n"
            "                    if later and self._find(link, later, old.want, is_admitted=False):\n"
            "                        return self._commit(self.readers[-1], message)\n",
        ),
    ],
    "a dead source counts as confirming": _insert(
        "handlers/links",
        "        pulls.fail(ctx, source.pull, PullTrigger.LINK_LOST, result, source)\n    # Ending one",
        '        if source.state == "confirming":\n'
        "            pulls.on_confirmed(ctx, link, pulls.Confirmed(source.pull.id))\n"
        "            continue\n",
    ),
    "a withdrawn turn's stale commit is counted": _change(
        "handlers/offers", " and event.generation == _turn(ctx, offer, event.turn).generation:", ":"
    ),
}

# The search alone must find these, each in a `Configuration` with these options.
FOR_THE_SEARCH = {
    "the receiver commits before the copy": {"faults": 0},
    "blocks go back before the board has closed": {"faults": 0},
    "a reused slot takes an old reader's commit": {"offers": 2, "pulls": 2, "faults": 0},
    "a dead source counts as confirming": {},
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
        "machines/offer", "(OT.SENT, [*OPEN, *_ENDING], STAY)", "(OT.SENT, OPEN, STAY)"
    ),
    "no row for a fetch": _change("machines/offer", "(RT.FETCH, [RS.READING], STAY),", ""),
    "an offer whose lease ran out goes on": [
        *_change(
            "machines/offer",
            "(OT.LEASE_OUT, [OS.OFFERED, OS.SERVING], OS.CLOSING)",
            "(OT.LEASE_OUT, [OS.OFFERED, OS.SERVING], STAY)",
        ),
        # Else its timer would fire for ever within one step, and no check would return.
        *_insert("handlers/offers", "        lapse = ", "        offer.lease_ends_at = NEVER\n"),
    ],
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
        "handlers/pulls", "    if event.failure is None:\n", "    if True:\n"
    ),
    "a failed local copy succeeds": _remove(
        "handlers/copies", "copy.result = Result(Status.FAILED, event.failure)"
    ),
    "a cancelled local copy succeeds": _remove(
        "handlers/copies", "copy.result = result\n        ctx.emit(Stop(copy.job))"
    ),
    "a pull confirms before the last ready()": _change(
        "handlers/pulls", "source.backlog or not source.extents[0].final:", "source.backlog:"
    ),
    "a pull confirms when one layer is copied": _change("layout/plan", "min(copied) <", "max(copied) <"),
    "a pull reads what is not yet written": _change(
        "layout/plan", "min(written[layer], room[layer])", "min(source.stop, source.capacity, room[layer])"
    ),
    "a pull writes past its range": _change(
        "layout/plan", "min(written[layer], room[layer])", "written[layer]"
    ),
    "a plan starts in the wrong block": _change("layout/plan", "extent.rows(0)[0]", "0"),
    "every rank reads the first heads": _change("layout/plan", "part.head - held.head", "0"),
    "state moves before its last chunk": _change(
        "layout/plan", "0 < written[layer] == source.end", "0 < written[layer]"
    ),
    "a row moves before it is full": _change("layout/extent", "self.final or size == 1", "True"),
    "every context rank reads the first one's rows": _change(
        "layout/extent", "Dealing(layout.cp, layout.cp_rank,", "Dealing(layout.cp, 0,"
    ),
    "a grant repeats known blocks": _change("testing/board", "each.blocks[known:]", "each.blocks"),
    "the last grant is not noted": _change("testing/board", "new, more.final)", "new, old.final)"),
    "the last ready() loses its aux": _change("handlers/offers", "if call.aux is not None:", "if False:"),
    "layouts are not compared": _change(
        "handlers/extents", "if cause := layout.disagreement(", "if cause := None and layout.disagreement("
    ),
    "the first rank releases the offer": [
        *_change("handlers/offers", "len(turn.committed) == turn.ranks:", "len(turn.committed) == 1:"),
        *_change("testing/board", "0 < self.ranks == self.committed", "0 < self.committed"),
    ],
    "a failing pull tells nobody": _remove(
        "handlers/pulls",
        "ctx.send(link, GiveBack(pull.id) if result.spares_offers else failed)",
    ),
    "a pull that had no grant ends a later offer": _change(
        "handlers/offers", "if message.was_granted or reader.state is not ReaderState.READING:", "if True:"
    ),
    "a retraction leaves its rank taken": _remove(
        "testing/board", "offer.turns[reader.turn].places.remove(reader.want.rank)"
    ),
    "a quiet link is never doubted": _change("handlers/links", "        _doubt(ctx, link)", "        pass"),
    "a push to two servers succeeds": _change(
        "handlers/offers",
        "_left_out(offer) if offer.destinations and not offer.given_back else SUCCESS",
        "SUCCESS",
    ),
    "waiting readers do not renew the lease": _change(
        "handlers/offers", "max((offer.lease_ends_at, *renewals))", "offer.lease_ends_at"
    ),
    "a lease never runs out": _change(
        "handlers/offers",
        "if offer.receivers:\n            offer.lease_ends_at =",
        "if False:\n            offer.lease_ends_at =",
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
    "a cache is not exposed to its reader": _remove("handlers/offers", "ctx.emit(Expose(link.id, cache.id))"),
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
        "handlers/groups", "if vote.status is Status.OK:", "if True:"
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

MUTATIONS = NECESSARY_RULES | HAZARDS_OF_THE_BOARD | TABLES | HANDLERS
