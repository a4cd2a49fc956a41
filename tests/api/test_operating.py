"""What an operator sees of an engine, and how its secret is changed."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import fsmkv
from fsmkv.runtime.handshake import MAX_SECRETS
from fsmkv.testing import Simulation
from support.contents import PATIENCE, eventually
from support.proxy import Proxy

LAYOUT = fsmkv.Layout(layers=1, kv_heads=1, head_dim=8, dtype="float16", block_tokens=4)
OLD, NEW, OTHER = (f"the {which} of three long secrets" for which in ("first", "second", "last"))


def transfer(prefill, decode):
    prefill.offer("key", prefill.allocate(LAYOUT, 1), [0])
    return decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [0]).wait(PATIENCE)


PAIRS = [
    ([NEW, OLD], OLD, "OK"),
    (OLD, [NEW, OLD], "OK"),
    ([NEW, OLD], NEW, "OK"),
    (NEW.encode(), (NEW, OLD), "OK"),
    ([NEW, OLD], [OTHER, OLD], "OK"),
    ([f"{OTHER} {n}" for n in range(MAX_SECRETS - 1)] + [OLD], OLD, "OK"),
    (OLD, [f"{OTHER} {n}" for n in range(MAX_SECRETS - 1)] + [OLD], "OK"),
    ([NEW, OLD], OTHER, "DENIED"),
    (OTHER, [NEW, OLD], "DENIED"),
    ([NEW, OLD], None, "DENIED"),
    (False, [NEW, OLD], "DENIED"),
]


@pytest.mark.parametrize(("listeners", "dialers", "status"), PAIRS)
def test_engines_link_if_they_have_any_secret_in_common(make_engine, listeners, dialers, status):
    real = [make_engine(secret=secret, transport="tcp") for secret in (listeners, dialers)]
    assert transfer(*real).status == status
    with Simulation() as simulation:
        assert (
            transfer(simulation.engine(secret=listeners), simulation.engine(secret=dialers)).status == status
        )


@pytest.mark.parametrize("secret", [[], [NEW, ""], [NEW, None], [NEW, False], [[NEW]], {NEW}, [NEW] * 9])
def test_a_list_that_is_not_all_secrets_is_refused_without_showing_them(secret):
    with pytest.raises(fsmkv.Error, match=r"^secret ") as refusal:
        fsmkv.Engine(secret=secret)
    assert NEW not in str(refusal.value)


@pytest.mark.parametrize(
    ("secret", "warnings"), [("hunter2", 1), ([NEW, "hunter2"], 1), ("x" * 16, 0), (None, 0), (False, 0)]
)
def test_a_short_secret_gets_one_warning(make_engine, caplog, secret, warnings):
    make_engine(secret=secret)
    assert [record.levelname for record in caplog.records] == ["WARNING"] * warnings
    assert caplog.text.count("shorter than 16 bytes") == warnings
    assert "hunter2" not in caplog.text


def test_a_pull_through_a_round_robin_proxy_names_it(make_engine):
    one, other, decode = (make_engine(secret=NEW, transport="tcp") for _ in range(3))
    with contextlib.closing(Proxy(one.address, other.address)) as proxy:
        outcome = decode.pull(proxy.address, "key", decode.allocate(LAYOUT, 1), [0]).wait(PATIENCE)
    assert outcome.status == "PEER_LOST"
    assert "more than one engine answers at that address, as behind a round-robin proxy" in outcome.reason


def test_a_link_that_a_proxy_has_led_to_the_wrong_engine_is_named_too(make_engine, transport):
    wrong, decode = make_engine(transport=transport), make_engine(transport=transport)
    cache = decode.allocate(LAYOUT, 1)
    with contextlib.closing(Proxy(wrong.address)) as proxy:
        reasons = []
        for address in proxy.address, wrong.address.replace("127.0.0.1", "localhost"):
            assert decode.link(address, timeout=PATIENCE).wait().ok
            reasons.append(decode.pull(address, "key", cache, [0], timeout=0.05).wait().reason)
    assert f"it calls itself {wrong.address}, so a proxy or a load balancer may have chosen it" in reasons[0]
    assert reasons[1].endswith("within its timeout of 0.05 s.")


def test_refused_connections_are_counted_by_their_cause(make_engine):
    engine = make_engine(secret=NEW, max_links=1)
    assert engine.stats()["refused"] == {"DENIED": 0, "INCOMPATIBLE": 0, "LIMIT": 0}

    statuses = [make_engine(secret=each).link(engine.address).wait().status for each in (OLD, NEW, NEW)]
    host, port = engine.address.split(":")
    socket.create_connection((host, port)).close()  # a probe of the port is no refusal
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        eventually(lambda: engine.stats()["refused"]["INCOMPATIBLE"])

    assert statuses == ["DENIED", "OK", "LIMIT"]
    assert engine.stats()["refused"] == {"DENIED": 1, "INCOMPATIBLE": 1, "LIMIT": 1}


def test_health_follows_the_engine_to_its_end(make_engine):
    engine = make_engine()
    assert (engine.stats()["health"], engine.stats()["fault"]) == ("running", None)
    waiting = engine.expect("key", engine.allocate(LAYOUT, 1), [0])
    with ThreadPoolExecutor() as thread:
        thread.submit(engine.close, PATIENCE)
        eventually(lambda: engine.stats()["health"] == "closing")
        waiting.cancel()
    assert (engine.stats()["health"], engine.stats()["held_blocks"]) == ("closed", 0)


def test_an_engine_that_has_stopped_by_itself_says_why():
    with Simulation() as simulation:
        crashed, closed = simulation.engine(), simulation.engine()
        simulation.crash(crashed)
        closed.close()
        assert (crashed.stats()["health"], crashed.stats()["fault"]) == ("failed", "its process crashed")
        assert closed.stats()["health"] == "closed"


def test_held_blocks_count_once_however_many_operations_list_them(make_engine):
    engine = make_engine()
    cache, other = engine.allocate(LAYOUT, 8), engine.allocate(LAYOUT, 8)
    operations = [
        engine.offer("first", cache, [0, 1, 2]),
        engine.offer("shares a prefix", cache, [0, 1, 3]),
        engine.expect("in another cache", other, [0]),
        engine.offer("growing", cache, [4], ready=False),
    ]
    assert engine.stats()["held_blocks"] == 6
    operations[-1].ready(blocks=[5, 6], end=4)
    held = [engine.stats()["held_blocks"]]
    for operation in operations:
        operation.cancel()
        operation.wait()
        held.append(engine.stats()["held_blocks"])
    assert held == [8, 7, 4, 3, 0]


def test_the_oldest_operation_of_each_kind_has_its_age():
    with Simulation() as simulation:
        engine = simulation.engine()
        group, cache = fsmkv.Transceiver(engine, [engine.address]), engine.allocate(LAYOUT, 3)
        first = engine.offer("first", cache, [0], keep=True)
        simulation.run(10)
        engine.offer("second", cache, [0], keep=True)
        group.expect("in a group", cache, [1])
        simulation.run(10)
        ages = [engine.stats()["oldest"]]
        first.cancel()
        ages.append(engine.stats()["oldest"])
    assert [(age["offer"], age["expect"], age["pull"]) for age in ages] == [
        pytest.approx((20, 10, 0), rel=0.06),
        pytest.approx((10, 10, 0), rel=0.06),
    ]
