"""A client can put anything in `kv_transfer_params`, and D must not dial at its word."""

import itertools
import json

import pytest
from routers import FOR_DECODE, in_turn, kept_by_the_router
from shells import run
from vllm.v1.request import RequestStatus

import fsmkv

PROMPT = range(100)
SECRET = "known to both servers"
LOOPBACK = ["127.0.0.1", "127.8.9.10", "localhost", "[::1]", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]"]
BEYOND = [
    *(
        "192.0.2.1",
        "[2001:db8::1]",
        "[::ffff:192.0.2.1]",
        "[::ffff:c000:201]",
        "[::127.0.0.1]",
        "[fe80::1%lo]",
    ),
    *(
        "0.0.0.0",
        "[::]",
        "0",
        "0127.0.0.1",
        "127.1",
        "0x7f.0.0.1",
        "3221225985",
        "127.0.0.1.",
        " 127.0.0.1",
        "",
    ),
    *("prefill.example", "127.0.0.1.example", "localhost.example", "x.localhost", "127.0.0.1@192.0.2.1"),
]


@pytest.fixture
def dialled(monkeypatch):
    """The addresses that the engines are told to dial, in place of dialling them."""
    addresses = []

    def note(engine, sources, *arguments, **options):
        addresses.extend(sources)
        raise fsmkv.Error("this test dials nobody")

    for call in "pull", "decline":
        monkeypatch.setattr(fsmkv.Engine, call, note)
    return addresses


def altered(params, **changes):
    return params | {"fsmkv": params["fsmkv"] | changes}


def assert_ignored(decode, params, dialled, warnings, cause):
    """Whether D rejects the request, its client goes away, or it is served."""
    warnings.clear()
    decode.abort(decode.submit([0], params, abort_immediately=True))
    decode.abort(decode.submit(PROMPT, params))
    request = decode.submit(PROMPT, params)
    run(decode)
    assert not dialled
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert [cause in message for message in warnings.messages] == [True] * 3


def test_d_ignores_a_ticket_with_any_part_altered(make_shell, dialled, warnings):
    prefill, decode = make_shell(tp=2, secret=SECRET), make_shell(secret=SECRET)
    params, other = prefill.prefill(PROMPT), prefill.prefill(PROMPT)["fsmkv"]
    first, second = params["fsmkv"]["sources"]
    for changes in (
        {"sources": ["192.0.2.1:7000"]},
        {"sources": [first, second, "127.0.0.1:7000"]},
        {"sources": [first]},
        {"sources": [first.partition("/")[0], second]},
        {"key": other["key"]},
        {"key": "\ud800"},
        {"tokens": 98},
        {"samples": [0, 1]},
        {"kind": "stream"},
        {"tokens": 2**64 - 1},
        {"signature": other.get("signature")},
        {"signature": "00"},
    ):
        assert_ignored(decode, altered(params, **changes), dialled, warnings, "altered")
    assert_ignored(decode, altered(params, sources=[first] * 1025), dialled, warnings, "length <= 1024")
    for signature in None, 7, "é", "\ud800", ["00"]:
        assert_ignored(decode, altered(params, signature=signature), dialled, warnings, "no ticket")


@pytest.mark.parametrize(
    ("secret", "cause"), [("another", "another secret"), (None, "not signed"), (False, "not signed")]
)
def test_d_ignores_a_ticket_of_a_p_without_its_secret(make_shell, dialled, warnings, secret, cause):
    params = make_shell(secret=secret).prefill(PROMPT)
    assert_ignored(make_shell(secret=SECRET), params, dialled, warnings, cause)


def test_a_forgery_does_not_use_up_the_ticket_and_nothing_shows_the_secret(make_shell, warnings, monkeypatch):
    monkeypatch.setenv("FSMKV_SECRET", SECRET)
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    forged, request = decode.submit(PROMPT, altered(params, signature="00")), decode.submit(PROMPT, params)
    decode.abort(forged)
    run(prefill, decode)
    assert (decode.computed[request], prefill.statuses()) == (3, ["OK"])
    assert "altered" in warnings.text
    assert SECRET not in json.dumps(params) + warnings.text


def test_a_router_may_rewrite_the_text_of_a_signed_ticket(make_shell):
    prefill, decode = make_shell(secret=SECRET), make_shell(secret=SECRET)
    text = json.dumps(prefill.prefill(PROMPT), sort_keys=True, indent=1)
    request = decode.submit(PROMPT, json.loads(text, parse_int=float) | {"remote_host": None})
    run(prefill, decode)
    assert decode.computed[request] == 3


def test_a_signed_ticket_that_d_rejects_releases_p(make_shell):
    prefill, decode = make_shell(secret=SECRET), make_shell(secret=SECRET)
    decode.abort(decode.submit([0], prefill.prefill(PROMPT), abort_immediately=True))
    run(prefill, decode)
    assert prefill.statuses() == ["DECLINED"]


def test_with_no_secret_d_ignores_a_ticket_with_any_address_beyond_loopback(make_shell, dialled, warnings):
    params, decode = make_shell().prefill(PROMPT), make_shell()
    for host, run_of_it in itertools.product(BEYOND, ["", "/0a1b", "/127.0.0.1:7000"]):
        sources = [*params["fsmkv"]["sources"], f"{host}:7000{run_of_it}"]
        assert_ignored(decode, altered(params, sources=sources), dialled, warnings, "not a loopback address")


@pytest.mark.parametrize(("secret", "hosts"), [(None, LOOPBACK), (False, ["192.0.2.1", "prefill.example"])])
def test_d_dials_loopback_with_no_secret_and_anywhere_with_false(make_shell, dialled, secret, hosts):
    sources = [f"{host}:7000{run_of_it}" for host in hosts for run_of_it in ("", "/0a1b")]
    decode = make_shell(secret=secret)
    decode.submit(PROMPT, altered(make_shell().prefill(PROMPT), sources=sources))
    run(decode)
    assert dialled == sources


def test_d_ignores_forged_coordinates(make_shell, dialled, warnings):
    known = kept_by_the_router(in_turn(make_shell(secret=SECRET, transfer_mode="push"), [PROMPT]), "id")
    _, address, signature = known["remote_engine_id"].split("+")
    bare = known | {"remote_engine_id": "prefill", "transfer_id": "id"}
    decode = make_shell(secret=SECRET)
    for forged, cause in (
        (known | {"remote_engine_id": f"fsmkv+127.0.0.1:7000+{signature}"}, "altered"),
        (known | {"remote_engine_id": f"fsmkv+{address}+127.0.0.1:7000+{signature}"}, "altered"),
        (known | {"remote_engine_id": f"fsmkv+{address}+é"}, "altered"),
        (known | {"remote_engine_id": f"fsmkv+{address}+"}, "not signed"),
        (known | {"remote_engine_id": "fsmkv+"}, "no rank"),
        (bare, "not signed"),
        (bare | {"tp_size": 1024, "pp_size": 1024}, "more than"),
        (bare | {"remote_port": "none"}, "no ticket"),
        (bare | {"remote_host": "h" * 254}, "length <= 253"),
    ):
        assert_ignored(decode, forged, dialled, warnings, cause)
    assert_ignored(make_shell(), bare | {"remote_host": "192.0.2.1"}, dialled, warnings, "not a loopback")
    decode.submit(PROMPT, known | {"remote_host": "192.0.2.1"})
    run(decode)
    assert dialled == [address]


def test_p_ignores_a_forged_conversation(make_shell, dialled, warnings):
    prefill = make_shell(secret=SECRET, bidirectional_kv_xfer=True)
    forged = {"key": "k", "sources": ["127.0.0.1:7000"], "kind": "conversation"}
    assert prefill.answer(prefill.submit(PROMPT, FOR_DECODE | {"fsmkv": forged}, 1))["do_remote_prefill"]
    assert not dialled
    assert "not signed" in warnings.text
