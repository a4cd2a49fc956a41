"""The workarounds for LLM-DataDist that `docs/migrating.md` says fsmkv does not need."""

import contextlib
import subprocess
import sys

import attrs
import numpy as np
import pytest

import fsmkv
from fsmkv import Status
from fsmkv.entities import messages
from support.contents import LAYOUT, PATIENCE, blank, eventually, outcome_of, scramble, tokens
from support.peers import Transfer, links, mute_address, require_ok
from support.proxy import Proxy

# A process of its own, as other tests leave threads in this one. A polling loop would use the whole second.
IDLE_ENGINES = """
import sys, time, fsmkv
with fsmkv.Engine(transport=sys.argv[1]) as one, fsmkv.Engine(transport=sys.argv[1]) as other:
    cache = one.allocate(fsmkv.Layout(1, 1, 1, "uint8", 1), 1)
    assert one.link(other.address, timeout=60).wait().ok
    one.pull(other.address, "never offered", cache, [0])
    before = time.process_time()
    one.poll(1.0)
    print(time.process_time() - before)
"""


def test_a_full_table_counts_no_link_twice_refuses_callers_and_allows_unlinks(make_engine, transport):
    full = make_engine(transport=transport, max_links=2)
    first, second, third = (make_engine(transport=transport) for _ in range(3))
    require_ok(full.link(first.address, timeout=PATIENCE))
    require_ok(full.link([first.address, second.address, second.address], timeout=PATIENCE))
    assert outcome_of(third.link(full.address, timeout=PATIENCE)).status is Status.LIMIT
    require_ok(full.unlink([first.address, second.address]))
    assert links(full) == [0]


def test_a_source_never_reports_a_refused_pull_as_served(prefill, decode):
    source = scramble(prefill.allocate(LAYOUT, 2))
    offer = prefill.offer("key", source, [0, 1])
    too_small = decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [0])
    assert [outcome_of(operation).status for operation in (too_small, offer)] == [Status.INVALID] * 2
    target = decode.allocate(LAYOUT, 2)
    require_ok(prefill.offer("key", source, [0, 1]), decode.pull(prefill.address, "key", target, [0, 1]))
    assert np.array_equal(tokens(target, [0, 1]), tokens(source, [0, 1]))


def test_a_source_holds_its_blocks_until_the_receiver_confirms(prefill, decode):
    with contextlib.closing(Proxy(prefill.address)) as proxy:
        proxy.stall_at(messages.Confirm)
        offer = prefill.offer("key", prefill.allocate(LAYOUT, 1), [0])
        pull = decode.pull(proxy.address, "key", decode.allocate(LAYOUT, 1), [0])
        proxy.await_stall()
        assert (offer.wait(0.1), pull.outcome) == (None, None)
        proxy.release()
        require_ok(offer, pull)


def test_a_push_that_nobody_expects_ends_and_the_link_goes_on(prefill, decode):
    earlier = Transfer(prefill, decode)
    outcome = outcome_of(prefill.push(decode.address, "key", prefill.allocate(LAYOUT, 1), [0], timeout=0.1))
    assert (outcome.status, "nobody expected" in outcome.reason) == (Status.TIMEOUT, True)
    earlier.finish()


@pytest.mark.parametrize("blocks", [[4, 0, 1], [0, 4, 1], [0, 1, 4], [4]])
def test_every_block_of_a_push_is_checked_wherever_it_is_listed(prefill, decode, blocks):
    with pytest.raises(fsmkv.Error, match="block 4"):
        prefill.push(decode.address, "key", prefill.allocate(LAYOUT, 4), blocks)
    with pytest.raises(fsmkv.Error, match="block 4"):
        decode.expect("key", decode.allocate(LAYOUT, 4), blocks)


def test_every_wait_has_a_deadline_and_keys_expire(make_engine, prefill, transport):
    engine = make_engine(transport=transport, lease=0.1, timeout=0.2)
    require_ok(engine.link(prefill.address, timeout=PATIENCE))
    cache = engine.allocate(LAYOUT, 4)
    with mute_address() as mute:
        operations = [
            engine.offer("unread", cache, [0]),
            engine.offer("unwritten", cache, [1], ready=False),
            engine.pull(prefill.address, "unoffered", cache, [2]),
            engine.expect("unpushed", cache, [3]),
            engine.link(mute, timeout=0.1),
        ]
        statuses = [outcome_of(operation).status for operation in operations]
    assert statuses == [Status.EXPIRED] + [Status.TIMEOUT] * 4
    assert links(engine) == [1]  # a transfer's timeout does not cost the link


def test_waiting_does_not_burn_a_core(transport):
    idle = subprocess.run([sys.executable, "-c", IDLE_ENGINES, transport], capture_output=True, check=True)
    assert float(idle.stdout) < 0.1


def test_two_clients_on_one_address_do_not_replace_each_other(make_engine, prefill, transport):
    transfers = [Transfer(prefill, make_engine(transport=transport)) for _ in range(2)]
    assert links(prefill) == [2]
    for transfer in transfers:
        transfer.finish()


def test_layer_wise_destinations_fail_alone_and_may_share_a_peer(make_engine, prefill, decode, transport):
    source, doomed = scramble(prefill.allocate(LAYOUT, 1)), make_engine(transport=transport)
    lost = prefill.push(doomed.address, "lost", source, [0], ready=False)
    doomed_expect = doomed.expect("lost", doomed.allocate(LAYOUT, 1), [0])
    # The second range starts at layer 2 of the source and at view 0 of its target.
    ranges, half = (slice(0, 2), slice(2, 4)), attrs.evolve(LAYOUT, layers=2, own_layers=None)
    targets = [blank(decode.allocate(half, 1)) for _ in ranges]
    expects = [decode.expect(f"key/{number}", target, [0]) for number, target in enumerate(targets)]
    pushes = [
        prefill.push(
            decode.address, f"key/{number}", prefill.register(half, source.layers[layers]), [0], ready=False
        )
        for number, layers in enumerate(ranges)
    ]
    for push in lost, *pushes:
        push.ready(layers=1)
    eventually(lambda: doomed_expect.state == "MATCHED")
    doomed.close()
    assert not outcome_of(lost).ok
    for push in pushes:
        push.ready()
    assert [outcome.key for outcome in require_ok(*pushes, *expects)] == ["key/0", "key/1"] * 2
    for layers, target in zip(ranges, targets, strict=True):
        assert np.array_equal(tokens(target, [0]), tokens(source, [0])[layers])
