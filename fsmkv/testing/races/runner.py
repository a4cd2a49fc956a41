"""Plays a script, and compares what happened with what it says."""

import difflib
from collections.abc import Iterable
from pathlib import Path

import attrs

from fsmkv.testing.coverage import Row
from fsmkv.testing.races import commands, script
from fsmkv.testing.races.cluster import Cluster, ScriptError

FOLDER = Path(__file__).parent / "scripts"


@attrs.frozen
class Playback:
    path: Path
    rows: frozenset[Row]
    rewritten: str | None  # the text as it should read, unless the script could not be played to its end
    problem: str | None

    @property
    def ok(self) -> bool:
        return self.problem is None


def script_files() -> list[Path]:
    return sorted(FOLDER.glob("*.txt"))


def run_races(paths: Iterable[Path] | None = None) -> list[Playback]:
    """Play these scripts, or all of the package's."""
    return [run_race(path) for path in (script_files() if paths is None else paths)]


def run_race(path: Path) -> Playback:
    scenes = script.parse(path.read_text(encoding="utf-8-sig"))
    cluster = Cluster()
    try:
        rewritten = script.render([_play(cluster, scene) for scene in scenes])
        _require_an_ending(cluster)
    except ScriptError as problem:
        return Playback(path, frozenset(cluster.rows), None, f"{path.name}: {problem}")
    said, happened = (text.splitlines(keepends=True) for text in (script.render(scenes), rewritten))
    difference = "".join(difflib.unified_diff(said, happened, path.name, "what happened"))
    return Playback(path, frozenset(cluster.rows), rewritten, difference or None)


def _play(cluster: Cluster, scene: script.Scene) -> script.Scene:
    cluster.said.clear()
    for line, command in scene.commands():
        try:
            commands.perform(cluster, command)
        except Exception as problem:
            cause = str(problem) if isinstance(problem, ScriptError) else repr(problem)
            raise ScriptError(f"line {line}, `{command}`: {cause}") from problem
    return scene if scene.expected is None else attrs.evolve(scene, expected=tuple(cluster.said))


def _require_an_ending(cluster: Cluster) -> None:
    for engine in cluster.engines.values():
        for operation in engine.core.operations.values():
            raise ScriptError(
                f"it ends while {engine.name}'s {operation.key} is still {operation.state.name}"
            )
