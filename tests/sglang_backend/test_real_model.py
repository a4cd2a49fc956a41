"""The manual's commands, with a real model, its tokenizer, the overlap scheduler and the warm-up request."""

import pytest
from servers import assert_freed

pytestmark = pytest.mark.timeout(1200)

STORY = "The lighthouse keeper counted the ships that passed, and wrote each name in a small green book. " * 8
QUESTIONS = ["What is the capital of France?", f"{STORY}What colour was the book?", f"{STORY}Who kept it?"]


def test_the_documented_servers_answer_as_a_single_one(own_fleet, real_model):
    from transformers import AutoTokenizer

    prefill, decode = (own_fleet.serve_as_documented(role, real_model) for role in ("prefill", "decode"))
    single, tokenizer = own_fleet.serve("single", real_model), AutoTokenizer.from_pretrained(real_model)
    router = own_fleet.route(prefill, decode)
    answers = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = single.ready().tokens(prompt, 12)
        assert router.tokens(prompt, 12) == expected
        answers.append(tokenizer.decode(expected))
    assert "Paris" in answers[0]

    chat = {"messages": [{"role": "user", "content": QUESTIONS[0]}], "max_tokens": 12, "temperature": 0}
    reply = router.post("/v1/chat/completions", model=real_model, **chat)
    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    assert decode.metric("sglang:fsmkv_outcomes_total", kind="pull", status="OK") == len(QUESTIONS) + 1
    assert_freed(prefill, decode)
