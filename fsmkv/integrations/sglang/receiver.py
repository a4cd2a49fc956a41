"""A request on a rank of decode."""

import contextlib
import http.client
import json
import time
from concurrent.futures import Future
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVTransferDestination

import fsmkv
from fsmkv.integrations import servers
from fsmkv.integrations.sglang.directory import Listing, Lookup
from fsmkv.integrations.sglang.manager import Manager
from fsmkv.integrations.sglang.transfer import (
    TAKES_PAGES,
    Cause,
    Event,
    State,
    Transfer,
    claim_key,
    pages_key,
)

_CLAIM_BYTES = 8
_QUOTED_BYTES = 512


class Receiver(Transfer, BaseKVReceiver):
    """It pulls from the moment that it knows prefill's ranks, though it has pages only later."""

    require_staging = False
    bootstrap_infos = ()  # the peers whose acknowledgement of an abort the scheduler would count

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int | None = None) -> None:
        super().__init__(mgr, bootstrap_room or 0)
        self._deadline = time.monotonic() + mgr.bootstrap_seconds
        self._lookup: Lookup | None = None
        self._group: int | None = None  # of prefill; until it is paired, the scheduler's guess
        self._asked: dict[int, fsmkv.Operation] = {}  # a pull for each group that may have the request
        self._sources: list[str] = []
        self._caches: dict[str, fsmkv.Cache] = {}
        self._row = self._capacity = 0
        self._recomputing: Future[str | None] | None = None
        with self._failing_on_errors():
            self._lookup = mgr.look_up(bootstrap_addr)

    def init(self, prefill_dp_rank: int) -> None:
        """Ask that group of prefill for the request."""
        self._group = prefill_dp_rank
        self.poll()

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
        destination: Any = KVTransferDestination.DEVICE,
    ) -> None:
        """Give the pull its pages, which follow the cached prefix, and tell prefill to begin."""
        self.poll()
        if self._state not in (State.PAIRING, State.PAIRED):
            return
        manager, cached = self.kv_mgr, decode_prefix_len or 0
        with self._failing_on_errors():
            if not self._pages or self._group is None:
                raise fsmkv.Error("the scheduler gave pages before the request had found its prefill")
            if cached % manager.page_tokens:
                raise fsmkv.Error(
                    f"a cached prefix of {cached} tokens is not whole pages of {manager.page_tokens}"
                )
            self._row, self._capacity = aux_index or 0, cached + len(kv_indices) * manager.page_tokens
            manager.writing[self.bootstrap_room] = self._pages
            self._advance(Event.GIVE_PAGES)
            self._pages.ready(
                **manager.caches.declaration(self._caches, cached, None, kv_indices, state_indices, last=True)
            )
            if manager.rank.in_group == 0:
                key, seconds = claim_key(self.bootstrap_room, self._group), manager.waiting_seconds
                note = int(cached).to_bytes(_CLAIM_BYTES)
                self._claim = manager.engine.push(
                    self._sources, key, manager.notes, [], aux=note, lease=seconds, timeout=seconds
                )

    def ask_again(self, request: dict[str, Any]) -> None:
        """Send prefill a retracted request, as the router did the first time."""
        if self._lookup and isinstance(listing := self._lookup.answer(), Listing):
            host, seconds = servers.host_of(self._lookup.address), self.kv_mgr.waiting_seconds
            with self._failing_on_errors():
                self._recomputing = self.kv_mgr.run_in_background(
                    _generate, host, listing.http_port, request, seconds
                )

    def failure_exception(self) -> None:
        """Raise the reason. If another rank failed, this one's copy is stopped, but not waited for."""
        raise self._failure()

    @property
    def abort_notified(self) -> bool:
        """Whether the scheduler must hold the pages of a failed request until `is_abort_release_safe`."""
        return self._state is State.DRAINING and not self.is_abort_release_safe()

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        """The same as `abort`."""
        self.abort()

    def is_abort_release_safe(self) -> bool:
        """Whether nothing writes to the pages."""
        self.poll()
        return self._state not in (State.MOVING, State.DRAINING)

    def clear(self) -> None:
        """As for any transfer."""
        super().clear()
        if self._pages and self.kv_mgr.writing.get(self.bootstrap_room) is self._pages:
            del self.kv_mgr.writing[self.bootstrap_room]

    def _look(self) -> None:
        if self._state is State.PAIRING:
            self._pair()
        super()._look()
        if self._state in TAKES_PAGES:
            self._require_a_prefill()

    def _require_a_prefill(self) -> None:
        # A pull that has no grant would go on dialling for some seconds.
        if self._lookup and (loss := self._lookup.outcome) and not self._is_known_to_prefill():
            self._stop(Cause(f"fsmkv PEER_LOST: the prefill server has gone. {loss.reason}"))
        elif self._recomputing and self._recomputing.done() and (trouble := self._recomputing.result()):
            self._stop(Cause(f"fsmkv: prefill did not compute the retracted request again: {trouble}"))

    def _pulls(self) -> list[fsmkv.Operation]:
        return [self._pages] if self._pages else list(self._asked.values())

    def _is_known_to_prefill(self) -> bool:
        return any(pull.offered for pull in self._pulls())

    def _pair(self) -> None:
        listing = self._lookup.answer() if self._lookup else None
        if isinstance(listing, str):
            raise fsmkv.Error(listing)
        if listing is None or self._group is None:
            return
        if not self._asked:
            self._ask(listing, self._group)
        is_sure = len(self._asked) == 1
        found = next(
            (group for group, pull in self._asked.items() if is_sure or pull.outcome or pull.offered), None
        )
        if found is not None:
            self._group, self._sources, self._pages = found, listing.groups[found], self._asked.pop(found)
            while self._asked:
                self._asked.popitem()[1].withdraw()
            self._advance(Event.PAIR)
        elif time.monotonic() > self._deadline:
            raise fsmkv.Error(f"no rank of prefill had the request within {self.kv_mgr.bootstrap_seconds} s")

    def _ask(self, listing: Listing, guess: int) -> None:
        manager, groups = self.kv_mgr, range(len(listing.groups))
        if guess not in groups:
            raise fsmkv.Error(
                f"the request names the data-parallel rank {guess}, but prefill has {len(groups)}"
            )
        self._caches = manager.caches.wanted_from(listing.caches)
        # In a search, the scheduler says 0 unless the router has named another.
        for group in groups if manager.must_search(listing) and guess == 0 else [guess]:
            key = pages_key(self.bootstrap_room, group)
            self._asked[group] = manager.engine.pull(
                listing.groups[group], key, self._caches, [], ready=False
            )

    def _arrive(self, outcome: fsmkv.Outcome) -> None:
        """A pull takes its end from the offer, so a shorter prompt in the room could pass for this one."""
        end = self.kv_mgr.caches.prompt_end(self._caches, outcome)
        if 0 <= end <= self._capacity - self.kv_mgr.page_tokens:
            raise fsmkv.Error(f"prefill's prompt in this room has {end:,} tokens, and decode's has more")
        self.kv_mgr.first_tokens.write(self._row, outcome.aux)

    def _tell_the_peer(self) -> None:
        # A pull that ends before prefill has the request leaves no mark there. After a fault, none is wanted:
        # the room may be another request's.
        needs_a_mark = self._cause and self._cause.is_an_abort and not self._is_known_to_prefill()
        for pull in self._pulls():
            pull.cancel()
        if not (needs_a_mark and self._lookup):
            return
        if self._lookup.answer() is not None:
            _decline(self.kv_mgr.engine, self._lookup, self.bootstrap_room)
            return
        with contextlib.suppress(fsmkv.Error):  # Prefill cannot be told, and so times out.
            self.kv_mgr.run_in_background(_decline, self.kv_mgr.engine, self._lookup, self.bootstrap_room)


def _decline(engine: fsmkv.Engine, lookup: Lookup, room: int) -> None:
    """It waits if prefill's ranks are not known yet."""
    if isinstance(listing := lookup.wait(), Listing):
        for group, ranks in enumerate(listing.groups):
            with contextlib.suppress(fsmkv.Error):  # That prefill cannot be told, and so times out.
                engine.decline(ranks, pages_key(room, group))


def _generate(host: str, port: int, request: dict[str, Any], seconds: float) -> str | None:
    """Gives what went wrong, if anything did."""
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=seconds)) as connection:
            connection.request("POST", "/generate", json.dumps(request), {"Content-Type": "application/json"})
            reply = connection.getresponse()
            text = reply.read(_QUOTED_BYTES).decode(errors="replace")
    except (OSError, http.client.HTTPException) as problem:
        return repr(problem)
    return None if reply.status < http.client.BAD_REQUEST else f"status {reply.status}, {text}"
