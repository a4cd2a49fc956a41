"""A run's result."""

import enum

import msgspec

from fsmkv.cli.run.sides import Parallelism


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    max: float


class Check(enum.StrEnum):
    """What a run with faults requires."""

    BYTES = "bytes"
    OUTCOMES = "outcomes"
    SUCCESS = "success"
    RECOVERY = "recovery"
    HELD = "held"
    MEMORY = "memory"
    DESCRIPTORS = "descriptors"
    THREADS = "threads"
    SEGMENTS = "segments"
    TRACES = "traces"


class Usage(msgspec.Struct):
    """Of one process."""

    memory_bytes: int
    descriptors: int
    threads: int
    segments: int


class Soak(msgspec.Struct, frozen=True, kw_only=True):
    """What the faults were, and what came of them."""

    kills: int
    pauses: int
    cuts: int
    cancels: int
    statuses: dict[str, int]
    calm_requests: int
    audits: int
    growth: Usage
    replayed_events: int
    traces: str | None
    breaches: dict[Check, str]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """A run's result. These are the fields of `--json`, which `docs/run.md` explains."""

    requests: int
    ok: int
    failed: int
    prompt_tokens: int
    hit_tokens: int
    bytes: int
    model: str
    prefill: Parallelism
    decode: Parallelism
    transport: str
    token_bytes: int
    replicas: int
    pool_tokens: int
    peak_in_flight: int
    seconds: float
    transfer_seconds: float
    bytes_per_second: float
    latency_seconds: Percentiles | None
    end_to_end_seconds: Percentiles | None
    failures: list[str]
    error: str | None
    faults: Soak | None = None
