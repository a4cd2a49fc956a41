"""Workloads for `fsmkv run`: read from a request trace, or generated from a seed."""

from fsmkv.cli.workload.files import read_workload
from fsmkv.cli.workload.generated import generate_workload
from fsmkv.cli.workload.request import MAX_REQUESTS, SEGMENT_TOKENS, Request, WorkloadError

__all__ = [
    "MAX_REQUESTS",
    "SEGMENT_TOKENS",
    "Request",
    "WorkloadError",
    "generate_workload",
    "read_workload",
]
