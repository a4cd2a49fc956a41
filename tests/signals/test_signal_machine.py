"""The layer-signal machine against simulated producers, and its traces."""

import json
import random
import time

import attrs
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from fsmkv.cli.main import app
from fsmkv.entities import signals
from fsmkv.handlers import signals as handlers
from fsmkv.machines.signals import LAYER_SIGNAL
from fsmkv.node.signals import words as words_module
from fsmkv.testing import BreachError
from fsmkv.testing.coverage import rows_never_reached, rows_taken
from fsmkv.testing.signals import MOVES, SETTINGS, SlotsRun, WordsRun, run_signals
from fsmkv.trace import replay
from fsmkv.trace.node import RELAY_KIND, SIGNALLED_FIRST
from fsmkv.trace.record import MIN_TRACE_BYTES, Recorder
from support.contents import LAYOUT, PATIENCE, outcome_of
from support.signals import Declarations

SEEDS = range(300)


@given(st.sampled_from([WordsRun, SlotsRun]), st.integers(0), st.booleans(), st.integers(0, 2 * MOVES))
def test_nothing_is_declared_early_and_every_request_ends(kind, seed, has_faults, moves):
    run = kind(random.Random(seed), has_faults=has_faults)
    run.play(moves)
    assert run.core.requests == {}


def test_every_row_is_reached():
    steps = (step for seed in SEEDS for entry in run_signals(seed).entries for step in entry.steps)
    assert rows_never_reached(rows_taken(steps), [LAYER_SIGNAL]) == []


def layer_first(read_step, read_layer):
    layer = read_layer()
    return read_step(), layer


def any_signal_in_the_slot(ctx, request, signal, catch_up=handlers._catch_up_with_slot):
    catch_up(ctx, request, attrs.evolve(signal, sent_after=request.since))


WEAK_SPOTS = {
    "torn read": (words_module, "read_pair", layer_first),
    "wrap": (handlers, "HALF_THE_STEPS", signals.STEPS - 1),
    "unseen restart": (words_module.WordReader, "_adopt", lambda *_: None),
    "reused slot": (handlers, "_catch_up_with_slot", any_signal_in_the_slot),
}


@pytest.mark.parametrize("weak_spot", WEAK_SPOTS)
def test_the_simulation_finds_each_weak_spot_that_is_put_back(monkeypatch, weak_spot):
    monkeypatch.setattr(*WEAK_SPOTS[weak_spot])
    with pytest.raises(BreachError):
        list(map(run_signals, SEEDS))


def record(entries, path, limit=1 << 30):
    core, recorder = signals.RelayCore(SETTINGS), Recorder(path, limit, RELAY_KIND)
    recorder.begin(core, path.name, "simulated", 0.0, 0.0)
    for entry in entries:
        recorder.record(entry.event, handlers.step(core, entry.time, entry.event))
    recorder.close()
    return path


@pytest.mark.parametrize("kind", [WordsRun, SlotsRun])
def test_a_long_trace_is_rotated_and_replays_from_its_snapshot(tmp_path, kind):
    run = kind(random.Random(1), has_faults=True)
    run.play(20 * MOVES)
    result = replay(record(run.entries, tmp_path / "relay.jsonl", MIN_TRACE_BYTES))
    assert (result.divergence, result.breaches, result.notes, result.open) == (None, [], [], [])
    assert result.processes[0].dropped > 0
    assert result.statuses["OK"] > 0


@pytest.mark.parametrize("seed", range(2, 6))
def test_a_snapshot_at_any_moment_is_the_core(seed):
    core = signals.RelayCore(SETTINGS)
    for entry in run_signals(seed).entries:
        handlers.step(core, entry.time, entry.event)
        assert RELAY_KIND.restore(msgspec.json.decode(msgspec.json.encode(RELAY_KIND.take(core)))) == core


def test_replay_catches_an_early_layer_though_the_core_agrees(tmp_path, monkeypatch):
    entries = run_signals(1).entries
    monkeypatch.setattr(handlers, "_catch_up_with_slot", any_signal_in_the_slot)
    result = replay(record(entries, tmp_path / "relay.jsonl"))
    assert result.divergence is None
    assert {breach.invariant for breach in result.breaches} == {SIGNALLED_FIRST}


def test_a_relays_trace_is_told_beside_the_engines(words, make_engine, tmp_path):
    prefill, decode = (make_engine(record=tmp_path / f"{name}.jsonl") for name in ("prefill", "decode"))
    offer = prefill.offer("prompt", prefill.allocate(LAYOUT, 1), [0], ready=False)
    pull = decode.pull(prefill.address, "prompt", decode.allocate(LAYOUT, 1), [0])
    with words.relay(LAYOUT, record=tmp_path / "relay.jsonl") as relay, words.producer() as producer:
        step = producer.begin_step()
        producer.layer_done(0)
        written = relay.follow(offer, step)
        relay.follow(Declarations("left"), step + 1)
        relay._recorder.writer.flush()
        waits = {story.key: story.waits_for for story in replay(tmp_path / "relay.jsonl").open}
        assert waits == {"prompt": "the signal for its next layer", "left": "prefill's first signal"}
        producer.layer_done(LAYOUT.layers - 1)
        written.result(PATIENCE)
        relay.close()
    assert outcome_of(pull).ok
    prefill.close()
    decode.close()

    result = CliRunner().invoke(app, ["replay", str(tmp_path), "--key", "prompt", "--json"])
    document = json.loads(result.stdout)
    assert (result.exit_code, document["statuses"]) == (0, {"OK": 3, "CANCELLED": 1})
    (attempt,) = document["attempts"]
    states = {side["process"]: [each["state"] for each in side["states"]] for side in attempt}
    assert (states.keys(), states["relay"]) == ({"prefill", "decode", "relay"}, ["WAITING", "STREAMING"])
    assert abs(attempt[-1]["began_at"] - time.time()) < 10 * PATIENCE
    assert document["failed"][0]["reason"] == "The signals for 'left' stopped: the relay was closed."
