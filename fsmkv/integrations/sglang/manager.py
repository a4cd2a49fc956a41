"""What all of a rank's requests share: its engine and caches, and on decode the prefill servers it knows."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_observability, get_serving

import fsmkv
from fsmkv.integrations.sglang import directory, pools, server
from fsmkv.integrations.sglang.caches import Caches, FirstTokens
from fsmkv.integrations.sglang.directory import Listing, Lookup
from fsmkv.integrations.sglang.metrics import Metrics

if TYPE_CHECKING:
    from fsmkv.integrations.sglang.receiver import Receiver

MAX_BACKGROUND_THREADS = 16
MAX_BACKGROUND_CALLS = 16384

_Result = TypeVar("_Result")


class _PrefillInfo(NamedTuple):
    """What the scheduler needs to choose a request's group."""

    dp_size: int
    follow_bootstrap_room: bool = True


class Manager(BaseKVManager):
    """One on each rank of either server."""

    deferred_bootstrap = None
    # When one rank fails, the scheduler then keeps the pages until no other's copy runs, without waiting.
    enable_deferred_decode_kv_release = supports_deferred_decode_kv_release = True

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool | None = False
    ) -> None:
        is_prefill, options = disaggregation_mode.value == "prefill", server.read_options()
        self.kv_args, self.rank = args, server.Rank.of(args)
        self.page_tokens: int = args.page_size * self.rank.dcp
        self.follows_room = server.follows_room()
        self.bootstrap_seconds: float = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self.waiting_seconds: float = options["timeout"]
        described = pools.describe(args, server_args, self.rank, options, is_mla=bool(is_mla_backend))
        self.first_tokens = FirstTokens(
            pools.buffers(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)
        )

        self.engine = server.rank_engine(options, self.rank, is_dialled=is_prefill)
        self.caches = Caches(self.engine, described)
        # One rank of decode claims for all, and every rank of a group of prefill hears it.
        place = (self.rank.in_group, self.rank.group_size) if is_prefill else (0, 1)
        self.notes = directory.notes(self.engine, *place)
        self._metrics = None
        if get_observability().enable_metrics:
            self._metrics = Metrics(self.rank.number, "offer" if is_prefill else "pull")

        self.prefill_info_table: dict[str, _PrefillInfo] = {}
        self.writing: dict[int, fsmkv.Operation] = {}  # by room, the pulls that have been given pages
        self._background = ThreadPoolExecutor(MAX_BACKGROUND_THREADS, "fsmkv-background")
        self._free_calls = threading.Semaphore(MAX_BACKGROUND_CALLS)
        self._lookups = directory.Lookups(self.engine, options)
        self._asks_every_group = envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
        if is_prefill:
            self.register_to_bootstrap()
        server.logger.info("fsmkv's engine at %s moves %s", self.engine.address, ", ".join(self.caches.named))

    def teardown(self) -> None:
        """End every transfer, and let go of the pools."""
        self.engine.close()
        self._background.shutdown(wait=False, cancel_futures=True)

    def request_ended(self, pages: fsmkv.Operation | None) -> None:
        """Each request looks at its own operations, so their outcomes have only to be taken away."""
        self.engine.poll(at_least=0)
        if pages and self._metrics:
            self._metrics.record(pages)

    def run_in_background(self, call: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        """On another thread, what would block the scheduler."""
        if not self._free_calls.acquire(blocking=False):
            raise fsmkv.Error(
                f"{MAX_BACKGROUND_CALLS:,} calls to prefill servers are already under way or waiting"
            )
        future = self._background.submit(call, *arguments)
        future.add_done_callback(lambda _: self._free_calls.release())
        return future

    # Prefill.

    def register_to_bootstrap(self) -> None:
        """Register with this server's directory."""
        rank = self.rank
        entry = directory.Entry(
            identity=self.engine.identity,
            ranks=rank.dp * rank.group_size,
            group_size=rank.group_size,
            caches=list(self.caches.named),
            follows_room=self.follows_room,
            http_port=get_serving().port,
        )
        if entry.ranks > directory.MAX_PREFILL_RANKS:
            raise fsmkv.Error(
                f"prefill has {entry.ranks:,} ranks; the limit is {directory.MAX_PREFILL_RANKS:,}"
            )
        directory.register(self.engine, server.directory_address(), rank.number, entry)

    # Decode.

    def look_up(self, address: str) -> Lookup:
        """Also brings the scheduler's table up to date for that address."""
        self.prefill_info_table.pop(address, None)
        lookup = self._lookups.current(address)
        for gone in self.prefill_info_table.keys() - self._lookups.by_address.keys():
            del self.prefill_info_table[gone]
        if isinstance(listing := lookup.answer(), Listing):
            # For a group that it cannot work out, the scheduler would block on an HTTP query. It is told that
            # there is only one, and the receiver asks them all.
            self.prefill_info_table[address] = _PrefillInfo(
                1 if self.must_search(listing) else len(listing.groups)
            )
        return lookup

    def must_search(self, listing: Listing) -> bool:
        """Whether a request's room does not say which group of prefill has it."""
        return self._asks_every_group or not listing.follows_room

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        """Whether that prefill's ranks are known. If they cannot be, its requests' receivers say why."""
        try:
            self.look_up(bootstrap_addr)
        except fsmkv.Error:
            return False
        return bootstrap_addr in self.prefill_info_table

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        """Whether `try_ensure_parallel_info` would now succeed."""
        lookup = self._lookups.by_address.get(bootstrap_addr)
        return bool(lookup and not lookup.outcome and isinstance(lookup.answer(), Listing))

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int = 0) -> bool:
        """Only this rank's own pull writes to its pages, so no peer has to acknowledge anything."""
        return bootstrap_room not in self.writing or self.writing[bootstrap_room].outcome is not None

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """Nothing is kept but what the receiver's `clear` removes."""

    def submit_prefill_recompute(self, kv_receiver: "Receiver", payload: dict[str, Any]) -> None:
        """Have prefill compute a retracted request again. One rank asks for all."""
        if self.rank.in_group == 0:
            kv_receiver.ask_again(payload)
