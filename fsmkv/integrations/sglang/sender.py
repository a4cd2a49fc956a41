"""A request on a rank of prefill."""

import time
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVTransferMetric

import fsmkv
from fsmkv.integrations.sglang.manager import Manager
from fsmkv.integrations.sglang.transfer import (
    TAKES_PAGES,
    Cause,
    Event,
    State,
    Transfer,
    cause_of,
    claim_key,
    pages_key,
)


class Sender(Transfer, BaseKVSender):
    """It stays in the bootstrap queue, where it holds no pages, until decode has allocated and claimed it."""

    def __init__(
        self,
        mgr: Manager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._next_send_wait_event: Any = None  # The scheduler sets it.
        self._start = self._end = self._pages_to_come = self._row = 0
        self._first_sent_at = 0.0
        group = mgr.rank.dp_rank
        with self._failing_on_errors():
            if mgr.follows_room and not req_has_disagg_prefill_dp_rank:
                self._require_own_room()
            self._pages = mgr.engine.offer(
                pages_key(bootstrap_room, group),
                mgr.caches.named,
                [],
                ready=False,
                timeout=mgr.bootstrap_seconds + mgr.waiting_seconds,
            )
            self._claim = mgr.engine.expect(
                claim_key(bootstrap_room, group), mgr.notes, [], timeout=mgr.bootstrap_seconds
            )

    def pop_decode_prefix_len(self) -> int:
        """The tokens that decode has, in whole pages of this server's.

        A later stage may not have heard yet. It then offers more than decode reads, which costs nothing.
        """
        if self._claim and (claim := self._claim.outcome) and claim.ok:
            cached = int.from_bytes(claim.aux)
            self._start = cached - cached % self.kv_mgr.page_tokens
        return self._start

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        """Say how many pages will be sent, and which row will have the first token."""
        self._end, self._pages_to_come, self._row = self._start, num_kv_indices, aux_index or 0
        if num_kv_indices < 0:
            self._stop(
                Cause(f"decode has cached {self._start:,} tokens, which is more than prefill's prompt")
            )

    def send(self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int | None = None) -> None:
        """Declare a chunk written, or written once the scheduler's event has passed."""
        event, self._next_send_wait_event = self._next_send_wait_event, None
        if self._state not in TAKES_PAGES or not self._pages:
            return
        manager, self._first_sent_at = self.kv_mgr, self._first_sent_at or time.monotonic()
        self._pages_to_come -= len(kv_indices)
        self._end += len(kv_indices) * manager.page_tokens if num_kv_tokens is None else num_kv_tokens
        last = self._pages_to_come <= 0
        self._advance(Event.GIVE_PAGES)
        with self._failing_on_errors():
            chunk = manager.caches.declaration(
                manager.caches.named, self._start, self._end, kv_indices, state_indices, last=last
            )
            aux = manager.first_tokens.read(self._row) if last else None
            self._pages.ready(**chunk, aux=aux, after=_on_a_gpu(event))

    def poll_pp_consensus(self) -> int:
        """The first stage speaks for all: every stage hears the claim, and decode tells it of any failure."""
        return self.poll()

    def poll_pp_release(self) -> int:
        """As above. Decode confirms to the first stage only when it has copied from every stage."""
        return self.poll()

    def abort(self) -> None:
        """As for any transfer, but one that has landed stays a success."""
        if self._state is not State.DONE:
            super().abort()

    def clear(self) -> None:
        """As for any transfer. A later stage is also cleared when the first has succeeded."""
        if self.kv_mgr.rank.pp_rank and self._state is State.MOVING and self._pages_to_come <= 0:
            # Its pages have been read, and cancelling could overtake decode's word of that.
            self._advance(Event.SUCCEED)
        super().clear()

    def failure_exception(self) -> None:
        """Raise the reason. The scheduler then frees the pages without another call."""
        failure = self._failure()
        self.clear()
        raise failure

    def failed_by_requested_abort(self) -> bool:
        """Whether a client or decode asked for the end, so that it does not count as a fault."""
        return bool(self._cause and self._cause.is_an_abort)

    def get_transfer_metric(self) -> KVTransferMetric:
        """The bytes that decode read from this rank, and the time since the first chunk."""
        return KVTransferMetric(
            transfer_latency_s=time.monotonic() - self._first_sent_at if self._first_sent_at else None,
            transfer_total_bytes=self._pages.nbytes if self._pages else 0,
        )

    def _look(self) -> None:
        super()._look()
        if self._state is not State.PAIRING or not (self._claim and (claim := self._claim.outcome)):
            return
        if claim.ok:
            self._advance(Event.PAIR)
        elif claim.status is fsmkv.Status.TIMEOUT:
            seconds = self.kv_mgr.bootstrap_seconds
            self._stop(Cause(f"fsmkv TIMEOUT: decode did not make room for the request within {seconds} s"))
        else:
            self._stop(cause_of(claim))

    def _require_own_room(self) -> None:
        rank, room = self.kv_mgr.rank, self.bootstrap_room
        if (expected := room % rank.dp) != rank.dp_rank:
            raise fsmkv.Error(
                f"the request came to the data-parallel rank {rank.dp_rank}, but its room belongs to "
                f"rank {expected}: set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1 on prefill"
            )


def _on_a_gpu(event: Any) -> Any:
    """On a CPU the scheduler's events are PyTorch's placeholders, and the work before them is done."""
    return None if type(event).__module__ == "torch.cpu" else event
