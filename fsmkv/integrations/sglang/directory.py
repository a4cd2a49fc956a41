"""The bootstrap service, by which decode finds prefill's ranks.

It is an engine, and so has an engine's handshake, limits and heartbeats. What it hears and tells travels as
the `aux` of transfers that move no tokens, here called *notes*.
"""

import contextlib
import threading
import time
from typing import Annotated, Any

import msgspec
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer

import fsmkv
from fsmkv.integrations.sglang import server
from fsmkv.integrations.sglang.server import logger

MAX_PREFILL_RANKS = 4096
MAX_PREFILL_SERVERS = 256
LISTING_SECONDS = 10

_PROTOCOL = "fsmkv's backend for SGLang, version 1"
_SECONDS_BETWEEN_ATTEMPTS = 1
_SECONDS_BETWEEN_LOOKS = 0.005
_FOR_EVER = 1e9

_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_PREFILL_RANKS)]


def notes(engine: fsmkv.Engine, rank: int = 0, ranks: int = 1) -> fsmkv.Cache:
    """A transfer needs a cache even for a note. Its layout has peers agree on this backend's version."""
    return engine.allocate(fsmkv.Layout(1, 1, 1, "uint8", 1, tp=ranks, tp_rank=rank, model=_PROTOCOL), 1)


class Entry(msgspec.Struct, frozen=True):
    """What a rank of prefill tells its directory."""

    identity: str
    ranks: _Count
    group_size: _Count
    caches: list[str]
    follows_room: bool
    http_port: int


class Listing(msgspec.Struct, frozen=True):
    """What the directory tells decode. `groups` has the identities of each data-parallel group's ranks."""

    groups: Annotated[list[list[str]], msgspec.Meta(min_length=1)]
    caches: frozenset[str]
    follows_room: bool
    http_port: int


def _entry_key(rank: int) -> str:
    return f"entry/{rank}"


def _listing_key(number: int) -> str:
    """An engine can pull a key only once at a time, so decode uses another for each prefill server."""
    return f"listing/{number}"


class Directory(BaseKVBootstrapServer):
    """SGLang's bootstrap server, in prefill's main process. It lists the ranks once all have registered."""

    def __init__(self, host: str, port: int) -> None:
        self._engine = server.directory_engine(server.read_options(), host, port)
        self._notes = notes(self._engine)
        self._entries: dict[int, Entry] = {}
        self._expected: dict[str, int] = {}
        self._offers: list[fsmkv.Operation] = []
        self._expect(0)
        self._thread = threading.Thread(target=self._serve, name="fsmkv-directory", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop serving, and give up the port."""
        self._engine.close()
        self._thread.join()

    def _serve(self) -> None:
        with contextlib.suppress(fsmkv.Error):  # The engine has closed.
            while True:
                for outcome in self._engine.poll(None):
                    if outcome.kind == "expect":
                        self._expect(rank := self._expected[outcome.key])
                        if outcome.ok:
                            self._enter(rank, outcome.aux)

    def _expect(self, rank: int) -> None:
        self._expected[_entry_key(rank)] = rank
        self._engine.expect(_entry_key(rank), self._notes, [], timeout=_FOR_EVER)

    def _enter(self, rank: int, note: bytes) -> None:
        try:
            entry = msgspec.msgpack.decode(note, type=Entry)
        except msgspec.DecodeError as problem:
            logger.error("fsmkv's directory cannot read the entry of rank %d: %s", rank, problem)
            return
        if entry == self._entries.get(rank):  # The rank did not hear that it had been entered.
            return
        self._entries[rank] = entry
        ranks = range(self._entries[0].ranks)
        for unheard in ranks[len(self._expected) :]:
            self._expect(unheard)
        if all(each in self._entries for each in ranks):
            self._publish([self._entries[each] for each in ranks])

    def _publish(self, entries: list[Entry]) -> None:
        first, identities = entries[0], [entry.identity for entry in entries]
        groups = [identities[at : at + first.group_size] for at in range(0, len(entries), first.group_size)]
        caches = frozenset(name for entry in entries for name in entry.caches)
        note = msgspec.msgpack.encode(Listing(groups, caches, first.follows_room, first.http_port))
        for offer in self._offers:  # which has their readers ask again
            offer.cancel()
            offer.wait()
        self._offers = [
            self._engine.offer(_listing_key(number), self._notes, [], aux=note, keep=True)
            for number in range(MAX_PREFILL_SERVERS)
        ]


def register(engine: fsmkv.Engine, address: str, rank: int, entry: Entry) -> None:
    """Tell the directory in the background, since it may start later than this rank."""
    cache, note = notes(engine), msgspec.msgpack.encode(entry)

    def keep_trying() -> None:
        with contextlib.suppress(fsmkv.Error):  # The engine has closed.
            while (
                outcome := engine.push(address, _entry_key(rank), cache, [], aux=note).wait()
            ) and not outcome.ok:
                logger.warning("fsmkv's directory has yet to hear of this rank. %s", outcome.reason)
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)

    threading.Thread(target=keep_trying, name="fsmkv-register", daemon=True).start()


class Lookup:
    """Decode's pull of one prefill server's listing.

    It is never made ready. So it brings the listing and stays open, and its outcome says that the server has
    gone: no request is sent to the ranks of an earlier run.
    """

    def __init__(self, engine: fsmkv.Engine, cache: fsmkv.Cache, address: str, number: int) -> None:
        self.address, self.number = address, number
        self._pull = engine.pull(address, _listing_key(number), cache, [], ready=False)
        self._deadline = time.monotonic() + LISTING_SECONDS
        self._answer: Listing | str | None = None

    @property
    def outcome(self) -> fsmkv.Outcome | None:
        return self._pull.outcome

    def answer(self) -> Listing | str | None:
        """The listing, or why there is none; None until either is known."""
        if self._answer is None:
            self._answer = self._look()
            if isinstance(self._answer, str):
                self._pull.withdraw()
        return self._answer

    def wait(self) -> Listing | str:
        while (answer := self.answer()) is None:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return answer

    def _look(self) -> Listing | str | None:
        trouble = f"fsmkv cannot find the ranks of the prefill server at {self.address}"
        if outcome := self.outcome:
            return f"{trouble} ({outcome.status}). {outcome.reason}"
        if offered := self._pull.offered:
            try:
                return msgspec.msgpack.decode(offered.aux, type=Listing)
            except msgspec.DecodeError as problem:
                return f"{trouble}: its listing is malformed: {problem}"
        if time.monotonic() > self._deadline:
            return f"{trouble}: it has not listed them within {LISTING_SECONDS} s. Is its backend fsmkv too?"
        return None


class Lookups:
    """A decode rank's, by the address that requests give."""

    def __init__(self, engine: fsmkv.Engine, options: dict[str, Any]) -> None:
        self._engine, self._options, self._notes = engine, options, notes(engine)
        self.by_address: dict[str, Lookup] = {}

    def current(self, address: str) -> Lookup:
        if (lookup := self.by_address.get(address)) and not lookup.outcome:
            return lookup
        # Any client can name a host.
        server.require_trusted(self._options, server.dialable(address), "the request's bootstrap host")
        self.by_address = {name: each for name, each in self.by_address.items() if not each.outcome}
        free = set(range(MAX_PREFILL_SERVERS)) - {each.number for each in self.by_address.values()}
        if not free:
            raise fsmkv.Error(f"this server already uses {MAX_PREFILL_SERVERS} prefill servers")
        self.by_address[address] = Lookup(self._engine, self._notes, server.dialable(address), min(free))
        return self.by_address[address]
