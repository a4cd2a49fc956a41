"""Races between production cores, each scripted a step at a time in a file of `scripts/`.

Blank lines divide a script into scenes. Each has comments and commands, and then what they should cause.
"""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import attrs

from fsmkv.testing import invariants
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row
from fsmkv.testing.races.commands import ScriptedWorld, ScriptError

_FOLDER = Path(__file__).parent / "scripts"
_DIVIDER = "----"


@attrs.frozen
class Playback:
    path: Path
    rows: frozenset[Row]
    rewritten: str | None  # the text as it should read, unless that would not mend it
    problem: str | None

    @property
    def ok(self) -> bool:
        return self.problem is None


def script_files() -> list[Path]:
    return sorted(_FOLDER.glob("*.txt"))


def run_races(paths: Iterable[Path] | None = None) -> list[Playback]:
    """Play these scripts, or all of the package's."""
    return [run_race(path) for path in (script_files() if paths is None else paths)]


def run_race(path: Path) -> Playback:
    """A run that goes as its script says must also satisfy the checker."""
    scenes = _parse(path.read_text(encoding="utf-8-sig"))
    world = ScriptedWorld()
    try:
        rewritten = _render([_play(world, scene) for scene in scenes])
        _require_an_ending(world)
        said, happened = (text.splitlines(keepends=True) for text in (_render(scenes), rewritten))
        if not (difference := "".join(difflib.unified_diff(said, happened, path.name, "what happened"))):
            world.history.check()
    except (ScriptError, BreachError) as problem:
        return Playback(path, frozenset(world.history.rows()), None, f"{path.name}: {problem}")
    return Playback(path, frozenset(world.history.rows()), rewritten, difference or None)


@attrs.frozen
class _Scene:
    line: int
    head: tuple[str, ...]  # comments and commands
    expected: tuple[str, ...] | None  # a scene with no divider is played, and not compared

    def commands(self) -> Iterator[tuple[int, str]]:
        return ((line, text) for line, text in enumerate(self.head, self.line) if not text.startswith("#"))

    def __str__(self) -> str:
        return "\n".join(self.head if self.expected is None else (*self.head, _DIVIDER, *self.expected))


def _play(world: ScriptedWorld, scene: _Scene) -> _Scene:
    world.said.clear()
    for line, command in scene.commands():
        try:
            world.perform(command)
        except Exception as problem:
            cause = str(problem) if isinstance(problem, ScriptError) else repr(problem)
            raise ScriptError(f"line {line}, `{command}`: {cause}") from problem
    return scene if scene.expected is None else attrs.evolve(scene, expected=tuple(world.said))


def _require_an_ending(world: ScriptedWorld) -> None:
    for engine in world.engines.values():
        for operation in invariants.open_operations(engine.core).values():
            raise ScriptError(f"it ends while {engine.address}'s {operation}")


def _parse(text: str) -> list[_Scene]:
    numbered = enumerate((line.rstrip() for line in text.splitlines()), 1)
    paragraphs = (list(lines) for filled, lines in groupby(numbered, lambda line: bool(line[1])) if filled)
    return [_scene(lines[0][0], tuple(text for _, text in lines)) for lines in paragraphs]


def _render(scenes: Sequence[_Scene]) -> str:
    return "\n\n".join(map(str, scenes)) + "\n"


def _scene(line: int, lines: tuple[str, ...]) -> _Scene:
    if _DIVIDER not in lines:
        return _Scene(line, lines, None)
    divider = lines.index(_DIVIDER)
    return _Scene(line, lines[:divider], lines[divider + 1 :])
