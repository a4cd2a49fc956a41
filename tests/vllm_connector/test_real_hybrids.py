"""Real servers of tiny recurrent models, behind the stock router, give the tokens of one server alone."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import probes
import pytest
import torch
import transformers
from servers import MODEL, Fleet, answers_without_prefill, assert_freed, documented_transfer, prompt_of, until

pytestmark = pytest.mark.timeout(2400)

SIZES = {
    "vocab_size": 50257,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,  # so that the tokens depend on more than the last one
}
MODELS = {
    "qwen3_next": {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mlp_only_layers": [0, 1, 2, 3],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    # Its one group is replicated on two ranks.
    "nemotron_h": {
        "hybrid_override_pattern": "M*M-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 1,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
}
BOTH_WAYS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
LOADED, COMPUTED = "external_kv_transfer", "local_compute"


class Servers(dict):
    """P1 has no prefix cache. T2 has two tensor ranks and both roles, and D1 has two data-parallel ranks."""

    def __init__(self, fleet, model):
        def serve(name, role, options, *arguments):
            transfer = documented_transfer("kv_producer", kv_role=role, kv_connector_extra_config=options)
            self[name] = fleet.serve(name, transfer, "--tokenizer", MODEL, *arguments, model=model)

        serve("P1", "kv_producer", BOTH_WAYS, "--no-enable-prefix-caching")
        serve("T2", "kv_both", {"transfer_mode": "push"}, "--tensor-parallel-size", "2")
        serve("D1", "kv_consumer", {}, "--data-parallel-size", "2", "--api-server-count", "1")
        serve("keeping", "kv_consumer", BOTH_WAYS)
        self.route = functools.cache(lambda prefill, decode: fleet.route(self[prefill], self[decode]))
        self._folder = fleet.folder

    def alone(self, prompt):
        """Without `kv_transfer_params`, P1 is a single server."""
        return self["P1"].ready().tokens(prompt)

    @contextlib.contextmanager
    def switched_on(self, name):
        (self._folder / name).touch()
        try:
            yield self._folder
        finally:
            (self._folder / name).unlink()


@pytest.fixture(scope="module", params=MODELS)
def servers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **SIZES, **MODELS[request.param])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    with Fleet(folder, plugin="probes") as fleet:
        yield Servers(fleet, str(folder / "model"))


def assert_nothing_waited_for_a_lease(*servers):
    assert_freed(*servers)
    assert not any(server.metric("vllm:fsmkv_outcomes_total", status="EXPIRED") for server in servers)


@pytest.mark.parametrize(("prefill", "decode"), [("P1", "D1"), ("P1", "T2"), ("T2", "D1")])
def test_greedy_output_is_that_of_one_server(servers, prefill, decode):
    long = prompt_of(641, prefill + decode)
    prompts = [prompt_of(length, prefill + decode) for length in (1, 2, 20, 128, 129)] + [
        long[:300],
        long,
        long,
    ]
    answers = answers_without_prefill(servers.route(prefill, decode), servers[decode], prompts)
    assert answers == [servers.alone(prompt) for prompt in prompts]
    assert len(set(answers[-1])) > 3
    assert_nothing_waited_for_a_lease(servers[prefill], servers[decode])


def test_leaving_the_state_out_changes_the_tokens(servers):
    prompt, router = prompt_of(100, "no state"), servers.route("P1", "D1")
    with servers.switched_on(probes.LEAVE_STATE_OUT):
        (answer,) = answers_without_prefill(router, servers["D1"], [prompt])
    assert answer != servers.alone(prompt)


@pytest.mark.parametrize("prefill", ["P1", "T2"], ids=["in turn", "at once"])
@pytest.mark.parametrize("ranks", [1, 2], ids=["the router chooses a rank", "vLLM deals them out"])
def test_samples_and_prompts_on_data_parallel_ranks(servers, prefill, ranks):
    router, decode = servers.route(prefill, "D1"), servers["D1"]
    prompts = [prompt_of(length, f"{prefill}{ranks}") for length in (150, 40, 300)]
    # The stand-in for the sampler is greedy at any temperature, and vLLM refuses several greedy samples.
    sampling = {"n": 3, "temperature": 1}

    def pulls():
        return [decode.metric("vllm:fsmkv_outcomes_total", engine=rank, status="OK") for rank in "01"]

    pulls_before, computed = pulls(), decode.prompt_tokens(COMPUTED)
    if ranks == 1:
        reply = router.complete(prompts, **sampling)
    else:
        reply = decode.complete(
            prompts, kv_transfer_params=servers[prefill].prefill(prompts, **sampling), **sampling
        )
    right = [tokens for prompt in prompts for tokens in [servers.alone(prompt)] * sampling["n"]]
    assert [choice["token_ids"] for choice in reply.raise_for_status().json()["choices"]] == right
    until(lambda: decode.prompt_tokens(COMPUTED) >= computed + len(right), "D's statistics", 30)
    assert decode.prompt_tokens(COMPUTED) == computed + len(right)
    assert sum(after > before for after, before in zip(pulls(), pulls_before, strict=True)) == ranks
    assert_nothing_waited_for_a_lease(servers[prefill], decode)


def test_p_loads_the_earlier_turns_from_d(servers):
    """The router has no such mode. These are the requests of vLLM's proxy for it."""
    prefill, decode = servers["P1"].ready(), servers["keeping"].ready()
    prompt, earlier, held = [], {}, []
    loaded = prefill.prompt_tokens(LOADED)
    for turn in range(3):
        prompt += prompt_of(100, turn)
        params = prefill.prefill(prompt, earlier | {"do_remote_prefill": False})
        reply = decode.complete(prompt, kv_transfer_params=params).raise_for_status().json()
        assert reply["choices"][0]["token_ids"] == servers.alone(prompt)
        prompt, earlier = prompt + reply["choices"][0]["token_ids"], reply["kv_transfer_params"]
        held.append(len(prompt) - 1)
    assert prefill.prompt_tokens(LOADED) == loaded + sum(held[:-1])
    assert_nothing_waited_for_a_lease(prefill)


def test_a_chunk_moves_while_p_has_yet_to_compute_the_next(servers):
    router, prompt = servers.route("T2", "D1"), prompt_of(700, "chunks")
    router.tokens(prompt_of(10, "from which the router learns where P is"))
    with ThreadPoolExecutor() as pool:
        with servers.switched_on(probes.PAUSE_AFTER_A_CHUNK) as folder:
            answers = pool.submit(answers_without_prefill, router, servers["D1"], [prompt])
            until((folder / probes.A_CHUNK_HAS_MOVED).exists, "a chunk", 120)
            assert not answers.done()
        assert answers.result() == [servers.alone(prompt)]
    assert_nothing_waited_for_a_lease(servers["T2"], servers["D1"])
