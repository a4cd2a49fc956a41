"""Servers without a model or a loop: SGLang's real settings, pools and queues around the backend."""

import contextlib
import functools
import itertools
import json
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from memory import Memory, Place
from sglang.srt.arg_groups.overrides import model_config_of
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.disaggregation.utils import (
    KVClassType,
    MetadataBuffers,
    TransferBackend,
    get_kv_class,
    is_mla_backend,
)
from sglang.srt.managers.disagg_service import start_disagg_service
from sglang.srt.runtime_context import SpawnRanks, get_context, get_parallel, publish, reset_context
from sglang.srt.server_args import ServerArgs
from tiny_models import write_config

from support.contents import eventually

FIRST_TOKEN = 1234
ROWS = {"prefill": 3, "decode": 5}

_rooms = itertools.count(2**62, 2)


def backends(kind):
    return get_kv_class(TransferBackend("fsmkv"), kind)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def server_args(folder, mode, kind="llama", config=(), **flags):
    model = write_config(folder, "deepseek" if kind == "indexed" else kind, **dict(config))
    usual = {
        "device": "cpu",
        "attention_backend": "torch_native",
        "served_model_name": kind,
        "dtype": "float32",
    }
    usual |= {"disable_radix_cache": True, "disaggregation_transfer_backend": "fsmkv"}
    return ServerArgs(model_path=model, disaggregation_mode=mode, **usual | flags)


@functools.cache
def _shared_args(folder, description):
    """Resolving them takes longer than most tests."""
    mode, kind, flags = json.loads(description)
    return server_args(Path(tempfile.mkdtemp(dir=folder)), mode, kind, **flags)


class Rank:
    """The scheduler's own code describes its pools to the backend."""

    def __init__(self, arguments, kind, page, drafter, hidden_size):
        parallel, config = get_parallel(), model_config_of(arguments)
        self.memory, self.group = Memory(kind, config, page, drafter), parallel.attn_dp_rank
        self.rows = MetadataBuffers(8, hidden_size, torch.float32, max_sampling_mask_tokens=8)
        pool = self.memory.pool
        allocator = SimpleNamespace(
            storage=None, state=None, get_kvcache=lambda: pool, window_pool_names=tuple
        )
        scheduler = mock.Mock(
            server_args=arguments, model_config=config, rust_server=None, enable_hisparse=False
        )
        scheduler.token_to_kv_pool_allocator = allocator
        scheduler.tp_worker.model_runner.kv_cache_dtype_str = get_context().config_leaf("kv_cache_dtype")
        scheduler.spec_algorithm.is_dflash_family = bool
        queue = SimpleNamespace(
            scheduler=scheduler,
            transfer_backend=TransferBackend("fsmkv"),
            enable_staging=False,
            tp_rank=parallel.tp_rank,
            pp_rank=parallel.pp_rank,
            metadata_buffers=self.rows,
            token_to_kv_pool=pool,
            token_to_kv_pool_allocator=allocator,
            req_to_token_pool=None,
            draft_token_to_kv_pool=self.memory.draft,
            is_mla_backend=is_mla_backend(pool),
            draft_kv_ring=None,
            corrector_context=None,
            corrector_on_wire=False,
        )
        kind_of_queue = (
            PrefillBootstrapQueue if arguments.disaggregation_mode == "prefill" else DecodePreallocQueue
        )
        self.manager = kind_of_queue._init_kv_manager(queue)


class Shell:
    """`drafter` is its number of KV heads. `late` are settings that SGLang allows only on a GPU."""

    def __init__(
        self, folder, mode, kind="llama", *, page=16, drafter=None, hidden_size=16, late=(), **flags
    ):
        self.port = flags.pop("disaggregation_bootstrap_port", None) or free_port()
        self.arguments, self.mode = _shared_args(folder, json.dumps([mode, kind, flags])), mode
        self.address, self.ranks, self.directory = f"127.0.0.1:{self.port}", [], None
        late = dict(late, disaggregation_bootstrap_port=self.port)
        if drafter and kind != "indexed":
            drafters = write_config(folder / f"drafter-{drafter}", "llama", num_key_value_heads=drafter)
            late["speculative_draft_model_path"] = drafters
        try:
            for number in range(self.arguments.tp_size * self.arguments.pp_size):
                reset_context()
                publish(self.arguments, role="scheduler", ranks=SpawnRanks(number, gpu_id=0))
                get_context().override("test", **late)
                self.directory = self.directory or start_disagg_service()
                self.ranks.append(Rank(self.arguments, kind, page, drafter, hidden_size))
        except BaseException:
            self.close()
            raise
        self.page = page * get_parallel().attn_dcp_size

    def close(self):
        if self.directory:
            self.directory.close()
        for rank in self.ranks:
            rank.manager.teardown()


class Side:
    """One server's part in a request. It calls every rank, and reduces their polls as the scheduler does."""

    def __init__(self, shell, room, tokens, group, aside):
        self.shell, self.room, self.row = shell, room, ROWS[shell.mode] + aside
        self.ranks = [rank for rank in shell.ranks if rank.group == group]
        self.place = Place(tokens, shell.page, seed=ROWS[shell.mode], aside=aside)
        self.transfers = []

    def poll(self):
        return min([each.poll() for each in self.transfers])

    def reaches(self, status):
        eventually(lambda: self.poll() in (status, KVPoll.Failed))
        assert self.poll() == status, self.reason() if self.poll() == KVPoll.Failed else ""
        return self

    def abort(self):
        for each in self.transfers:
            each.abort()

    def clear(self):
        for each in self.transfers:
            each.clear()

    def reason(self):
        """Of the first rank that has one of its own."""
        self.reaches(KVPoll.Failed)
        errors = []
        for each in self.transfers:
            try:
                each.failure_exception()
            except KVTransferError as error:
                errors.append(error)
        assert len(errors) == len(self.transfers)
        self.clear()
        return min(errors, key=lambda error: error.is_from_another_rank).failure_reason

    def _states(self, rank, cached):
        return self.place.state_indices(rank.manager.kv_args.state_types, cached)


class Sending(Side):
    def __init__(self, shell, room=None, tokens=100, group=0, aside=False, **options):
        super().__init__(shell, room or next(_rooms), tokens, group, aside)
        sender = backends(KVClassType.SENDER)
        self.transfers = [
            sender(mgr=rank.manager, bootstrap_addr=shell.address, bootstrap_room=self.room, **options)
            for rank in self.ranks
        ]

    def begin(self):
        self.reaches(KVPoll.WaitingForInput)
        (self.cached,) = {each.pop_decode_prefix_len() for each in self.transfers}
        self.sent = self.cached
        for each in self.transfers:
            each.init(len(self.place.pages) - self.cached // self.shell.page, self.row)
        return self

    def compute(self, end=None):
        """A chunk that is not the last ends with a page."""
        place, page, start = self.place, self.shell.page, self.sent
        self.sent = place.tokens if end is None else end
        for rank, sender in zip(self.ranks, self.transfers, strict=True):
            rank.memory.write(place, start, self.sent, with_state=end is None)
            if end is None:
                rank.rows.output_ids[self.row, 0], rank.rows.bootstrap_room[self.row, 0] = (
                    FIRST_TOKEN,
                    self.room,
                )
            states = self._states(rank, self.cached) if end is None else None
            sender.send(
                place.pages[start // page : -(-self.sent // page)], states, num_kv_tokens=self.sent - start
            )
        return self


class Receiving(Side):
    def __init__(self, shell, address, room=None, tokens=100, group=0, aside=False):
        super().__init__(shell, room or next(_rooms), tokens, group, aside)
        receiver, self.address = backends(KVClassType.RECEIVER), address
        self.transfers = [
            receiver(mgr=rank.manager, bootstrap_addr=address, bootstrap_room=self.room)
            for rank in self.ranks
        ]

    def ask(self, named_group=None):
        """The scheduler's own rule chooses prefill's group."""
        host, _, port = self.address.rpartition(":")
        request = SimpleNamespace(bootstrap_host=host, bootstrap_port=int(port), bootstrap_room=self.room)
        request.disagg_prefill_dp_rank = named_group
        for rank, receiver in zip(self.ranks, self.transfers, strict=True):
            eventually(lambda manager=rank.manager: manager.try_ensure_parallel_info(self.address))
            queue = SimpleNamespace(kv_manager=rank.manager)
            group = DecodePreallocQueue._resolve_prefill_dp_rank(queue, request)
            assert group is not None, "the scheduler would now block on a query"
            receiver.init(group)
        return self

    def allocate(self, cached=0):
        self.reaches(KVPoll.WaitingForInput)
        self.cached = cached
        for rank, receiver in zip(self.ranks, self.transfers, strict=True):
            pages = self.place.pages[cached // self.shell.page :]
            receiver.send_metadata(pages, self.row, self._states(rank, cached), decode_prefix_len=cached)
        return self

    def assert_arrived(self):
        """Every byte of every pool is as it should be. It leaves them zeroed."""
        self.reaches(KVPoll.Success).clear()
        for rank in self.ranks:
            arrived = [tensor.clone() for tensor in rank.memory.tensors()]
            _zero(rank)
            rank.memory.write(self.place, self.cached, self.place.tokens)
            assert [torch.equal(*pair) for pair in zip(arrived, rank.memory.tensors(), strict=True)] == [
                True
            ] * len(arrived)
            assert rank.rows.output_ids[self.row, 0] == FIRST_TOKEN
            assert rank.rows.bootstrap_room[self.row, 0].item() == self.room
            _zero(rank)


def _zero(rank):
    for tensor in rank.memory.tensors():
        tensor.zero_()


def paired(prefill, decode, tokens=100, room=None, aside=False):
    sending = Sending(prefill, room, tokens, aside=aside)
    return sending, Receiving(decode, prefill.address, sending.room, tokens, aside=aside).ask()


@contextlib.contextmanager
def bystander(prefill, decode):
    """Another request, which is under way meanwhile, and must then arrive."""
    sending, receiving = paired(prefill, decode, aside=True)
    receiving.allocate()
    sending.begin()
    yield
    for rank in receiving.ranks:
        _zero(rank)
    sending.compute()
    receiving.assert_arrived()
    sending.reaches(KVPoll.Success).clear()


def serve(prefill, decode, tokens=100, cached=0, chunks=(), room=None):
    """A whole request, which must arrive."""
    sending, receiving = paired(prefill, decode, tokens, room)
    receiving.allocate(cached)
    sending.begin()
    for end in [*chunks, None]:
        sending.compute(end)
    receiving.assert_arrived()
    sending.reaches(KVPoll.Success).clear()
    return sending


def failure_of(prefill, decode):
    """Decode's reason, for a request that goes as far as it can and then fails on both sides."""
    sending, receiving = paired(prefill, decode)
    for rank, receiver in zip(receiving.ranks, receiving.transfers, strict=True):
        receiver.send_metadata(receiving.place.pages, receiving.row, receiving._states(rank, 0))
    sending.reason()
    return receiving.reason()


def assert_nothing_is_held(*shells):
    """Beyond decode's pull of each listing."""
    for manager in (rank.manager for shell in shells for rank in shell.ranks):
        eventually(lambda manager=manager: manager.engine.stats()["open"] == len(manager.prefill_info_table))
        assert not manager.writing
