"""What vLLM's API server and its routers do with `kv_transfer_params`, for shells."""

import uuid

from shells import DECODED, run

FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None, "remote_port": None}


def post(ranks, prompts, params, n=1, http_id=None, max_tokens=3, **options):
    """One request to `/v1/completions`, whose samples are dealt among the data-parallel `ranks`."""
    http_id, requests = http_id or uuid.uuid4().hex, []
    for number, prompt in enumerate(prompts):
        name, own = f"cmpl-{http_id}-{number}-{uuid.uuid4().hex[:8]}", dict(params)
        if len(prompts) > 1 and "transfer_id" in own:
            own["transfer_id"] += f"-{number}"
        for sample in range(n):
            shell = ranks[len(requests) % len(ranks)]
            own_name = f"{sample}_{name}" if n > 1 else name
            requests.append(shell.submit(prompt, own, max_tokens, own_name, **options))
    return requests


def answer(shell, requests, n=1):
    """The answer has the parameters of the first prompt's last sample to finish."""
    run(shell, until=lambda: all(request.is_finished() for request in requests))
    names = {request.request_id for request in requests[:n]}
    return [output for name, output in shell.answers.items() if name in names][-1].kv_transfer_params


def in_turn(prefill, prompts, n=1, http_id=None):
    return answer(prefill, post([prefill], prompts, FOR_DECODE, n, http_id, max_tokens=1), n)


def kept_by_the_router(params, http_id):
    """All that `vllm-router` passes on of an answer in push mode, and remembers for later requests."""
    assert params["transfer_mode"] == "push"
    kept = {name: params[name] for name in ("remote_engine_id", "remote_host", "remote_port", "tp_size")}
    return kept | {"do_remote_prefill": True, "do_remote_decode": False, "remote_request_id": http_id}


def introduce(prefill, decode):
    """The router's first request goes to one server after the other, and teaches it where P is."""
    params = in_turn(prefill, [[1, 2, 3]], http_id="first")
    (request,) = post([decode], [[1, 2, 3]], kept_by_the_router(params, "first"), http_id="first")
    run(prefill, decode)
    assert decode.computed[request] == DECODED
    prefill.reports.clear()
    return params


def computed(shells, requests):
    return [next(shell.computed[each] for shell in shells if each in shell.computed) for each in requests]
