"""An argument that is vast, endless, or small only until it is listed, is refused with little memory."""

import itertools

import numpy as np
import pytest

import fsmkv
from fsmkv.node import Worker
from fsmkv.node.signals import queue
from support import shortages
from support.contents import LAYOUT

ADDRESS = "127.0.0.1:1"


def refusals_with_little_memory():
    """For each call, what it says of each such argument."""
    with fsmkv.Engine() as engine:
        cache = engine.allocate(LAYOUT, 8)
        unready = engine.offer("open", cache, [], ready=False)
        unready_pair = engine.offer("open pair", [cache] * 2, [[], []], ready=False)
        calls = [
            lambda huge: engine.offer("k", cache, huge(0)),
            lambda huge: engine.pull(ADDRESS, "k", [cache] * 2, huge([0])),
            lambda huge: engine.expect("k", [cache] * 2, [[1], huge(0)]),
            lambda huge: engine.offer("k", [cache] * 2, [[0], [1]], start=huge(0)),
            lambda huge: engine.copy("k", cache, [1], cache, huge(0)),
            lambda huge: unready.ready(blocks=huge(0)),
            lambda huge: unready_pair.ready(layers=huge(0)),
            lambda huge: engine.register(LAYOUT, huge(0)),
            lambda huge: engine.link(huge(ADDRESS)),
            lambda huge: engine.push(huge(ADDRESS), "k", cache, [0]),
            lambda huge: fsmkv.Transceiver(engine, huge(ADDRESS)),
            lambda huge: fsmkv.Layout(4, 1, 1, "uint8", 1, own_layers=huge(0)),
            lambda huge: Worker(huge(0)),
            lambda huge: queue.checked_chunks(huge((0, 0, 0))),
        ]
        kinds = [
            lambda _: range(10**9),
            lambda item: np.broadcast_to(item, (10**10, *np.shape(item))),
            itertools.repeat,
        ]
        attempts = [(call, kind) for call in calls for kind in kinds]
        attempts += [
            (lambda _: engine.copy("k", [cache] * 256, [np.zeros(1 << 21, "u1")] * 256, cache, [1]), None),
            (lambda _: engine.offer("k", cache, range(10**30)), None),
            (lambda _: engine.offer("k", cache, [[[0] * 10**5] * 10**5]), None),
        ]
        with shortages.address_space(64):
            return [refusal_of(call, kind) for call, kind in attempts]


def refusals_of_vast_values():
    text, number = "x" * (96 << 20), 1 << (1 << 20)
    with fsmkv.Engine() as engine:
        cache = engine.allocate(LAYOUT, 8)
        calls = [
            lambda vast: engine.offer(vast, cache, [0]),
            lambda vast: engine.offer("k", {vast: cache}, {vast: [0]}),
            lambda vast: engine.offer("k", {"a": cache}, {"a": [0], vast: [1]}),
            lambda vast: engine.pull(vast, "k", cache, [0]),
            lambda vast: engine.decline(ADDRESS, vast),
            lambda vast: engine.allocate(LAYOUT, vast),
            lambda vast: fsmkv.Transceiver(engine, vast),
            lambda vast: fsmkv.Layout(1, 1, 1, vast, 1),
            *(
                lambda vast, name=name: engine.offer("k", cache, [0], **{name: vast})
                for name in ("start", "end", "aux", "ready", "after", "keep", "receivers", "lease")
            ),
            *(
                lambda vast, name=name: fsmkv.Engine(**{name: vast})
                for name in ("listen", "advertise", "transport", "timeout", "max_links", "checksum", "record")
            ),
            *(
                lambda vast, name=name: engine.allocate(LAYOUT, 1, **{name: vast})
                for name in ("order", "device")
            ),
        ]
        values = text, bytes(96 << 20), -number
        with shortages.address_space(64):
            return [refusal_of(call, value) for call in calls for value in values]


def refusal_of(call, kind):
    with pytest.raises(fsmkv.Error) as refusal:
        call(kind)
    return str(refusal.value)


@pytest.mark.not_under_sanitizers
def test_each_is_refused_by_its_limit(new_child):
    *counted, beyond_len, nested = new_child().run(refusals_with_little_memory)
    assert counted[0] == "blocks lists 1,000,000,000 blocks; the limit is 2,097,152"
    assert [words for words in counted if "; the limit is" not in words] == []
    assert "out of range" in beyond_len
    assert "each of blocks must be an integer" in nested


@pytest.mark.not_under_sanitizers
def test_a_vast_value_is_refused_without_being_copied_or_quoted_whole(new_child):
    refusals = new_child().run(refusals_of_vast_values)
    assert refusals[0] == "key has 100,663,296 characters; the limit is 4,096 bytes"
    assert max(map(len, refusals)) < 600
