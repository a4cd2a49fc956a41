"""What a trace keeps through restarts and kills, how much disk it takes, and who can read it."""

import contextlib
import itertools
import json
import os
import re
import resource
import shutil
import stat
from pathlib import Path

import pytest

from fsmkv import Engine, Error
from fsmkv.testing import Simulation
from fsmkv.trace import replay
from support.contents import LAYOUT, outcome_of

LIMIT = 64 << 10


@pytest.fixture
def path(tmp_path):
    return tmp_path / "decode.jsonl"


def run(path, *keys, limit=LIMIT):
    with Engine(record=path, record_limit=limit, transport="tcp") as engine:
        copy(engine, keys)


def copy(engine, keys):
    cache = engine.allocate(LAYOUT, 2)
    for key in keys:
        assert outcome_of(engine.copy(str(key), cache, [0], cache, [1])).ok


def run_until_just_rotated(path, limit=LIMIT, refusals=0):
    """Refusals are remembered, and so make each snapshot larger."""
    with Engine(record=path, record_limit=limit, transport="tcp") as engine:
        for number in range(refusals):
            engine.refuse(f"refused {number}")
        copy(engine, range(100))
        flush = engine._service._recorder.writer.flush
        flush()
        for number in itertools.count(100):
            before = path.stat().st_size
            copy(engine, [number])
            flush()
            if path.stat().st_size < before:
                return


def keys(traces):
    stories = []
    result = replay(traces, on_story=stories.append)
    assert (result.divergence, result.breaches) == (None, [])
    return {story.key for story in stories if story.status == "OK"}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def test_a_restart_just_after_a_rotation_loses_nothing(path):
    run_until_just_rotated(path)
    before = keys(path)
    run(path)
    assert len(before) > 15
    assert keys(path) == keys(path.parent) == before


def test_every_run_is_kept_while_there_is_room(path):
    for number in range(40):
        run(path, number, limit=1 << 30)
    assert keys(path) == set(map(str, range(40)))
    assert [each.name for each in replay(path).processes[:3]] == ["decode", "decode.1", "decode.2"]
    assert replay(path, key="38").stories[0].process == "decode.1"
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.slow
@pytest.mark.parametrize("refusals", [0, 300], ids=["small snapshots", "large snapshots"])
@pytest.mark.parametrize("operations", [0, 2])
def test_a_crash_loop_of_more_than_the_limit_leaves_the_run_before_it(path, operations, refusals):
    run_until_just_rotated(path, refusals=refusals)
    latest = sorted(keys(path), key=int)[-8:]
    most = LIMIT + (size_of(path.parent) if refusals else 0)
    for life in range(160 // (1 + operations)):
        run(path, *(f"{life}-{number}" for number in range(operations)))
        assert size_of(path.parent) <= most
    assert keys(path) >= {*latest, *(f"{life - back}-0" for back in range(3) if operations)}
    assert len(os.listdir(path.parent)) <= 9


@pytest.mark.parametrize("padding", ["", "x" * 12], ids=["short keys", "longer keys"])
@pytest.mark.parametrize("operations", [6, 12])
def test_so_does_one_that_gets_some_work_done(path, operations, padding):
    """A few bytes decide whether the long run keeps two files or three. Its last full one always stays."""
    run_until_just_rotated(path)
    latest = set(
        re.findall(r'"key":"(\d+)"', path.with_name(f"{path.name}.1").read_text().partition("\n")[2])
    )
    assert len(latest) > 4
    for life in range(30):
        names = [f"{life}-{number}{padding}" for number in range(operations)]
        run(path, *names)
        assert size_of(path.parent) <= LIMIT
    assert keys(path) >= {*latest, *names}
    run(path, *range(1000, 1100))
    assert min(map(int, keys(path))) >= 1000, "a later long run takes its place"


@pytest.mark.parametrize("each", [1, 12])
def test_the_oldest_go_first_and_only_for_want_of_room(path, each):
    for first in range(0, 180, each):
        run(path, *range(first, first + each))
    kept = sorted(map(int, keys(path)))
    assert kept == list(range(kept[0], 180))
    assert kept[0] > 0
    assert 0.7 * LIMIT < size_of(path.parent) <= LIMIT


def test_a_lower_limit_takes_hold_once_there_is_something_newer_to_keep(path):
    run(path, *range(200), limit=1 << 30)
    run(path)
    assert len(keys(path)) == 200
    run(path, *range(200, 250))
    assert size_of(path.parent) <= LIMIT


@pytest.mark.parametrize("cut", [1, 30, -3, -60], ids=str)
def test_a_restart_goes_on_from_a_line_that_a_kill_cut_off(path, cut):
    run(path, "first")
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:cut] if cut > 0 else whole[:cut])
    assert keys(path) == {"first"}
    run(path, "second")
    assert keys(path) == {"first", "second"}
    assert all(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize(
    "left", ["one rename", "no file", b"", b'{"fsm', b'{"fsmkv_trace":2,"kind":"eng'], ids=str
)
def test_a_kill_in_the_middle_of_a_rotation_loses_nothing(path, left):
    run(path, *range(20))
    newest_first = sorted(path.parent.iterdir())
    for age in reversed(range(len(newest_first) - 1 if left == "one rename" else 0, len(newest_first))):
        newest_first[age].rename(f"{path}.{age + 1}")
    if isinstance(left, bytes):
        path.write_bytes(left)
    assert keys(path) == keys(path.parent) == set(map(str, range(20)))
    run(path, *range(20, 40), limit=2 * LIMIT)
    assert keys(path) == keys(path.parent) == set(map(str, range(40)))


@pytest.mark.parametrize("limit", [LIMIT, 1 << 30])
def test_recording_on_top_of_version_1_keeps_it_and_makes_it_private(tmp_path, version_1, limit):
    for old in version_1.glob("*.jsonl*"):
        shutil.copyfile(old, tmp_path / old.name).chmod(0o644)
    for name in ["decode.jsonl", "prefill.jsonl"] * 3:
        run(tmp_path / name, limit=limit)
    before, after = replay(version_1), replay(tmp_path)
    assert (after.ok, after.statuses, after.paired) == (True, before.statuses, before.paired)
    assert (tmp_path / "decode.jsonl.1").read_bytes() == (version_1 / "decode.jsonl").read_bytes()
    assert modes(tmp_path) == {0o600}


def test_what_is_not_a_trace_keeps_its_name_and_its_mode(path):
    notes, empty, folder, link = (Path(f"{path}.{age}") for age in (1, 2, 4, 5))
    notes.write_text("mine")
    notes.chmod(0o644)
    empty.touch()
    folder.mkdir()
    link.symlink_to("absent")
    run(path, *range(300))
    with pytest.raises(Error, match="something other than a trace"):
        run(notes)
    assert (notes.read_text(), stat.S_IMODE(notes.stat().st_mode), empty.read_text()) == ("mine", 0o644, "")
    assert (folder.is_dir(), link.is_symlink()) == (True, True)
    assert keys(path) == keys(path.parent) >= set(map(str, range(285, 300)))


def test_a_link_stays_a_link_and_the_files_stay_where_it_leads(path, tmp_path):
    (tmp_path / "disk").mkdir()
    path.symlink_to("disk/trace")
    run(path, *range(20))
    assert (sorted(os.listdir(tmp_path)), path.is_symlink()) == (["decode.jsonl", "disk"], True)
    assert keys(path) == keys(tmp_path) == keys(tmp_path / "disk") == set(map(str, range(20)))


def test_a_trace_goes_on_after_its_files_are_cleared_away(path, make_engine):
    engine = make_engine(record=path, record_limit=LIMIT)
    path.unlink()
    copy(engine, range(200))
    engine.close()
    assert "199" in keys(path)


def test_many_long_runs_replay_with_few_descriptors(path):
    run(path, *range(130), limit=1 << 30)
    one = path.read_text()
    path.write_text("".join(one.replace('"incarnation":"', f'"incarnation":"{life}') for life in range(30)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 8, limits[1]))
    try:
        assert replay(path).statuses == {"OK": 30 * 130}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_fault_in_a_later_run_is_found_at_its_line(path, encoding):
    run(path, "é")
    run(path, "ü")
    lines = path.read_text("utf-8").splitlines()
    path.write_text("\r\n".join(lines), encoding)
    assert keys(path) == {"é", "ü"}
    path.write_text("\r\n".join(lines[:-3] + lines[-2:]), encoding)
    assert replay(path).divergence.line == len(lines) - 2


@pytest.mark.parametrize("mask", [0, 0o277], ids=oct)
@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_a_trace(path, mask, exists):
    if exists:
        path.touch()
        path.chmod(0o666)
    with umask(mask):
        run(path, *range(20))
    assert len(os.listdir(path.parent)) > 2
    assert modes(path.parent) == {0o600}


def test_only_their_owner_can_read_a_simulations_traces(tmp_path):
    with Simulation(seed=0) as simulation, umask(0):
        simulation.engine().refuse("key")
        (trace,) = simulation.write_traces(tmp_path)
        assert modes(tmp_path) == {0o600}
        trace.chmod(0o644)
        simulation.write_traces(tmp_path)
    assert modes(tmp_path) == {0o600}
    assert replay(tmp_path).ok
