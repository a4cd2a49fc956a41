"""The simulator and the search prove things of the twin. These hold the C to the same."""

import contextlib
import random
from collections import Counter

import pytest
from board import twins
from board.rig import Rig
from fuzz.choices import Choices
from fuzz.scripts import scripts
from hypothesis import given, settings

from fsmkv.entities import effects, events, messages
from fsmkv.testing.board import Board


@settings(max_examples=2 * settings.default.max_examples)
@given(script=scripts(1500))
def test_the_board_and_its_twin_give_the_same_answers_bytes_and_news(script):
    twins.play(script)


def test_the_scripts_reach_every_kind_of_answer_and_news():
    seen = sum((twins.play(random.Random(seed).randbytes(1500)) for seed in range(20)), Counter())
    assert {kind for kind, count in seen.items() if count >= 20} == {
        *(messages.Grant, messages.Confirmed, events.Found, events.Sending, events.Committed),
        *(events.Received, events.LinkBroke, events.Forfeited, events.Unpublished),
    }


@pytest.mark.parametrize(
    "closings",
    [
        [effects.CloseTurn(2, 0, reopens=True)],
        [effects.CloseTurn(2, 0, reopens=False)],
        [effects.Forfeit(2, 1, 2, 0, peer=9)],
        [effects.Forfeit(2, 1, 2, 0, peer=9), effects.CloseTurn(2, 0, reopens=True)],
    ],
    ids=["given back", "failed", "forfeited", "forfeited and given back"],
)
def test_a_contender_is_granted_once_though_its_turn_closes_before_the_core_hears(closings):
    with contextlib.closing(Rig(twins.LAYERS)) as rig:
        both = twins.Twins(rig, Board(), Choices(b""), is_rough=False)
        both.decide(effects.Publish(2, "key", 2, (effects.PublishedExtent(2, b"", 0, 0, ()),), True, b""))
        both.say(1, messages.Beat())  # which connects it
        admit = effects.Admit(1, messages.Want(7, "key", 0, 2))
        for effect in admit, *closings, admit:
            both.decide(effect)
        assert both.seen[events.Found] == 1
        both.decide(effects.Admit(1, messages.Want(8, "key", 0, 2)))
        assert both.seen[events.Found] == 2


def test_a_complete_turn_that_is_given_back_must_be_completed_again():
    """A withdrawal crosses its commit. The scripts seldom come to this."""
    with contextlib.closing(Rig(twins.LAYERS)) as rig:
        both = twins.Twins(rig, Board(), Choices(b""), is_rough=False)
        both.decide(effects.Publish(2, "key", 2, (effects.PublishedExtent(2, b"", 0, 0, ()),), True, b""))
        for pull in range(4):
            both.say(1, messages.Want(pull, "key", 0, 1))
            both.say(1, messages.Confirm(pull, 0))
            if pull == 0:
                both.decide(effects.CloseTurn(2, 0, reopens=True))
        assert both.seen[events.Committed] == 3
