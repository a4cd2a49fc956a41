"""The time to the first token behind SGLang's router. It exits with 1 unless fsmkv's median is the lowest.

Prefill has each prompt in its prefix cache and decode has none, so a request computes one token and moves the
whole prompt. The pairs take turns, and those that wait are paused, since NIXL's threads spin when idle.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("site")))

from servers import REAL_MODEL, Fleet, download, prompt_of

BACKENDS = "fsmkv", "mooncake_tcp", "nixl"
LENGTHS = 128, 1000
REQUESTS_A_TURN = 5
WAKING_SECONDS = 0.5  # in which a server closes the connections that have been idle, and its router notices
LOGS = Path("build/first-token-sglang")


def start(fleet, model, backend):
    flags, stand_ins = "--chunked-prefill-size 1024", "nixl" if backend == "nixl" else ""
    pair = [
        fleet.serve(f"{backend}-{role}", model, flags, role=role, backend=backend, stand_ins=stand_ins)
        for role in ("prefill", "decode")
    ]
    return fleet.route(*pair), *pair


def first_token(router, prompt):
    began = time.perf_counter()
    (token,) = router.tokens(prompt, 1)
    return token, 1000 * (time.perf_counter() - began)


def take_turn(servers, requests):
    """By the prompt's length. The first request of each is not counted."""
    for server in servers:
        server.send(signal.SIGCONT)
    time.sleep(WAKING_SECONDS)
    prompts = {length: prompt_of(length, seed=length) for length in LENGTHS}
    taken = {
        length: [first_token(servers[0], each) for _ in range(1 + requests)][1:]
        for length, each in prompts.items()
    }
    for server in servers:
        server.send(signal.SIGSTOP)
    return taken


def report(turns, length):
    """Whether fsmkv's median is the lowest."""
    samples = {backend: [each for turn in turns for each in turn[backend][length]] for backend in BACKENDS}
    assert len({token for taken in samples.values() for token, _ in taken}) == 1, (
        "the backends' tokens differ"
    )
    medians = {}
    for backend, taken in samples.items():
        low, medians[backend], high = statistics.quantiles(ms for _, ms in taken)
        figures = f"median {medians[backend]:6.1f} ms, quartiles {low:.1f} to {high:.1f}"
        ratio = medians[backend] / medians["fsmkv"]
        print(f"{length:5,} tokens  {backend:13} {figures}, {ratio:.2f} of fsmkv's")
    return min(medians, key=medians.get) == "fsmkv"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=8, help=f"of {REQUESTS_A_TURN} requests of each length")
    count, model = parser.parse_args().turns, download(REAL_MODEL)
    LOGS.mkdir(parents=True, exist_ok=True)
    print(f"{REAL_MODEL} in float32 on {os.cpu_count()} cores. The logs are in {LOGS}.", flush=True)
    with tempfile.TemporaryDirectory() as folder, Fleet(LOGS) as fleet:
        Fleet.prepare(Path(folder))
        fleets = {}
        for backend in BACKENDS:
            fleets[backend] = start(fleet, model, backend)
            take_turn(fleets[backend], requests=0)
        turns = [
            {name: take_turn(each, REQUESTS_A_TURN) for name, each in fleets.items()} for _ in range(count)
        ]
    wins = [report(turns, length) for length in LENGTHS]
    return not all(wins)


if __name__ == "__main__":
    sys.exit(main())
