"""Recorded traces give back the traffic that made them."""

import pytest

import fsmkv
from fsmkv.testing import Simulation
from fsmkv.workload.contents import Prompt
from fsmkv.workload.files import read_workload
from fsmkv.workload.requests import WorkloadError

BLOCK_TOKENS = 16


def layout(**share):
    return fsmkv.Layout(1, 2, 1, "uint8", BLOCK_TOKENS, **share)


class Servers:
    """One rank of prefill, and two of decode."""

    def __init__(self, simulation):
        self.simulation, self.prefill = simulation, simulation.engine()
        self.computed = self.prefill.allocate(layout(), 8)
        ranks = [simulation.engine(), simulation.engine()]
        self.ranks = [(each, each.allocate(layout(tp=2, tp_rank=n), 8)) for n, each in enumerate(ranks)]

    def serve(self, key, tokens, hit=0):
        self.prefill.offer(key, self.computed, range(8), end=tokens)
        for engine, cache in self.ranks:
            engine.pull(self.prefill.address, key, cache, range(8), start=hit)
        self.simulation.run(1)


def hits(requests):
    """In tokens, for a decode that forgets nothing."""
    seen = set()
    for number, request in enumerate(requests):
        names = Prompt.of(request, number, BLOCK_TOKENS).block_names()
        yield min(request.tokens, BLOCK_TOKENS * len(seen.intersection(names)))
        seen.update(names)


def test_each_use_of_a_key_is_one_request_with_its_time_length_and_hit(tmp_path):
    traffic = [("a", 100, 0), ("b", 20, 0), ("c", 90, 64), ("a", 120, 80), ("d", 20, 20), ("e", 70, 16)]
    with Simulation() as simulation:
        servers = Servers(simulation)
        for request in traffic:
            servers.serve(*request)
    decodes_alone = simulation.write_traces(tmp_path)[1]

    for path in tmp_path, decodes_alone:
        requests = read_workload(path)
        assert [it.tokens for it in requests] == [tokens for _, tokens, _ in traffic]
        assert list(hits(requests)) == [hit for *_, hit in traffic]
        assert [it.arrival for it in requests] == pytest.approx(range(6), rel=0.11)
    assert read_workload(tmp_path, 2)[-1].tokens == 20


def test_a_request_that_was_called_off_keeps_its_patience_and_one_of_no_length_is_noted(tmp_path):
    with Simulation() as simulation:
        servers = Servers(simulation)
        servers.serve("served", 30)
        unwanted = servers.prefill.offer("unwanted", servers.computed, range(8), end=50)
        engine, cache = servers.ranks[0]
        engine.pull(servers.prefill.address, "never offered", cache, [], ready=False).cancel()
        simulation.run(2)
        unwanted.cancel()
    simulation.write_traces(tmp_path)

    notes = []
    requests = read_workload(tmp_path, note=notes.append)
    assert [(it.tokens, it.patience) for it in requests] == [(30, None), (50, pytest.approx(2, rel=0.06))]
    assert notes == ["Transfers of no known length were left out: 1."]


def test_traces_that_hold_no_traffic_or_are_damaged_are_refused(tmp_path):
    with pytest.raises(WorkloadError, match="holds no trace"):
        read_workload(tmp_path)
    with Simulation() as simulation:
        servers = Servers(simulation)
        simulation.write_traces(tmp_path / "idle")
        servers.serve("a", 30)
    with pytest.raises(WorkloadError, match="it records no transfer"):
        read_workload(tmp_path / "idle")

    trace = simulation.write_traces(tmp_path / "damaged")[0]
    lines = trace.read_text().splitlines(keepends=True)
    trace.write_text("".join([*lines[:2], "garbage\n", *lines[3:]]))
    with pytest.raises(WorkloadError, match=r"it does not replay to its end: .*line 3"):
        read_workload(trace.parent)
