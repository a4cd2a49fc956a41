"""Everything about a run that is settled before it starts: the ranks, the pools and the traces."""

import contextlib
import enum
import fcntl
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

import fsmkv
from fsmkv.cli import output
from fsmkv.cli.run.models import MAX_RANKS_A_SIDE, ONE_RANK, PRESETS, Model, Parallelism
from fsmkv.trace.record import MAX_TRACE_BYTES, PRIVATE, is_recorded, newest_name, older_files
from fsmkv.transports.room import Room
from fsmkv.workload.contents import blocks_for
from fsmkv.workload.requests import Request

MAX_IN_FLIGHT = 128
"""Few enough that a rank's unread reports fit its socket, so it and the router never block on each other."""

DEFAULT_POOL_BYTES = 1 << 30
DEFAULT_POOL_TOKENS = 1 << 19
PROCESS_BYTES = 128 << 20
"""What a rank needs beside its pool: Python, NumPy and the engine."""

BASE_TIMEOUT_SECONDS = 60.0
SLOWEST_BYTES_A_SECOND = 50e6
SHORT_LEASE_SECONDS = 2.0
SHORT_LEASE_BYTES_A_SECOND = 500e6
MAX_FAULTS = 100_000
FLIGHTS_A_FAULT = 30
"""A round's cut and its process fault may each fail all that are in flight, yet nine in ten must succeed."""


MAX_EARLIER_FILES = 4096
_EARLIER = re.compile(r"earlier-([0-9]+)")


class PlanError(fsmkv.Error):
    """The run cannot be made as asked."""


class Role(enum.StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class Place(msgspec.Struct, frozen=True):
    """One rank's. The ranks of a pipeline stage have consecutive numbers."""

    role: Role
    number: int = 0
    side: Parallelism = ONE_RANK

    def part_of(self, model: Model) -> Model:
        return self.side.part_of(model, self.number)

    def own_server(self, side: list[str]) -> list[str]:
        """Of the addresses of its side."""
        first = self.number - self.number % self.side.ranks_a_server
        return side[first : first + self.side.ranks_a_server]

    def __str__(self) -> str:
        return f"{self.role}-{self.number}" if self.side.ranks > 1 else str(self.role)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked for, by the names of the options."""

    model: str
    prefill: Parallelism = ONE_RANK
    decode: Parallelism = ONE_RANK
    transport: str = "auto"
    device: str = "cpu"
    """Plain `cuda` deals the ranks out over each host's GPUs."""
    seed: int = 0
    in_flight: int = 16
    pool_tokens: int | None = None
    speed: float | None = None
    """How much faster than recorded the requests arrive. `None` is as fast as they can be served."""
    push: bool = False
    layerwise: bool = False
    chunk_tokens: int | None = None
    layer_seconds: float = 0.0
    faults: int = 0

    @property
    def preset(self) -> Model:
        return PRESETS[self.model]

    @property
    def streamed(self) -> bool:
        """Whether bytes move while prefill is still running."""
        return self.layerwise or self.chunk_tokens is not None

    @property
    def fewest_requests(self) -> int:
        return self.faults * (self.in_flight + 1) * FLIGHTS_A_FAULT

    def side(self, role: Role) -> Parallelism:
        return self.prefill if role is Role.PREFILL else self.decode

    def places(self, *roles: Role) -> list[Place]:
        return [Place(role, n, self.side(role)) for role in roles for n in range(self.side(role).ranks)]

    def require_fit(self) -> None:
        """Raises `PlanError`."""
        for role in Role:
            if misfit := self.side(role).misfit(self.preset, self.model):
                raise PlanError(f"--{role} {self.side(role)} does not fit: {misfit}")
        if self.prefill.receivers > 1:
            raise PlanError("receivers=N is for --decode")
        if self.faults and (self.transport not in ("auto", "shm", "tcp") or self.device != "cpu"):
            raise PlanError("--faults needs --device cpu, and --transport auto, shm or tcp")


class Plan(msgspec.Struct, frozen=True):
    """The options, and what follows from them for this workload on this host."""

    options: Options
    pool_blocks: int
    """Of a side, which its `cp` ranks divide."""
    timeout: float
    """Seconds that no healthy request takes, even at the back of the queue."""
    short_lease: float | None = None
    """With faults: short, as some of their victims can only wait it out."""
    slots: int = 0
    """For how many requests a rank has room for state."""

    @property
    def lease(self) -> float:
        return self.short_lease or self.timeout

    @property
    def pool_tokens(self) -> int:
        return self.pool_blocks * self.options.preset.block_tokens

    @property
    def pool_bytes(self) -> int:
        """Of a side's ranks together, if they repeat no head."""
        return (
            self.pool_blocks * self.options.preset.block_bytes + self.slots * self.options.preset.state_bytes
        )


def make_plan(options: Options, here: Sequence[Place], requests: Sequence[Request], ram: Room) -> Plan:
    """Size the pools for the workload, within `ram` for those `here`. Raises `PlanError`."""
    model = options.preset
    if len(requests) < options.fewest_requests:
        raise PlanError(
            f"--faults {options.faults} with --in-flight {options.in_flight} needs at least "
            f"{options.fewest_requests:,} requests, not {len(requests):,}, for nine in ten to succeed"
        )
    longest = max(request.tokens for request in requests)
    if options.pool_tokens is not None and options.pool_tokens < longest:
        raise PlanError(f"--pool-tokens {options.pool_tokens} cannot hold the longest prompt, of {longest}")
    attention = model.caches["attention"]
    least = blocks_for(options.pool_tokens or longest, attention)
    in_host_memory = here if options.device == "cpu" else []  # A rank says so if its GPU has too little.
    parts = [(place.part_of(model), place.side.cp) for place in in_host_memory]
    block_bytes = sum(part.block_bytes // cp for part, cp in parts)
    slots = model.state_bytes and max(
        1, min(options.in_flight, len(requests), DEFAULT_POOL_BYTES // 2 // model.state_bytes)
    )
    needed, overhead = (
        least * block_bytes,
        len(here) * PROCESS_BYTES + slots * sum(part.state_bytes for part, _ in parts),
    )

    if needed + overhead > ram.size:
        raise _too_large(options, longest, needed + overhead, ram)

    blocks = least
    if options.pool_tokens is None:
        room = ram.size - overhead
        # More than the longest prompt is a luxury, which leaves half of the room to others.
        affordable = min(
            DEFAULT_POOL_BYTES // _larger_side(options, model.block_bytes), room // 2 // max(block_bytes, 1)
        )
        useful = sum(blocks_for(request.tokens, attention) for request in requests)
        blocks = max(least, min(affordable, useful, blocks_for(DEFAULT_POOL_TOKENS, attention)))
    lease = SHORT_LEASE_SECONDS + _queue_seconds(options, longest, SHORT_LEASE_BYTES_A_SECOND)
    return Plan(options, blocks, _timeout(options, longest), lease if options.faults else None, slots)


def _larger_side(options: Options, size: int) -> int:
    """What this much of the model takes on the side that repeats its heads most."""
    return size * max(options.side(role).replicas(options.preset) for role in Role)


def _timeout(options: Options, longest: int) -> float:
    return BASE_TIMEOUT_SECONDS + _queue_seconds(options, longest, SLOWEST_BYTES_A_SECOND)


def _queue_seconds(options: Options, longest: int, bytes_a_second: float) -> float:
    passes = -(-longest // (options.chunk_tokens or longest))
    computing = passes * options.preset.layers * options.layer_seconds
    moving = (
        _larger_side(options, longest * options.preset.token_bytes + options.preset.state_bytes)
        / bytes_a_second
    )
    return options.in_flight * (computing + moving)


def _too_large(options: Options, longest: int, needed: int, room: Room) -> PlanError:
    tokens = options.pool_tokens or longest
    token_bytes = options.preset.token_bytes
    ranks = remedy = ""
    if len(options.places(*Role)) > len(Role):
        each = output.size(PROCESS_BYTES)
        ranks = f" Each rank takes {each} more, and its own copy of any head that it shares."
        remedy = "fewer ranks, "
    return PlanError(
        f"not enough memory: this run needs {output.size(needed)}, but only {output.size(room.size)} is "
        f"{room.source}. Prefill and decode each need a pool of {output.size(tokens * token_bytes)} for "
        f"{'--pool-tokens' if options.pool_tokens else 'the longest prompt'} "
        f"({tokens:,} tokens at {output.size(token_bytes)} a token).{ranks} "
        f"Try {remedy}a smaller --model, or {'a smaller pool' if options.pool_tokens else 'shorter prompts'}."
    )


def trace_path(folder: Path, place: Place) -> Path:
    # An MPI rank may be on another host than the one that prepared the folder. Its engine reports a failure.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{place}.jsonl"


def killed_path(trace: Path, death: int) -> Path:
    return trace.with_suffix(f".killed-{death}.jsonl")


def prepare_trace_folder(folder: Path, roles: Iterable[Role]) -> Path | None:
    """Make the folder ready for the traces of these sides. Raises `PlanError`.

    A replay of the folder would mix an earlier run's requests with this one's, under the same keys. So its
    traces move to a new subfolder, which is returned.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise _unusable_folder(folder, "it is not writable")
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
        raise _unusable_folder(folder, "it is not a folder") from None
    except OSError as problem:
        raise _unusable_folder(folder, problem.strerror) from None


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
        raise _unusable_folder(folder, f"{str(path)!r} is not an fsmkv trace")
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _unusable_folder(folder, "another run is recording there") from None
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


def _unusable_folder(folder: Path, cause: str | None) -> PlanError:
    return PlanError(f"--record {str(folder)!r} cannot be used: {cause}")
