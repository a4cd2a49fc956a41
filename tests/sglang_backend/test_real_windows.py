"""A tiny Olmo 3 on real servers. Half of its layers have a sliding window, in a pool of their own."""

import pytest
from servers import assert_freed, prompt_of
from tiny_models import write_model

pytestmark = pytest.mark.timeout(900)

PROMPTS = [prompt_of(length, seed=length) for length in (5, 37, 64, 150)]  # The window has 24 tokens.


def test_the_tokens_are_a_single_servers(own_fleet, tmp_path):
    model = write_model(tmp_path, "windowed")
    single, prefill, decode = (
        own_fleet.serve(role or "single", model, role=role) for role in (None, "prefill", "decode")
    )
    router = own_fleet.route(prefill, decode)
    assert "window keys" in decode.log.read_text()
    assert [router.tokens(prompt) for prompt in PROMPTS] == [
        single.ready().tokens(prompt) for prompt in PROMPTS
    ]
    assert_freed(prefill, decode)
