"""The search passes the real handlers, and fails them without any one of the rules that they rest on."""

import pytest

from fsmkv.entities.effects import Stop
from fsmkv.entities.messages import Confirm, Confirmed
from fsmkv.handlers import dispatch, offers, pulls, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.machines.offer import OPEN
from fsmkv.machines.pull import PULL, PullState, PullTrigger
from fsmkv.testing.search import QUICK, explore, main, search
from fsmkv.testing.side import Configuration

pytestmark = pytest.mark.slow

IN_PLACE, STREAMED = Configuration(), Configuration(streamed=True)
each_way = pytest.mark.parametrize("way", [IN_PLACE, STREAMED], ids=lambda way: way.name)


def violation(configuration):
    exploration = explore(configuration)
    assert not exploration.ok
    return exploration.violation


def lose_stops(monkeypatch, owner):
    def emit(ctx, effect):
        if not (isinstance(effect, Stop) and type(ctx.core.jobs[effect.job]).__name__ == owner):
            ctx.effects.append(effect)

    monkeypatch.setattr(EngineContext, "emit", emit)


def skip_confirmation(monkeypatch):
    confirm = pulls._confirm_if_copied

    def succeed_unasked(ctx, pull):
        confirm(ctx, pull)
        if pull.state is PullState.CONFIRMING:
            pulls.on_confirmed(ctx, pull.sources[0].link, Confirmed(pull.id))

    monkeypatch.setattr(pulls, "_confirm_if_copied", succeed_unasked)


def test_the_quick_search_finds_nothing_and_reaches_the_races():
    explorations = search()
    assert [str(exploration) for exploration in explorations if not exploration.ok] == []
    assert len(explorations) == len(QUICK)
    assert all(exploration.states > 5000 for exploration in explorations)
    assert frozenset().union(*(exploration.rows for exploration in explorations)) >= {
        ("pull", "CONFIRMING", "CONFIRMED"),
        ("pull", "CONFIRMING", "OFFER_ENDED"),
        ("pull", "COPYING", "DEADLINE"),
        ("pull", "COPYING", "COPY_FAILED"),
        ("pull", "DRAINING", "LINK_LOST"),
        ("offer", "SERVING", "LEASE_OUT"),
        ("offer", "SERVING", "DEADLINE"),
        ("reader", "ENDED", "COMMIT"),
        ("offer", "CLOSING", "COMMIT"),
        ("offer", "STOPPING", "SENT"),
        ("reader", "READING", "FETCH"),
        ("pull source", "STOPPING", "JOBS_ENDED"),
        ("key", "AWAITED", "OFFER"),
        ("server link", "LINKED", "SILENCE"),
        ("client link", "LINKED", "VIOLATION"),
    }


@pytest.mark.parametrize(
    "options", [{"push": True}, {"receiver_waits": True}, {"pulls": 2}, {"keep": True}], ids=str
)
def test_other_callers_break_nothing(options):
    exploration = explore(Configuration(faults=0, **options))
    assert exploration.ok, str(exploration)


@each_way
def test_it_needs_confirmation_after_the_copy(monkeypatch, way):
    skip_confirmation(monkeypatch)
    assert violation(way).startswith("invariant 2: the pull succeeded with")


@each_way
def test_it_needs_an_ended_offer_to_refuse(monkeypatch, way):
    def confirm_anything(ctx, link, confirm):
        if confirm.pull not in link.readers:
            ctx.send(link, Confirmed(confirm.pull))
        offers.on_confirm(ctx, link, confirm)

    monkeypatch.setattr(offers, "_tell_ended", lambda *_: None)
    monkeypatch.setitem(dispatch._ON_MESSAGE, Confirm, confirm_anything)
    assert violation(way).startswith("invariant 2")


def test_it_needs_the_source_to_stop_its_sends(monkeypatch):
    lose_stops(monkeypatch, "Offer")
    assert violation(STREAMED).startswith("invariant 4")


def test_it_needs_the_source_to_wait_for_its_sends(monkeypatch):
    finish = offers._report_if_stopped

    def finish_at_once(ctx, offer):
        if offer.state not in OPEN:
            offer.sends.clear()
        finish(ctx, offer)

    monkeypatch.setattr(offers, "_report_if_stopped", finish_at_once)
    assert violation(STREAMED).startswith("invariant 3")


@each_way
def test_it_needs_the_receiver_to_stop_alone(monkeypatch, way):
    lose_stops(monkeypatch, "PullSource")
    assert violation(way).startswith("invariant 4")


def test_it_needs_the_receiver_to_drain(monkeypatch):
    monkeypatch.setitem(PULL.exits[PullState.COPYING], PullTrigger.CANCEL, PullState.ENDED)
    assert violation(IN_PLACE).startswith("invariant 3")


@pytest.mark.parametrize("side", ["offer", "pull"])
def test_it_needs_deadlines_that_nothing_renews(monkeypatch, side):
    heard = routes.heard

    def renew_deadlines(ctx, link):
        heard(ctx, link)
        if side == "pull":
            for source in link.sources.values():
                ctx.core.timers.set(source.pull, ctx.now + source.pull.timeout)
        else:
            for reader in link.readers.values():
                if offer := ctx.core.offers.get(reader.want.key):
                    offer.deadline = ctx.now + ctx.core.settings.timeout

    monkeypatch.setattr(routes, "heard", renew_deadlines)
    assert violation(IN_PLACE).startswith("invariant 1: if its peer sent only beats")


def test_it_sees_a_read_of_what_is_not_written(monkeypatch):
    monkeypatch.setattr(plan, "frontier", lambda source, target, *_: target.usable())
    assert violation(Configuration(source_waits=True)).startswith("invariant 5")


def test_it_sees_a_state_that_changes_outside_the_tables(monkeypatch):
    def jump(ctx, record, trigger):
        record.state = record.table.next(record.state, trigger, record.id)

    monkeypatch.setattr(EngineContext, "advance_for_peer", jump)
    assert violation(Configuration(faults=0)).startswith("invariant 6")


def test_it_sees_a_reader_that_is_never_let_go(monkeypatch):
    monkeypatch.setattr(pulls, "_tell_source", lambda ctx, source, culprit: None)
    assert violation(IN_PLACE) == "invariant 7: all is over, and P holds an awaited key"


def test_it_sees_a_reason_without_the_key(monkeypatch):
    monkeypatch.setattr(reasons, "sentence", lambda *_: "It failed.")
    assert violation(IN_PLACE).startswith("invariant 8")


def test_it_sees_a_missing_row(monkeypatch):
    monkeypatch.delitem(PULL.exits[PullState.DRAINING], PullTrigger.OFFER_ENDED)
    assert "no row for OFFER_ENDED in state DRAINING" in violation(IN_PLACE)


def test_a_violation_is_told_by_its_shortest_history(monkeypatch):
    skip_confirmation(monkeypatch)
    headline, *history = str(explore(Configuration(faults=0))).splitlines()
    assert headline.startswith("in place, no faults: invariant 2")
    assert history == [
        "  1. P offers: offer WRITING; offer OFFERED.",
        "  2. D pulls: pull ASKING; pull source ASKING; tells Want.",
        "  3. P receives Want: tells Grant.",
        "  4. P cancels: offer CLOSING; offer STOPPING; offer ENDED; key REMEMBERED; tells Ended; "
        "reports CANCELLED; reuses the blocks.",
        "  5. D receives Grant: pull MATCHED; pull source GRANTED; pull source COPYING; pull COPYING.",
        "  6. D takes in another request's bytes.",
        "  7. D takes in another request's bytes.",
        "  8. D sees its job finish: pull source GRANTED; pull MATCHED; pull source COPIED; pull CONFIRMING; "
        "pull source CONFIRMING; pull source ENDED; pull ENDED; tells Confirm; reports OK; "
        "reuses the blocks.",
    ]


def test_a_search_that_outgrows_its_limit_does_not_pass(monkeypatch):
    monkeypatch.setattr("fsmkv.testing.search._MOST_STATES", 100)
    assert violation(IN_PLACE) == "the search did not end within 100 states"


def test_the_command_counts_states_and_fails_on_a_violation(monkeypatch, capsys):
    monkeypatch.setattr("fsmkv.testing.search.FULL", [Configuration(faults=0)])
    assert main() == 0
    assert capsys.readouterr().out.endswith(" states in all\n")
    skip_confirmation(monkeypatch)
    assert main() == 1
