"""What every workload comes down to, and how reading one fails."""

import msgspec

SEGMENT_TOKENS = 512
"""The tokens that one of a trace's hash ids stands for."""

MAX_REQUESTS = 2_000_000


class Request(msgspec.Struct, frozen=True):
    """One prompt to serve."""

    arrival: float
    """Seconds since the workload's first request."""

    tokens: int

    hash_ids: tuple[int, ...] = ()
    """An unsigned 64-bit id for each leading segment. Prompts that open with the same ids share a prefix."""


class WorkloadError(Exception):
    """A workload that cannot be used. The message gives the cause, and the line where there is one."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")
        self.line = line
