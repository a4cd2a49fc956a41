import json
import re
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest, openmetrics
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import fsmkv
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.integrations.prometheus import Collector
from fsmkv.runtime.stats import Statistics
from support import libraries, pages
from support.libraries import NAMES_ON_THE_WIRE
from support.pairs import succeed

LAYOUT = fsmkv.Layout(layers=2, kv_heads=2, head_dim=8, dtype="float16", block_tokens=4)


def registry_of(engines):
    registry = CollectorRegistry()
    registry.register(Collector(engines))
    return registry


def scrape(engines):
    """The OpenMetrics parser is the strict one: it checks names, types and each histogram's buckets."""
    text = openmetrics.exposition.generate_latest(registry_of(engines)).decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def transfer(prefill, decode, key="key"):
    offer = prefill.offer(key, prefill.allocate(LAYOUT, 3), [0, 1, 2])
    pulled = decode.pull(prefill.address, key, decode.allocate(LAYOUT, 3), [0, 1, 2]).wait()
    assert offer.wait().ok
    return pulled


def test_a_closed_engine_is_not_taken_for_an_idle_one(make_engine):
    engine = make_engine()
    idle = scrape(engine)
    engine.close()
    assert dict(scrape(engine).items() - idle.items()) == {
        ("fsmkv_health", "running"): 0,
        ("fsmkv_health", "closed"): 1,
    }


def test_the_metrics_say_what_the_engine_did(prefill, decode, transport):
    pulled = transfer(prefill, decode)
    cache = decode.allocate(LAYOUT, 2)
    decode.expect("open", cache, [0])
    decode.expect("cancelled", cache, [1]).cancel()
    found = scrape(decode)
    assert {name: value for name, value in found.items() if value and "seconds" not in name[0]} == {
        ("fsmkv_operations_total", "OK", "pull"): 1,
        ("fsmkv_operations_total", "CANCELLED", "expect"): 1,
        ("fsmkv_transferred_bytes_total", "received"): 3 * LAYOUT.block_bytes,
        ("fsmkv_health", "running"): 1,
        ("fsmkv_open_operations",): 1,
        ("fsmkv_held_blocks",): 1,
        ("fsmkv_uncollected_outcomes",): 1,
        ("fsmkv_linked_peers", transport): 1,
        ("fsmkv_peers_by_fabric", transport): 1,
    }
    assert found["fsmkv_transfer_duration_seconds_count", "received"] == 1
    assert found["fsmkv_transfer_duration_seconds_sum", "received"] == pulled.seconds
    for phase in "waiting", "copying", "confirming":
        assert found["fsmkv_transfer_phase_seconds_sum", *sorted([phase, "received"])] == getattr(
            pulled, phase
        )


def test_a_miss_is_counted(prefill, decode):
    series = "fsmkv_operations_total", "NOT_FOUND", "pull"
    assert scrape(decode)[series] == 0
    decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [0], wait=False).wait()
    assert scrape(decode)[series] == 1


def test_a_bucket_counts_the_successes_up_to_its_bound():
    statistics = Statistics()
    for status, seconds in [("OK", 0), ("OK", 0.001), ("OK", 0.0011), ("OK", 1e6), ("TIMEOUT", 0)]:
        statistics.add(Outcome(key="", kind="pull", status=Status(status), reason="", copying=seconds))
    summary = json.loads(json.dumps(statistics.summary(), allow_nan=False))
    at_most = summary["histograms"]["received"]["copying"]["at_most"]
    assert [at_most[bound] for bound in ("0.0005", "0.001", "0.0025", "60", "inf")] == [1, 2, 3, 3, 4]


def test_a_peer_counts_as_packing_while_its_reads_take_the_ring(make_engine):
    prefill, decode = make_engine(), make_engine()
    layout, sliced = fsmkv.Layout(1, 8, 128, "uint16", 16), np.zeros((1, 2, 8, 16, 256), np.uint16)[..., :128]
    for source, packing in (prefill.register(layout, [sliced]), 1), (prefill.allocate(layout, 1), 0):
        offer = prefill.offer("key", source, [0])
        succeed(offer, decode.pull(prefill.address, "key", decode.allocate(layout, 1), [0]))
        assert scrape(decode)["fsmkv_packing_peers",] == packing


def test_no_key_or_peer_adds_a_series(make_engine):
    decode = make_engine()
    before = scrape(decode).keys()
    for number in range(3):
        assert transfer(make_engine(), decode, f'key-{number}"}} 1\n').ok
    assert scrape(decode).keys() == before
    assert {name[1] for name in before if name[0] == "fsmkv_linked_peers"} == NAMES_ON_THE_WIRE


def test_several_engines_are_told_apart_and_outlive_their_closing(make_engine):
    engines = {'p"\n': make_engine(), "d": make_engine()}
    transfer(*engines.values())
    engines["d"].close()
    found = scrape(engines)
    assert [found["fsmkv_operations_total", "OK", *sorted([name, "pull"])] for name in engines] == [0, 1]


@libraries.needs("ucx")
def test_the_page_lists_every_metric_with_its_type(make_engine, tmp_path):
    text = generate_latest(registry_of(make_engine(transport="ucx", record=tmp_path / "trace"))).decode()
    listed = re.findall(r"^\| `(fsmkv_\w+)` \| (\w+) \|", (pages.SPECS / "metrics.md").read_text(), re.M)
    assert listed == re.findall(r"^# TYPE (\w+) (\w+)", text, re.M)
    assert "fsmkv_trace_recording 1.0" in text


def test_the_pages_code_serves_the_metrics(make_engine, monkeypatch):
    monkeypatch.setattr("prometheus_client.REGISTRY", CollectorRegistry())
    names = {"engine": make_engine(), "port": 0}
    exec(*pages.code("deployment.md#monitoring"), names)
    with names["server"] as server:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{server.server_port}/metrics") as answer:
                assert b"\nfsmkv_open_operations 0.0\n" in answer.read()
        finally:
            server.shutdown()


@pytest.mark.parametrize("engines", [None, [], {"p": None}])
def test_what_is_not_an_engine_is_refused(engines):
    with pytest.raises(fsmkv.Error, match="engines must be an Engine"):
        Collector(engines)


def test_no_extra_is_loaded_unasked_and_a_missing_one_gives_its_command():
    program = """
import sys, fsmkv, fsmkv.integrations, fsmkv.cli.main
extras = ["prometheus_client", "torch", "transformers"]
print([name for name in extras if name in sys.modules])
sys.modules.update(dict.fromkeys(extras))
for name in "prometheus", "transformers":
    try:
        __import__(f"fsmkv.integrations.{name}")
    except ImportError as problem:
        print(problem)
"""
    loaded, metrics, models = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert loaded == "[]"
    assert "pip install '.[metrics]'" in metrics
    assert "pip install '.[transformers]'" in models
