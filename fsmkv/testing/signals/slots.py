"""Chunked prefill in a few slots that are soon reused, heard by a relay that lags and is told late."""

import random
from collections import deque
from collections.abc import Iterator

import attrs

from fsmkv.entities import signals
from fsmkv.testing.signals.run import SETTINGS, Moves, Prompt, RelayRun

SLOTS = 3
QUEUE_MESSAGES = 2


@attrs.define(eq=False)
class _Tenant:
    slot: int
    since: float
    prompt: Prompt
    cached: int


class SlotsRun(RelayRun):
    def __init__(self, chance: random.Random, *, has_faults: bool) -> None:
        super().__init__(chance, has_faults=has_faults)
        self._tenants: dict[int, _Tenant] = {}
        self._unfollowed: list[_Tenant] = []
        self._queue: deque[tuple[int, tuple[signals.Chunk, ...]]] = deque()
        self._read_at = 0.0
        self._is_in_a_step = False
        self._writes = self._prefill()

    def moves(self) -> Moves:
        return {self._write: 10, self._read: 5, self._admit: 2, self._follow_one: 2}

    def faults(self) -> Moves:
        return {self._restart: 0.2, self._preempt: 2, self._abort: 2, self._follow_a_shorter_prompt: 0.2}

    def settle(self) -> None:
        while self._unfollowed:
            self._follow_one()
        while self._tenants or self._queue:
            self._write()
            self._read()

    def _prefill(self) -> Iterator[None]:
        while True:
            batch = [
                (each, min(self.chance.choice([5, 8, 99]), each.prompt.tokens - each.cached))
                for each in self._tenants.values()
                if self.chance.random() < 0.7
            ]
            self._is_in_a_step = True
            for layer in range(SETTINGS.layers if batch else 0):
                for tenant, tokens in batch:
                    tenant.prompt.written[layer] = max(tenant.prompt.written[layer], tenant.cached + tokens)
                yield
                while len(self._queue) == QUEUE_MESSAGES:
                    yield
                self._queue.append((layer, tuple((each.slot, each.cached, tokens) for each, tokens in batch)))
            for tenant, tokens in batch:
                tenant.cached += tokens
                if tenant.cached == tenant.prompt.tokens:
                    del self._tenants[tenant.slot]
            self._is_in_a_step = False
            yield

    def _write(self) -> None:
        next(self._writes)

    def _read(self) -> None:
        sent_after, self._read_at = self._read_at, self.tick()
        while self._queue:
            self.feed(signals.MessageRead(*self._queue.popleft(), sent_after))

    def _admit(self) -> None:
        """Prompts are alike, so that one's signals would fit another."""
        slot, cached = self.chance.randrange(SLOTS), self.chance.choice([0, 0, 4])
        is_owed = any(each.slot == slot for each in self._unfollowed) and not self.has_faults
        if slot not in self._tenants and not is_owed:
            prompt = Prompt(self.chance.choice([8, 18]), [cached] * SETTINGS.layers)
            self._tenants[slot] = _Tenant(slot, self.tick(), prompt, cached)
            if self.chance.random() < 0.8:  # the relay never hears of the others
                self._unfollowed.append(self._tenants[slot])

    def _follow_one(self, shortfall: int = 0) -> None:
        if self._unfollowed:
            self._read()
            self._follow(self._unfollowed.pop(self.chance.randrange(len(self._unfollowed))), shortfall)

    def _follow(self, tenant: _Tenant, shortfall: int = 0) -> None:
        end = tenant.prompt.tokens - shortfall
        self.follow(
            tenant.prompt, lambda n: signals.SlotFollowed(n, f"request-{n}", tenant.slot, tenant.since, end)
        )

    def _follow_a_shorter_prompt(self) -> None:
        self._follow_one(shortfall=1)

    def _preempt(self) -> None:
        if not self._is_in_a_step and (tenant := self._tenants.get(self.chance.randrange(SLOTS))):
            tenant.cached = 0

    def _abort(self) -> None:
        """The slot goes straight to a request that is followed at once, and that ends the old one."""
        slot = self.chance.randrange(SLOTS)
        if not self._is_in_a_step and (old := self._tenants.get(slot)):
            self._unfollowed = [each for each in self._unfollowed if each is not old]
            self._tenants[slot] = _Tenant(slot, self.tick(), Prompt(8), 0)
            self._read()
            self._follow(self._tenants[slot])

    def _restart(self) -> None:
        self._read()
        self.feed(signals.ProducerLost("the producer has ended"))
        self._tenants.clear()
        self._writes = self._prefill()
        self._is_in_a_step = False
