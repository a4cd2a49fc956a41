"""Everything about a run that is settled before it starts, above all the size of its pools."""

from collections.abc import Sequence

import msgspec

import fsmkv
from fsmkv.cli import units
from fsmkv.cli.run.presets import PRESETS, blocks_for
from fsmkv.cli.run.sides import Parallelism, Place, Role
from fsmkv.cli.workload import Request
from fsmkv.transports.room import Room

MAX_IN_FLIGHT = 128
"""Few enough that a rank's unread reports fit its socket, so it and the router never block on each other."""

DEFAULT_POOL_BYTES = 1 << 30
DEFAULT_POOL_TOKENS = 1 << 19
PROCESS_BYTES = 128 << 20
"""What a rank needs beside its pool: Python, NumPy and the engine."""

BASE_PATIENCE_SECONDS = 60.0
SLOWEST_BYTES_A_SECOND = 50e6
BRISK_LEASE_SECONDS = 2.0
BRISK_BYTES_A_SECOND = 500e6

MAX_FAULTS = 100_000
FLIGHTS_A_FAULT = 30
"""A round's cut and its process fault may each fail all that are in flight, yet nine in ten must succeed."""


class PlanError(fsmkv.Error):
    """The run cannot be made as asked."""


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
    patience: float
    """Seconds that no healthy request takes, even at the back of the queue."""
    brisk_lease: float | None = None
    """With faults: short, as some of their victims can only wait it out."""

    @property
    def lease(self) -> float:
        return self.brisk_lease or self.patience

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
    lease = BRISK_LEASE_SECONDS + _queue_seconds(options, longest, BRISK_BYTES_A_SECOND)
    return Plan(options, blocks, _patience(options, longest), lease if options.faults else None)


def _larger_side(options: Options, size: int) -> int:
    """What this much of the model takes on the side that repeats its heads most."""
    return size * max(options.side(role).replicas(options.layout) for role in Role)


def _patience(options: Options, longest: int) -> float:
    return BASE_PATIENCE_SECONDS + _queue_seconds(options, longest, SLOWEST_BYTES_A_SECOND)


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
        ranks = (
            f" Each rank takes {units.size(PROCESS_BYTES)} more, and its own copy of any head that it shares."
        )
        remedy = "fewer ranks, "
    return PlanError(
        f"not enough memory: this run needs {units.size(needed)}, but only {units.size(room.size)} is "
        f"{room.source}. Prefill and decode each need a pool of {units.size(tokens * token_bytes)} for "
        f"{'--pool-tokens' if options.pool_tokens else 'the longest prompt'} "
        f"({tokens:,} tokens at {units.size(token_bytes)} a token).{ranks} "
        f"Try {remedy}a smaller --model, or {'a smaller pool' if options.pool_tokens else 'shorter prompts'}."
    )
