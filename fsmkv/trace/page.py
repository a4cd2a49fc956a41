"""Writes a replay as one HTML page that needs no network.

The traces' text reaches the page only as JSON, and its scripts put that on the screen only as text nodes.
"""

import base64
import hashlib
import json
import math
from collections import Counter, deque
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any, BinaryIO

from fsmkv.machines.offer import OFFER
from fsmkv.machines.pull import PULL
from fsmkv.trace import wording
from fsmkv.trace.reader import KINDS
from fsmkv.trace.story import Story
from fsmkv.trace.summary import Replay

MAX_PAGE_OPERATIONS = 50_000
MAX_PAGE_STAGES = 1_000_000

_SCRIPTS = ("text.js", "timeline.js", "story.js", "machines.js", "page.js")
_UNTROUBLED = ("OK", "NONE")

Json = dict[str, Any]


class PageExport:
    """Give `add` to `replay` as its `on_story`, then `write`. The page opens at `key`, if there is one.

    Past its limits it drops the oldest stories: first those that went well, then failed ones, then open ones.
    """

    def __init__(self, key: str | None = None) -> None:
        self._key = key
        self._well: deque[Story] = deque()
        self._failed: deque[Story] = deque()
        self._open: deque[Story] = deque()
        self._troubled_keys: Counter[str] = Counter()
        self._seen = self._stages = 0

    def add(self, story: Story) -> None:
        self._seen += 1
        self._stages += len(story.states)
        if story.status in _UNTROUBLED and story.key != self._key:
            self._well.append(story)
        else:
            self._keep_longer(story)
        while self._count() > MAX_PAGE_OPERATIONS or self._stages > MAX_PAGE_STAGES:
            self._make_room()

    def write(self, result: Replay, file: BinaryIO) -> None:
        style, script = _source("page.css"), "\n".join(map(_source, _SCRIPTS))
        # In ASCII and without "<", no text can end the element that holds it.
        data = json.dumps(self._data(result), separators=(",", ":")).replace("<", "\\u003c")
        policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}"
        page = Template(_source("page.html")).substitute(policy=policy, style=style, script=script, data=data)
        file.write(page.encode())

    def _count(self) -> int:
        return len(self._well) + len(self._failed) + len(self._open)

    def _keep_longer(self, story: Story) -> None:
        (self._open if story.status == "OPEN" or story.key == self._key else self._failed).append(story)
        self._troubled_keys[story.key] += 1

    def _make_room(self) -> None:
        if self._well:
            story = self._well.popleft()
            if story.key in self._troubled_keys:  # it helps to explain the trouble
                self._keep_longer(story)
                return
        else:
            story = (self._failed or self._open).popleft()
            self._troubled_keys[story.key] -= 1
            if not self._troubled_keys[story.key]:
                del self._troubled_keys[story.key]
        self._stages -= len(story.states)

    def _data(self, result: Replay) -> Json:
        offsets = {process.incarnation: process.clock_offset for process in result.processes}
        kept = dict.fromkeys([*self._well, *self._failed, *self._open, *result.slowest])
        starts = {story: story.began_at + offsets[story.incarnation] for story in kept}
        origin = min(starts.values(), default=0.0)
        by_key: dict[str, list[Story]] = {}
        for story in sorted(starts, key=starts.__getitem__):
            by_key.setdefault(story.key, []).append(story)
        # A side that was dropped here, or never read, is not one on which its trace is silent.
        is_whole = len(kept) == self._seen and result.divergence is None
        requests = [
            {
                "key": key,
                "attempts": [
                    {
                        "moment": wording.moment(starts[attempt[0]]),
                        "sides": [_operation(story, starts[story] - origin) for story in attempt],
                    }
                    for attempt in wording.attempts(stories)
                ],
                "silences": list(wording.missing_sides(stories, result.processes)) if is_whole else [],
            }
            for key, stories in by_key.items()
        ]
        return {
            "key": self._key,
            "origin": wording.moment(origin) if kept else None,
            "faults": [str(fault) for fault in (result.divergence, *result.breaches) if fault],
            "notes": [*result.notes, *self._omissions(len(kept))],
            "processes": [
                {
                    "name": each.name,
                    "address": each.address,
                    "events": each.events,
                    "fate": wording.fate(each),
                }
                for each in result.processes
            ],
            "requests": requests,
            "machines": _machines(result),
        }

    def _omissions(self, kept: int) -> Iterator[str]:
        if kept < self._seen:
            yield (
                f"This page is full: it leaves out {self._seen - kept:,} of {self._seen:,} operations. "
                "It keeps open and failed requests first, then the latest. "
                "fsmkv replay --key tells the story of any other."
            )


def _operation(story: Story, start: float) -> Json:
    return {
        "process": story.process,
        "action": wording.action(story),
        "status": story.status,
        "why": wording.explanation(story),
        "start": _rounded(start),
        "seconds": _rounded(story.seconds),
        "stages": [[each.state, each.trigger, _rounded(each.seconds)] for each in story.states],
    }


def _machines(result: Replay) -> list[Json]:
    present = {process.kind for process in result.processes}
    tables = {table: None for kind in KINDS.values() if kind.name in present for table in kind.tables}
    return [
        {
            "name": table.name,
            "states": [state.name for state in type(table.initial)],
            "rows": [
                [state.name, trigger.name, destination.name, result.rows[table.name, state, trigger]]
                for (state, trigger), destination in table.rows.items()
            ],
        }
        for table in sorted(tables, key=lambda table: table not in (PULL, OFFER))
    ]


def _rounded(seconds: float) -> float:
    return round(seconds, 6) if math.isfinite(seconds) else 0.0  # JSON has no word for infinity


def _source(name: str) -> str:
    return resources.files(__package__).joinpath("page_files", name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
