"""What each transfer waits for on a GPU. The streams are stand-ins, whose events count earlier tokens."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from kinds import full, mamba2
from shells import DONE, run

import fsmkv

FOR_DECODE = {"do_remote_decode": True}


@pytest.fixture
def waits(monkeypatch):
    """The name and the event of each call that declares blocks."""
    noted = []

    def note_the_event(owner, name):
        call = getattr(owner, name)

        def noting(*arguments, after=None, **options):
            noted.append((name, after))
            return call(*arguments, **options)

        monkeypatch.setattr(owner, name, noting)

    note_the_event(fsmkv.Engine, "offer")
    note_the_event(fsmkv.Operation, "ready")
    return noted


@pytest.fixture
def on_a_gpu(monkeypatch):
    streams, aside = {}, []

    @contextlib.contextmanager
    def using(stream):
        aside.append(stream)
        yield
        aside.pop()

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: aside[-1] if aside else streams[device])
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(record_event=lambda: "zeroed aside"))
    monkeypatch.setattr(torch.cuda, "stream", using)

    def move(shell):
        device = shell.ranks[0].connector._worker._device = torch.device("cuda", len(streams))
        streams[device] = SimpleNamespace(record_event=lambda: f"{sum(shell.computed.values())} tokens")
        return shell

    return move


def test_an_offer_waits_for_its_own_step_and_not_for_the_next(make_shell, on_a_gpu, waits):
    prefill = on_a_gpu(make_shell(is_async=True, batch=40))
    request = prefill.submit(range(80), FOR_DECODE, 1)
    prefill.submit(range(1000, 1200), None)
    prefill.answer(request)
    assert sum(prefill.computed.values()) == 120, "an unrelated step is already under way"
    prefill.step()
    assert waits == [("offer", "80 tokens")]


def test_each_chunk_of_a_stream_waits_for_the_step_that_writes_it(make_shell, on_a_gpu, waits):
    prefill = on_a_gpu(make_shell(is_async=True, batch=40, transfer_mode="push"))
    request = prefill.submit(range(120), FOR_DECODE, 1)
    prefill.submit(range(1000, 1200), None)
    prefill.answer(request)
    prefill.step()
    assert waits == [("offer", None), *(("ready", f"{tokens} tokens") for tokens in (40, 80, 120, 120))]


@pytest.mark.parametrize(
    ("role", "layers", "event"),
    [
        ("kv_consumer", [full], None),
        ("kv_consumer", [mamba2, full], "zeroed aside"),
        ("kv_producer", [full], "0 tokens"),
    ],
)
def test_a_load_waits_for_the_models_stream_only_if_vllm_does_not_expect_it(
    make_shell, on_a_gpu, waits, role, layers, event
):
    prefill, decode = make_shell(layers), on_a_gpu(make_shell(layers, role=role))
    request = decode.submit(range(100), prefill.prefill(range(100)))
    run(prefill, decode)
    assert (request.status, waits[1:]) == (DONE, [("ready", event)])
