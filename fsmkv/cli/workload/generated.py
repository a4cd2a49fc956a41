"""A seeded workload that looks like chat traffic, for runs that name no file."""

import itertools
import math
import random

from fsmkv.cli.workload.request import SEGMENT_TOKENS, Request

REQUESTS_A_SECOND = 20
MEDIAN_QUESTION_TOKENS = 256
MAX_QUESTION_TOKENS = 1536
SYSTEM_PROMPTS = 3
SYSTEM_PROMPT_SHARE = 0.4
REPEAT_SHARE = 0.05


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
            question = min(question, MAX_QUESTION_TOKENS)
            tokens = len(shared) * SEGMENT_TOKENS + question
            hash_ids = (*shared, *itertools.islice(fresh_ids, math.ceil(question / SEGMENT_TOKENS)))
        requests.append(Request(arrival, tokens, hash_ids))
        arrival += chance.expovariate(REQUESTS_A_SECOND)
    return requests
