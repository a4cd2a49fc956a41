"""The simulator and the search prove things of the twin. These hold the C to the same."""

import contextlib
import random
from collections import Counter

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
