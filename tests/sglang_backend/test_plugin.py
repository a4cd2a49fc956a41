"""The entry point: SGLang's releases, its checks of the arguments, and failures to load."""

import argparse
import sys

import pytest
import sglang
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.disaggregation.fake import FakeKVSender
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class
from sglang.srt.server_args import ServerArgs
from shells import backends, server_args

import fsmkv
from fsmkv.integrations import sglang_plugin

ASKED = ["launch_server", "--disaggregation-transfer-backend", "fsmkv"]


def test_the_flag_takes_the_name_and_other_backends_are_left_alone():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "any", *ASKED[1:]]).disaggregation_transfer_backend == "fsmkv"
    names = {kind.value: backends(kind).__name__ for kind in KVClassType}
    assert list(names.values()) == ["KVArgs", "Manager", "Sender", "Receiver", "Directory"]
    assert get_kv_class(TransferBackend.FAKE, KVClassType.SENDER) is FakeKVSender


def test_decode_context_parallelism_passes_under_its_own_name_and_nothing_else_does(tmp_path, monkeypatch):
    arguments = server_args(tmp_path, "decode", "deepseek", tp_size=2, dcp_size=2)
    arguments.resolve_once()
    assert resolving_view(arguments).disaggregation_transfer_backend == "fsmkv"
    monkeypatch.setenv("SGLANG_DISAGG_STAGING_BUFFER", "1")
    with pytest.raises(ValueError, match="SGLANG_DISAGG_STAGING_BUFFER requires"):
        server_args(tmp_path, "decode", "deepseek", tp_size=2, dcp_size=2).resolve_once()


@pytest.mark.parametrize(
    ("version", "warns"),
    [
        (sglang.__version__, False),
        ("1.0.1.post1", False),
        ("1.0.2", True),
        ("0.0.0.dev5", True),
        ("main", True),
    ],
)
def test_a_release_that_has_not_been_tested_gets_a_warning(monkeypatch, caplog, version, warns):
    monkeypatch.setattr(sglang, "__version__", version)
    sglang_plugin.register()
    assert (f"has been tested with SGLang 1.0.1, and this is SGLang {version}" in caplog.text) == warns


@pytest.mark.parametrize("words", [ASKED, ["serve", "=".join(ASKED[1:])]])
def test_an_older_release_stops_a_server_that_asks_for_the_backend(monkeypatch, words):
    monkeypatch.setattr(sglang, "__version__", "0.5.23")
    monkeypatch.setattr(sys, "argv", words)
    with pytest.raises(SystemExit, match=r"needs SGLang 1\.0\.1 or newer, and this is SGLang 0\.5\.23"):
        sglang_plugin.register()


def test_a_hook_that_has_gone_is_named_and_stops_only_a_server_that_asks(monkeypatch, caplog):
    monkeypatch.delattr("sglang.srt.arg_groups.choices.add_disagg_transfer_backend_choices")
    monkeypatch.setattr(sys, "argv", [*ASKED[:2], "nixl", "--model-path", "fsmkv"])
    sglang_plugin.register()
    assert "fsmkv's transfer backend cannot be used" in caplog.text
    monkeypatch.setattr(sys, "argv", ASKED)
    with pytest.raises(SystemExit, match=r"cannot be used .*add_disagg_transfer_backend_choices"):
        sglang_plugin.register()


def test_a_backend_that_cannot_be_imported_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsmkv.integrations.sglang", None)
    with pytest.raises(fsmkv.Error, match="fsmkv's transfer backend cannot be used with SGLang"):
        backends(KVClassType.MANAGER)
