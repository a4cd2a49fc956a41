"""Options, secrets, hosts, records and metrics."""

import contextlib
import http.client
import json
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
from prometheus_client import REGISTRY
from sglang.srt.disaggregation.base.conn import KVPoll
from shells import Receiving, Sending, paired, serve

import fsmkv
from fsmkv.integrations.sglang import directory, metrics
from support import hosts

ROOM = 77
here = {}  # what a forked server has inherited, or keeps between calls


def set_options(monkeypatch, **options):
    monkeypatch.setenv("FSMKV_OPTIONS", json.dumps(options))


def test_each_rank_has_a_trace_of_its_own(make_shell, monkeypatch, tmp_path):
    set_options(monkeypatch, record=str(tmp_path / "kv.trace"), transport="tcp")
    prefill = make_shell("prefill", tp_size=2)
    set_options(monkeypatch, transport="tcp")
    room = serve(prefill, decode := make_shell("decode")).room
    assert set(decode.ranks[0].manager.engine.stats()["transports"].values()) == {"tcp"}
    prefill.close()
    assert all(f"room/{room}/0" in (tmp_path / f"kv-{rank}.trace").read_text() for rank in range(2))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lease=3", "FSMKV_OPTIONS must be a JSON object, and is not JSON"),
        ("[]", "FSMKV_OPTIONS must be a JSON object, not list"),
        ('{"leese": 3}', "FSMKV_OPTIONS has 'leese', but fsmkv takes listen"),
        ('{"lease": "long"}', "lease must be"),
    ],
)
def test_a_wrong_option_stops_the_server(make_shell, monkeypatch, text, words):
    monkeypatch.setenv("FSMKV_OPTIONS", text)
    with pytest.raises(fsmkv.Error, match=words):
        make_shell("decode")


@pytest.fixture
def no_counts():
    for family in metrics._families():
        family.clear()


def test_outcomes_and_bytes_reach_prometheus(make_shell, no_counts):
    prefill, decode = (make_shell(mode, enable_metrics=True) for mode in ("prefill", "decode"))
    serve(prefill, decode, tokens=10)
    sending, receiving = paired(prefill, decode)
    receiving.allocate()
    sending.begin().abort()
    sending.reason(), receiving.reason()

    def value(name, **labels):
        return REGISTRY.get_sample_value(f"sglang:fsmkv_{name}", {"rank": "0"} | labels)

    for kind in "offer", "pull":
        counts = [
            value("outcomes_total", kind=kind, status=status) for status in ("OK", "CANCELLED", "TIMEOUT")
        ]
        assert counts == [1, 1, 0]
        assert value("payload_bytes_total", kind=kind) == 10 * 4 * 2 * (32 + 16) * 4
    assert value("load_seconds_count") == 1


def test_a_stage_that_is_cleared_before_its_offer_ends_is_still_counted(make_shell, no_counts):
    prefill, decode = make_shell("prefill", pp_size=2, enable_metrics=True), make_shell("decode")
    sending, receiving = paired(prefill, decode)
    later = sending.transfers[1]
    later.init(len(sending.place.pages), sending.row)
    later.send(sending.place.pages, num_kv_tokens=100)
    later.clear()
    labels = {"rank": "1", "kind": "offer", "status": "OK"}
    assert REGISTRY.get_sample_value("sglang:fsmkv_outcomes_total", labels) == 0

    sending.ranks, sending.transfers = sending.ranks[:1], sending.transfers[:1]
    receiving.allocate()
    sending.begin().compute()
    assert later._pages.wait().ok
    Sending(prefill).abort()
    assert REGISTRY.get_sample_value("sglang:fsmkv_outcomes_total", labels) == 1


# Strangers.


@pytest.mark.parametrize("theirs", ["another", None])
def test_the_directory_tells_nothing_without_the_secret(make_shell, monkeypatch, theirs):
    monkeypatch.setenv("FSMKV_SECRET", "ours")
    prefill, decode = make_shell("prefill"), make_shell("decode")
    monkeypatch.setenv("FSMKV_SECRET", theirs) if theirs else monkeypatch.delenv("FSMKV_SECRET")
    stranger = make_shell("decode")
    assert "(DENIED)" in Receiving(stranger, prefill.address).reason()
    assert not stranger.ranks[0].manager.try_ensure_parallel_info(prefill.address)
    serve(prefill, decode)


def test_a_stranger_cannot_register_a_rank(make_shell, monkeypatch):
    monkeypatch.setenv("FSMKV_SECRET", "ours")
    prefill, decode = make_shell("prefill"), make_shell("decode")
    with fsmkv.Engine(secret="another") as stranger:
        assert (
            stranger.push(prefill.address, "entry/0", directory.notes(stranger), []).wait().status == "DENIED"
        )
    serve(prefill, decode)


def test_an_http_request_gets_no_answer_and_does_no_harm(make_shell):
    prefill = make_shell("prefill")
    with contextlib.closing(http.client.HTTPConnection(prefill.address, timeout=20)) as connection:
        connection.request("GET", "/route")
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            connection.getresponse()
    serve(prefill, make_shell("decode"))


def test_without_a_secret_a_wildcard_means_loopback(make_shell, caplog):
    prefill = make_shell("prefill", host="0.0.0.0")
    engines = prefill.directory._engine, prefill.ranks[0].manager.engine
    assert [engine.address.partition(":")[0] for engine in engines] == ["127.0.0.1"] * 2
    assert "serves only this host and user" in caplog.text
    prefill.address = prefill.address.replace("127.0.0.1", "0.0.0.0")
    serve(prefill, make_shell("decode"))


def test_without_a_secret_no_other_host_is_served_or_dialled(make_shell, monkeypatch):
    with pytest.raises(fsmkv.Error, match=r"--host is '192\.0\.2\.1', which is not loopback: give both"):
        make_shell("prefill", host="192.0.2.1")
    decode = make_shell("decode")
    monkeypatch.setattr(fsmkv.Engine, "pull", lambda *_, **__: pytest.fail("it dialled"))
    assert (
        "bootstrap host is '192.0.2.1', which is not loopback" in Receiving(decode, "192.0.2.1:8998").reason()
    )


def test_a_port_that_does_not_answer_holds_up_no_other_request(make_shell, monkeypatch):
    prefill, decode = make_shell("prefill"), make_shell("decode")
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.create_server(("127.0.0.1", 0)) as other:
        waiting = Receiving(decode, f"127.0.0.1:{silent.getsockname()[1]}")
        serve(prefill, decode)
        assert waiting.poll() == KVPoll.Bootstrapping
        monkeypatch.setattr(directory, "LISTING_SECONDS", 0)
        assert (
            "Is its backend fsmkv too?" in Receiving(decode, f"127.0.0.1:{other.getsockname()[1]}").reason()
        )


def test_decode_uses_a_limited_number_of_prefill_servers_at_once(make_shell, monkeypatch):
    monkeypatch.setattr(directory, "MAX_PREFILL_SERVERS", 1)
    first, second, decode = make_shell("prefill"), make_shell("prefill"), make_shell("decode")
    serve(first, decode)
    assert "already uses 1 prefill servers" in Receiving(decode, second.address).reason()
    first.close()
    serve(second, decode)


# Servers in processes of their own.


def start_prefill(host):
    here["shell"] = here["make_shell"]("prefill", tp_size=2, host=host, disaggregation_bootstrap_port=8998)
    here["side"] = Sending(here["shell"], ROOM, tokens=1000)
    return os.getpid()


def start_decode(address):
    here["shell"] = here["make_shell"]("decode")
    here["side"] = Receiving(here["shell"], address, ROOM, tokens=1000).ask().allocate()
    return os.getpid()


def call(*names):
    results = [getattr(here["side"], name)() for name in names]
    return results[-1] if isinstance(results[-1], str) else None


def transports():
    return set(here["shell"].ranks[0].manager.engine.stats()["transports"].values())


@pytest.fixture
def two_hosts(make_shell, tmp_path, monkeypatch):
    """A process on each, with one request that decode has made room for. Only the secret is set."""
    monkeypatch.setenv("FSMKV_SECRET", hosts.SECRET)
    monkeypatch.setitem(here, "make_shell", make_shell)
    with contextlib.ExitStack() as stack:
        two = [stack.enter_context(contextlib.closing(hosts.Host(number, tmp_path))) for number in (1, 2)]
        hosts.join_by_veth(*two)
        monkeypatch.setenv("SGLANG_HOST_IP", two[0].ipv4)
        fork = multiprocessing.get_context("fork")
        prefill, decode = (
            stack.enter_context(ProcessPoolExecutor(1, fork, hosts.enter, (each.pid,))) for each in two
        )
        prefill.pid = prefill.submit(start_prefill, "0.0.0.0").result()
        decode.pid = decode.submit(start_decode, f"{two[0].ipv4}:8998").result()
        yield prefill, decode


def test_two_hosts_need_only_the_secret(two_hosts):
    prefill, decode = two_hosts
    prefill.submit(call, "begin", "compute").result()
    decode.submit(call, "assert_arrived").result()
    assert decode.submit(transports).result() == {"tcp"}


@pytest.mark.parametrize("killed", [0, 1], ids=["prefill", "decode"])
def test_a_killed_server_fails_the_request_with_the_reason(two_hosts, killed):
    two_hosts[0].submit(call, "begin").result()
    os.kill(two_hosts[killed].pid, signal.SIGKILL)
    assert "fsmkv PEER_LOST" in two_hosts[1 - killed].submit(call, "reason").result()


@pytest.mark.parametrize("paused", [0, 1], ids=["prefill", "decode"])
def test_an_abort_needs_nothing_of_a_paused_peer(two_hosts, paused):
    two_hosts[0].submit(call, "begin", *["compute"] * (paused == 0)).result()
    os.kill(two_hosts[paused].pid, signal.SIGSTOP)
    try:
        steps = [*["compute"] * (paused == 1), "abort", "clear", "reason"]
        assert "Aborted" in two_hosts[1 - paused].submit(call, *steps).result(timeout=20)
    finally:
        os.kill(two_hosts[paused].pid, signal.SIGCONT)
