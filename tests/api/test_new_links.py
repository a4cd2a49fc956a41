"""What is said to a peer before its link is up."""

import pytest

from fsmkv import Status
from support import clock, peers
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of
from support.resident import look


@pytest.fixture
def vacant_address():
    with peers.vacant_address() as address:
        yield address


@pytest.fixture
def hold_dials(monkeypatch):
    """Keeps an engine's next link down until the function that it returns is called."""

    def hold(engine):
        network, held = engine._service._network, []
        dial = network.dial
        monkeypatch.setattr(network, "dial", lambda *arguments: held.append(arguments))
        return lambda: engine._service.later(lambda: dial(*held.pop()))

    return hold


def refused_link(engine, address):
    """One that has found nobody there, and goes on trying."""
    linking = engine.link(address, timeout=5 * PATIENCE)
    eventually(lambda: look(engine, lambda core: any(link.dial_failure for link in core.links.values())))
    return linking


def test_a_pull_that_found_nobody_does_not_touch_a_newcomers_offer(
    make_engine, decode, transport, vacant_address
):
    target = decode.allocate(LAYOUT, 1)
    linking = refused_link(decode, vacant_address)
    assert outcome_of(decode.pull(vacant_address, "k", target, [0], timeout=0.3)).status is Status.PEER_LOST
    prefill = make_engine(transport=transport, listen=vacant_address)
    offer = prefill.offer("k", prefill.allocate(LAYOUT, 1), [0])
    assert outcome_of(linking).ok
    assert outcome_of(decode.pull(vacant_address, "k", target, [0])).ok
    assert outcome_of(offer).ok


def test_a_push_that_found_nobody_does_not_fail_a_newcomers_expect(
    make_engine, prefill, transport, vacant_address
):
    source = prefill.allocate(LAYOUT, 1)
    linking = refused_link(prefill, vacant_address)
    assert outcome_of(prefill.push(vacant_address, "k", source, [0], timeout=0.3)).status is Status.PEER_LOST
    decode = make_engine(transport=transport, listen=vacant_address)
    expect = decode.expect("k", decode.allocate(LAYOUT, 1), [0])
    assert outcome_of(linking).ok
    assert expect.wait(0.05) is None
    prefill.push(vacant_address, "k", source, [0])
    assert outcome_of(expect).ok


def test_a_cancel_ends_an_offer_that_was_open_and_spares_a_later_one(prefill, decode, hold_dials):
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)
    let_go = hold_dials(decode)
    earlier = prefill.offer("earlier", source, [0])
    for key in ("later", "earlier"):
        decode.pull(prefill.address, key, target, [0]).cancel()
    assert earlier.wait(0.2) is None, "longer than the message will take"
    with clock.stopped():
        later = prefill.offer("later", source, [0])
        let_go()
        eventually(lambda: look(prefill, lambda core: core.offers["earlier"].graces))
    assert outcome_of(earlier).status is Status.CANCELLED
    assert outcome_of(decode.pull(prefill.address, "later", target, [0])).ok
    assert outcome_of(later).ok


def test_a_decline_just_before_closing_still_arrives(prefill, decode, monkeypatch):
    monkeypatch.setattr("fsmkv.runtime.driver.LAST_DIAL_SECONDS", 20)
    offer = prefill.offer("k", prefill.allocate(LAYOUT, 1), [0])
    decode.decline(prefill.address, "k")
    decode.close()
    assert outcome_of(offer).status is Status.DECLINED


def test_a_host_name_is_looked_up(prefill, decode):
    assert outcome_of(decode.link(prefill.address.replace("127.0.0.1", "localhost"), timeout=PATIENCE)).ok
    eventually(lambda: prefill.stats()["links"] == 1)
