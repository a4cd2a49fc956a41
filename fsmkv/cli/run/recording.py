"""The folder that `--record` names."""

import contextlib
import fcntl
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fsmkv.cli.run.plan import PlanError
from fsmkv.cli.run.sides import MAX_RANKS_A_SIDE, Place, Role
from fsmkv.trace.record import MAX_TRACE_BYTES, PRIVATE, is_recorded, newest_name, older_files

MAX_EARLIER_FILES = 4096

_EARLIER = re.compile(r"earlier-([0-9]+)")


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
        ranks = {f"{role}{ending}" for role in roles for ending in endings}
        traces = _traces_of(ranks, folder)
        for path in filter(Path.exists, traces):
            _require_finished_trace(folder, path)
        if not (earlier := [path for trace in traces for path in _files_of(trace)]):
            return None
        subfolder = _set_aside(folder, earlier)
        _delete_beyond_the_limit(folder, ranks)
        return subfolder
    except FileExistsError:
        raise _unusable(folder, "it is not a folder") from None
    except OSError as problem:
        raise _unusable(folder, problem.strerror) from None


def _traces_of(ranks: set[str], folder: Path) -> list[Path]:
    """The paths that those ranks were recorded to, of which only older files may be left."""
    names = {newest_name(path).name for path in folder.iterdir()}
    found = (re.fullmatch(r"(.+?)(\.killed-\d+)?\.jsonl", name) for name in sorted(names))
    return [folder / match[0] for match in found if match and match[1] in ranks]


def _files_of(trace: Path) -> list[Path]:
    """From the newest to the oldest."""
    newest = [trace] if trace.is_file() and is_recorded(trace) else []
    return newest + older_files(trace)


def _require_finished_trace(folder: Path, path: Path) -> None:
    if not (path.is_file() and is_recorded(path)):
        raise _unusable(folder, f"{str(path)!r} is not an fsmkv trace")
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _unusable(folder, "another run is recording there") from None
        except OSError:
            pass  # some file systems have no locks


def _earlier_runs(folder: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.iterdir() if (match := _EARLIER.fullmatch(path.name))}


def _set_aside(folder: Path, paths: list[Path]) -> Path:
    subfolder = folder / f"earlier-{max(_earlier_runs(folder), default=0) + 1}"
    subfolder.mkdir()
    for path in paths:
        with contextlib.suppress(PermissionError):  # another user's
            path.chmod(PRIVATE)
        path.rename(subfolder / path.name)
    return subfolder


def _delete_beyond_the_limit(folder: Path, ranks: set[str]) -> None:
    """The earlier runs of a rank share one trace's limit, and their oldest files go first."""
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for _, subfolder in sorted(_earlier_runs(folder).items(), reverse=True):
        if subfolder.is_symlink():
            continue
        with contextlib.suppress(OSError):  # it is not ours to change, or something in it stays
            for trace in _traces_of(ranks, subfolder):
                for path in _files_of(trace):
                    sizes[trace.name] += path.stat().st_size
                    counts[trace.name] += 1
                    if sizes[trace.name] > MAX_TRACE_BYTES or counts[trace.name] > MAX_EARLIER_FILES:
                        path.unlink()
            subfolder.rmdir()


def _unusable(folder: Path, cause: str | None) -> PlanError:
    return PlanError(f"--record {str(folder)!r} cannot be used: {cause}")
