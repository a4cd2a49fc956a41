"""A server's tickets stay good while its secret is changed."""

import pytest

import fsmkv
from fsmkv.integrations.servers import Signer, options_for_rank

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
