"""Everything about a run that is settled before it starts, above all the size of its pools."""

from collections.abc import Sequence

import msgspec

import fsmkv
from fsmkv.cli.run import units
from fsmkv.cli.run.presets import PRESETS, blocks_for
from fsmkv.cli.workload import Request
from fsmkv.transports.room import Room

MAX_IN_FLIGHT = 128
"""Few enough that a rank's unread reports fit its socket, so it and the router never block on each other."""

DEFAULT_POOL_BYTES = 1 << 30
DEFAULT_POOL_TOKENS = 1 << 19
PROCESS_BYTES = 128 << 20
"""What a rank needs beside its pool: Python, NumPy and the engine."""

POOLS = 2
BASE_PATIENCE_SECONDS = 60.0
SLOWEST_BYTES_A_SECOND = 50e6


class PlanError(Exception):
    """The run cannot be made as asked."""


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked for."""

    model: str
    transport: str = "auto"
    seed: int = 0
    in_flight: int = 16
    pool_tokens: int | None = None
    speed: float | None = None
    """How much faster than recorded the requests arrive. `None` is as fast as they can be served."""
    push: bool = False
    layerwise: bool = False
    chunk_tokens: int | None = None
    layer_seconds: float = 0.0
    record: bytes | None = None
    """The folder for traces, as the file system spells it."""

    @property
    def layout(self) -> fsmkv.Layout:
        return PRESETS[self.model]

    @property
    def streamed(self) -> bool:
        """Whether bytes move while prefill is still running."""
        return self.layerwise or self.chunk_tokens is not None


class Plan(msgspec.Struct, frozen=True):
    """The options, and what follows from them for this workload on this host."""

    options: Options
    transport: str
    pool_blocks: int
    patience: float
    """Seconds that no healthy request takes, even at the back of the queue."""

    @property
    def pool_tokens(self) -> int:
        return self.pool_blocks * self.options.layout.block_tokens

    @property
    def pool_bytes(self) -> int:
        return self.pool_blocks * self.options.layout.block_bytes


def make_plan(options: Options, requests: Sequence[Request], ram: Room, shm: Room) -> Plan:
    """Size the pools for the workload, within the free `ram` and `shm`. Raises `PlanError`."""
    layout = options.layout
    longest = max(request.tokens for request in requests)
    if options.pool_tokens is not None and options.pool_tokens < longest:
        raise PlanError(f"--pool-tokens {options.pool_tokens} cannot hold the longest prompt, of {longest}")
    least = blocks_for(options.pool_tokens or longest, layout)
    needed = POOLS * least * layout.block_bytes

    if needed + POOLS * PROCESS_BYTES > ram.size:
        raise _too_large(options, longest, needed + POOLS * PROCESS_BYTES, ram)
    transport = options.transport
    if needed > shm.size and transport == "shm":
        raise _too_large(options, longest, needed, shm, "--transport tcp, ")
    if needed > shm.size:
        transport = "tcp"

    blocks = least
    if options.pool_tokens is None:
        room = ram.size - POOLS * PROCESS_BYTES
        room = room if transport == "tcp" else min(room, shm.size)
        # More than the longest prompt is a luxury, which leaves half of the room to others.
        affordable = min(DEFAULT_POOL_BYTES, room // 2 // POOLS) // layout.block_bytes
        useful = sum(blocks_for(request.tokens, layout) for request in requests)
        blocks = max(least, min(affordable, useful, blocks_for(DEFAULT_POOL_TOKENS, layout)))
    return Plan(options, transport, blocks, _patience(options, longest))


def _patience(options: Options, longest: int) -> float:
    passes = -(-longest // (options.chunk_tokens or longest))
    computing = passes * options.layout.layers * options.layer_seconds
    moving = longest * options.layout.token_bytes / SLOWEST_BYTES_A_SECOND
    return BASE_PATIENCE_SECONDS + options.in_flight * (computing + moving)


def _too_large(options: Options, longest: int, needed: int, room: Room, remedy: str = "") -> PlanError:
    tokens = options.pool_tokens or longest
    token_bytes = options.layout.token_bytes
    return PlanError(
        f"not enough memory: this run needs {units.size(needed)}, but only {units.size(room.size)} is "
        f"{room.source}. Prefill and decode each need a pool of {units.size(tokens * token_bytes)} for "
        f"{'--pool-tokens' if options.pool_tokens else 'the longest prompt'} "
        f"({tokens:,} tokens at {units.size(token_bytes)} a token). "
        f"Try {remedy}a smaller --model, or {'a smaller pool' if options.pool_tokens else 'shorter prompts'}."
    )
