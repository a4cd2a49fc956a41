"""What an engine writes, and that writing it never costs a transfer."""

import base64
import hashlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest

from fsmkv import Engine, Error, transports
from fsmkv.entities import events, messages
from fsmkv.entities.effects import Effect
from fsmkv.entities.events import Event
from fsmkv.trace import record, replay
from fsmkv.trace.format import FORMAT_VERSION
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of
from support.traces import AUX, SECRET, read_lines, record_varied_run


def transfer(prefill, decode, count=1):
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)
    for number in range(count):
        offer = prefill.offer(f"key {number}", source, [0])
        assert outcome_of(decode.pull(prefill.address, offer.key, target, [0])).ok
        assert outcome_of(offer).ok


@pytest.mark.parametrize("limit", [1 << 16, 1 << 30])
def test_a_trace_holds_no_secret_and_of_aux_only_its_length_and_hash(tmp_path, transport, limit):
    record_varied_run(tmp_path, transport, transfers=60, record_limit=limit)
    for path in tmp_path.iterdir():
        text = path.read_bytes()
        for private in (AUX, SECRET.encode()):
            assert private not in text
            assert base64.b64encode(private) not in text
        assert set(re.findall(rb'"length":(\d+),"sha256":"(\w+)"', text)) <= {
            (b"15", hashlib.sha256(AUX).hexdigest()[:16].encode())
        }
    assert any(b'"sha256"' in path.read_bytes() for path in tmp_path.iterdir())


def test_the_lines_are_as_the_format_says(tmp_path):
    header, *entries, last = read_lines(record_varied_run(tmp_path) / "decode.jsonl")
    assert (next(iter(header)), header["fsmkv_trace"], last) == (
        "fsmkv_trace",
        FORMAT_VERSION,
        {"n": len(entries), "end": "the engine was closed"},
    )
    assert [entry["n"] for entry in entries] == list(range(len(entries)))
    whole, short = ["n", "t", "event", "steps", "effects"], ["n", "t", "like", "but"]
    assert all(list(entry) in (whole, short) for entry in entries)
    spec = (Path(__file__).parents[2] / "specs/trace.md").read_text()
    assert all(f"`{field}`" in spec for field in header)
    listed = {
        name: fields.split()
        for name, fields in re.findall(r"^\| `([A-Z]\w+)` \| `?([\w ]*)`? ?\|$", spec, re.M)
    }
    kinds = [*Event.__subclasses__(), *Effect.__subclasses__()]
    assert listed == {kind.__struct_config__.tag: list(kind.__struct_encode_fields__) for kind in kinds}


def test_a_headers_two_clocks_are_both_read_once_the_transports_have_started(tmp_path, monkeypatch):
    start, started_at = transports.start, []

    def noting_the_time(*arguments, **options):
        started_at.append(time.monotonic())
        return start(*arguments, **options)

    monkeypatch.setattr(transports, "start", noting_the_time)
    Engine(record=tmp_path / "trace.jsonl").close()
    assert read_lines(tmp_path / "trace.jsonl")[0]["time"] >= started_at[0]


def test_heartbeats_renew_the_watch_for_stalls_only_while_work_is_open(tmp_path):
    with Engine() as prefill, Engine(record=tmp_path / "decode.jsonl") as decode:
        assert outcome_of(decode.link(prefill.address)).ok
        driver = decode._service
        (link,) = driver.core.links

        def starts_it(event):
            with mock.patch.object(driver, "_board") as board:
                driver.feed(event)
            return board.watch.called

        idle = [events.Tick(), *(events.Received(link, beat()) for beat in messages.BEATS)]
        assert not any(driver.locked(starts_it, event) for event in idle)
        assert driver.locked(starts_it, events.RefuseCalled("k"))
        offer = decode.offer("open", decode.allocate(LAYOUT, 1), [0], ready=False)
        assert all(driver.locked(starts_it, event) for event in idle)
        offer.cancel()


@pytest.mark.slow
def test_a_long_run_stays_within_its_limit_and_what_is_kept_replays(tmp_path, transport):
    record_varied_run(tmp_path, transport, transfers=400, record_limit=1 << 18)
    for name in ("prefill", "decode"):
        files = sorted(tmp_path.glob(f"{name}*"))
        assert [path.name for path in files] == [
            f"{name}.jsonl",
            *(f"{name}.jsonl.{n}" for n in range(1, len(files))),
        ]
        assert 0.8 * (1 << 18) < sum(path.stat().st_size for path in files) <= 1 << 18
    result = replay(tmp_path, key="left open")
    assert (result.ok, result.notes) == (True, [])
    assert all(process.dropped > 0 for process in result.processes)
    assert result.paired > 10
    assert sorted((story.kind, story.status) for story in result.stories) == [
        ("offer", "PEER_LOST"),
        ("pull", "PEER_LOST"),
    ]
    for path in list(tmp_path.iterdir()):
        alone = path.rename(tmp_path / "alone")
        assert replay(alone).ok


def test_a_full_disk_stops_the_trace_and_says_so(make_engine, caplog):
    prefill, decode = make_engine(record="/dev/full"), make_engine()
    eventually(lambda: caplog.messages)
    transfer(prefill, decode)
    assert prefill.stats()["trace"] == "stopped, as its file cannot be written (No space left on device)"
    assert "The trace '/dev/full' has stopped" in caplog.text


def test_a_disk_that_hangs_holds_nothing_up(make_engine, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(record, "MAX_UNWRITTEN_BYTES", 100_000)
    monkeypatch.setattr(record, "FLUSH_SECONDS", 0.1)
    os.mkfifo(pipe := tmp_path / "pipe")
    unread = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    try:
        prefill = make_engine(record=pipe)
        transfer(prefill, make_engine(), 300)
        assert "behind" in prefill.stats()["trace"]
        assert "has stopped" in caplog.text
        prefill.close()
    finally:
        os.close(unread)


def test_a_trace_replays_from_the_moment_that_its_engine_exists(make_engine, tmp_path):
    engine = make_engine(record=tmp_path / "p.jsonl")
    assert [process.address for process in replay(tmp_path).processes] == [engine.address]


def test_a_path_that_cannot_be_used_raises_and_destroys_nothing(make_engine, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    make_engine(record=tmp_path / "busy.jsonl")
    for path, words in [
        (notes, "something other than a trace"),
        (tmp_path / "busy.jsonl", "another engine is recording"),
        (tmp_path, "Is a directory"),
        (tmp_path / "missing" / "p.jsonl", "No such file"),
        (3, "must be the path"),
    ]:
        with pytest.raises(Error, match=f"record.*{words}"):
            Engine(record=path)
    assert notes.read_text() == "mine"


@pytest.mark.slow
def test_a_real_run_with_kills_replays_exactly(make_engine, tmp_path, transport):
    script = """
        import sys, fsmkv
        engine = fsmkv.Engine(transport=sys.argv[1], record=sys.argv[2])
        cache = engine.allocate(fsmkv.Layout(4, 4, 16, "bfloat16", 16), 64)
        for key in range(8):
            engine.offer(str(key), cache, range(64), aux=b"token")
        engine.offer("unfinished", cache, [0], ready=False)
        print(engine.address, flush=True)
        while True:
            for outcome in engine.poll(60):
                engine.offer(outcome.key, cache, range(64), aux=b"token")
    """
    decode = make_engine(transport=transport, record=tmp_path / "decode.jsonl")
    target, seen = decode.allocate(LAYOUT, 513), []
    for life in range(3):
        command = [
            sys.executable,
            "-c",
            textwrap.dedent(script),
            transport,
            tmp_path / f"prefill-{life}.jsonl",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            try:
                address = child.stdout.readline().strip()
                unfinished = decode.pull(address, "unfinished", target, [512])
                for _ in range(20):
                    pulls = [
                        decode.pull(address, str(key), target, range(64 * key, 64 * key + 64))
                        for key in range(8)
                    ]
                    seen += map(outcome_of, pulls)
                eventually(lambda path=command[-1]: path.read_text().count('"Committed"') > 100)
                pulls = [
                    decode.pull(address, str(key), target, range(64 * key, 64 * key + 64)) for key in range(8)
                ]
            finally:
                child.send_signal(signal.SIGKILL)
        seen += map(outcome_of, [unfinished, *pulls])
    decode.close()
    stories = []
    result = replay(tmp_path, on_story=stories.append)
    assert (result.divergence, result.breaches) == (None, [])
    assert [process.ending for process in result.processes] == ["the engine was closed", None, None, None]
    assert result.paired > 300
    replayed = [story.outcome for story in stories if story.process == "decode"]
    assert sorted((o.key, o.status, o.seconds) for o in replayed) == sorted(
        (o.key, o.status, o.seconds) for o in seen
    )
    assert [story.waits_for for story in result.open if story.key == "unfinished"] == [
        "its caller's last ready()"
    ] * 3


def test_a_trace_replays_while_its_engine_goes_on_rotating(make_engine, tmp_path):
    prefill, decode = make_engine(), make_engine(record=tmp_path / "d.jsonl", record_limit=1 << 16)
    transfer(prefill, decode, 30)
    decode._service._recorder.writer.flush()
    rotations = [lambda: (transfer(prefill, decode, 100), decode.close())]
    result = replay(tmp_path, on_story=lambda _: rotations and rotations.pop()())
    assert (result.ok, rotations) == (True, [])


def test_a_push_that_nobody_expected_shows_at_the_receiver_and_a_decline_is_not_open(make_engine, tmp_path):
    prefill, decode = (make_engine(record=tmp_path / f"{name}.jsonl") for name in "pd")
    assert outcome_of(decode.link(prefill.address, timeout=PATIENCE)).ok
    decode.decline(prefill.address, "early")
    outcome_of(prefill.push(decode.address, "lonely", prefill.allocate(LAYOUT, 1), [0], timeout=0.05))
    transfer(prefill, decode)
    prefill.close(), decode.close()
    result = replay(tmp_path, key="lonely")
    assert {(story.kind, story.status) for story in result.stories} == {
        ("push", "TIMEOUT"),
        ("unexpected", "NONE"),
    }
    assert result.open == []


@pytest.mark.slow
def test_a_full_disk_is_told_even_where_no_logging_is_set_up(tmp_path):
    command = [
        sys.executable,
        "-m",
        "fsmkv",
        "run",
        "--model",
        "tiny",
        "--requests",
        "100",
        "--record",
        tmp_path,
    ]
    limit = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)); "
    launch = [sys.executable, "-c", limit + "os.execv(sys.argv[1], sys.argv[1:])"]
    result = subprocess.run(
        [*launch, *command, "--transport", "tcp"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0
    assert result.stderr.count("has stopped, as its file cannot be written") == 2
    assert replay(tmp_path).ok
