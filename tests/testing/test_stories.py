from pathlib import Path

import pytest
from typer.testing import CliRunner

from fsmkv.handlers import reasons
from fsmkv.testing.stories import run_stories, run_story, stage, story_files
from fsmkv.testing.stories.__main__ import app

SPECS = Path(__file__).parents[2] / "specs" / "stories"
TRUE = """\
# A refusal is remembered.

P refuse k
----
P offer k NEW -> REMEMBERED on REFUSE
"""


@pytest.fixture
def story(tmp_path):
    def write(text):
        path = tmp_path / "story.txt"
        path.write_bytes(text.encode())
        return path

    return write


@pytest.mark.parametrize("path", story_files(), ids=lambda path: path.stem)
def test_a_story_holds(path):
    telling = run_story(path)
    assert telling.ok, telling.problem
    assert telling.retold == path.read_text()
    assert telling.retold.startswith("# ")


def test_the_specs_are_the_packaged_stories():
    assert [path.resolve() for path in sorted(SPECS.iterdir())] == [path.resolve() for path in story_files()]
    assert len(story_files()) > 30


def test_the_stories_take_the_rows_that_chance_seldom_does():
    assert frozenset().union(*(telling.rows for telling in run_stories())) >= {
        *(("offer", "STOPPING", trigger) for trigger in ("READY", "CANCEL", "DECLINE", "REFUSE")),
        *(("offer", "STOPPING", trigger) for trigger in ("WANT", "READER_LEFT", "WANTED_AGAIN")),
        ("client link", "LEAVING", "NO_ANSWER"),
        ("client link", "CLOSED", "CONNECTED"),
    }


def test_a_change_in_the_handlers_shows_as_a_diff(monkeypatch):
    monkeypatch.setattr(reasons, "sentence", lambda *_: "It failed.")
    assert "+D reports CANCELLED: It failed." in run_story(SPECS / "cancel-mid-copy.txt").problem


def test_a_false_story_fails_with_a_diff(story):
    problem = run_story(story(TRUE.replace("-> REMEMBERED", "-> DECLINED"))).problem
    assert "-P offer k NEW -> DECLINED on REFUSE\n+P offer k NEW -> REMEMBERED on REFUSE" in problem


def test_a_story_saved_on_windows_holds(story):
    assert run_story(story("\ufeff" + TRUE.replace("\n", "\r\n"))).ok


@pytest.mark.parametrize(
    ("commands", "complaint"),
    [
        ("P dance", "line 2, `P dance`: there is no such command"),
        ("offer k", "no such command"),
        ("P offer", "missing a required argument"),
        ("P offer k colour=red", "unexpected keyword argument 'colour'"),
        ("wait long", "ValueError"),
        ("P cancel k", "P began nothing called k"),
        ("D connect P", "D is not dialling P"),
        (
            "D link P\nD connect P\nD receive Grant",
            "line 4, `D receive Grant`: Grant is not next for D: Welcome is",
        ),
        ("P offer k\nP finish k", "P has no job for k"),
        ("P offer k", "it ends while P's k is still OFFERED"),
    ],
)
def test_a_story_that_cannot_be_played_says_where_and_why(story, commands, complaint):
    telling = run_story(story(f"# A comment.\n{commands}\n"))
    assert complaint in telling.problem
    assert telling.retold is None


def test_engines_that_never_rest_fail_their_story(story, monkeypatch):
    monkeypatch.setattr(stage, "_MOST_EVENTS", 100)
    assert "still busy" in run_story(story("D link P\nsettle\nwait inf\n")).problem


def test_only_the_flag_rewrites_a_story(story):
    stale = TRUE.replace("REMEMBERED", "DECLINED")
    path = story(stale)
    assert CliRunner().invoke(app, [str(path)]).exit_code == 1
    assert path.read_text() == stale
    assert CliRunner().invoke(app, [str(path), "--rewrite"]).exit_code == 0
    assert path.read_text() == TRUE


def test_a_story_that_cannot_be_played_is_not_rewritten(story):
    path = story("P dance\n----\n")
    assert CliRunner().invoke(app, [str(path), "--rewrite"]).exit_code == 1
    assert path.read_text() == "P dance\n----\n"
