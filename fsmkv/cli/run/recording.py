"""The folder that `--record` names."""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from fsmkv.cli.run.plan import PlanError
from fsmkv.cli.run.sides import MAX_RANKS_A_SIDE, Place, Role
from fsmkv.trace import NotATraceError
from fsmkv.trace.recording.writer import earlier_part
from fsmkv.trace.replaying.reader import read_part


def trace_path(folder: Path, place: Place) -> Path:
    # An MPI rank may be on another host than the one that prepared the folder. Its engine reports a failure.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{place}.jsonl"


def killed_path(trace: Path, death: int) -> Path:
    return trace.with_suffix(f".killed-{death}.jsonl")


def prepare(folder: Path, roles: Iterable[Role]) -> Path | None:
    """Make the folder ready for the traces of these sides. Raises `PlanError`.

    A replay of the folder would mix an earlier run's requests with this one's, under the same keys. So its
    traces move to a new subfolder, which is returned.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise _unusable(folder, "it is not writable")
        endings = ["", *(f"-{number}" for number in range(MAX_RANKS_A_SIDE))]
        paths = [folder / f"{role}{ending}.jsonl" for role in roles for ending in endings]
        paths += [folder / name for name in sorted(_names_of_the_killed(folder, paths))]
        earlier = [path for path in (*paths, *map(earlier_part, paths)) if path.exists()]
        for path in earlier:
            _require_finished_trace(folder, path)
        return _set_aside(folder, earlier) if earlier else None
    except FileExistsError:
        raise _unusable(folder, "it is not a folder") from None
    except OSError as problem:
        raise _unusable(folder, problem.strerror) from None


def _names_of_the_killed(folder: Path, traces: list[Path]) -> set[str]:
    ranks = {trace.stem for trace in traces}
    found = (re.fullmatch(r"((.+)\.killed-\d+\.jsonl)(\.1)?", name) for name in os.listdir(folder))
    return {match[1] for match in found if match and match[2] in ranks}


def _require_finished_trace(folder: Path, path: Path) -> None:
    try:
        if not path.is_file() or path.stat().st_size:
            read_part(path)
    except NotATraceError as problem:
        raise _unusable(folder, str(problem)) from None
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _unusable(folder, "another run is recording there") from None
        except OSError:
            pass  # some file systems have no locks


def _set_aside(folder: Path, paths: list[Path]) -> Path:
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    subfolder = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    subfolder.mkdir()
    for path in paths:
        path.rename(subfolder / path.name)
    return subfolder


def _unusable(folder: Path, cause: str | None) -> PlanError:
    return PlanError(f"--record {str(folder)!r} cannot be used: {cause}")
