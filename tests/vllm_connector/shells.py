"""vLLM servers without a model: its real scheduler, cache planner, allocator and connector calls.

In place of a forward pass, each rank writes values that depend on the layer, the head and all tokens so far,
and then checks every value that attention would read.
"""

import json
import pickle
import time
import uuid
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.models import ModelRegistry
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.cpu import kv_connector as runner
from vllm.v1.worker.utils import allocate_kv_cache

from fsmkv.integrations.vllm import worker

LAYERS, BLOCK, WINDOW = 4, 16, 32
CONNECTOR = {"kv_connector": "FsmkvConnector", "kv_connector_module_path": "fsmkv.integrations.vllm"}


def full(**spec):
    return managers.FullAttentionManager.layer_config(AttentionSpec(head_size=8, **spec))


def sliding(**spec):
    return managers.SlidingWindowManager.layer_config(
        AttentionSpec(head_size=8, **spec), sliding_window=WINDOW
    )


def chunked(**spec):
    spec = AttentionSpec(head_size=8, **spec)
    return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=WINDOW)


def latent(num_kv_heads, **spec):
    spec = MLAAttentionSpec(num_kv_heads=1, max_tp_shards=1, head_size=36, **spec)
    return managers.FullAttentionManager.layer_config(spec)


class Hollow(torch.nn.Module):
    """All that vLLM asks of a model's class. One of its own would be inspected in a slow subprocess."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def transfer_of(options, among):
    """`among` lists the children of a `MultiConnector`, with `None` in the place of fsmkv's."""
    ours = CONNECTOR | {"kv_role": "kv_both", "kv_connector_extra_config": options}
    if not among:
        return ours
    children = {"connectors": [child or ours for child in among]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}


def make_config(folder, heads, tp, pp, block_size, batch, seats, transfer):
    if "Hollow" not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model("Hollow", Hollow)
    shape = {"n_layer": LAYERS, "n_head": 8, "num_key_value_heads": heads, "n_embd": 64}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "architectures": ["Hollow"], **shape})
    )
    config = configs.VllmConfig(
        model_config=configs.ModelConfig(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=256
        ),
        cache_config=configs.CacheConfig(block_size=block_size, num_gpu_blocks_override=128),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=256,
            is_encoder_decoder=False,
            max_num_batched_tokens=batch,
            max_num_seqs=seats,
            async_scheduling=False,
        ),
        kv_transfer_config=configs.KVTransferConfig(**transfer),
    )
    parallel = config.parallel_config
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.world_size = tp, pp, tp * pp
    return config


def plan(config, layers):
    """The scheduler's caches, and each worker's."""
    arguments = config, layers, [2**30] * len(layers), planning.get_global_kv_cache_groups(config, layers)
    if hasattr(planning, "plan_kv_cache"):  # since vLLM 0.36
        return planning.plan_kv_cache(*arguments)
    planned = planning.get_kv_cache_configs(*arguments)
    return utils.generate_scheduler_kv_cache_config(planned), planned


class Rank:
    def __init__(self, config, caches, place, heads, page, backend):
        pp_rank, tp_rank = place
        tp, self.groups = config.parallel_config.tensor_parallel_size, caches.kv_cache_groups
        layout = config.cache_config.get_resolved_kv_cache_layout()
        pages = [page] * len(self.groups) if page else None
        self.tensors = allocate_kv_cache(caches, torch.device("cpu"), layout, pages)
        self._first_head = tp_rank * heads // tp
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
        config.compilation_config.static_forward_context.update(dict.fromkeys(self.tensors, layer))
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
        with (
            mock.patch.object(worker, "get_tp_group", return_value=SimpleNamespace(rank_in_group=tp_rank)),
            mock.patch.object(worker, "get_pp_group", return_value=SimpleNamespace(rank_in_group=pp_rank)),
            mock.patch.object(runner, "get_kv_transfer_group", return_value=self.connector),
        ):
            self.hooks = runner.ActiveKVConnector(config, self.tensors)

    def compute(self, prefixes, tables, start):
        """`prefixes` has a hash for each token, and those from `start` are new."""
        positions = torch.arange(len(prefixes))
        for group, table in zip(self.groups, tables, strict=True):
            first = {
                managers.SlidingWindowManager: max(0, start - WINDOW + 1),
                managers.ChunkedLocalAttentionManager: start - start % WINDOW,
            }.get(group.manager_cls, 0)
            slots = torch.tensor(table)[positions // group.block_size] * group.block_size
            slots += positions % group.block_size
            for name, spec in group.kv_cache_specs.items():
                cells = self.tensors[name].view(torch.uint8).transpose(1, 2)
                heads = torch.arange(cells.shape[2]) + (0 if spec.max_tp_shards else self._first_head)
                seeds = prefixes[:, None, None] + zlib.crc32(name.encode()) + 7919 * heads[:, None]
                right = (seeds * torch.arange(1, cells.shape[3] + 1) % 65521).to(torch.uint8)
                pages, offsets = slots // cells.shape[1], slots % cells.shape[1]
                cells[pages[start:], offsets[start:]] = right[start:]
                assert torch.equal(cells[pages[first:], offsets[first:]], right[first:]), f"{name} is wrong"


class Shell:
    """`kinds` are repeated over the layers, and `page` is the kernel's block size."""

    def __init__(
        self, folder, kinds=(full,), *, tp=1, pp=1, heads=4, dtype=torch.bfloat16, order="LBHNC", page=None,
        block_size=BLOCK, backend="FLASH_ATTN", batch=256, seats=8, policy="fail", spec=(), among=(),
        **options,
    ):  # fmt: skip
        transfer = transfer_of(options, among) | {"kv_load_failure_policy": policy}
        self.config = config = make_config(folder, heads, tp, pp, block_size, batch, seats, transfer)
        config.cache_config.kv_cache_layout = order
        spec = dict(spec, block_size=block_size, num_kv_heads=max(1, heads // tp), dtype=dtype)
        layers = [(f"model.layers.{n}.attn", kinds[n % len(kinds)](**spec)) for n in range(LAYERS)]
        places = [(stage, rank) for stage in range(pp) for rank in range(tp)]
        own = [dict(layers[stage * LAYERS // pp :][: LAYERS // pp]) for stage, _ in places]
        caches, planned = plan(config, own)
        config.cache_config.num_gpu_blocks, caches.hash_block_size = caches.num_blocks, block_size
        grammars = mock.Mock(**{"should_advance.return_value": False})
        self.scheduler = Scheduler(config, caches, grammars, block_size, block_size, collect_stats=True)
        self.ranks = [Rank(config, *each, heads, page, backend) for each in zip(planned, places, strict=True)]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {
                place: rank.connector.get_handshake_metadata()
                for place, rank in zip(places, self.ranks, strict=True)
            }
        )
        self._aggregator = KVOutputAggregator(len(places))
        utils.init_none_hash(sha256)
        self._hasher = utils.get_request_block_hasher(block_size, sha256)
        self.computed, self.answers, self.reports = {}, {}, []

    def submit(self, prompt, params, max_tokens=3, **options):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra)
        request = Request(
            uuid.uuid4().hex, list(prompt), sampling, None, block_hasher=self._hasher, **options
        )
        self.computed[request] = 0
        self.scheduler.add_request(request)
        return request

    def prefill(self, prompt):
        """What a router would pass on to D."""
        request = self.submit(prompt, {"do_remote_decode": True, "remote_block_ids": None}, max_tokens=1)
        run(self, until=request.is_finished)
        self.step()
        return self.answers[request.request_id].kv_transfer_params

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, time.monotonic(), self.scheduler.requires_kv_delivery)

    def step(self, meanwhile=lambda: None):
        if not self.scheduler.has_requests():
            return
        batch = self.scheduler.schedule()
        batch.kv_connector_metadata = pickle.loads(pickle.dumps(batch.kv_connector_metadata))
        for rank in self.ranks:
            rank.hooks.pre_forward(batch)
        names = list(batch.num_scheduled_tokens)
        sampled = [self._compute(name, batch.num_scheduled_tokens[name]) for name in names]
        outputs = [
            ModelRunnerOutput(
                names, sampled, kv_connector_output=rank.hooks.post_forward(batch.finished_req_ids)
            )
            for rank in self.ranks
        ]
        meanwhile()
        for reply in self.scheduler.update_from_output(batch, self._aggregator.aggregate(outputs)).values():
            self.answers |= {output.request_id: output for output in reply.outputs}
            if reply.scheduler_stats and (stats := reply.scheduler_stats.kv_connector_stats):
                self.reports.append(stats)

    @property
    def outcomes(self):
        return [row for report in self.reports for row in report.get("FsmkvConnector", report)["outcomes"]]

    def is_empty(self):
        return not self.scheduler.has_requests() and self.scheduler.get_kv_cache_usage() == 0

    def statuses(self):
        return [status for _, status, *_ in self.outcomes]

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def _compute(self, name, count):
        request = self.scheduler.requests[name]
        self.computed[request] += count
        end = request.num_computed_tokens
        prefixes = (torch.tensor(request.all_token_ids[:end]) * 31 + 1).cumsum(0)
        for rank in self.ranks:
            rank.compute(prefixes, self.scheduler.kv_cache_manager.get_block_ids(name), end - count)
        return [7] if end == request.num_tokens else []


def run(*shells, until=None):
    """By default, until all have nothing left to do and no block in use."""
    deadline = time.monotonic() + 20
    while not (until() if until else all(shell.is_empty() for shell in shells)):
        assert time.monotonic() < deadline, "a request hangs, or a block has leaked"
        for shell in shells:
            shell.step()
        time.sleep(0.001)
