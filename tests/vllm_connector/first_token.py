"""D's time to the first token with fsmkv and with NixlConnector, for `benchmarks/figures.py`.

The servers are first idle, and then under load: P computes other prompts, and D decodes other requests.
D has no prefix cache, so each request moves the whole prompt.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import Fleet, documented_transfer

from benchmarks.first_token import compare, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = random.Random(0).choices(range(1000, 20000), k=1024)
OTHER_DECODES = 3
LOGS = Path("build/first-token-vllm")
BACKENDS = {"fsmkv": {}, "NIXL": {"kv_connector": "NixlConnector"}}


def start(fleet, backend):
    def serve(role, *arguments):
        transfer = documented_transfer(role, **BACKENDS[backend])
        return fleet.serve(f"{backend}-{role}", transfer, "--max-model-len", "2048", *arguments, model=MODEL)

    return serve("kv_producer"), serve("kv_consumer", "--no-enable-prefix-caching")


def first_token(prefill, decode):
    params = prefill.prefill(PROMPT)
    began = time.perf_counter()
    (token,) = decode.tokens(PROMPT, max_tokens=1, kv_transfer_params=params)
    return token, time.perf_counter() - began


def idle(pair, requests):
    before = pair[1].prompt_tokens("external_kv_transfer")
    answers = [first_token(*pair) for _ in range(requests)]
    loaded = pair[1].prompt_tokens("external_kv_transfer") - before
    # The statistics may not have the last request yet.
    assert loaded >= (requests - 1) * (len(PROMPT) - 1), "D has computed the prompt itself"
    return answers


def under_load(pair, requests):
    prefill, decode = pair
    is_over = threading.Event()

    def keep_busy(server, length, max_tokens):
        while not is_over.is_set():
            server.tokens(random.choices(PROMPT, k=length), max_tokens=max_tokens, ignore_eos=True)

    with ThreadPoolExecutor(1 + OTHER_DECODES) as pool:
        clients = [pool.submit(keep_busy, prefill, 64, 1)]
        clients += [pool.submit(keep_busy, decode, 1, 24) for _ in range(OTHER_DECODES)]
        try:
            answers = idle(pair, requests)
        finally:
            is_over.set()
    for client in clients:
        client.result()
    return answers


def main():
    LOGS.mkdir(parents=True, exist_ok=True)
    with Fleet(LOGS) as fleet:
        backends = {backend: start(fleet, backend) for backend in BACKENDS}
        for pair in backends.values():
            for server in pair:
                server.ready()
        # NIXL's pair goes first, so that it does not spin while the other computes the prompt.
        for pair in reversed(backends.values()):
            with running(pair):
                first_token(*pair)
        prompt = f"{len(PROMPT):,} tokens"
        compare("vllm", MODEL, backends, {prompt: idle, f"{prompt}, under load": under_load})


if __name__ == "__main__":
    main()
