"""Configuration, statistics, and sleep."""

import importlib
import inspect
import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import vllm
from kinds import full, mamba2
from prometheus_client import CollectorRegistry, Counter, Histogram
from servers import documented_commands, documented_transfer
from shells import CONNECTOR, assert_loaded, run
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.plugins import load_plugins_by_group
from vllm.v1.core.sched.interface import PauseState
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


@pytest.mark.parametrize(
    "option",
    [{"transfer_mode": "write"}, {"decoder_kv_blocks_ttl": 0}, {"bidirectional_kv_xfer": "maybe"}],
    ids=str,
)
def test_a_wrong_value_is_refused_by_name(make_shell, option):
    with pytest.raises(fsmkv.Error, match=f"wrong value.*{next(iter(option))}"):
        make_shell(**option)


def test_vllm_finds_the_connector_by_its_name_alone(monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    load_plugins_by_group("vllm.general_plugins")["fsmkv"]()
    transfer = KVTransferConfig(kv_connector="FsmkvConnector", kv_role="kv_both")
    assert KVConnectorFactory.get_connector_class(transfer) is fsmkv.integrations.vllm.FsmkvConnector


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
    assert documented_transfer("kv_consumer")["kv_connector"] == CONNECTOR["kv_connector"]
    *_, several_hosts = (words[-1] for words in documented_commands() if words[:2] == ["vllm", "serve"])
    monkeypatch.setenv("VLLM_HOST_IP", "10.0.0.5")
    monkeypatch.setenv("FSMKV_SECRET", "ours")
    options = options_of(1, **json.loads(several_hosts)["kv_connector_extra_config"])
    assert options == {"listen": "0.0.0.0:7001", "advertise": "10.0.0.5", "secret": "ours"}


def import_under(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    importlib.reload(fsmkv.integrations.vllm)


@pytest.mark.parametrize("version", ["0.35.9", "0.9.2", "0.35.1.dev7+g1a2b3c4"])
def test_an_older_release_of_vllm_is_refused_by_name(monkeypatch, version):
    with pytest.raises(fsmkv.Error, match=f"vLLM 0.36 or newer, and this is vLLM {re.escape(version)}"):
        import_under(version, monkeypatch)


@pytest.mark.parametrize("version", [vllm.__version__, "0.36.0rc1", "0.36.2+cu129", "0.36.1.dev7+g1a2b3c4"])
def test_a_tested_release_of_vllm_is_taken_in_silence(monkeypatch, warnings, version):
    import_under(version, monkeypatch)
    assert not warnings.text


@pytest.mark.parametrize(
    "version", ["0.37.0", "0.37.0rc1.dev7+cpu", "0.100.0", "1.0", "0.1.dev1+g1a2", "dev"]
)
def test_a_newer_or_unknown_release_of_vllm_is_taken_with_a_warning(monkeypatch, warnings, version):
    import_under(version, monkeypatch)
    assert f"tested with vLLM 0.36, and this is vLLM {version}" in warnings.text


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
    assert re.search(r"pull OK\W+2\W+MiB\W+0\.0\W+median load \(ms\)", summaries[0])

    value, pulls = registry.get_sample_value, {"engine": "0", "kind": "pull"}
    assert value("vllm:fsmkv_outcomes_total", pulls | {"status": "OK"}) == 2
    assert value("vllm:fsmkv_payload_bytes_total", pulls) == 99 * 512
    assert value("vllm:fsmkv_load_seconds_count", {"engine": "0"}) == 2


@pytest.mark.parametrize(
    ("transport", "can_sleep"),
    [("auto", False), ("shm", False), ("nixl-direct", False), ("nixl", True), ("tcp", True)],
)
def test_sleep_needs_a_transport_on_which_no_peer_maps_the_cache(transport, can_sleep):
    transfer = KVTransferConfig(
        **CONNECTOR, kv_role="kv_both", kv_connector_extra_config={"transport": transport}
    )
    assert fsmkv.integrations.vllm.FsmkvConnector.supports_sleep_mode(transfer) == can_sleep


def test_both_servers_load_again_after_a_sleep(make_shell):
    prefill, decode = (make_shell([mamba2, full], tp=tp, transport="tcp") for tp in (2, 1))
    assert_loaded(prefill, decode, PROMPT)
    decode.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    queued = decode.submit(range(500, 600), prefill.prefill(range(500, 600)))
    decode.step()
    for shell in decode, prefill:
        for rank in shell.ranks:
            caches = [part.cache for part in rank.connector._worker._parts.values()]
            rank.connector.unregister_kv_caches()
            rank.connector.unregister_kv_caches()
            with pytest.raises(fsmkv.Error, match="closed"):
                rank.connector._worker.engine.offer("asleep", caches[0], [1])
        run(prefill)
    for rank in prefill.ranks + decode.ranks:
        rank.connector.restore_kv_caches()
        rank.connector.restore_kv_caches()
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    request = decode.submit(range(700, 800), prefill.prefill(range(700, 800)))
    run(prefill, decode)
    assert (decode.computed[queued], decode.computed[request]) == (102, 3)


def test_a_request_that_reaches_a_sleeping_d_releases_p_and_is_computed(make_shell):
    prefill, decode = make_shell(transport="tcp"), make_shell(tp=2, transport="tcp")
    decode.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    for rank in decode.ranks:
        rank.connector.unregister_kv_caches()
    request = decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(prefill, decode, until=prefill.is_empty)
    for rank in decode.ranks:
        rank.connector.restore_kv_caches()
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    run(decode)
    assert (request.status, decode.computed[request]) == (RequestStatus.FINISHED_LENGTH_CAPPED, 102)
