"""A server's tickets stay good while its secret is changed, and it trusts what an engine would."""

import pytest

import fsmkv
from fsmkv.integrations.servers import Signer, bracketed, is_loopback, options_for_rank
from fsmkv.runtime import addresses
from fsmkv.runtime.handshake import MAX_SECRETS

SOURCES = ["192.0.2.1:7000"]


@pytest.mark.parametrize(
    ("prefills", "decodes"), [(["new", "old"], "old"), ("old", ["new", "old"]), (["new", b"old"], ["old"])]
)
def test_a_ticket_is_good_with_any_secret_in_common_and_only_for_its_values(prefills, decodes):
    signature, decode = Signer(prefills, "test").sign(SOURCES), Signer(decodes, "test")
    decode.require_trusted(SOURCES, SOURCES, signature)
    for signer, values in (decode, ["192.0.2.2:7000"]), (Signer(["one", "other"], "test"), SOURCES):
        with pytest.raises(fsmkv.Error, match="altered, or was signed with another secret"):
            signer.require_trusted(values, values, signature)


def test_as_many_signatures_count_as_an_engine_has_secrets():
    guesses, decode = [f"guess {number}" for number in range(MAX_SECRETS)], Signer("right", "test")
    decode.require_trusted(SOURCES, SOURCES, Signer([*guesses[1:], "right"], "test").sign(SOURCES))
    with pytest.raises(fsmkv.Error, match="another secret"):
        decode.require_trusted(SOURCES, SOURCES, Signer([*guesses, "right"], "test").sign(SOURCES))


def test_loopback_is_what_it_is_to_an_engine():
    loopback = ["127.8.9.10", "localhost", "::1", "::ffff:127.0.0.1"]
    for host in *loopback, "192.0.2.1", "::ffff:192.0.2.1", "0.0.0.0", "::", "127.1", "localhost.example":
        assert (
            is_loopback(f"{bracketed(host)}:7000/0a1b") == addresses.is_loopback(host) == (host in loopback)
        )


@pytest.mark.parametrize(
    ("variables", "given", "secret"),
    [
        ({"FSMKV_SECRET": "new", "FSMKV_OLD_SECRET": "old"}, {}, ["new", "old"]),
        ({"FSMKV_SECRET": "new", "FSMKV_OLD_SECRET": ""}, {}, "new"),
        ({"FSMKV_SECRET": "new", "FSMKV_OLD_SECRET": "old"}, {"secret": False}, False),
    ],
)
def test_the_old_secret_has_a_variable_of_its_own(monkeypatch, variables, given, secret):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert options_for_rank(given, 0, str)["secret"] == secret
