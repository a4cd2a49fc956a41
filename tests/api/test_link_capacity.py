"""How many links an engine takes, and how much one link carries at once."""

import collections

import numpy as np
import pytest

import fsmkv
from fsmkv import Status
from fsmkv.entities import limits
from support.contents import LAYOUT, PATIENCE, blank, eventually, outcome_of, scramble, tokens
from support.peers import Transfer, links, require_ok, vacant_address

TINY = fsmkv.Layout(layers=1, kv_heads=1, head_dim=8, dtype="uint8", block_tokens=2)
DEFAULT_LINKS, OPERATIONS = 512, 10_000


@pytest.fixture
def full(make_engine, prefill, transport):
    """An engine whose only link is to `prefill`."""
    engine = make_engine(transport=transport, max_links=1)
    require_ok(engine.link(prefill.address, timeout=PATIENCE))
    return engine


def test_a_batch_past_the_limit_links_the_peers_that_fit(make_engine, transport):
    engine = make_engine(transport=transport, max_links=3)
    addresses = [make_engine(transport=transport).address for _ in range(5)]
    require_ok(engine.link(addresses[0], timeout=PATIENCE))
    outcome = outcome_of(engine.link([addresses[1], *addresses], timeout=PATIENCE))
    assert [outcome.peers[address] for address in addresses] == [Status.OK] * 3 + [Status.LIMIT] * 2
    assert "limit of 3 links" in outcome.reason
    assert links(engine) == [3]


@pytest.mark.parametrize("full_end_dials", [True, False])
def test_the_limit_holds_whoever_dials_and_for_whatever_reason(full, prefill, decode, full_end_dials):
    dialer, listener = (full, decode) if full_end_dials else (decode, full)
    cache = dialer.allocate(LAYOUT, 1)
    statuses = [
        outcome_of(dialer.link(listener.address, timeout=5 * PATIENCE)).status,
        outcome_of(dialer.pull(listener.address, "pulled", cache, [0])).status,
        outcome_of(dialer.push(listener.address, "pushed", cache, [0])).status,
    ]
    assert statuses == [Status.LIMIT] * 3
    assert links(full, decode) == [1, 0]
    Transfer(prefill, full).finish()


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("full_end_unlinks", [True, False])
def test_a_full_engine_can_be_unlinked_and_then_has_room(full, prefill, decode, force, full_end_unlinks):
    leaver, stayer = (full, prefill) if full_end_unlinks else (prefill, full)
    require_ok(leaver.unlink([decode.address, stayer.address], force=force))
    eventually(lambda: links(full) == [0])
    Transfer(decode, full).finish()


def test_a_link_that_failed_takes_up_no_room(make_engine, prefill, transport):
    engine = make_engine(transport=transport, max_links=1)
    with vacant_address() as vacant:
        assert outcome_of(engine.link(vacant, timeout=0.05)).status is Status.TIMEOUT
    require_ok(engine.link(prefill.address, timeout=PATIENCE))


@pytest.mark.slow
def test_an_engine_with_its_limit_of_open_operations_can_still_unlink(make_engine):
    """Forcing out a stuck peer is how a caller gets those operations to end."""
    engine, peer = make_engine(), make_engine()
    Transfer(peer, engine)
    for _ in range(limits.MAX_OPEN_OPERATIONS - 1):
        engine.link([])  # its outcome counts until it is collected
    with pytest.raises(fsmkv.Error, match="limit"):
        engine.link([])
    require_ok(engine.unlink(peer.address, force=True))


@pytest.mark.parametrize("max_links", [0, -1, 1.5, True, "2", None])
def test_the_limit_must_be_a_positive_integer(max_links):
    with pytest.raises(fsmkv.Error, match="max_links"):
        fsmkv.Engine(max_links=max_links)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_one_engine_serves_512_links_and_10000_open_operations(many_descriptors, make_engine, transport):
    long = 600.0  # so that no lease runs out while one process plays 514 engines
    hub, surplus, *peers = (
        make_engine(transport=transport, lease=long, timeout=long) for _ in range(DEFAULT_LINKS + 2)
    )
    addresses = [peer.address for peer in peers]
    # All at once, the handshakes of one process would starve each other past their deadline.
    for first in range(0, DEFAULT_LINKS, 64):
        assert hub.link(addresses[first : first + 64], timeout=long).wait().ok
    linked = hub.link([*addresses, surplus.address], timeout=long).wait()
    assert linked.peers == dict.fromkeys(addresses, Status.OK) | {surplus.address: Status.LIMIT}

    target = blank(hub.allocate(TINY, OPERATIONS))
    blocks_a_peer = -(-OPERATIONS // DEFAULT_LINKS)
    sources = [scramble(peer.allocate(TINY, blocks_a_peer), seed) for seed, peer in enumerate(peers)]
    for number in range(OPERATIONS):
        hub.pull(addresses[number % DEFAULT_LINKS], str(number), target, [number])
    assert (hub.stats()["links"], hub.stats()["open"]) == (DEFAULT_LINKS, OPERATIONS)

    for number in range(OPERATIONS):
        block, peer = divmod(number, DEFAULT_LINKS)
        peers[peer].offer(str(number), sources[peer], [block])
    outcomes = hub.poll(long, at_least=OPERATIONS)
    assert collections.Counter(outcome.status for outcome in outcomes) == {Status.OK: OPERATIONS}
    for peer, source in enumerate(sources):
        filled = range(peer, OPERATIONS, DEFAULT_LINKS)
        assert np.array_equal(tokens(target, filled), tokens(source, range(len(filled))))

    assert hub.unlink(addresses).wait().ok
    assert (hub.stats()["links"], hub.stats()["open"]) == (0, 0)


def test_one_link_carries_many_transfers_in_both_directions_at_once(prefill, decode):
    count, engines = 200, (prefill, decode)
    require_ok(decode.link(prefill.address, timeout=PATIENCE))
    sources = [scramble(engine.allocate(LAYOUT, 2 * count), seed) for seed, engine in enumerate(engines)]
    targets = [blank(engine.allocate(LAYOUT, 2 * count)) for engine in engines]
    sends, receives = [], []
    for number in range(count):
        for here, there in (0, 1), (1, 0):
            sender, receiver, key, blocks = (
                engines[here],
                engines[there],
                str(number),
                [number, count + number],
            )
            if number % 2:
                sends.append(sender.push(receiver.address, key, sources[here], blocks))
                receives.append(receiver.expect(key, targets[there], blocks, ready=False))
            else:
                sends.append(sender.offer(key, sources[here], blocks))
                receives.append(receiver.pull(sender.address, key, targets[there], blocks, ready=False))
    assert [engine.stats()["open"] for engine in engines] == [2 * count] * 2
    for receive in receives:
        receive.ready()
    require_ok(*sends, *receives)
    for source, target in zip(sources, reversed(targets), strict=True):
        assert np.array_equal(tokens(target, range(2 * count)), tokens(source, range(2 * count)))
    assert links(prefill, decode) == [1, 1]


@pytest.mark.parametrize("same_direction", [True, False], ids=["same way", "other way"])
def test_a_small_transfer_overtakes_large_ones(prefill, decode, same_direction):
    """The large ones move a byte at a time and outnumber the workers. Only the part reached takes memory."""
    layout = fsmkv.Layout(layers=1, kv_heads=1, head_dim=1024, dtype="uint8", block_tokens=1024, kv=1)
    shape = (512, 1, 1, 1024, 1024)
    source = prefill.register(layout, [np.broadcast_to(np.ones((), np.uint8), shape)])
    targets = [decode.register(layout, [np.zeros(shape, np.uint8)]) for _ in range(5)]
    large = []
    for number, target in enumerate(targets):
        prefill.offer(f"large-{number}", source, range(512))
        large.append(decode.pull(prefill.address, f"large-{number}", target, range(512)))
    eventually(lambda: all(target.layers[0][0].any() for target in targets))

    Transfer(*((prefill, decode) if same_direction else (decode, prefill))).finish()
    assert [pull.state for pull in large] == ["COPYING"] * len(large)
