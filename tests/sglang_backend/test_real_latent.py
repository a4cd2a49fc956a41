"""A tiny DeepSeek on real servers. Its cache is MLA's latent vectors."""

import pytest
from servers import assert_freed, prompt_of
from tiny_models import write_model

pytestmark = pytest.mark.timeout(900)

PROMPTS = [prompt_of(length, seed=length) for length in (5, 37, 64, 150)]


def test_the_tokens_are_a_single_servers(own_fleet, tmp_path):
    model = write_model(tmp_path, "deepseek", first_k_dense_replace=4)  # so that it needs no experts' kernels
    single = own_fleet.serve("single", model)
    expected = [single.ready().tokens(prompt) for prompt in PROMPTS]
    prefill, decode = (own_fleet.serve(role, model, role=role) for role in ("prefill", "decode"))
    router = own_fleet.route(prefill, decode)
    assert "moves latent" in decode.log.read_text()
    assert [router.tokens(prompt) for prompt in PROMPTS] == expected
    assert_freed(prefill, decode)
