"""One process prefills a prompt with a Transformers model, and another generates from its cache.

    python examples/transformers_generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

It needs `pip install '.[transformers]'`. Several prompts make a batch. Decoding is greedy.
"""

import argparse
import json
import multiprocessing
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsmkv
from fsmkv.integrations.transformers import offer_cache, pull_cache


def load(options):
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    except (OSError, ValueError) as problem:
        sys.exit(f"{options.model} could not be loaded: {problem}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    prompts = tokenizer(options.prompts, padding=True, return_tensors="pt").to(options.device)
    return tokenizer, model.to(options.device), prompts


def prefill(options, to_decode):
    _, model, prompts = load(options)
    result = model.generate(**prompts, max_new_tokens=1, do_sample=False, return_dict_in_generate=True)
    first_tokens = json.dumps(result.sequences[:, -1:].tolist()).encode()
    with fsmkv.Engine() as engine:
        to_decode.recv()  # so that the lease does not run while decode is still loading
        with offer_cache(engine, "request-1", model, result.cache, aux=first_tokens) as offered:
            to_decode.send(offered.ticket)
            offered.operation.wait()


def decode(options, to_prefill):
    tokenizer, model, prompts = load(options)
    to_prefill.send("ready")
    with fsmkv.Engine() as engine, pull_cache(engine, to_prefill.recv(), model) as pulled:
        outcome = pulled.operation.wait()
        if not outcome.ok:
            sys.exit(outcome.reason)
        cache = pulled.rebuild()
    print(f"Pulled {outcome.nbytes:,} bytes in {outcome.seconds * 1000:.1f} ms", file=sys.stderr)

    first_tokens = torch.tensor(json.loads(outcome.aux), device=model.device)
    sequences = model.generate(  # It computes only what the cache lacks, which is the first token.
        torch.cat([prompts.input_ids, first_tokens], dim=1),
        attention_mask=torch.cat([prompts.attention_mask, torch.ones_like(first_tokens)], dim=1),
        cache=cache,
        max_new_tokens=options.tokens - 1,
        do_sample=False,
    )
    ends = set(torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist())
    for prompt, tokens in zip(
        options.prompts, sequences[:, prompts.input_ids.shape[1] :].tolist(), strict=True
    ):
        # Only a row whose very first token ended it has run on, but all are padded to one length.
        tokens = tokens[: next((at + 1 for at, token in enumerate(tokens) if token in ends), None)]
        print(
            json.dumps(tokens) if options.ids else prompt + tokenizer.decode(tokens, skip_special_tokens=True)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate (default: 32)")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    parser.add_argument(
        "--device", default="cpu", help="such as cuda:0, which needs the cuda12 or cuda13 extra"
    )
    parser.add_argument("--ids", action="store_true", help="print token ids, and not text")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2, as prefill makes the first")
    if not all(options.prompts):
        parser.error("a prompt cannot be empty")

    processes = multiprocessing.get_context("spawn")
    to_prefill, to_decode = processes.Pipe()
    with to_decode:
        processes.Process(target=prefill, args=(options, to_decode), daemon=True).start()
    try:
        decode(options, to_prefill)
    except (EOFError, ConnectionError):
        sys.exit("The prefill process ended before it offered a cache.")


if __name__ == "__main__":
    main()
