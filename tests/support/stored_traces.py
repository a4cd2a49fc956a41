"""Traces of each format, kept with what the release that wrote them read in them.

`python -m support.stored_traces FOLDER`, in `tests/`, stores each folder of traces in FOLDER as a run of the
present format. An archive is never written again.
"""

import json
import sys
import tarfile
from pathlib import Path

from fsmkv.trace import replay
from fsmkv.trace.format import FORMAT_VERSION

EXPECTED = "expected.json"

_OF_A_PROCESS = ("name", "kind", "address", "events", "dropped", "ending")


def archive_of(version):
    return Path(__file__).parents[1] / "trace" / f"format-{version}.tar.xz"


def account_of(folder):
    """What a replay finds, as JSON has it. A release may reword its own sentences, so they are left out."""
    stories = []
    result = replay(folder, on_story=stories.append)
    account = {
        "faults": [str(fault) for fault in (result.divergence, *result.breaches) if fault],
        "paired": result.paired,
        "statuses": result.statuses,
        "rows": sorted(result.rows.items()),
        "processes": {
            process.incarnation: {name: getattr(process, name) for name in _OF_A_PROCESS}
            for process in result.processes
        },
        "stories": sorted(map(_story, stories), key=json.dumps),
    }
    return json.loads(json.dumps(account))


def _story(story):
    outcome = story.outcome
    return {
        "key": story.key,
        "kind": story.kind,
        "incarnation": story.incarnation,
        "began_at": story.began_at,
        "ended_at": story.ended_at,
        "peer": story.peer,
        "attempts": story.attempts,
        "status": story.status,
        "outcome": outcome and (outcome.reason, outcome.nbytes, outcome.ranges),
        "states": _stays(story.states),
        "parts": [(part.machine, part.peer, _stays(part.states)) for part in story.parts],
    }


def _stays(states):
    return [(stay.state, stay.trigger, stay.began_at) for stay in states]


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def store(folder):
    runs = sorted(path for path in folder.iterdir() if path.is_dir())
    (folder / EXPECTED).write_text(json.dumps({run.name: account_of(run) for run in runs}))
    with tarfile.open(archive_of(FORMAT_VERSION), "x:xz") as archive:
        for path in (*runs, folder / EXPECTED):
            archive.add(path, path.name, filter=_anonymous)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
