"""Plays a story, and compares what happened with what it says."""

import difflib
from collections.abc import Iterable
from pathlib import Path

import attrs

from fsmkv.testing.coverage import Row
from fsmkv.testing.stories import commands, script
from fsmkv.testing.stories.stage import Stage, StoryError

FOLDER = Path(__file__).parent / "scripts"


@attrs.frozen
class Telling:
    path: Path
    rows: frozenset[Row]
    retold: str | None  # the text as it should read, unless the story could not be played to its end
    problem: str | None

    @property
    def ok(self) -> bool:
        return self.problem is None


def story_files() -> list[Path]:
    return sorted(FOLDER.glob("*.txt"))


def run_stories(paths: Iterable[Path] | None = None) -> list[Telling]:
    """Play these stories, or all of the package's."""
    return [run_story(path) for path in (story_files() if paths is None else paths)]


def run_story(path: Path) -> Telling:
    scenes = script.parse(path.read_text(encoding="utf-8-sig"))
    stage = Stage()
    try:
        retold = script.render([_play(stage, scene) for scene in scenes])
        _require_an_ending(stage)
    except StoryError as problem:
        return Telling(path, frozenset(stage.rows), None, f"{path.name}: {problem}")
    lines = (text.splitlines(keepends=True) for text in (script.render(scenes), retold))
    difference = "".join(difflib.unified_diff(next(lines), next(lines), path.name, "what happened"))
    return Telling(path, frozenset(stage.rows), retold, difference or None)


def _play(stage: Stage, scene: script.Scene) -> script.Scene:
    stage.said.clear()
    for line, command in scene.commands():
        try:
            commands.perform(stage, command)
        except Exception as problem:
            cause = str(problem) if isinstance(problem, StoryError) else repr(problem)
            raise StoryError(f"line {line}, `{command}`: {cause}") from problem
    return scene if scene.expected is None else attrs.evolve(scene, expected=tuple(stage.said))


def _require_an_ending(stage: Stage) -> None:
    for actor in stage.actors.values():
        for operation in actor.core.operations.values():
            raise StoryError(f"it ends while {actor.name}'s {operation.key} is still {operation.state.name}")
