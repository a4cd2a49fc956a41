"""vLLM servers without a model: its real scheduler, cache planner, allocator and connector calls.

In place of a forward pass, each rank runs the checking kernels of `kinds`.
"""

import itertools
import json
import pickle
import time
import uuid
from collections import deque
from types import SimpleNamespace
from unittest import mock

import torch
from kinds import BLOCK, LONGEST, Kernels, Sizes, full
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.models import ModelRegistry
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.cpu import kv_connector as runner
from vllm.v1.worker.utils import allocate_kv_cache

from fsmkv.integrations.vllm import worker

LAYERS, BLOCKS = 4, 128
TOKEN = 7  # every request's output is this token over and over
DECODED, DONE, FAILED = 3, RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
CONNECTOR = {"kv_connector": "FsmkvConnector", "kv_connector_module_path": "fsmkv.integrations.vllm"}


class Hollow(torch.nn.Module):
    """All that vLLM asks of a model's class. One of its own would be inspected in a slow subprocess."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def transfer_of(options, among, role):
    """`among` lists the children of a `MultiConnector`, with `None` in the place of fsmkv's."""
    ours = CONNECTOR | {"kv_role": role, "kv_connector_extra_config": options}
    if not among:
        return ours
    children = {"connectors": [child or ours for child in among]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}


def make_config(folder, heads, block_size, batch, seats, transfer):
    if "Hollow" not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model("Hollow", Hollow)
    shape = {"n_layer": LAYERS, "n_head": 8, "num_key_value_heads": heads, "n_embd": 64}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "architectures": ["Hollow"], **shape})
    )
    return configs.VllmConfig(
        model_config=configs.ModelConfig(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=LONGEST
        ),
        cache_config=configs.CacheConfig(block_size=block_size, num_gpu_blocks_override=BLOCKS),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=LONGEST,
            is_encoder_decoder=False,
            max_num_batched_tokens=batch,
            max_num_seqs=seats,
            async_scheduling=False,
        ),
        kv_transfer_config=configs.KVTransferConfig(**transfer),
    )


def draft_with(config, drafts):
    config.speculative_config = configs.SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=drafts,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


class Rank:
    def __init__(self, config, caches, place, kernels, page):
        self.groups, self._kernels = caches.kv_cache_groups, kernels
        layout = config.cache_config.get_resolved_kv_cache_layout()
        pages = [page if group.dcp_sharded else group.block_size for group in self.groups] if page else None
        self.tensors = allocate_kv_cache(caches, torch.device("cpu"), layout, pages)
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: kernels.backend))
        config.compilation_config.static_forward_context.update(dict.fromkeys(self.tensors, layer))
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
        groups = {
            f"get_{name}_group": mock.Mock(return_value=SimpleNamespace(rank_in_group=rank))
            for name, rank in zip(("pp", "pcp", "tp"), place, strict=True)
        }
        with (
            mock.patch.multiple(worker, **groups),
            mock.patch.object(runner, "get_kv_transfer_group", return_value=self.connector),
        ):
            self.hooks = runner.ActiveKVConnector(config, self.tensors)

    def copy_blocks(self, copies):
        """vLLM asks for this after a prefix hit that ends within a block."""
        for (source, target), tensor in itertools.product(copies or (), self.tensors.values()):
            blocks = tensor.unflatten(0, (BLOCKS, -1))
            blocks[target] = blocks[source]

    def compute(self, prefixes, tables, start):
        for group, table in zip(self.groups, tables, strict=True):
            for name in group.kv_cache_specs:
                self._kernels.run(group, name, self.tensors[name], table, prefixes, start)


class Shell:
    """`kinds` are repeated over the layers, and `page` is the kernel's block size.

    With `is_async`, each step is planned before the one before it has been heard of.
    """

    def __init__(
        self, folder, kinds=(full,), *, tp=1, pp=1, dcp=1, pcp=1, interleave=1, heads=4, dtype=torch.bfloat16,
        order="LBHNC", page=None, block_size=BLOCK, backend="FLASH_ATTN", batch=256, seats=8, policy="fail",
        spec=(), among=(), role="kv_both", has_prefix_cache=True, is_dim_first=False, drafts=0,
        is_async=False, late=(), **options,
    ):  # fmt: skip
        transfer = transfer_of(options, among, role) | {"kv_load_failure_policy": policy}
        self.config = config = make_config(folder, heads, block_size, batch, seats, transfer)
        if drafts:
            draft_with(config, drafts)
        # These come late, since vLLM would refuse them on a CPU.
        vars(config.parallel_config).update(
            tensor_parallel_size=tp, pipeline_parallel_size=pp, world_size=tp * pp * pcp,
            decode_context_parallel_size=dcp, prefill_context_parallel_size=pcp,
            cp_kv_cache_interleave_size=interleave,
        )  # fmt: skip
        vars(config.kv_transfer_config).update(late)
        config.scheduler_config.async_scheduling = is_async
        config.cache_config.kv_cache_layout, config.cache_config.enable_prefix_caching = (
            order,
            has_prefix_cache,
        )

        attention = dict(spec, block_size=block_size, num_kv_heads=max(1, heads // tp), dtype=dtype)
        sizes = Sizes(attention, tp, has_prefix_cache, drafts, is_dim_first)
        layers = [(f"model.layers.{n}.attn", kinds[n % len(kinds)](sizes)) for n in range(LAYERS)]
        places = list(itertools.product(range(pp), range(pcp), range(tp)))
        own = [dict(layers[stage * LAYERS // pp :][: LAYERS // pp]) for stage, *_ in places]
        groups = planning.get_global_kv_cache_groups(config, own)
        caches, planned = planning.plan_kv_cache(config, own, [2**30] * len(own), groups)
        scheduler_block, caches.hash_block_size = utils.resolve_kv_cache_block_sizes(caches, config)
        config.cache_config.num_gpu_blocks = caches.num_blocks
        grammars = mock.Mock(**{"should_advance.return_value": False})
        self.scheduler = (AsyncScheduler if is_async else Scheduler)(
            config, caches, grammars, scheduler_block, caches.hash_block_size, collect_stats=True
        )

        self.ranks, handshakes = [], {}
        for (stage, pcp_rank, tp_rank), own_caches in zip(places, planned, strict=True):
            dcp_rank = pcp_rank if dcp == pcp else (pcp_rank * tp + tp_rank) % dcp
            kernels = Kernels(tp, tp_rank, dcp, dcp_rank, interleave, heads, backend, is_dim_first)
            self.ranks.append(Rank(config, own_caches, (stage, pcp_rank, tp_rank), kernels, page))
            if dcp > 1 or not pcp_rank:
                handshakes[stage, pcp_rank * tp + tp_rank] = self.ranks[-1].connector.get_handshake_metadata()
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        self._aggregator = KVOutputAggregator(len(places))
        utils.init_none_hash(sha256)
        self._hasher = utils.get_request_block_hasher(caches.hash_block_size, sha256)
        self._unheard, self._lag = deque(), int(is_async)
        self.computed, self.answers, self.reports = {}, {}, []

    def submit(self, prompt, params, max_tokens=3, name=None, sampling=(), **options):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **dict(sampling))
        request = Request(
            name or uuid.uuid4().hex, list(prompt), sampling, None, block_hasher=self._hasher, **options
        )
        self.computed[request] = 0
        self.scheduler.add_request(request)
        return request

    def answer(self, request, *others):
        """Its `kv_transfer_params`, once it has finished. The `others` run meanwhile."""
        run(self, *others, until=request.is_finished)
        return self.answers[request.request_id].kv_transfer_params

    def prefill(self, prompt):
        """What a router would pass on to D."""
        params = self.answer(self.submit(prompt, {"do_remote_decode": True, "remote_block_ids": None}, 1))
        self.step()
        return params

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, time.monotonic(), self.scheduler.requires_kv_delivery)

    def step(self, meanwhile=lambda: None):
        is_busy = self.scheduler.has_requests()
        if is_busy:
            self._unheard.append(self._execute(self.scheduler.schedule()))
            meanwhile()
        while len(self._unheard) > (self._lag if is_busy else 0):
            for reply in self.scheduler.update_from_output(*self._unheard.popleft()).values():
                self.answers |= {output.request_id: output for output in reply.outputs}
                if reply.scheduler_stats and (stats := reply.scheduler_stats.kv_connector_stats):
                    self.reports.append(stats)

    @property
    def outcomes(self):
        return [row for report in self.reports for row in report.get("FsmkvConnector", report)["outcomes"]]

    def is_empty(self):
        return not (self._unheard or self.scheduler.has_requests() or self.scheduler.get_kv_cache_usage())

    def statuses(self):
        return [status for _, status, *_ in self.outcomes]

    def bytes_moved(self):
        return sum(nbytes for _, _, nbytes, _ in self.outcomes)

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def _execute(self, batch):
        batch.kv_connector_metadata = pickle.loads(pickle.dumps(batch.kv_connector_metadata))
        for rank in self.ranks:
            rank.copy_blocks(batch.kv_cache_block_copies)
            rank.hooks.pre_forward(batch)
        names = list(batch.num_scheduled_tokens)
        sampled = [self._compute(name, batch) for name in names]
        reports = [rank.hooks.post_forward(batch.finished_req_ids) for rank in self.ranks]
        outputs = [ModelRunnerOutput(names, sampled, kv_connector_output=report) for report in reports]
        return batch, self._aggregator.aggregate(outputs)

    def _compute(self, name, batch):
        """Every draft is rejected, so none is computed."""
        request, drafts = self.scheduler.requests[name], len(batch.scheduled_spec_decode_tokens.get(name, ()))
        count, end = batch.num_scheduled_tokens[name] - drafts, request.num_computed_tokens - drafts
        self.computed[request] += count
        prefixes = (torch.tensor([*request.all_token_ids, TOKEN][:end]) * 31 + 1).cumsum(0)
        for rank in self.ranks:
            rank.compute(prefixes, self.scheduler.kv_cache_manager.get_block_ids(name), end - count)
        return [TOKEN] if end >= request.num_tokens else []


def run(*shells, until=None):
    """By default, until all have nothing left to do and no block in use."""
    deadline = time.monotonic() + 20
    while not (until() if until else all(shell.is_empty() for shell in shells)):
        assert time.monotonic() < deadline, "a request hangs, or a block has leaked"
        for shell in shells:
            shell.step()
        time.sleep(0.001)


def serve(prefill, decode, prompt):
    request = decode.submit(prompt, prefill.prefill(prompt), DECODED)
    run(prefill, decode)
    return request


def assert_loaded(prefill, decode, prompt):
    """D's kernels found every value right, and it computed only the prompt's last token."""
    request = serve(prefill, decode, prompt)
    assert (request.status, decode.computed[request]) == (DONE, DECODED)
    assert set(prefill.statuses()) == {"OK"}
