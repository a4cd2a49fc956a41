import pytest

from fsmkv.machines import ALL_TABLES, TABLES
from fsmkv.machines.group import MEMBER, MemberState
from fsmkv.machines.offer import OFFER, READER, OfferState, OfferTrigger, ReaderState, ReaderTrigger
from fsmkv.machines.pull import PULL, PULL_SOURCE, PullState, PullTrigger, SourceState, SourceTrigger
from fsmkv.machines.table import MissingRowError

each_table = pytest.mark.parametrize("table", ALL_TABLES, ids=lambda table: table.name)


def reachable(table, state):
    found = {state}
    while more := {to for (source, _), to in table.rows.items() if source in found} - found:
        found |= more
    return found


@each_table
def test_the_lookup_agrees_with_the_transitions_machine(table):
    class Model:
        pass

    model = Model()
    table.machine.add_model(model)
    try:
        for (state, trigger), destination in table.rows.items():
            table.machine.set_state(state.name, model)
            model.trigger(trigger.name)
            assert model.state == destination.name
    finally:
        table.machine.remove_model(model)
    assert len(table.machine.get_transitions()) == len(table.rows)


@each_table
def test_no_row_has_a_guard_or_a_callback(table):
    assert not any(row.conditions or row.before or row.after for row in table.machine.get_transitions())


def test_a_member_can_always_be_lost_and_join_again():
    """It lasts as long as its engine, and so has no end."""
    assert all(reachable(MEMBER, state) == set(MemberState) for state in MemberState)


@pytest.mark.parametrize(
    "table", [each for each in TABLES if each is not MEMBER], ids=lambda table: table.name
)
def test_every_state_can_reach_the_end(table):
    final = list(type(table.initial))[-1]
    assert all(final in reachable(table, state) for state in reachable(table, table.initial))
    assert reachable(table, final) == {final}


def test_a_missing_row_names_the_entity_the_state_and_the_trigger():
    with pytest.raises(MissingRowError, match="pull 7 has no row for CONFIRMED in state COPYING"):
        PULL.next(PullState.COPYING, PullTrigger.CONFIRMED, 7)


def test_only_the_end_of_its_copy_ends_a_copying_pull():
    busy = (PullState.COPYING, PullState.DRAINING)
    enders = {
        trigger for (state, trigger), to in PULL.rows.items() if state in busy and to is PullState.ENDED
    }
    assert enders == {PullTrigger.COPIED}


def test_only_an_offer_that_may_be_whole_and_on_the_board_has_commits():
    committing = {state for state, trigger in OFFER.rows if trigger is OfferTrigger.COMMIT}
    assert committing == {OfferState.OFFERED, OfferState.SERVING, OfferState.CLOSING}


def test_an_offer_stops_only_once_it_is_off_the_board():
    stopping = OfferState.STOPPING
    ways_in = {trigger for (state, trigger), to in OFFER.rows.items() if to is stopping and state is not to}
    assert ways_in == {OfferTrigger.RELEASED, OfferTrigger.UNPUBLISHED}


def test_only_a_reader_with_a_grant_commits():
    committing = {state for state, trigger in READER.rows if trigger is ReaderTrigger.COMMIT}
    assert committing - {ReaderState.ENDED} == {ReaderState.READING}


def test_only_the_end_of_its_jobs_lets_go_of_a_source_that_is_being_read():
    busy = (SourceState.COPYING, SourceState.STOPPING)
    leaving = {
        trigger for (state, trigger), to in PULL_SOURCE.rows.items() if state in busy and to not in busy
    }
    assert leaving == {SourceTrigger.JOBS_ENDED}
