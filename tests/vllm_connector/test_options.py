"""Configuration, statistics, and the order of transfers on a GPU."""

import importlib
import inspect
import json
import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from prometheus_client import CollectorRegistry, Counter, Histogram
from servers import documented_commands, documented_transfer
from shells import CONNECTOR, run
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.v1.request import RequestStatus

import fsmkv
import fsmkv.integrations.vllm
from fsmkv.integrations.vllm.worker import engine_options

PROMPT = range(100)


def options_of(rank, replica=0, **extra):
    parallel = SimpleNamespace(data_parallel_index=replica, world_size=4)
    transfer = SimpleNamespace(kv_connector_extra_config=extra)
    return engine_options(SimpleNamespace(kv_transfer_config=transfer, parallel_config=parallel), rank)


def serve(prefill, decode):
    request = decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(decode, prefill, until=request.is_finished)
    return request.status


def test_every_option_of_an_engine_can_be_set(make_shell, tmp_path):
    options = {
        "listen": "127.0.0.1:0",
        "advertise": "localhost",
        "transport": "tcp",
        "lease": 20,
        "timeout": 40,
        "secret": "ours",
        "record": str(tmp_path / "kv.trace"),
        "record_limit": 2**24,
        "max_links": 9,
        "checksum": False,
    }
    assert options.keys() == inspect.signature(fsmkv.Engine).parameters.keys()
    assert options_of(0, **options) == options | {"record": tmp_path / "kv-0.trace"}
    prefill = make_shell(tp=2, **options)
    assert all(address.startswith("localhost:") for address in prefill.prefill(PROMPT)["fsmkv"]["sources"])
    assert serve(prefill, make_shell(secret="ours")) == RequestStatus.FINISHED_LENGTH_CAPPED
    assert {path.name for path in tmp_path.glob("*.trace")} == {"kv-0.trace", "kv-1.trace"}


def test_an_unknown_option_is_refused_by_name(make_shell):
    with pytest.raises(fsmkv.Error, match=r"has 'kv_lease_duration', but fsmkv takes .*lease"):
        make_shell(kv_lease_duration=30)


def test_the_secret_comes_from_the_environment(make_shell, monkeypatch):
    stranger = make_shell()
    monkeypatch.setenv("FSMKV_SECRET", "ours")
    prefill = make_shell()
    assert serve(prefill, make_shell()) == RequestStatus.FINISHED_LENGTH_CAPPED
    assert serve(prefill, stranger) == RequestStatus.FINISHED_ERROR
    assert stranger.statuses() == ["DENIED"]


def test_ports_count_up_over_ranks_and_replicas():
    options = options_of(1, replica=2, listen="[::]:7000", advertise="prefill.example:9000")
    assert (options["listen"], options["advertise"]) == ("[::]:7009", "prefill.example:9009")
    assert options_of(3, listen="127.0.0.1:0")["listen"] == "127.0.0.1:0"


def test_the_page_names_this_connector_and_its_options_for_several_hosts_work(monkeypatch):
    assert CONNECTOR.items() <= documented_transfer("kv_consumer").items()
    *_, several_hosts = (words[-1] for words in documented_commands() if words[:2] == ["vllm", "serve"])
    monkeypatch.setenv("VLLM_HOST_IP", "10.0.0.5")
    monkeypatch.setenv("FSMKV_SECRET", "ours")
    options = options_of(1, **json.loads(several_hosts)["kv_connector_extra_config"])
    assert options == {"listen": "0.0.0.0:7001", "advertise": "10.0.0.5", "secret": "ours"}


def import_under(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    importlib.reload(fsmkv.integrations.vllm)


@pytest.mark.parametrize("version", ["0.34.9", "0.9.2", "0.34.1.dev7+g1a2b3c4"])
def test_an_older_release_of_vllm_is_refused_by_name(monkeypatch, version):
    with pytest.raises(fsmkv.Error, match=f"vLLM 0.35 or newer, and this is vLLM {re.escape(version)}"):
        import_under(version, monkeypatch)


@pytest.mark.parametrize("version", [vllm.__version__, "0.35.0rc1", "0.36.2+cu129", "0.36.1.dev7+g1a2b3c4"])
def test_a_tested_release_of_vllm_is_taken_in_silence(monkeypatch, warnings, version):
    import_under(version, monkeypatch)
    assert not warnings.text


@pytest.mark.parametrize(
    "version", ["0.37.0", "0.37.0rc1.dev7+cpu", "0.100.0", "1.0", "0.1.dev1+g1a2", "dev"]
)
def test_a_newer_or_unknown_release_of_vllm_is_taken_with_a_warning(monkeypatch, warnings, version):
    import_under(version, monkeypatch)
    assert f"tested with vLLM 0.35 to 0.36, and this is vLLM {version}" in warnings.text


@pytest.mark.parametrize("among", [(), [None]], ids=["alone", "in a MultiConnector"])
def test_outcomes_reach_the_log_and_the_metrics(make_shell, monkeypatch, among):
    prefill, decode = make_shell(), make_shell(tp=2, among=among)
    serve(prefill, decode)
    registry, summaries = CollectorRegistry(), []
    monkeypatch.setattr(KVConnectorProm, "_counter_cls", partial(Counter, registry=registry))
    monkeypatch.setattr(KVConnectorProm, "_histogram_cls", partial(Histogram, registry=registry))
    log = KVConnectorLogging(decode.config.kv_transfer_config)
    metrics = KVConnectorProm(decode.config, ["engine"], {0: ["0"]})
    for report in json.loads(json.dumps(decode.reports)):  # as plain data, on their way to the API server
        metrics.observe(report)
        log.observe(report)
    log.log(lambda _, summary: summaries.append(summary))
    assert re.search(r"pull OK\W+2\W+MiB\W+0\.1\W+median load \(ms\)", summaries[0])

    value, pulls = registry.get_sample_value, {"engine": "0", "kind": "pull"}
    assert value("vllm:fsmkv_outcomes_total", pulls | {"status": "OK"}) == 2
    assert value("vllm:fsmkv_payload_bytes_total", pulls) == 7 * 8192
    assert value("vllm:fsmkv_load_seconds_count", {"engine": "0"}) == 2


def test_on_a_gpu_offers_and_loads_wait_for_an_event_of_the_models_stream(make_shell, monkeypatch):
    prefill, decode, stream, waits = make_shell(), make_shell(), mock.Mock(), []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    for shell in prefill, decode:
        shell.ranks[0].connector._worker._device = torch.device("cuda:0")

    def note_the_event(owner, name):
        call = getattr(owner, name)

        def noting(*arguments, after, **options):
            waits.append((name, after))
            return call(*arguments, **options)

        monkeypatch.setattr(owner, name, noting)

    note_the_event(fsmkv.Engine, "offer")
    note_the_event(fsmkv.Operation, "ready")
    assert serve(prefill, decode) == RequestStatus.FINISHED_LENGTH_CAPPED
    assert waits == [("offer", stream.record_event()), ("ready", stream.record_event())]
