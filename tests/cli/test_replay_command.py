"""`fsmkv replay` from outside: what it prints, and its exit status."""

import json
import math
import os
import re
import shutil
import stat
import subprocess
import sys
from collections import Counter

import pytest
from typer.testing import CliRunner

import fsmkv.trace
from fsmkv.cli.main import app
from fsmkv.handlers.reasons import printable
from fsmkv.testing import Simulation
from support import eventful_run
from support.traces import read_lines, write_lines


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return eventful_run.record(tmp_path_factory.mktemp("eventful_run"))


@pytest.fixture
def copies(traces, tmp_path):
    return shutil.copytree(traces, tmp_path / "copies")


def replay(*arguments, status=0, **options):
    result = CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    assert status != 2 or result.stdout == ""
    return result.stderr if status == 2 else result.stdout


def edit(path, old, new):
    """Change the first line that holds `old`, and return its number."""
    text = path.read_bytes()
    path.write_bytes(text.replace(old, new, 1))
    return text.count(b"\n", 0, text.index(old)) + 1


def assert_in_order(text, *patterns):
    assert re.search(".*".join(patterns), text, re.S), text


def test_the_report_says_what_failed_what_was_slowest_and_what_is_open(traces):
    assert_in_order(
        replay(traces),
        r"decode +127.0.0.1:\d+ +\d+ events  killed, or still running",
        r"OK +38\n",
        r"Slowest\n.* decode +pull .* in [A-Z]+\n",
        r"Failed\n  retried +decode +pull [^\n]* TIMEOUT\n[^\n]*did not offer that key",
        r"declined +prefill +offer [^\n]* DECLINED\n",
        r"Still open\n.*hung +decode +pull [^\n]* in MATCHED\n +It still waits for the source's last ready",
        "every invariant held",
    )


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """A minute of routine cancels, after which three requests lose their peer."""
    with Simulation(seed=1) as simulation:
        prefill, decode = simulation.engine(), simulation.engine()
        cache = decode.allocate(eventful_run.LAYOUT, 3)
        for number in range(120):
            decode.pull(prefill.address, f"cancelled-{number}", cache, [0]).cancel()
            simulation.run(0.5)
        simulation.crash(prefill)
        lost = [decode.pull(prefill.address, f"lost-{number}", cache, [number]) for number in range(3)]
        assert [each.wait().status for each in lost] == ["PEER_LOST"] * 3
        simulation.write_traces(folder := tmp_path_factory.mktemp("night"))
    return folder


def test_a_few_lost_peers_come_before_many_cancels(night):
    assert_in_order(replay(night), r"Failed \(100 of 123\)\n  lost-0", "lost-1", "lost-2", "cancelled-0")


@pytest.mark.parametrize(
    ("filters", "statuses"),
    [
        (["--status", "peer_lost"], {"PEER_LOST": 3}),
        (["--status", "TIMEOUT, PEER_LOST", "--status", "OPEN"], {"PEER_LOST": 3}),
        (["--status", "TIMEOUT"], {}),
        (["--since", "-1s"], {"PEER_LOST": 3}),
        (["--since", "1798705090.5"], {}),
    ],
)
def test_filters_choose_the_operations(night, filters, statuses):
    result = json.loads(replay(night, *filters, "--json"))
    assert result["statuses"] == statuses
    assert Counter(each["status"] for each in result["failed"]) == statuses
    assert result["left_out"] > 100


@pytest.mark.parametrize(
    ("filters", "start", "end"),
    [
        (["--since", "0.75m"], 45, math.inf),
        (["--since", "10.2", "--until", "12200ms"], 10.2, 12.2),
        (["--until", "1970-01-01 00:00:01.250 UTC"], 0, 1.25),
        (["--until", "1970-01-01T02:00:01.25+02:00"], 0, 1.25),
    ],
)
def test_a_time_may_be_spelled_as_the_report_or_the_page_has_it(night, filters, start, end):
    """A simulation begins as 1970 does."""
    stories = []
    offsets = {
        it.name: it.clock_offset for it in fsmkv.trace.replay(night, on_story=stories.append).processes
    }
    keys = [it.key for it in stories if it.outcome and start <= it.began_at + offsets[it.process] <= end]
    assert [each["key"] for each in json.loads(replay(night, *filters, "--json"))["failed"]] == keys != []


def test_the_times_choose_the_stalls_that_are_listed(tmp_path):
    with Simulation(seed=1) as simulation:
        simulation.engine().refuse("k")
        (trace,) = simulation.write_traces(tmp_path / "traces")
    header, first = read_lines(trace)[:2]
    stall = {"event": {"type": "Stalled", "seconds": 2}, "steps": [], "effects": []}
    stalls = [{"n": n, "t": first["t"] + 10 * n, **stall} for n in (1, 2, 3)]
    write_lines(trace, [header | {"is_watched": True}, first, *stalls])
    page = tmp_path / "page.html"
    report = replay(trace, "--since", "15s", "--until", "19s", "--html", page)
    for text in report, page.read_text():
        assert len(re.findall(r"was stalled for 2\.00 s", text)) == 1


def test_filters_choose_a_keys_attempts_and_leave_each_whole(traces):
    story = replay(traces, "--key", "retried", "--status", "TIMEOUT")
    assert_in_order(story, "attempt 1 of 1", "TIMEOUT after", "never offered", "filters leave out")
    assert "passes the filters" in replay(traces, "--key", "fine", "--status", "TIMEOUT", status=2)


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        (["--status", "LOST"], "'LOST' is not a status: give one of OPEN"),
        (["--since", "06:29"], "--since '06:29' is not a time"),
        (["--until", "9" * 400], "is not a time"),
        (["--since", "20", "--until", "10"], "since is 10.000 s after until"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(traces, filters, words):
    assert words in replay(traces, *filters, status=2)


def test_a_hung_request_shows_what_each_side_waits_for(traces):
    story = replay(traces, "--key", "hung")
    assert re.search(r"hung, attempt 1 of 1, at \d{4}-\d\d-\d\d [\d:.]+ UTC", story)
    assert_in_order(story, "prefill", r"WRITING +[\d.]+ \w?s", "OPEN for", "its caller's last ready")
    assert_in_order(story, "decode", "ASKING", "MATCHED", "OPEN for", "the source's last ready")
    assert "nothing on this key" not in story


def test_each_attempt_is_told_with_both_of_its_sides(traces):
    _, first, second = replay(traces, "--key", "retried").split("retried, attempt")
    assert_in_order(
        first, "1 of 2", "decode", "ASKING", "TIMEOUT after", "prefill", "never offered", "AWAITED"
    )
    assert_in_order(second, "2 of 2", "COPYING", "CONFIRMING", "OK after")
    assert "SERVING" in second


def test_a_decline_belongs_to_the_attempt_that_it_ended(traces):
    story = replay(traces, "--key", "declined")
    assert_in_order(story, "attempt 1 of 1", "prefill.*: offer to", "DECLINED after")
    assert_in_order(story, "attempt 1 of 1", "decode.*: decline to")


def test_a_missing_side_is_named(traces):
    assert re.search(r"trace of decode .* has nothing on this key", replay(traces, "--key", "lonely"))
    assert re.search(r"No trace of 127\S+ was given", replay(traces / "decode.jsonl", "--key", "hung"))


@pytest.mark.parametrize(("typed", "meant"), [("retreid", "retried"), ("LONE", "lonely"), (" hung ", "hung")])
def test_an_unknown_key_is_refused_with_suggestions(traces, typed, meant):
    message = replay(traces, "--key", typed, "--json", status=2)
    assert f"no trace mentions the key {typed!r}. Did you mean {meant!r}" in message


def test_json_is_one_object(traces):
    result = json.loads(replay(traces, "--key", "retried", "--json"))
    assert (result["ok"], result["divergence"], result["breaches"]) == (True, None, [])
    assert [process["name"] for process in result["processes"]] == ["decode", "prefill"]
    assert [(each["key"], each["status"]) for each in result["failed"]] == [
        ("retried", "TIMEOUT"),
        ("declined", "DECLINED"),
    ]
    assert len(result["open"]) == result["statuses"]["OPEN"]
    assert [sorted(side["status"] for side in sides) for sides in result["attempts"]] == [
        ["NONE", "TIMEOUT"],
        ["OK", "OK"],
    ]


@pytest.mark.parametrize("key", eventful_run.AWKWARD_KEYS)
def test_keys_stay_text(traces, key):
    story = replay(traces, "--key", key, color=True)
    assert printable(key) in story
    for text in story, replay(traces, color=True), replay(traces, "--key", key, "--json"):
        assert re.sub(r"\x1b\[\d+m|\n", "", text).isprintable()
    assert json.loads(text)["attempts"][0][0]["key"] == key


def test_odd_file_names_and_a_plain_terminal_do_no_harm(copies):
    (copies / "decode.jsonl").rename(copies / os.fsdecode(b"\x1b[2J\xff.jsonl"))
    exports = ["--html", copies / "page.html", "--perfetto", copies / "timeline.json"]
    done = subprocess.run(
        [sys.executable, "-m", "fsmkv", "replay", copies, "--key", eventful_run.AWKWARD_KEYS[5], *exports],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "latin-1"},
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"\\x1b[2J\\udcff" in done.stdout
    assert json.loads(replay(copies, "--json"))["ok"]  # the exports beside the traces are no obstacle


def test_a_divergence_gives_its_place_and_both_versions(copies):
    line = edit(copies / "decode.jsonl", b'"confirm","confirming"', b'"confirm","ended"')
    for extra in [], ["--key", "fine"], ["--key", "last"]:
        assert_in_order(
            replay(copies, *extra, status=1),
            rf"decode.jsonl, line {line}\n",
            r"entity +pull \d+\n",
            "expected .* MATCHED -> CONFIRMING",
            "found .* MATCHED -> ENDED",
            "replay of decode stopped early",
        )
    result = json.loads(replay(copies, "--json", status=1))
    assert (result["ok"], result["divergence"]["line"]) == (False, line)


def test_missing_lines_are_a_fault_and_a_cut_is_a_note(copies):
    path = copies / "decode.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines)[:-20])
    assert re.search(rf"Note: .* cut off in line {len(lines)}", replay(copies))
    path.write_bytes(b"".join(lines[:5] + lines[6:]))
    assert_in_order(replay(copies, status=1), "line 6", "lines are missing")


def test_a_breach_gives_its_file_and_line(copies):
    path = copies / "prefill.jsonl"  # it replays alone, but is not what decode asked for
    path.write_bytes(path.read_bytes().replace(b"fine", b"fake"))
    assert_in_order(replay(copies, status=1), r"breached at \S+.jsonl, line \d+", "expected", "never said")
    breach = json.loads(replay(copies, "--json", status=1))["breaches"][0]
    assert breach["line"] == breach["event"] + 2


def test_a_rotated_trace_says_so(tmp_path):
    with fsmkv.Engine(record=tmp_path / "busy.jsonl", record_limit=64 << 10) as engine:
        for number in range(1000):
            engine.refuse(f"key-{number}")
    assert re.search(r"closed; rotated, so its first [\d,]+ events are gone", replay(tmp_path))
    assert "Older events of busy were dropped" in replay(tmp_path, "--key", "key-0", status=2)


def test_what_is_not_a_trace_is_unusable(copies, tmp_path):
    (tmp_path / "notes.txt").write_text("hello\n")
    edit(copies / "decode.jsonl", b'"fsmkv_trace":', b'"fsmkv_trace":9')
    assert "is not an fsmkv trace" in replay(tmp_path / "notes.txt", status=2)
    assert "holds no trace" in replay(tmp_path, status=2)
    assert "No such file" in replay(tmp_path / "absent.jsonl", status=2)
    assert "upgrade fsmkv" in replay(copies, "--json", status=2)
    assert "TRACE" in replay(status=2)


@pytest.mark.parametrize("option", ["--html", "--perfetto"])
def test_an_unusable_output_is_refused_and_no_trace_is_overwritten(copies, tmp_path, option):
    trace = copies / "decode.jsonl"
    before = trace.read_bytes()
    (tmp_path / "alias").symlink_to(trace)
    assert "it is a trace" in replay(copies, option, trace, status=2)
    assert "it is a trace" in replay(copies, option, tmp_path / "alias", status=2)
    assert "it is a trace" in replay(option, trace, copies / "prefill.jsonl", status=2)
    assert trace.read_bytes() == before
    assert "it is a folder" in replay(copies, option, tmp_path, status=2)
    assert "folder does not exist" in replay(copies, option, tmp_path / "absent" / "out", status=2)
    assert "No space left" in replay(copies, option, "/dev/full", status=2)


@pytest.mark.parametrize("option", ["--html", "--perfetto"])
def test_an_export_is_as_private_as_the_traces_and_no_stray_stops_a_replay(copies, option):
    (copies / "requests.jsonl").write_text('{"timestamp": 0, "input_length": 600}\n')
    output = copies / "export.jsonl.out"
    for _ in range(2):
        assert "Note" not in replay(copies, option, output)
        assert stat.S_IMODE(output.stat().st_mode) == 0o600
        output.chmod(0o644)


def test_an_export_does_not_overwrite_a_trace_of_a_newer_version(traces, tmp_path):
    (newer := tmp_path / "newer.jsonl").write_text('{"fsmkv_trace":99}\n')
    assert "it is a trace" in replay(traces, "--html", newer, status=2)


def test_a_refused_replay_leaves_its_outputs_alone(traces, tmp_path):
    output = tmp_path / "out"
    output.write_text("earlier")
    assert "both name" in replay(traces, "--html", output, "--perfetto", output, status=2)
    replay(tmp_path / "absent", "--html", output, status=2)
    assert output.read_text() == "earlier"
