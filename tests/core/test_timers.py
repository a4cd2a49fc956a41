from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from fsmkv.entities.records import NEVER, Timers


@given(st.lists(st.tuples(st.integers(0, 5), st.one_of(st.just(NEVER), st.integers(0, 9))), max_size=300))
def test_each_record_comes_due_once_at_its_latest_time(settings):
    timers, records = Timers(), [SimpleNamespace(id=number) for number in range(6)]
    for number, at in settings:
        timers.set(records[number], at)
    expected = sorted((at, number) for number, at in dict(settings).items() if at != NEVER)
    came_due = []
    for now in range(10):
        while record := timers.pop_due(now):
            came_due.append((now, record.id))
    assert came_due == expected


def test_cleared_timers_do_not_pile_up():
    timers = Timers()
    timers.set(SimpleNamespace(id=-1), 0.0)
    for number in range(10_000):
        record = SimpleNamespace(id=number)
        timers.set(record, 60.0)
        timers.clear(record)
    assert len(timers._heap) < 100
