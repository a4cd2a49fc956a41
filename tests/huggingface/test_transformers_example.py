"""The example's two processes against one, on a real model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_generate.py"
MODEL = os.environ.get("FSMKV_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "The three primary colours",
]
TOKENS = 16


def generate_in_one_process(dtype):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    result = model.generate(**prompts, max_new_tokens=TOKENS, do_sample=False, return_dict_in_generate=True)
    length, layers = prompts.input_ids.shape[1], result.cache.layers
    prompt_bytes = sum(2 * layer.keys[:, :, :length].nbytes for layer in layers)
    return result.sequences[:, length:].tolist(), prompt_bytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_example_gives_the_same_tokens_as_one_process(dtype):
    expected, prompt_bytes = generate_in_one_process(dtype)
    command = [sys.executable, EXAMPLE, MODEL, *PROMPTS, "--dtype", dtype, "--tokens", str(TOKENS), "--ids"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert [json.loads(line) for line in result.stdout.splitlines()] == expected
    assert [len(row) for row in expected] == [TOKENS] * len(PROMPTS)
    assert f"Pulled {prompt_bytes:,} bytes" in result.stderr
