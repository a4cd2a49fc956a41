"""A script's text: scenes apart by blank lines, each of comments, commands and what they should cause."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import attrs

DIVIDER = "----"


@attrs.frozen
class Scene:
    line: int
    head: tuple[str, ...]  # comments and commands
    expected: tuple[str, ...] | None  # a scene with no divider is played, and not compared

    def commands(self) -> Iterator[tuple[int, str]]:
        return ((line, text) for line, text in enumerate(self.head, self.line) if not text.startswith("#"))

    def __str__(self) -> str:
        return "\n".join(self.head if self.expected is None else (*self.head, DIVIDER, *self.expected))


def parse(text: str) -> list[Scene]:
    numbered = enumerate((line.rstrip() for line in text.splitlines()), 1)
    paragraphs = (list(lines) for filled, lines in groupby(numbered, lambda line: bool(line[1])) if filled)
    return [_scene(lines[0][0], tuple(text for _, text in lines)) for lines in paragraphs]


def render(scenes: Sequence[Scene]) -> str:
    return "\n\n".join(map(str, scenes)) + "\n"


def _scene(line: int, lines: tuple[str, ...]) -> Scene:
    if DIVIDER not in lines:
        return Scene(line, lines, None)
    divider = lines.index(DIVIDER)
    return Scene(line, lines[:divider], lines[divider + 1 :])
