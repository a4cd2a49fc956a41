"""A core restored from a snapshot, taken at any moment, must go on exactly as the original does."""

import random

import msgspec
import pytest

from fsmkv.handlers.dispatch import step
from fsmkv.testing.runs import run_seed
from fsmkv.trace import kinds
from fsmkv.trace.format import encode, with_aux_placeholders


@pytest.mark.timeout(600)  # it only computes, so a busy machine stretches it manifold
@pytest.mark.parametrize("share", [0.02, pytest.param(0.1, marks=pytest.mark.slow)])
def test_a_restored_core_gives_the_same_answers(monkeypatch, share):
    chance, compared, restored = random.Random(0), [], set()

    def step_twins(core, now, event):
        if chance.random() > share:
            return step(core, now, event)
        snapshot = kinds.take(core)
        restored.update(name for name, _ in snapshot)
        twin = kinds.restore(msgspec.json.decode(with_aux_placeholders(encode(snapshot))))
        ctx, twins_ctx = step(core, now, event), step(twin, now, event)
        assert twins_ctx.steps == ctx.steps
        assert comparable(twins_ctx.effects) == comparable(ctx.effects)
        assert comparable(kinds.take(twin)) == comparable(kinds.take(core))
        compared.append(type(event))
        return ctx

    monkeypatch.setattr("fsmkv.handlers.dispatch.step", step_twins)
    for seed in range(12):
        run_seed(seed)
    assert len(set(compared)) > 15
    assert restored == set(kinds._RECORDS)


def comparable(value):
    return without_aux(msgspec.json.decode(encode(value)))


def without_aux(value):
    """The twin holds a placeholder for each aux."""
    if type(value) is list:
        return value[1:-1] if value[:1] == ["Grant"] else [without_aux(item) for item in value]
    if type(value) is dict:
        return {name: without_aux(item) for name, item in value.items() if name != "aux"}
    return value
