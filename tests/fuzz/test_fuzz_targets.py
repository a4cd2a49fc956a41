"""The targets of `make fuzz`, for a few seeded seconds and without the sanitizers."""

import contextlib

import greeting_target
import message_target
import native_target
import pytest
from board import twins
from fuzzed_process import Mover
from hypothesis import given, settings
from scripts import scripts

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
@pytest.mark.parametrize("key", ["whole", "pushed", "pair"])
def test_undisturbed_transfers_succeed_so_the_fuzzer_starts_from_live_ones(mover, fetches, source, key):
    pair = message_target.play(mover, bytes([fetches, 0, 0, source, message_target.KEYS.index(key)]))
    outcomes = [
        outcome for each in pair.processes for outcome in each.outcomes.values() if outcome.key == key
    ]
    assert [outcome.ok and outcome.nbytes > 0 for outcome in outcomes] == [True, True]
