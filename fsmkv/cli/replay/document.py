"""What `--json` prints. `docs/replay.md` explains the fields."""

import json
import math
from pathlib import Path

import attrs
import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from fsmkv.cli.replay.faults import located_breaches
from fsmkv.trace import Divergence, Replay, Story
from fsmkv.trace.exporting import wording


class Breach(Struct, frozen=True, kw_only=True):
    process: str
    event: int
    invariant: str
    detail: str
    path: Path
    line: int | None


class Process(Struct, frozen=True, kw_only=True):
    name: str
    address: str
    incarnation: str
    files: tuple[Path, ...]
    events: int
    dropped: int
    ending: str | None
    clock_offset: float | None
    kind: str


class State(Struct, frozen=True):
    state: str
    trigger: str
    seconds: float | None


class Operation(Struct, frozen=True, kw_only=True):
    key: str
    process: str
    kind: str
    peer: str
    status: str
    reason: str | None
    waits_for: str | None
    bytes: int
    began_at: float | None
    seconds: float | None
    states: list[State]


class Document(Struct, frozen=True, kw_only=True):
    ok: bool
    divergence: Divergence | None
    breaches: list[Breach]
    notes: list[str]
    processes: list[Process]
    events: int
    paired: int
    statuses: dict[str, int]
    failed: list[Operation]
    slowest: list[Operation]
    open: list[Operation]
    key: str | UnsetType = UNSET
    attempts: list[list[Operation]] | UnsetType = UNSET


def as_json(result: Replay, key: str | None) -> str:
    """In ASCII, so that it is safe on any terminal."""
    offsets = {process.incarnation: process.clock_offset for process in result.processes}

    def listed(stories: list[Story]) -> list[Operation]:
        return [_operation(story, offsets[story.incarnation]) for story in stories]

    document = Document(
        ok=result.ok,
        divergence=result.divergence,
        breaches=[
            Breach(**attrs.asdict(breach), path=path, line=line)
            for breach, path, line in located_breaches(result)
        ],
        notes=result.notes,
        processes=[
            replace(Process(**attrs.asdict(process)), clock_offset=_finite(process.clock_offset))
            for process in result.processes
        ],
        events=sum(process.events for process in result.processes),
        paired=result.paired,
        statuses=dict(result.statuses.most_common()),
        failed=listed(result.failed),
        slowest=listed(result.slowest),
        open=listed(result.open),
        key=UNSET if key is None else key,
        attempts=UNSET if key is None else [listed(each) for each in wording.attempts(result.stories)],
    )
    return json.dumps(msgspec.to_builtins(document, enc_hook=str))


def _operation(story: Story, clock_offset: float) -> Operation:
    return Operation(
        key=story.key,
        process=story.process,
        kind=story.kind,
        peer=story.peer,
        status=story.status,
        reason=story.outcome.reason if story.outcome else None,
        waits_for=story.waits_for,
        bytes=story.outcome.nbytes if story.outcome else 0,
        began_at=_finite(story.began_at + clock_offset),
        seconds=_finite(story.seconds),
        states=[State(s.state.upper(), s.trigger.upper(), _finite(s.seconds)) for s in story.stages],
    )


def _finite(seconds: float) -> float | None:
    return seconds if math.isfinite(seconds) else None
