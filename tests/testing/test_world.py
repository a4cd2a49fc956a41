"""The simulated world by itself: what becomes pending, and what it refuses to carry out."""

import pytest

from fsmkv import Status
from fsmkv.entities import effects, events, messages
from fsmkv.entities.records import Settings
from fsmkv.handlers.context import EngineContext
from fsmkv.testing import BreachError
from fsmkv.testing.world import Process, message_in

SETTINGS = Settings(lease=30.0, timeout=60.0)


class Watched(Process):
    def __init__(self, name):
        super().__init__(name, f"{name}:1", SETTINGS)
        self.statuses = []

    def on_report(self, operation, outcome):
        self.statuses.append(outcome.status)


@pytest.fixture
def dialer():
    process = Watched("dialer")
    process.submit(events.LinkCalled(process.new_number(), "link", ("listener:1",), 5.0))
    return process


@pytest.fixture
def end(dialer):
    """The dialer's, with the listener's welcome on its way there."""
    near = dialer.connect(*dialer.dials.values(), Watched("listener"), "tcp")
    near.deliver()
    near.other.deliver()
    return near


def test_nothing_happens_until_it_is_chosen(dialer, end):
    assert (dialer.dials, dialer.statuses) == ({}, [])
    assert [message_in(event) for event in end.arriving] == [messages.Welcome()]
    end.deliver()
    assert dialer.statuses == [Status.OK]


def test_a_hang_up_follows_what_was_said(end):
    end.other.process.exit()
    assert list(end.arriving) == [end.received(messages.Welcome()), end.closed()]


def test_a_cut_loses_what_was_said_and_what_is_said_after(end):
    end.cut()
    end.other.send(messages.Beat())
    assert (list(end.arriving), list(end.other.arriving)) == ([end.closed()], [end.other.closed()])


def test_bytes_that_are_no_message_cost_the_link(end):
    end.deliver()
    end.hear(end.parsed(b"\xc1"))
    assert not end.is_open


@pytest.mark.parametrize(
    ("effect", "error", "words"),
    [
        (effects.SendMessage(99, messages.Beat()), BreachError, "no such link"),
        (effects.Stop(99), BreachError, "no such link, cache or job"),
        (object(), NotImplementedError, "does not know object"),
    ],
)
def test_an_effect_that_cannot_be_carried_out_is_never_passed_over(monkeypatch, dialer, effect, error, words):
    def step(core, now, event):
        ctx = EngineContext(core, now)
        ctx.emit(effect)
        return ctx

    monkeypatch.setattr("fsmkv.handlers.dispatch.step", step)
    with pytest.raises(error, match=words):
        dialer.tick()
