"""What a workload consists of, and one that is generated from a seed."""

import itertools
import math
import random

import msgspec

from fsmkv.errors import Error

HASH_TOKENS = 512
MAX_REQUESTS = 2_000_000

REQUESTS_A_SECOND = 20
MEDIAN_QUESTION_TOKENS = 256
LONGEST_QUESTION_TOKENS = 1536
SYSTEM_PROMPTS = 3
SYSTEM_PROMPT_SHARE = 0.4
REPEAT_SHARE = 0.05


class Request(msgspec.Struct, frozen=True):
    """One prompt to serve."""

    arrival: float
    """Seconds since the workload's first request."""

    tokens: int

    hash_ids: tuple[int, ...] = ()
    """An unsigned 64-bit id for each leading segment. Prompts that open with the same ids share a prefix."""

    hash_tokens: int = HASH_TOKENS
    """The length of a segment, which is the same throughout a workload."""

    patience: float | None = None
    """The seconds after which its client gave up, if it did."""


class WorkloadError(Error):
    """A workload that cannot be used. The message gives the cause, and the line where there is one."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")
        self.line = line


def generate_workload(count: int, seed: int) -> list[Request]:
    """Questions of varied length. Some follow a shared system prompt, and a few repeat the last request."""
    chance = random.Random(seed)
    fresh_ids = itertools.count(SYSTEM_PROMPTS)
    requests: list[Request] = []
    arrival = 0.0
    while len(requests) < count:
        if requests and chance.random() < REPEAT_SHARE:
            tokens, hash_ids = requests[-1].tokens, requests[-1].hash_ids
        else:
            shared = (chance.randrange(SYSTEM_PROMPTS),) if chance.random() < SYSTEM_PROMPT_SHARE else ()
            question = math.ceil(MEDIAN_QUESTION_TOKENS * chance.lognormvariate(0, 0.8))
            question = min(question, LONGEST_QUESTION_TOKENS)
            tokens = len(shared) * HASH_TOKENS + question
            hash_ids = (*shared, *itertools.islice(fresh_ids, math.ceil(question / HASH_TOKENS)))
        requests.append(Request(arrival, tokens, hash_ids))
        arrival += chance.expovariate(REQUESTS_A_SECOND)
    return requests
