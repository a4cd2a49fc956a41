"""What is dropped without `close()` warns, and lets go of its threads and descriptors."""

import gc
import os
import secrets
import warnings

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.node import Worker
from fsmkv.node.signals import LayerWords
from support import resident
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of


def warnings_of(scene, *arguments):
    """The scene must leave the process as it found it."""
    before = resident.holdings()

    def is_as_before():
        gc.collect()
        return resident.holdings() == before

    with warnings.catch_warnings(record=True, action="always", category=ResourceWarning) as caught:
        scene(*arguments)
        eventually(is_as_before)
    return [str(warning.message) for warning in caught]


def drop_a_busy_source(transport, where):
    with fsmkv.Engine(transport=transport) as decode:
        target, prefill = decode.allocate(LAYOUT, 2), fsmkv.Engine(transport=transport, record=os.devnull)
        prefill.fileno()
        prefill.offer("kept", prefill.allocate(LAYOUT, 1), [0], keep=True)
        prefill.offer("unwritten", prefill.allocate(LAYOUT, 1), [0], ready=False)
        waiting = decode.pull(prefill.address, "unwritten", target, [0])
        assert outcome_of(decode.pull(prefill.address, "kept", target, [1])).ok
        driver, held = prefill._service, [prefill]
        del prefill
        if where == "on its own thread":
            driver._loop.call_soon_threadsafe(held.clear)
        elif where == "amid a call":
            driver.locked(held.clear)
        else:
            held.clear()
        assert "its engine was closed" in outcome_of(waiting).reason


@pytest.mark.parametrize("where", ["plainly", "on its own thread", "amid a call"])
def test_an_engine_with_offers_open(new_child, transport, where):
    (warning,) = new_child().run(warnings_of, drop_a_busy_source, transport, where)
    assert warning.startswith("unclosed fsmkv.Engine at 127.0.0.1:")


def hold_only(kind):
    engine = fsmkv.Engine()
    address, cache = engine.address, engine.allocate(LAYOUT, 1)
    held = {"cache": cache, "operation": engine.offer("k", cache, [0])}
    held = held.get(kind) or fsmkv.Transceiver(engine, [address])
    del engine, cache
    gc.collect()
    with fsmkv.Engine() as decode:
        assert outcome_of(decode.pull(address, "k", decode.allocate(LAYOUT, 1), [0])).ok


@pytest.mark.parametrize("kind", ["cache", "operation", "transceiver"])
def test_an_engine_serves_for_as_long_as_anything_of_it_is_held(new_child, kind):
    assert len(new_child().run(warnings_of, hold_only, kind)) == 1


def decline_and_drop():
    with fsmkv.Engine() as prefill:
        offer = prefill.offer("k", prefill.allocate(LAYOUT, 1), [0])
        fsmkv.Engine().decline(prefill.address, "k")
        assert outcome_of(offer).status is Status.DECLINED


def test_a_dropped_engine_still_delivers_its_decline(new_child):
    child = new_child()
    child.run(resident.patch, "fsmkv.runtime.driver.LAST_DIAL_SECONDS", PATIENCE)
    assert len(child.run(warnings_of, decline_and_drop)) == 1


def drop_a_worker(name):
    Worker(name=name, record=os.devnull, timeout=PATIENCE)


def test_a_worker(new_child, daemon):
    assert new_child().run(warnings_of, drop_a_worker, daemon.name) == [
        f"unclosed fsmkv.node.Worker of {daemon.name}"
    ]


def drop_a_relay_that_follows_an_offer():
    words = LayerWords(uuid=f"test-{secrets.token_hex(6)}")
    try:
        with fsmkv.Engine() as engine, words.producer() as producer:
            offer = engine.offer("k", engine.allocate(LAYOUT, 1), [0], ready=False)
            written = words.relay(LAYOUT, record=os.devnull).follow(offer, producer.begin_step())
            gc.collect()
            producer.layer_done(LAYOUT.layers - 1)
            assert written.result(PATIENCE) is None
    finally:
        words.unlink()


def test_a_relay_first_finishes_what_it_follows(new_child):
    (warning,) = new_child().run(warnings_of, drop_a_relay_that_follows_an_offer)
    assert warning.startswith("unclosed relay of splitwise")
