"""Replay of whole, damaged, edited and old traces."""

import codecs
import gc
import gzip
import os
import re
import shutil
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fsmkv.entities.effects import Report
from fsmkv.handlers import dispatch, pulls
from fsmkv.handlers.context import EngineContext
from fsmkv.trace import NotATraceError, replay
from fsmkv.trace.kinds import ENGINE
from support.traces import read_lines, record_varied_run, write_lines

STATUSES = {"OK": 11, "DECLINED": 2, "TIMEOUT": 1, "PEER_LOST": 2}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return record_varied_run(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "traces"))


@pytest.fixture
def trace(folder):
    return folder / "decode.jsonl"


def index_of(lines, text):
    return next(index for index, line in enumerate(lines) if text in str(line))


def test_failed_transfers_are_listed_and_are_no_divergence(folder):
    result = replay(folder)
    assert (result.ok, result.notes, result.open, result.statuses) == (True, [], [], STATUSES)
    assert {(story.process, story.key) for story in result.failed} == {
        *(("decode", key) for key in ("left open", "refused", "never offered")),
        *(("prefill", key) for key in ("left open", "declined")),
    }
    assert [story.seconds for story in result.slowest] == sorted(
        (s.seconds for s in result.slowest), reverse=True
    )
    assert result.paired == 7
    assert result.rows["pull", "confirming", "confirmed"] == 4


def test_a_story_has_each_state_on_each_side(folder):
    offer, pull = sorted(replay(folder, key="plain 1").stories, key=lambda story: story.kind)
    assert [stay.state for stay in offer.states] == ["WRITING", "OFFERED", "SERVING", "STOPPING"]
    assert [stay.state for stay in pull.states] == ["ASKING", "MATCHED", "COPYING", "MATCHED", "CONFIRMING"]
    assert offer.attempts == pull.attempts
    assert sum(stay.seconds for stay in pull.states) == pytest.approx(pull.outcome.seconds)


def test_a_story_follows_each_source_and_reader(folder):
    offer, pull = sorted(replay(folder, key="plain 1").stories, key=lambda story: story.kind)
    (reader,), (source,) = offer.parts, pull.parts
    assert (reader.machine, reader.peer) == ("reader", offer.peer)
    assert (source.machine, source.peer) == ("pull source", pull.peer)
    assert [stay.state for stay in reader.states] == ["READING"]
    states = ["ASKING", "GRANTED", "COPYING", "GRANTED", "COPIED", "CONFIRMING"]
    assert [stay.state for stay in source.states] == states
    assert sum(stay.seconds for stay in source.states) == pytest.approx(pull.outcome.seconds)


def test_an_expect_follows_the_source_that_pushed(folder):
    (story,) = replay(folder / "decode.jsonl", key="layered").stories
    assert [(part.machine, part.peer) for part in story.parts] == [("pull source", story.peer)]


def test_the_source_shows_that_a_key_was_asked_for_and_never_offered(folder):
    (story,) = replay(folder / "prefill.jsonl", key="never offered").stories
    assert (story.kind, [stay.state for stay in story.states]) == ("unoffered", ["AWAITED"])
    assert [stay.state for part in story.parts for stay in part.states] == ["WAITING"]


def test_what_is_open_at_the_end_says_what_it_waits_for(trace):
    lines = read_lines(trace)
    write_lines(trace, lines[: index_of(lines, "never offered") + 1])
    waits = {story.key: story.waits_for for story in replay(trace).open}
    assert waits["left open"] == "the source's last ready()"
    assert waits["never offered"] == "the source to offer this key"


def test_the_sides_are_placed_by_their_messages_and_not_by_their_clocks(folder, trace):
    lines = read_lines(trace)
    lines[0]["wall_time"] += 86_400
    write_lines(trace, lines)
    result = replay(folder, key="plain 1")
    decode, prefill = (process.clock_offset for process in result.processes)
    assert decode == pytest.approx(prefill, abs=0.05, rel=0), "in truth they share a clock"
    assert result.paired == 7


def test_clocks_that_the_messages_bear_out_are_left_alone(folder):
    for path in folder.glob("*.jsonl"):
        lines = read_lines(path)
        lines[0]["wall_time"] = lines[0]["time"] + 1000
        write_lines(path, lines)
    result = replay(folder, key="plain 1")
    assert [process.clock_offset for process in result.processes] == pytest.approx([1000, 1000], abs=1e-9)
    assert [story.kind for story in result.stories] == ["offer", "pull"]


RESAVES = {
    "BOM": lambda text: codecs.BOM_UTF8 + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
    "no last newline": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("resave", RESAVES.values(), ids=RESAVES)
def test_a_trace_that_an_editor_saved_again_replays(folder, trace, resave):
    trace.write_bytes(resave(trace.read_bytes()))
    result = replay(folder)
    assert (result.ok, result.notes, result.statuses) == (True, [], STATUSES)


def test_another_json_writers_spelling_replays(folder, trace):
    write_lines(trace, [dict(sorted(line.items())) for line in read_lines(trace)])
    trace.write_text(re.sub(r'("length": \d+), ("sha256": "\w+")', r"\2, \1", trace.read_text()))
    assert replay(folder).ok


def test_a_trace_cut_at_any_byte_replays_with_a_note(folder, trace):
    whole = trace.read_bytes()
    for size in range(whole.index(b"\n") + 1, len(whole), 97):
        trace.write_bytes(whole[:size])
        result = replay(folder)
        assert result.ok, size
        assert bool(result.notes) == (b"\n" not in whole[size - 1 : size + 1]), size


def test_a_last_line_that_is_spoiled_is_not_taken_for_one_that_is_cut(trace):
    *lines, last = trace.read_text().splitlines(keepends=True)[:-1]
    for end in re.finditer("}(?!$)", last):
        trace.write_text("".join([*lines, last[: end.end()], "\r\n"]))
        assert replay(trace).ok
    trace.write_text("".join([*lines, last.removesuffix("}\n"), ",}\n"]))
    assert replay(trace).divergence.line == len(lines) + 1


def test_an_empty_file_is_called_so(trace):
    trace.write_text("")
    with pytest.raises(NotATraceError, match="it is empty"):
        replay(trace)


def test_an_edited_step_diverges_at_its_line(trace):
    lines = read_lines(trace)
    index = index_of(lines, "'copied', 'matched'")
    step = next(step for step in lines[index]["steps"] if step[0] == "pull")
    entity, step[4] = step[1], "ended"
    write_lines(trace, lines)
    result = replay(trace)
    assert not result.ok
    assert str(result.divergence) == (
        f"{trace}, line {index + 1}, pull {entity}: expected pull {entity} COPYING -> MATCHED on COPIED, "
        f"found pull {entity} COPYING -> ENDED on COPIED"
    )


def test_an_edited_effect_diverges_at_the_field(trace):
    lines = read_lines(trace)
    index = index_of(lines, "'TIMEOUT', 'reason'")
    next(e for e in lines[index]["effects"] if e["type"] == "Report")["outcome"]["status"] = "OK"
    write_lines(trace, lines)
    divergence = replay(trace).divergence
    assert (divergence.line, divergence.expected) == (index + 1, 'Report.outcome.status = "TIMEOUT"')


EDITS = {
    "lines are missing": lambda lines: lines[:5] + lines[6:],
    "repeated": lambda lines: lines[:5] + lines[4:],
    "something else": lambda lines: [*lines[:5], "not a line", *lines[5:]],
    "KeyError": lambda lines: [*lines[:5], lines[5] | {"event": {"type": "JobEnded", "job": 99}}, *lines[6:]],
    "-1.0": lambda lines: [*lines[:5], lines[5] | {"t": -1.0}, *lines[6:]],
    "more": lambda lines: [*lines[:4], {"n": 3, "end": "closed"}, *lines[4:]],
    "Unheard": lambda lines: [*lines[:5], lines[5] | {"event": {"type": "Unheard"}}, *lines[6:]],
}


@pytest.mark.parametrize("words", EDITS)
def test_missing_moved_and_damaged_lines_diverge(trace, words):
    write_lines(trace, EDITS[words](read_lines(trace)))
    divergence = replay(trace).divergence
    assert divergence.line == 6
    assert words in divergence.found


@pytest.mark.parametrize(
    ("place", "ending"),
    [(5, "the engine was closed"), (-1, "its ending is not known, as its last line is damaged")],
)
def test_a_damaged_line_stops_only_its_own_trace_and_kills_no_process(folder, trace, place, ending):
    whole = replay(folder)
    lines = trace.read_text().splitlines(keepends=True)
    lines[place] = "{damaged}\n"
    trace.write_text("".join(lines))
    result = replay(folder)
    assert (result.divergence.path, result.breaches, result.open) == (trace, [], [])
    assert (result.processes[0].ending, result.processes[0].is_whole) == (ending, False)
    assert (result.processes[1].ending, result.processes[1].events) == (
        "the engine was closed",
        whole.processes[1].events,
    )


def test_a_killed_process_is_still_called_so_after_a_damaged_line(trace):
    lines = read_lines(trace)
    write_lines(trace, [*lines[:5], "damaged", *lines[6:-1]])
    assert [process.ending for process in replay(trace).processes] == [None]


def test_links_are_no_requests_and_a_request_counts_once(folder):
    result = replay(folder)
    assert (result.requests, result.request_statuses) == (
        9,
        {"OK": 5, "DECLINED": 2, "TIMEOUT": 1, "PEER_LOST": 1},
    )


def test_the_times_of_a_filter_are_those_of_the_shared_axis(folder, trace):
    lines = read_lines(trace)
    lines[0]["wall_time"] += 86_400
    write_lines(trace, lines)
    whole, told = replay(folder, key="never offered"), []
    (pull,) = (story for story in whole.stories if story.kind == "pull")
    middle = datetime.fromtimestamp(pull.ended_at - 0.001 + whole.processes[0].clock_offset, UTC)
    replay(folder, since=middle, until=middle, on_story=told.append)
    assert {("decode", "never offered"), ("prefill", "left open")} <= {(it.process, it.key) for it in told}
    assert "plain 0" not in {story.key for story in told}


def test_lines_missing_just_before_the_last_diverge(trace):
    lines = read_lines(trace)
    write_lines(trace, lines[:-2] + lines[-1:])
    assert "lines are missing" in replay(trace).divergence.found


def test_a_success_that_the_source_never_confirmed_is_a_breach(folder, trace):
    """Each trace replays by itself, so only the join can tell."""
    trace.write_text(trace.read_text().replace("plain 1", "plain X"))
    assert replay(trace).ok
    result = replay(folder)
    assert result.divergence is None
    assert "never said" in str(*result.breaches)


def test_the_checker_catches_a_core_that_agrees_with_its_own_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(pulls, "_has_more", lambda source: False)
    result = replay(record_varied_run(tmp_path))
    assert result.divergence is None
    assert {breach.invariant for breach in result.breaches} == {"Success means the right bytes"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not an fsmkv trace"),
        (b"hello\n", "not an fsmkv trace"),
        (bytes(range(256)), "not an fsmkv trace"),
        (b'{"n": 0}\n', "not an fsmkv trace"),
        (b'{"fsmkv_trace":1,"core', "not a whole header"),
        (b'{"fsmkv_trace":1}\n', "not a whole header"),
        (b'{"fsmkv_trace":99}\n', "format version 99, not .: upgrade"),
    ],
)
def test_what_is_not_a_trace_of_this_version_is_refused(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(NotATraceError, match=words):
        replay(tmp_path / "file")


def test_missing_files_and_folders_without_traces_are_refused(tmp_path):
    with pytest.raises(NotATraceError, match="cannot be read"):
        replay(tmp_path / "absent")
    (tmp_path / "report.html").write_text("<p>")
    with pytest.raises(NotATraceError, match="holds no trace"):
        replay(tmp_path)


WORKLOAD = b'{"timestamp": 0, "input_length": 600}\n'
STRAYS = {
    "requests.jsonl": lambda path: path.write_bytes(WORKLOAD),
    "requests.jsonl.1": lambda path: path.write_bytes(WORKLOAD),
    "decode.jsonl.1": lambda path: path.write_bytes(WORKLOAD),
    "wide.jsonl": lambda path: path.write_text(WORKLOAD.decode(), "utf-16"),
    "prompts.jsonl": lambda path: path.write_text('{"n": 1, "t": 2, "event": "fsmkv_trace"}\n'),
    "report.json": lambda path: path.write_text('{"key": "fsmkv_trace"}'),
    "empty.jsonl": Path.touch,
    "server.log": lambda path: path.write_text('INFO wrote {"fsmkv_trace":1}\n'),
    ".decode.jsonl.swp": lambda path: path.write_bytes(b"b0VIM" + bytes(range(256))),
    "decode.jsonl.gz": lambda path: path.write_bytes(gzip.compress(path.with_suffix("").read_bytes())),
    "folder.jsonl": Path.mkdir,
    ".#decode.jsonl": lambda path: path.symlink_to("absent"),
    "loop.jsonl": lambda path: path.symlink_to(path.name),
    "pipe.jsonl": os.mkfifo,
    "x" * 255: lambda path: path.write_bytes(WORKLOAD),
}


@pytest.mark.parametrize("name", STRAYS, ids=lambda name: name[:20])
def test_a_stray_file_is_passed_over_unless_it_is_named_or_alone(folder, name):
    STRAYS[name](folder / name)
    result = replay(folder)
    assert (result.ok, result.notes, result.statuses) == (True, [], STATUSES)
    with pytest.raises(NotATraceError):
        replay([folder, folder / name])
    for trace in "prefill.jsonl", "decode.jsonl":
        (folder / trace).unlink()
    with pytest.raises(NotATraceError, match="holds no trace"):
        replay(folder)


@pytest.mark.parametrize("name", ["decode.jsonl~", "#decode.jsonl#", "decode (copy).jsonl"])
def test_a_backup_counts_once_and_lends_no_name(folder, trace, name):
    shutil.copy(trace, folder / name)
    result = replay(folder)
    assert (result.ok, result.statuses) == (True, STATUSES)
    assert sorted(process.name for process in result.processes) == ["decode", "prefill"]


SPOILINGS = {
    "not an fsmkv trace": lambda text: bytes(100) + text[100:],
    "line 1 is not a whole header": lambda text: text[:100],
    "upgrade fsmkv": lambda text: text.replace(b'"fsmkv_trace":', b'"fsmkv_trace":9'),
    r"line \d\d is not a whole header": lambda text: text + text[:100] + b"\n",
}


@pytest.mark.parametrize("words", SPOILINGS)
def test_a_damaged_or_newer_trace_is_not_taken_for_a_stray(folder, trace, words):
    (folder / "prefill.jsonl.1").write_bytes(spoiled := SPOILINGS[words](trace.read_bytes()))
    (note,) = replay(folder / "prefill.jsonl").notes
    assert re.search(words, note)
    (folder / "prefill.jsonl.1").unlink()
    trace.write_bytes(spoiled)
    with pytest.raises(NotATraceError, match=rf"decode\.jsonl.*{words}"):
        replay(folder)


def test_what_may_have_been_a_trace_is_left_out_with_a_note(folder, trace):
    (folder / "zeroed.jsonl").write_bytes(bytes(4096))
    (folder / "excerpt.txt").write_bytes(trace.read_bytes().partition(b"\n")[2])
    shutil.copy(folder / "excerpt.txt", folder / "excerpt.jsonl")
    result = replay(folder)
    assert (result.ok, result.statuses) == (True, STATUSES)
    assert [Path(note.partition(" was left out")[0]).name for note in result.notes] == [
        "excerpt.jsonl",
        "excerpt.txt",
        "zeroed.jsonl",
    ]


def test_a_file_given_twice_counts_once(folder, trace):
    assert replay([folder, trace, trace]).statuses == STATUSES


def test_an_edited_copy_beside_the_original_diverges(folder, trace):
    (folder / "edited.jsonl").write_text(trace.read_text().replace('"status":"TIMEOUT"', '"status":"OK"'))
    assert replay(folder).divergence.path.name == "edited.jsonl"


def test_a_state_that_differs_only_in_its_case_is_shown_as_it_is(trace):
    trace.write_text(trace.read_text().replace('"asking"]', '"ASKING"]', 1))
    divergence = replay(trace).divergence
    assert ("-> ASKING" in divergence.expected, divergence.found.endswith('"ASKING"]')) == (True, True)


def test_an_early_backup_does_not_hide_the_whole_trace(folder, trace):
    write_lines(folder / "backup.jsonl", read_lines(trace)[:5])
    result = replay(folder)
    assert (result.ok, result.statuses, len(result.notes)) == (True, STATUSES, 1)


def test_a_kill_between_two_files_leaves_the_earlier_one(trace):
    trace.rename(trace.with_name("decode.jsonl.1"))
    trace.touch()
    assert replay(trace).statuses["TIMEOUT"] == 1


@pytest.mark.parametrize("change", ["a handler", "the records"])
def test_a_trace_from_an_older_core_is_still_checked_and_explained(monkeypatch, version_1, change):
    before = replay(version_1, key="layered")
    monkeypatch.setattr(ENGINE, "revision", ENGINE.revision + 1)
    if change == "a handler":
        monkeypatch.setattr(
            EngineContext, "report", lambda turn, number, outcome: turn.emit(Report(0, outcome))
        )
    else:
        monkeypatch.setattr("fsmkv.trace.kinds._RECORDS", {})
        monkeypatch.setattr(dispatch, "_ON_EVENT", {})
    after = replay(version_1, key="layered")
    assert after.ok
    assert ["explained as recorded" in note for note in after.notes] == [True, True]
    assert (after.statuses, after.rows, after.paired) == (before.statuses, before.rows, before.paired)
    assert [(s.states, s.outcome) for s in after.stories] == [(s.states, s.outcome) for s in before.stories]


def test_an_edit_to_an_older_cores_trace_that_no_check_can_follow_is_a_divergence(tmp_path, version_1):
    lines = read_lines(version_1 / "decode.jsonl.1")
    place = next(n for n, line in enumerate(lines) if line.get("event", {}).get("type") == "PullCalled")
    lines[place]["event"]["extents"] = []
    write_lines(tmp_path / "decode.jsonl", lines)
    divergence = replay(tmp_path).divergence
    assert (divergence.line, divergence.expected) == (place + 1, "an event that fits those before it")


def test_an_error_in_on_story_is_the_callers_own(version_1):
    with pytest.raises(KeyError):
        replay(version_1, on_story={}.pop)


@pytest.mark.long
def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(transfers):
        (folder := tmp_path / str(transfers)).mkdir()
        record_varied_run(folder, transfers=transfers)
        # The interpreter's lists of spare tuples would count as growth, unless full and never emptied.
        gc.disable()
        try:
            replay(folder)
            tracemalloc.start()
            assert replay(folder).paired > transfers
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    assert peak(2500) < 1.5 * peak(250)
