"""What `--json` prints. `docs/replay.md` explains the fields."""

from pathlib import Path

import attrs
from msgspec import UNSET, Struct, UnsetType

from fsmkv.cli.replay.faults import located_breaches
from fsmkv.trace import Divergence, Process, Replay, Story, wording


class Breach(Struct, frozen=True, kw_only=True):
    process: str
    event: int
    invariant: str
    detail: str
    path: Path
    line: int | None


class Stay(Struct, frozen=True):
    state: str
    trigger: str
    seconds: float


class Operation(Struct, frozen=True, kw_only=True):
    key: str
    process: str
    kind: str
    peer: str
    status: str
    reason: str | None
    waits_for: str | None
    bytes: int
    began_at: float
    seconds: float
    states: list[Stay]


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


def of(result: Replay, key: str | None) -> Document:
    offsets = {process.incarnation: process.clock_offset for process in result.processes}

    def listed(stories: list[Story]) -> list[Operation]:
        return [_operation(story, offsets[story.incarnation]) for story in stories]

    return Document(
        ok=result.ok,
        divergence=result.divergence,
        breaches=[
            Breach(**attrs.asdict(breach), path=path, line=line)
            for breach, path, line in located_breaches(result)
        ],
        notes=result.notes,
        processes=result.processes,
        events=sum(process.events for process in result.processes),
        paired=result.paired,
        statuses=dict(result.statuses.most_common()),
        failed=listed(result.failed),
        slowest=listed(result.slowest),
        open=listed(result.open),
        key=UNSET if key is None else key,
        attempts=UNSET if key is None else [listed(each) for each in wording.attempts(result.stories)],
    )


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
        began_at=story.began_at + clock_offset,
        seconds=story.seconds,
        states=[Stay(s.state, s.trigger, s.seconds) for s in story.states],
    )
