"""The time to the first token behind SGLang's router, with three backends, for `benchmarks/figures.py`.

Prefill has each prompt in its prefix cache and decode has none, so a request computes one token and moves the
whole prompt.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.first_token import compare, running

sys.path.append(str(Path(__file__).with_name("site")))

from servers import REAL_MODEL, Fleet, download, prompt_of

BACKENDS = {"fsmkv": "fsmkv", "NIXL": "nixl", "Mooncake over TCP": "mooncake_tcp"}
LENGTHS = 128, 1000
WAKING_SECONDS = 0.5  # in which a server closes the connections that have been idle, and its router notices
LOGS = Path("build/first-token-sglang")


def start(fleet, model, backend):
    flags, stand_ins = "--chunked-prefill-size 1024", "nixl" if backend == "nixl" else ""
    pair = [
        fleet.serve(f"{backend}-{role}", model, flags, role=role, backend=backend, stand_ins=stand_ins)
        for role in ("prefill", "decode")
    ]
    servers = fleet.route(*pair), *pair
    with running(servers):
        for length in LENGTHS:
            ask(length, servers, requests=1)
    return servers


def first_token(router, prompt):
    began = time.perf_counter()
    (token,) = router.tokens(prompt, 1)
    return token, time.perf_counter() - began


def ask(length, servers, requests):
    time.sleep(WAKING_SECONDS)
    return [first_token(servers[0], prompt_of(length, seed=length)) for _ in range(requests)]


def main():
    model = download(REAL_MODEL)
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, Fleet(LOGS) as fleet:
        Fleet.prepare(Path(folder))
        backends = {name: start(fleet, model, backend) for name, backend in BACKENDS.items()}
        cases = {f"{length:,} tokens": partial(ask, length) for length in LENGTHS}
        compare("sglang", REAL_MODEL, backends, cases)


if __name__ == "__main__":
    main()
