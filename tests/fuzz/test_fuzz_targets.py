"""The targets of `make fuzz`, for a few seeded seconds and without the sanitizers."""

import contextlib
from typing import get_args

import greeting_target
import message_target
import native_target
import pytest
from board import twins
from fuzzed_process import Mover
from hypothesis import given, settings
from scripts import scripts

from fsmkv.entities import messages

SCRIPTS = scripts(300)


@pytest.fixture(scope="module")
def mover():
    with contextlib.closing(Mover()) as mover:
        yield mover


@settings(max_examples=3 * settings.default.max_examples)
@given(script=SCRIPTS)
def test_a_bad_message_costs_at_most_its_link(mover, script):
    message_target.play(mover, script)


@settings(max_examples=3 * settings.default.max_examples)
@given(script=SCRIPTS)
def test_a_bad_greeting_is_only_refused(script):
    greeting_target.play(script)


@pytest.mark.slow
@settings(max_examples=2 * settings.default.max_examples)
@given(script=SCRIPTS)
def test_the_extension_refuses_a_job_or_does_exactly_that_job(script):
    native_target.play(script)


@given(script=scripts(1000))
def test_the_board_answers_only_what_its_twin_would_whatever_the_bytes(script):
    twins.play_roughly(script)


@pytest.mark.parametrize("fetches", [0, 1])
@pytest.mark.parametrize("source", [0, 1])
@pytest.mark.parametrize("key", ["whole", "pushed", "pair", "hybrid"])
def test_undisturbed_transfers_succeed_so_the_fuzzer_starts_from_live_ones(mover, fetches, source, key):
    pair = message_target.play(mover, bytes([fetches, 0, 0, source, message_target.KEYS.index(key)]))
    outcomes = [
        outcome for each in pair.processes for outcome in each.outcomes.values() if outcome.key == key
    ]
    assert [outcome.ok and outcome.nbytes > 0 for outcome in outcomes] == [True, True]


@pytest.mark.parametrize("fetches", [0, 1])
def test_a_context_parallel_rank_gets_its_rows(mover, fetches):
    pair = message_target.play(mover, bytes([fetches, 0, 0, 0, message_target.KEYS.index("dealt")]))
    (outcome,) = (each for each in pair.processes[1].outcomes.values() if each.key == "dealt")
    assert (outcome.ok, outcome.nbytes) == (True, 5 * 4)  # the odd tokens from 3 to 11


def test_every_kind_of_message_is_forged(mover):
    forgeries = message_target.play(mover, b"").forgeries(0)
    assert set(map(type, forgeries)) == set(get_args(messages.AnyMessage))
