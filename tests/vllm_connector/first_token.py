"""D's time to first token with fsmkv and with NixlConnector. It exits with 1 if fsmkv's median is the higher.

D has no prefix cache, so each request moves the whole prompt. The pairs take turns, and the one that waits is
paused, since NIXL's threads spin when idle.
"""

import random
import signal
import statistics
import sys
import time
from pathlib import Path

from servers import Fleet, documented_transfer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = random.Random(0).choices(range(1000, 20000), k=1024)
TURNS, REQUESTS_A_TURN = 4, 5
LOGS = Path("build/first-token")
NIXL = {"kv_connector": "NixlConnector", "kv_connector_module_path": None}


def start_pair(fleet, name, changes):
    def serve(role, *arguments):
        transfer = documented_transfer(role, **changes)
        return fleet.serve(f"{name}-{role}", transfer, "--max-model-len", "2048", *arguments, model=MODEL)

    return serve("kv_producer"), serve("kv_consumer", "--no-enable-prefix-caching")


def first_token(prefill, decode):
    params = prefill.prefill(PROMPT)
    began = time.perf_counter()
    (token,) = decode.tokens(PROMPT, max_tokens=1, kv_transfer_params=params)
    return token, 1000 * (time.perf_counter() - began)


def take_turn(pair):
    for server in pair:
        server.send(signal.SIGCONT)
    _warm_up, *samples = (first_token(*pair) for _ in range(1 + REQUESTS_A_TURN))
    computed = pair[1].metric("vllm:prompt_tokens_by_source_total", source="local_compute")
    assert computed < len(PROMPT), "D has computed the prompt itself"
    for server in pair:
        server.send(signal.SIGSTOP)
    return samples


def main():
    LOGS.mkdir(parents=True, exist_ok=True)
    with Fleet(LOGS) as fleet:
        pairs = {"fsmkv": start_pair(fleet, "fsmkv", {}), "NixlConnector": start_pair(fleet, "nixl", NIXL)}
        for pair in pairs.values():
            for server in pair:
                server.ready()
        for pair in pairs.values():
            take_turn(pair)
        turns = [{name: take_turn(pair) for name, pair in pairs.items()} for _ in range(TURNS)]
    assert len({token for turn in turns for samples in turn.values() for token, _ in samples}) == 1
    medians = []
    for name in pairs:
        low, median, high = statistics.quantiles(ms for turn in turns for _, ms in turn[name])
        print(f"{name:14} median {median:6.1f} ms, quartiles {low:.1f} to {high:.1f}")
        medians.append(median)
    print(f"fsmkv takes {medians[0] / medians[1]:.2f} of NixlConnector's time at {len(PROMPT):,} tokens")
    return medians[0] > medians[1]


if __name__ == "__main__":
    sys.exit(main())
