"""The generated workload is repeatable, and has the prefixes that make it worth serving."""

import math
from collections import Counter

from fsmkv.workload.requests import HASH_TOKENS, generate_workload


def test_the_seed_decides_the_workload():
    assert generate_workload(50, seed=1) == generate_workload(80, seed=1)[:50]
    assert generate_workload(50, seed=1) != generate_workload(50, seed=2)


def test_requests_arrive_in_order_with_an_id_for_each_segment():
    requests = generate_workload(200, seed=0)
    arrivals = [request.arrival for request in requests]
    assert len(requests) == 200
    assert arrivals == sorted(arrivals)
    assert all(len(it.hash_ids) == math.ceil(it.tokens / HASH_TOKENS) > 0 for it in requests)


def test_some_prompts_share_a_prefix_and_some_repeat_in_full():
    requests = generate_workload(200, seed=0)
    prompts = {request.hash_ids for request in requests}
    assert len(prompts) < len(requests)
    assert max(Counter(hash_ids[0] for hash_ids in prompts).values()) > 10
