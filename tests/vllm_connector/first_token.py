"""D's time to first token with fsmkv and with NixlConnector. It exits with 1 if fsmkv's median is the higher.

The servers are first idle, and then under load: P computes other prompts, and D decodes other requests.
D has no prefix cache, so each request moves the whole prompt. The pairs take turns, and the one that waits is
paused, since NIXL's threads spin when idle.
"""

import argparse
import contextlib
import random
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import Fleet, documented_transfer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = random.Random(0).choices(range(1000, 20000), k=1024)
REQUESTS_A_TURN, OTHER_DECODES = 5, 3
LOGS = Path("build/first-token")
NIXL = {"kv_connector": "NixlConnector"}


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


@contextlib.contextmanager
def under_load(prefill, decode):
    is_over = threading.Event()

    def keep_busy(server, length, max_tokens):
        while not is_over.is_set():
            server.tokens(random.choices(PROMPT, k=length), max_tokens=max_tokens, ignore_eos=True)

    with ThreadPoolExecutor(1 + OTHER_DECODES) as pool:
        clients = [pool.submit(keep_busy, prefill, 64, 1)]
        clients += [pool.submit(keep_busy, decode, 1, 24) for _ in range(OTHER_DECODES)]
        try:
            yield
        finally:
            is_over.set()
    for client in clients:
        client.result()


CASES = {"idle": lambda *_: contextlib.nullcontext(), "under load": under_load}


def take_turn(pair, case):
    for server in pair:
        server.send(signal.SIGCONT)
    loaded = pair[1].prompt_tokens("external_kv_transfer")
    with CASES[case](*pair):
        _warm_up, *samples = (first_token(*pair) for _ in range(1 + REQUESTS_A_TURN))
    loaded = pair[1].prompt_tokens("external_kv_transfer") - loaded
    assert loaded >= REQUESTS_A_TURN * (len(PROMPT) - 1), "D has computed the prompt itself"
    for server in pair:
        server.send(signal.SIGSTOP)
    return samples


def compare(pairs, case, turns):
    """Whether fsmkv is the faster."""
    taken = [{name: take_turn(pair, case) for name, pair in pairs.items()} for _ in range(turns)]
    assert len({token for turn in taken for samples in turn.values() for token, _ in samples}) == 1
    medians = []
    for name in pairs:
        low, median, high = statistics.quantiles(ms for turn in taken for _, ms in turn[name])
        print(f"{case:10}  {name:14} median {median:6.1f} ms, quartiles {low:.1f} to {high:.1f}")
        medians.append(median)
    ours, theirs = medians
    print(f"{case:10}  fsmkv takes {ours / theirs:.2f} of NixlConnector's time at {len(PROMPT):,} tokens")
    return ours <= theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4, help=f"of {REQUESTS_A_TURN} requests, in each case")
    turns = parser.parse_args().turns
    LOGS.mkdir(parents=True, exist_ok=True)
    with Fleet(LOGS) as fleet:
        pairs = {"fsmkv": start_pair(fleet, "fsmkv", {}), "NixlConnector": start_pair(fleet, "nixl", NIXL)}
        for pair in pairs.values():
            for server in pair:
                server.ready()
        for pair in pairs.values():
            take_turn(pair, "idle")
        wins = [compare(pairs, case, turns) for case in CASES]
    return not all(wins)


if __name__ == "__main__":
    sys.exit(main())
