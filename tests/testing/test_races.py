from pathlib import Path

import pytest
from typer.testing import CliRunner

from fsmkv.entities import effects
from fsmkv.handlers import reasons
from fsmkv.testing.races import commands, run_race, run_races, script_files
from fsmkv.testing.races.__main__ import app
from fsmkv.trace import check

SPECS = Path(__file__).parents[2] / "specs" / "races"
TRUE = """\
# A refusal is remembered.

P refuse k
----
P key k NEW -> REMEMBERED on REFUSE
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "script.txt"
        path.write_bytes(text.encode())
        return path

    return write


@pytest.mark.parametrize("path", script_files(), ids=lambda path: path.stem)
def test_a_script_holds(path):
    playback = run_race(path)
    assert playback.ok, playback.problem
    assert playback.rewritten == path.read_text()
    assert playback.rewritten.startswith("# ")


def test_the_specs_are_the_packaged_scripts():
    assert [path.resolve() for path in sorted(SPECS.iterdir())] == [path.resolve() for path in script_files()]
    assert len(script_files()) > 30


def test_the_scripts_take_the_rows_that_chance_seldom_does():
    assert frozenset().union(*(playback.rows for playback in run_races())) >= {
        *(
            ("offer", state, trigger)
            for state in ("CLOSING", "STOPPING")
            for trigger in ("READY", "CANCEL", "DECLINE", "REFUSE", "SENT")
        ),
        *(("offer", state, "COMMIT") for state in ("OFFERED", "CLOSING")),
        ("offer", "OFFERED", "RELEASED"),
        *(("offer", state, "SEND_FAILED") for state in ("WRITING", "OFFERED", "SERVING")),
        ("reader", "CONTENDING", "GRANT"),
        ("turn", "FAILED", "COMPLETE"),
        *(("key", "DECLINED", trigger) for trigger in ("WANT", "OUTLIVED")),
        ("pull source", "COPIED", "MORE_WANTED"),
        ("invitation", "UNWANTED", "EXPECT"),
        ("client link", "LEAVING", "NO_ANSWER"),
        ("client link", "CLOSED", "CONNECTED"),
    }


def test_the_checker_judges_a_race_that_goes_as_its_script_says(monkeypatch):
    monkeypatch.setitem(check._ON_EFFECT, effects.CloseTurn, lambda *_: None)
    (script,) = (path for path in script_files() if path.stem == "a-commit-crosses-a-withdrawal")
    assert "was reported while it was still on the board" in run_race(script).problem


def test_a_change_in_the_handlers_shows_as_a_diff(monkeypatch):
    monkeypatch.setattr(reasons, "sentence", lambda *_: "It failed.")
    assert "+D reports CANCELLED: It failed." in run_race(SPECS / "cancel-mid-copy.txt").problem


def test_a_false_script_fails_with_a_diff(script):
    problem = run_race(script(TRUE.replace("-> REMEMBERED", "-> DECLINED"))).problem
    assert "-P key k NEW -> DECLINED on REFUSE\n+P key k NEW -> REMEMBERED on REFUSE" in problem


def test_a_script_saved_on_windows_holds(script):
    assert run_race(script("\ufeff" + TRUE.replace("\n", "\r\n"))).ok


@pytest.mark.parametrize(
    ("lines", "complaint"),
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
def test_a_script_that_cannot_be_played_says_where_and_why(script, lines, complaint):
    playback = run_race(script(f"# A comment.\n{lines}\n"))
    assert complaint in playback.problem
    assert playback.rewritten is None


def test_engines_that_never_rest_fail_their_script(script, monkeypatch):
    monkeypatch.setattr(commands, "_MOST_EVENTS", 100)
    assert "still busy" in run_race(script("D link P\nsettle\nwait inf\n")).problem


def test_only_the_flag_rewrites_a_script(script):
    stale = TRUE.replace("REMEMBERED", "DECLINED")
    path = script(stale)
    assert CliRunner().invoke(app, [str(path)]).exit_code == 1
    assert path.read_text() == stale
    assert CliRunner().invoke(app, [str(path), "--rewrite"]).exit_code == 0
    assert path.read_text() == TRUE


def test_a_script_that_cannot_be_played_is_not_rewritten(script):
    path = script("P dance\n----\n")
    assert CliRunner().invoke(app, [str(path), "--rewrite"]).exit_code == 1
    assert path.read_text() == "P dance\n----\n"
