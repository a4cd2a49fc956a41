"""Everything about a run that is settled before it starts: the model, the ranks, the pools and the traces."""

import contextlib
import enum
import fcntl
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs
import msgspec

import fsmkv
from fsmkv.cli import output
from fsmkv.cli.workload import Request
from fsmkv.trace.record import MAX_TRACE_BYTES, PRIVATE, is_recorded, newest_name, older_files
from fsmkv.transports.room import Room

PRESETS = {
    layout.model: layout
    for layout in (
        # 512 bytes a token, so that a whole trace takes a minute. Larger blocks keep its pieces realistic.
        fsmkv.Layout(layers=4, kv_heads=8, head_dim=4, dtype="float16", block_tokens=64, model="tiny"),
        # Twelve heads can be split in ways that do not divide each other.
        fsmkv.Layout(12, kv_heads=12, head_dim=64, dtype="float16", block_tokens=16, model="gpt2"),
        fsmkv.Layout(32, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16, model="llama3-8b"),
        fsmkv.Layout(80, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16, model="llama3-70b"),
        # MLA: a token has one vector a layer, of 512 latent and 64 rotary elements.
        fsmkv.Layout(61, 1, head_dim=576, dtype="bfloat16", block_tokens=64, kv=1, model="deepseek-v3"),
    )
}

MAX_RANKS_A_SIDE = 64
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
_SIZE = re.compile(r"\s*(tp|pp)\s*=\s*([0-9]{1,9})\s*")
_EARLIER = re.compile(r"earlier-([0-9]+)")


class PlanError(fsmkv.Error):
    """The run cannot be made as asked."""


class Role(enum.StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class Parallelism(msgspec.Struct, frozen=True):
    tp: int = 1
    pp: int = 1

    @classmethod
    def parse(cls, text: str) -> "Parallelism":
        """Raises `ValueError`."""
        sizes: dict[str, int] = {}
        for part in text.lower().split(","):
            match = _SIZE.fullmatch(part)
            if match is None:
                raise ValueError(f"{text!r:.60} is not of the form tp=N, pp=N or tp=N,pp=N")
            if match[1] in sizes:
                raise ValueError(f"{match[1]} is given twice")
            sizes[match[1]] = int(match[2])
        parsed = cls(**sizes)
        if not 1 <= parsed.ranks <= MAX_RANKS_A_SIDE:
            raise ValueError(f"{parsed} makes {parsed.ranks:,} ranks, and a side has 1 to {MAX_RANKS_A_SIDE}")
        return parsed

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def replicas(self, model: fsmkv.Layout) -> int:
        """How many ranks hold each byte: more than one if there are more ranks than heads."""
        return max(1, self.tp // model.kv_heads)

    def misfit(self, model: fsmkv.Layout) -> str | None:
        """Why the model cannot be split in this way."""
        if model.kv_heads % self.tp and self.tp % model.kv_heads:
            return f"tp must divide the {model.kv_heads} KV heads of {model.model}, or be a multiple of that"
        if self.pp > model.layers:
            return f"pp cannot exceed the {model.layers} layers of {model.model}"
        return None

    def __str__(self) -> str:
        return f"tp={self.tp},pp={self.pp}"


class Place(msgspec.Struct, frozen=True):
    """One rank's. The ranks of a pipeline stage have consecutive numbers."""

    role: Role
    number: int = 0
    side: Parallelism = Parallelism()

    def part_of(self, model: fsmkv.Layout) -> fsmkv.Layout:
        """Stages have consecutive layers, and differ by one layer at most."""
        tp, pp = self.side.tp, self.side.pp
        stage, tp_rank = divmod(self.number, tp)
        layers = range(stage * model.layers // pp, (stage + 1) * model.layers // pp)
        return attrs.evolve(model, tp=tp, tp_rank=tp_rank, pp=pp, pp_rank=stage, own_layers=layers)

    def __str__(self) -> str:
        return f"{self.role}-{self.number}" if self.side.ranks > 1 else str(self.role)


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked for, by the names of the options."""

    model: str
    prefill: Parallelism = Parallelism()
    decode: Parallelism = Parallelism()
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
    def layout(self) -> fsmkv.Layout:
        """The whole model's."""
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
            if misfit := self.side(role).misfit(self.layout):
                raise PlanError(f"--{role} {self.side(role)} does not fit: {misfit}")
        if self.faults and (self.transport not in ("auto", "shm", "tcp") or self.device != "cpu"):
            raise PlanError("--faults needs --device cpu, and --transport auto, shm or tcp")


class Plan(msgspec.Struct, frozen=True):
    """The options, and what follows from them for this workload on this host."""

    options: Options
    pool_blocks: int
    timeout: float
    """Seconds that no healthy request takes, even at the back of the queue."""
    short_lease: float | None = None
    """With faults: short, as some of their victims can only wait it out."""

    @property
    def lease(self) -> float:
        return self.short_lease or self.timeout

    @property
    def pool_tokens(self) -> int:
        return self.pool_blocks * self.options.layout.block_tokens

    @property
    def pool_bytes(self) -> int:
        """Of a side's ranks together, if they repeat no head."""
        return self.pool_blocks * self.options.layout.block_bytes


def make_plan(options: Options, here: Sequence[Place], requests: Sequence[Request], ram: Room) -> Plan:
    """Size the pools for the workload, within `ram` for those `here`. Raises `PlanError`."""
    layout = options.layout
    if len(requests) < options.fewest_requests:
        raise PlanError(
            f"--faults {options.faults} with --in-flight {options.in_flight} needs at least "
            f"{options.fewest_requests:,} requests, not {len(requests):,}, for nine in ten to succeed"
        )
    longest = max(request.tokens for request in requests)
    if options.pool_tokens is not None and options.pool_tokens < longest:
        raise PlanError(f"--pool-tokens {options.pool_tokens} cannot hold the longest prompt, of {longest}")
    least = blocks_for(options.pool_tokens or longest, layout)
    in_host_memory = here if options.device == "cpu" else []  # A rank says so if its GPU has too little.
    block_bytes = sum(place.part_of(layout).block_bytes for place in in_host_memory)
    needed, overhead = least * block_bytes, len(here) * PROCESS_BYTES

    if needed + overhead > ram.size:
        raise _too_large(options, longest, needed + overhead, ram)

    blocks = least
    if options.pool_tokens is None:
        room = ram.size - overhead
        # More than the longest prompt is a luxury, which leaves half of the room to others.
        affordable = min(
            DEFAULT_POOL_BYTES // _larger_side(options, layout.block_bytes), room // 2 // max(block_bytes, 1)
        )
        useful = sum(blocks_for(request.tokens, layout) for request in requests)
        blocks = max(least, min(affordable, useful, blocks_for(DEFAULT_POOL_TOKENS, layout)))
    lease = SHORT_LEASE_SECONDS + _queue_seconds(options, longest, SHORT_LEASE_BYTES_A_SECOND)
    return Plan(options, blocks, _timeout(options, longest), lease if options.faults else None)


def _larger_side(options: Options, size: int) -> int:
    """What this much of the model takes on the side that repeats its heads most."""
    return size * max(options.side(role).replicas(options.layout) for role in Role)


def _timeout(options: Options, longest: int) -> float:
    return BASE_TIMEOUT_SECONDS + _queue_seconds(options, longest, SLOWEST_BYTES_A_SECOND)


def _queue_seconds(options: Options, longest: int, bytes_a_second: float) -> float:
    passes = -(-longest // (options.chunk_tokens or longest))
    computing = passes * options.layout.layers * options.layer_seconds
    moving = _larger_side(options, longest * options.layout.token_bytes) / bytes_a_second
    return options.in_flight * (computing + moving)


def _too_large(options: Options, longest: int, needed: int, room: Room) -> PlanError:
    tokens = options.pool_tokens or longest
    token_bytes = options.layout.token_bytes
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


def blocks_for(tokens: int, layout: fsmkv.Layout) -> int:
    return -(-tokens // layout.block_tokens)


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
