"""What `--json` prints. `docs/replay.md` explains the fields."""

import json
import math
from typing import Any

import attrs

from fsmkv.cli.replay.faults import located_breaches
from fsmkv.trace import Replay, telling
from fsmkv.trace.stories import Story

Json = dict[str, Any]


def as_json(result: Replay, key: str | None) -> str:
    """In ASCII, so that it is safe on any terminal."""
    offsets = {process.incarnation: process.clock_offset for process in result.processes}

    def listed(stories: list[Story]) -> list[Json]:
        return [_operation(story, offsets[story.incarnation]) for story in stories]

    document: Json = {
        "ok": result.ok,
        "divergence": attrs.asdict(result.divergence) if result.divergence else None,
        "breaches": [
            attrs.asdict(breach) | {"path": path, "line": line}
            for breach, path, line in located_breaches(result)
        ],
        "notes": result.notes,
        "processes": [
            attrs.asdict(process) | {"clock_offset": _finite(process.clock_offset)}
            for process in result.processes
        ],
        "events": sum(process.events for process in result.processes),
        "paired": result.paired,
        "statuses": dict(result.statuses.most_common()),
        "failed": listed(result.failed),
        "slowest": listed(result.slowest),
        "open": listed(result.open),
    }
    if key is not None:
        document |= {"key": key, "attempts": [listed(each) for each in telling.attempts(result.stories)]}
    return json.dumps(document, default=str)


def _operation(story: Story, clock_offset: float) -> Json:
    return {
        "key": story.key,
        "process": story.process,
        "kind": story.kind,
        "peer": story.peer,
        "status": story.status,
        "reason": story.outcome.reason if story.outcome else None,
        "waits_for": story.waits_for,
        "bytes": story.outcome.nbytes if story.outcome else 0,
        "began_at": _finite(story.began_at + clock_offset),
        "seconds": _finite(story.seconds),
        "states": [
            {
                "state": stage.state.upper(),
                "trigger": stage.trigger.upper(),
                "seconds": _finite(stage.seconds),
            }
            for stage in story.stages
        ],
    }


def _finite(seconds: float) -> float | None:
    return seconds if math.isfinite(seconds) else None
