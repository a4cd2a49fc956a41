"""Replay of runs with several receivers, withdrawals, misses, leases and identities."""

import json
import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

import fsmkv
from fsmkv.cli.main import app
from fsmkv.handlers import pulls
from fsmkv.trace import replay
from fsmkv.trace.format import LineEncoder, header_line
from fsmkv.trace.kinds import ENGINE
from fsmkv.trace.reader import find_traces
from fsmkv.trace.rerun import Rerun
from support.contents import LAYOUT, eventually, outcome_of
from support.traces import record_run_with_turns

STATUSES = {"OK": 14, "CANCELLED": 5, "NOT_FOUND": 1, "PEER_LOST": 1, "DECLINED": 1, "EXPIRED": 1}
REMARKS = {
    "shared": {"It is for 2 receivers.", "first finished reading.", "second finished reading."},
    "one declines": {"It is for 2 receivers.", "first declined it.", "second finished reading."},
    "one fails": {"It is for 2 receivers.", "The pull of first ended CANCELLED.", "second finished reading."},
    "withdrawn": {"Its caller withdrew it.", "first withdrew, and gave its turn back."},
    "missed": {
        "It does not wait for the key to be offered.",
        "It told first, which would not wait, that the key was not on offer.",
    },
    "expired": {"It has a lease of its own, of 0.1 s."},
    "stale": {"It takes only the engine with the identity prefill/RUN."},
    "layered": set(),
    "group": {"Its caller withdrew it.", "second withdrew, and gave its turn back."},
}


@pytest.fixture(scope="module", params=["shm", "tcp"])
def folder(request, tmp_path_factory):
    return record_run_with_turns(tmp_path_factory.mktemp(request.param), request.param)


def run(*arguments):
    result = CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_every_event_replays_and_every_transfer_is_paired(folder):
    result = replay(folder)
    assert (result.divergence, result.breaches, result.notes) == (None, [], [])
    assert (result.statuses, result.paired) == (STATUSES, 14)


@pytest.mark.parametrize("key", REMARKS)
def test_a_story_says_what_its_states_do_not_show(folder, key):
    result = replay(folder, key=key)
    names = {process.address: process.name for process in result.processes}
    remarks = [remark for story in result.stories for remark in story.remarks]
    named = (re.sub(r"[\d.]+:\d+", lambda address: names[address[0]], remark) for remark in remarks)
    assert {re.sub(r"/\w+", "/RUN", remark) for remark in named} == REMARKS[key]
    told = run(folder, "--key", key)
    assert all(remark in told for remark in remarks)
    assert ("attempt 1 of 1" in told, "No trace of" in told) == (True, False)


def test_an_offer_goes_by_the_receiver_that_kept_its_turn(folder):
    offer, *_ = replay(folder / "prefill.jsonl", key="withdrawn").stories
    assert offer.peer == offer.outcome.peer == offer.parts[1].peer


def test_every_export_has_the_remarks(folder, tmp_path):
    page, timeline = tmp_path / "page.html", tmp_path / "timeline.json"
    report = json.loads(run(folder, "--json", "--html", page, "--perfetto", timeline))
    assert ["Its caller withdrew it."] in [operation["remarks"] for operation in report["failed"]]
    assert all("gave its turn back" in path.read_text() for path in (page, timeline))


@pytest.mark.slow
def test_a_trace_can_begin_after_any_event(folder, tmp_path):
    """No snapshot has the board, yet the news from it must make sense."""
    for trace in find_traces([folder]):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        path, core = trace.parts[0].path, ENGINE.core(trace.header.settings)
        entries, last = list(Rerun(trace)), path.read_bytes().splitlines(keepends=True)[-1]
        for entry in entries:
            ENGINE.step(core, entry.time, entry.event)
            state = {"operations": ENGINE.open_operations(core), "links": ENGINE.open_links(core)}
            header = replace(trace.header, first=entry.number + 1, snapshot=ENGINE.take(core), **state)
            lines = map(LineEncoder().encode, entries[entry.number + 1 :])
            (tmp_path / path.name).write_bytes(b"".join([header_line(header), *lines, last]))
            result = replay(tmp_path)
            assert (result.divergence, result.breaches, result.open) == (None, [], []), (path, entry)


def test_an_offer_that_grows_through_several_files_replays_from_each(tmp_path, transport):
    options = {"transport": transport, "record_limit": 1 << 16}
    with (
        fsmkv.Engine(record=tmp_path / "prefill.jsonl", **options) as prefill,
        fsmkv.Engine(record=tmp_path / "decode.jsonl", **options) as decode,
    ):
        offer = prefill.offer("k", prefill.allocate(LAYOUT, 60), np.arange(1), ready=False, receivers=2)
        target = decode.allocate(LAYOUT, 60)
        pull = decode.pull(prefill.address, "k", target, np.arange(60))
        eventually(lambda: pull.offered)
        for block in range(1, 60):
            offer.ready(blocks=np.array([block]), end=16 * block)
        offer.ready(aux=b"the first token")
        assert outcome_of(pull).ok
        assert outcome_of(decode.pull(prefill.address, "k", target, np.arange(60))).ok
        assert outcome_of(offer).ok
    for path in reversed(files := sorted(tmp_path.glob("prefill*"))):
        result = replay(tmp_path)
        assert (result.divergence, result.breaches, result.notes) == (None, [], [])
        path.unlink()
    assert len(files) > 2


def test_the_checker_catches_a_withdrawal_that_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(pulls, "withdraw", lambda *_: None)
    with fsmkv.Engine(record=tmp_path / "decode.jsonl") as engine:
        engine.pull(engine.address, "k", engine.allocate(LAYOUT, 1), [0]).withdraw()
        engine.close(0)
    assert {breach.invariant for breach in replay(tmp_path).breaches} == {"Stopping needs no peer"}
