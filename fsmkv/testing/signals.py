"""A relay's core against simulated producers, which know what is really written."""

import contextlib
import random
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, cast

import attrs

from fsmkv.entities import signals
from fsmkv.entities.outcome import Status
from fsmkv.entities.signals import STEPS, UNSET, StepFollowed
from fsmkv.handlers import signals as dispatch
from fsmkv.node.signals.producer import ProducerLock, ProducerProcess
from fsmkv.node.signals.words import Owner, WordSource
from fsmkv.testing.breach import BreachError
from fsmkv.trace.check import Breach
from fsmkv.trace.format import Entry, Header
from fsmkv.trace.node import RELAY, RelayCheck

# Feeds a relay's core, and holds what it declares against what is written.


SETTINGS = signals.Settings(layers=4, block_tokens=4, timeout=1000.0)

Moves = dict[Callable[[], object], float]  # with their weights


@attrs.define(eq=False)
class Prompt:
    """For each layer, how many of its tokens prefill has written."""

    tokens: int
    written: list[int] = attrs.Factory(lambda: [0] * SETTINGS.layers)


class RelayRun(ABC):
    def __init__(self, chance: random.Random, *, has_faults: bool) -> None:
        self.chance, self.has_faults = chance, has_faults
        self.now = 1.0
        self.core = signals.Core(SETTINGS)
        self.entries: list[Entry] = []
        self.statuses: Counter[Status] = Counter()
        self.followed: dict[int, Prompt] = {}
        header = Header(
            kind=RELAY.name, core="", incarnation="", address="", settings=SETTINGS, time=0.0, wall_time=0.0
        )
        self._check = RelayCheck(header, RELAY.tables, "relay", lambda _: None, _raise)

    @abstractmethod
    def moves(self) -> Moves: ...

    @abstractmethod
    def faults(self) -> Moves: ...

    @abstractmethod
    def settle(self) -> None:
        """Finish what prefill has begun, and tell the relay all."""

    def play(self, count: int) -> None:
        moves = self.moves()
        if self.has_faults:
            moves |= self.faults() | {self._drop: 0.3, self._fall_silent: 0.2}
        for move in self.chance.choices(list(moves), list(moves.values()), k=count):
            move()
        self.settle()
        if self.has_faults:
            self._fall_silent()
        elif self.statuses.keys() - {Status.OK}:
            raise BreachError(f"nothing went wrong, and yet requests ended {dict(self.statuses)}")
        if self.followed or self.core.requests:
            raise BreachError(f"requests {list(self.followed)} never ended")

    def tick(self) -> float:
        self.now += 0.001
        return self.now

    def follow(self, prompt: Prompt, call: Callable[[int], signals.Event]) -> None:
        number = len(self.entries) + 1
        self.followed[number] = prompt
        self.feed(call(number))

    def feed(self, event: signals.Event) -> None:
        turn = dispatch.step(self.core, self.tick(), event)
        self.entries.append(Entry(len(self.entries), self.now, event, turn.steps, turn.effects))
        for effect in turn.effects:
            if isinstance(effect, signals.Declare):
                prompt = self.followed[effect.request]
                end = prompt.tokens if effect.end is None else effect.end
                if min(prompt.written[: None if effect.last else effect.layers]) < end:
                    raise BreachError(f"{effect} came early: {prompt}")
            elif isinstance(effect, signals.Finish):
                del self.followed[effect.request]
                self.statuses[effect.status] += 1
        self._check.see(self.entries[-1])

    def _drop(self) -> None:
        self.feed(signals.Dropped(self.chance.choice([0, *self.followed]), "its transfer had ended"))

    def _fall_silent(self) -> None:
        self.now += SETTINGS.timeout
        self.feed(signals.Tick())


def _raise(breach: Breach) -> None:
    raise BreachError(str(breach))


# The real reader of the words, with a producer that may act between any two of its loads.


class _Lock(ProducerLock):
    def __init__(self, run: "WordsRun") -> None:
        self._run = run

    @contextlib.contextmanager
    def keeping_producers_out(self) -> Iterator[bool]:
        yield not (self._run.is_ours and self._run.is_alive)
        self._run.interleave()


class _Process(ProducerProcess):
    def __init__(self, run: "WordsRun") -> None:
        self._run, self.pid = run, run.incarnation

    def has_ended(self) -> bool:
        has_ended = not self._run.is_alive or self._run.incarnation != self.pid
        self._run.interleave()
        return has_ended


class WordsRun(RelayRun):
    """It also stands in for the segment."""

    is_new = False

    def __init__(self, chance: random.Random, *, has_faults: bool) -> None:
        super().__init__(chance, has_faults=has_faults)
        self.is_ours = chance.random() < 0.5
        self.incarnation, self.is_alive = 0, False
        self.lock = _Lock(self)
        self._step, self._layer = chance.choice([UNSET, 0, 77, STEPS - 3, STEPS - 1]), UNSET
        self._owner = Owner(0, 0)
        self._is_racing = False
        self._present, self._next = Prompt(1), Prompt(1)  # of this step, and of the one to come
        self._unfollowed: list[tuple[int, Prompt]] = []
        self._start()
        self._source = WordSource("simulated", cast(Any, self), resume=True)
        self._watch()
        self._is_racing = True

    def moves(self) -> Moves:
        return {self._write: 8, self._read: 5, self._follow_late: 2, self._follow_ahead: 1}

    def faults(self) -> Moves:
        return {self._die: 0.1, self._start: 1, self._watch: 1, self._reset: 0.1, self._repeat_a_layer: 0.5}

    def settle(self) -> None:
        self._is_racing = False
        for _ in range(3 * SETTINGS.layers + 4):
            self._write()
        while self._unfollowed:
            self._follow_late()
        for _ in range(2 * SETTINGS.layers + 2):
            self._write()
        self._read()

    def interleave(self) -> None:
        if not self._is_racing:
            return
        for _ in range(self.chance.choice([0, 0, 0, 1, 2, 7])):
            self._write()
        if self.has_faults and self.chance.random() < 0.01:
            self._die()
            self._start()

    def read_step(self) -> int:
        self.interleave()
        return self._step

    def read_layer(self) -> int:
        self.interleave()
        return self._layer

    def owner(self) -> Owner:
        self.interleave()
        return self._owner

    def _prefill(self) -> Iterator[None]:
        """One write at a time."""
        while True:
            self._layer = UNSET
            yield
            self._step = (self._step + 1) % STEPS
            prompt = self._present = self._next
            self._next = Prompt(1)
            self._unfollowed.append((self._step, prompt))
            yield
            for layer in range(SETTINGS.layers):
                prompt.written[layer] = prompt.tokens
                yield
                self._layer = layer
                yield

    def _write(self) -> None:
        if self.is_alive:
            next(self._writes)

    def _read(self) -> None:
        for event in self._source.read():
            self.feed(event)

    def _follow(self, step: int, prompt: Prompt) -> None:
        self.follow(prompt, lambda number: StepFollowed(number, f"request-{number}", step))

    def _follow_late(self) -> None:
        self._read()
        if self._unfollowed:
            self._follow(*self._unfollowed.pop(self.chance.choice([0, -1, -1])))

    def _follow_ahead(self) -> None:
        self._read()
        if self.is_alive:
            self._follow((self._step + 1) % STEPS, self._next)

    def _die(self) -> None:
        self.is_alive = False

    def _start(self) -> None:
        if not self.is_alive:
            self.is_alive, self.incarnation = True, self.incarnation + 1
            self._writes, self._next = self._prefill(), Prompt(1)
            if self.is_ours:
                self._owner = Owner(self.incarnation, (self._step + 1) % STEPS)

    def _watch(self) -> None:
        self._read()
        if self.is_alive and not self.is_ours:
            self._source.watch(_Process(self))

    def _reset(self) -> None:
        """Another consumer starts. No reader could tell a reset that it missed from a wrap."""
        self._is_racing = False
        self._read()
        self._unfollowed.clear()
        self._step = self._layer = UNSET
        self._next = Prompt(1)
        self._read()
        self._is_racing = True

    def _repeat_a_layer(self) -> None:
        if self.is_alive and self._layer > 0:
            self._is_racing = False
            self._read()
            self._follow(self._step, self._present)
            self._layer = 0
            self._read()
            self._is_racing = True


# Chunked prefill in a few slots that are soon reused, heard by a relay that lags and is told late.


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


MOVES = 150


def run_signals(seed: int) -> RelayRun:
    """Raises `BreachError` if a layer is declared early, or, where nothing goes wrong, never."""
    run = (WordsRun, SlotsRun)[seed % 2](random.Random(seed), has_faults=seed % 6 > 1)
    try:
        run.play(MOVES)
    except Exception as failure:
        failure.add_note(f"The signals' seed was {seed}.")
        raise
    return run
