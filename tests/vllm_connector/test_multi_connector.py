"""fsmkv's connector as a child of vLLM's `MultiConnector`, beside a store."""

import pytest
from kinds import BLOCK, full, gated_delta, sliding
from shells import DONE, run
from vllm.distributed.kv_transfer.kv_connector.v1 import base

PROMPT = range(100)


class Store(base.KVConnectorBase_V1):
    """It has nothing to load, and keeps each finished request's blocks until it has saved them."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.unsaved, self.is_slow = set(), False

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished(self, request, block_ids):
        return request.status == DONE, None

    def get_finished(self, finished_req_ids):
        self.unsaved |= finished_req_ids
        saved = set() if self.is_slow else set(self.unsaved)
        self.unsaved -= saved
        return saved, None

    def nothing(self, *arguments, **keywords): ...

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = nothing


class HybridStore(Store, base.SupportsHMA):
    request_finished_all_groups = Store.request_finished


def child(store):
    return {"kv_connector": store.__name__, "kv_connector_module_path": __name__, "kv_role": "kv_both"}


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("store", "kinds"), [(Store, [full]), (HybridStore, [sliding, full]), (HybridStore, [gated_delta, full])]
)
def test_a_prompt_is_loaded_beside_a_store(make_shell, store, kinds, order):
    among = [None, child(store)][::order]
    prefill, decode = (make_shell(kinds, tp=tp, among=among, secret="ours") for tp in (2, 1))
    request = decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)
    assert prefill.statuses() == ["OK"] * 2


def test_p_keeps_its_blocks_until_both_children_have_done_with_them(make_shell):
    prefill, decode = make_shell(among=[None, child(Store)]), make_shell()
    _, store = prefill.ranks[0].connector.sub_connectors
    store.is_slow = True
    decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(prefill, decode, until=lambda: prefill.statuses() and decode.is_empty())
    assert prefill.scheduler.get_kv_cache_usage() > 0
    store.is_slow = False
    run(prefill)


def test_p_is_released_when_another_child_is_chosen_to_load(make_shell):
    prefill, decode = make_shell(), make_shell(among=[child(Store), None])
    store, _ = decode.scheduler.connector.sub_connectors
    store.get_num_new_matched_tokens = lambda *_: (BLOCK, True)
    decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(prefill, decode, until=prefill.is_empty)
    assert [(status, nbytes) for _, status, nbytes, _ in prefill.outcomes] == [("OK", 0)]
