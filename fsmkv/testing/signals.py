"""A relay's core against simulated producers, which know what is really written."""

from __future__ import annotations

import contextlib
import random
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, cast

import attrs

from fsmkv.entities import signals
from fsmkv.entities.outcome import Status
from fsmkv.entities.signals import STEPS, UNSET
from fsmkv.handlers import signals as handlers
from fsmkv.node.processes import Process
from fsmkv.node.signals.words import ProducerLock, WordOwner, WordReader
from fsmkv.testing.breach import BreachError
from fsmkv.trace.check import Breach
from fsmkv.trace.format import Entry, Header
from fsmkv.trace.node import RELAY_KIND, RelayCheck

MOVES = 150
SLOTS = 3
QUEUE_MESSAGES = 2
SETTINGS = signals.RelaySettings(layers=4, block_tokens=4, timeout=1000.0)

_Moves = dict[Callable[[], object], float]  # with their weights


def run_signals(seed: int) -> RelayRun:
    """Raises `BreachError` if a layer is declared early, or, where nothing goes wrong, never."""
    run = (WordsRun, SlotsRun)[seed % 2](random.Random(seed), has_faults=seed % 6 > 1)
    try:
        run.play(MOVES)
    except Exception as failure:
        failure.add_note(f"The signals' seed was {seed}.")
        raise
    return run


@attrs.define(eq=False)
class _Prompt:
    """For each layer, how many of its tokens prefill has written."""

    tokens: int
    written: list[int] = attrs.Factory(lambda: [0] * SETTINGS.layers)


class RelayRun(ABC):
    """Feeds a relay's core, and holds what it declares against what is written."""

    def __init__(self, rng: random.Random, *, has_faults: bool) -> None:
        self.rng, self.has_faults = rng, has_faults
        self.now = 1.0
        self.core = signals.RelayCore(SETTINGS)
        self.entries: list[Entry] = []
        self.statuses: Counter[Status] = Counter()
        self.followed: dict[int, _Prompt] = {}
        header = Header(
            kind=RELAY_KIND.name,
            core="",
            incarnation="",
            address="",
            settings=SETTINGS,
            time=0.0,
            wall_time=0.0,
        )
        self._check = RelayCheck(header, RELAY_KIND.tables, "relay", lambda _: None, _raise)

    @abstractmethod
    def moves(self) -> _Moves: ...

    @abstractmethod
    def faults(self) -> _Moves: ...

    @abstractmethod
    def settle(self) -> None:
        """Finish what prefill has begun, and tell the relay all."""

    def play(self, count: int) -> None:
        moves = self.moves()
        if self.has_faults:
            moves |= self.faults() | {self._drop: 0.3, self._fall_silent: 0.2}
        for move in self.rng.choices(list(moves), list(moves.values()), k=count):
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

    def follow(self, prompt: _Prompt, call: Callable[[int], signals.RelayEvent]) -> None:
        number = len(self.entries) + 1
        self.followed[number] = prompt
        self.feed(call(number))

    def feed(self, event: signals.RelayEvent) -> None:
        ctx = handlers.step(self.core, self.tick(), event)
        self.entries.append(Entry(len(self.entries), self.now, event, ctx.steps, ctx.effects))
        for effect in ctx.effects:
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
        self.feed(signals.Dropped(self.rng.choice([0, *self.followed]), "its transfer had ended"))

    def _fall_silent(self) -> None:
        self.now += SETTINGS.timeout
        self.feed(signals.RelayTick())


def _raise(breach: Breach) -> None:
    raise BreachError(str(breach))


# The words


class WordsRun(RelayRun):
    """The real reader of the words, with a producer that may act between any two of its loads.

    It also plays the part of `SharedWords`.
    """

    is_new = False

    def __init__(self, rng: random.Random, *, has_faults: bool) -> None:
        super().__init__(rng, has_faults=has_faults)
        self.is_ours = rng.random() < 0.5
        self.incarnation, self.is_alive = 0, False
        self.lock = _SimulatedLock(self)
        self._step, self._layer = rng.choice([UNSET, 0, 77, STEPS - 3, STEPS - 1]), UNSET
        self._owner = WordOwner(0, 0)
        self._is_racing = False
        self._present, self._next = _Prompt(1), _Prompt(1)  # of this step, and of the one to come
        self._unfollowed: list[tuple[int, _Prompt]] = []
        self._start()
        self._reader = WordReader("simulated", cast(Any, self), resume=True)
        self._watch()
        self._is_racing = True

    def moves(self) -> _Moves:
        return {self._write: 8, self._read: 5, self._follow_late: 2, self._follow_ahead: 1}

    def faults(self) -> _Moves:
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
        for _ in range(self.rng.choice([0, 0, 0, 1, 2, 7])):
            self._write()
        if self.has_faults and self.rng.random() < 0.01:
            self._die()
            self._start()

    def read_step(self) -> int:
        self.interleave()
        return self._step

    def read_layer(self) -> int:
        self.interleave()
        return self._layer

    def owner(self) -> WordOwner:
        self.interleave()
        return self._owner

    def _prefill(self) -> Iterator[None]:
        """One write at a time."""
        while True:
            self._layer = UNSET
            yield
            self._step = (self._step + 1) % STEPS
            prompt = self._present = self._next
            self._next = _Prompt(1)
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
        for event in self._reader.read():
            self.feed(event)

    def _follow(self, step: int, prompt: _Prompt) -> None:
        self.follow(prompt, lambda number: signals.StepFollowed(number, f"request-{number}", step))

    def _follow_late(self) -> None:
        self._read()
        if self._unfollowed:
            self._follow(*self._unfollowed.pop(self.rng.choice([0, -1, -1])))

    def _follow_ahead(self) -> None:
        self._read()
        if self.is_alive:
            self._follow((self._step + 1) % STEPS, self._next)

    def _die(self) -> None:
        self.is_alive = False

    def _start(self) -> None:
        if not self.is_alive:
            self.is_alive, self.incarnation = True, self.incarnation + 1
            self._writes, self._next = self._prefill(), _Prompt(1)
            if self.is_ours:
                self._owner = WordOwner(self.incarnation, (self._step + 1) % STEPS)

    def _watch(self) -> None:
        self._read()
        if self.is_alive and not self.is_ours:
            self._reader.watch(_SimulatedProcess(self))

    def _reset(self) -> None:
        """Another consumer starts. No reader could tell a reset that it missed from a wrap."""
        self._is_racing = False
        self._read()
        self._unfollowed.clear()
        self._step = self._layer = UNSET
        self._next = _Prompt(1)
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


class _SimulatedLock(ProducerLock):
    def __init__(self, run: WordsRun) -> None:
        self._run = run

    @contextlib.contextmanager
    def keeping_producers_out(self) -> Iterator[bool]:
        yield not (self._run.is_ours and self._run.is_alive)
        self._run.interleave()


class _SimulatedProcess(Process):
    def __init__(self, run: WordsRun) -> None:
        self._run, self.pid = run, run.incarnation

    def has_ended(self) -> bool:
        has_ended = not self._run.is_alive or self._run.incarnation != self.pid
        self._run.interleave()
        return has_ended


# The queue


@attrs.define(eq=False)
class _Occupant:
    slot: int
    since: float
    prompt: _Prompt
    cached: int


class SlotsRun(RelayRun):
    """Chunked prefill in a few slots that are soon reused, heard by a relay that lags and is told late."""

    def __init__(self, rng: random.Random, *, has_faults: bool) -> None:
        super().__init__(rng, has_faults=has_faults)
        self._occupants: dict[int, _Occupant] = {}
        self._unfollowed: list[_Occupant] = []
        self._queue: deque[tuple[int, tuple[signals.Chunk, ...]]] = deque()
        self._read_at = 0.0
        self._is_in_a_step = False
        self._writes = self._prefill()

    def moves(self) -> _Moves:
        return {self._write: 10, self._read: 5, self._admit: 2, self._follow_one: 2}

    def faults(self) -> _Moves:
        return {self._restart: 0.2, self._preempt: 2, self._abort: 2, self._follow_a_shorter_prompt: 0.2}

    def settle(self) -> None:
        while self._unfollowed:
            self._follow_one()
        while self._occupants or self._queue:
            self._write()
            self._read()

    def _prefill(self) -> Iterator[None]:
        while True:
            batch = [
                (each, min(self.rng.choice([5, 8, 99]), each.prompt.tokens - each.cached))
                for each in self._occupants.values()
                if self.rng.random() < 0.7
            ]
            self._is_in_a_step = True
            for layer in range(SETTINGS.layers if batch else 0):
                for occupant, tokens in batch:
                    occupant.prompt.written[layer] = max(
                        occupant.prompt.written[layer], occupant.cached + tokens
                    )
                yield
                while len(self._queue) == QUEUE_MESSAGES:
                    yield
                self._queue.append((layer, tuple((each.slot, each.cached, tokens) for each, tokens in batch)))
            for occupant, tokens in batch:
                occupant.cached += tokens
                if occupant.cached == occupant.prompt.tokens:
                    del self._occupants[occupant.slot]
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
        slot, cached = self.rng.randrange(SLOTS), self.rng.choice([0, 0, 4])
        is_owed = any(each.slot == slot for each in self._unfollowed) and not self.has_faults
        if slot not in self._occupants and not is_owed:
            prompt = _Prompt(self.rng.choice([8, 18]), [cached] * SETTINGS.layers)
            self._occupants[slot] = _Occupant(slot, self.tick(), prompt, cached)
            if self.rng.random() < 0.8:  # the relay never hears of the others
                self._unfollowed.append(self._occupants[slot])

    def _follow_one(self, shortfall: int = 0) -> None:
        if self._unfollowed:
            self._read()
            self._follow(self._unfollowed.pop(self.rng.randrange(len(self._unfollowed))), shortfall)

    def _follow(self, occupant: _Occupant, shortfall: int = 0) -> None:
        end = occupant.prompt.tokens - shortfall
        self.follow(
            occupant.prompt,
            lambda n: signals.SlotFollowed(n, f"request-{n}", occupant.slot, occupant.since, end),
        )

    def _follow_a_shorter_prompt(self) -> None:
        self._follow_one(shortfall=1)

    def _preempt(self) -> None:
        if not self._is_in_a_step and (occupant := self._occupants.get(self.rng.randrange(SLOTS))):
            occupant.cached = 0

    def _abort(self) -> None:
        """The slot goes straight to a request that is followed at once, and that ends the old one."""
        slot = self.rng.randrange(SLOTS)
        if not self._is_in_a_step and (old := self._occupants.get(slot)):
            self._unfollowed = [each for each in self._unfollowed if each is not old]
            self._occupants[slot] = _Occupant(slot, self.tick(), _Prompt(8), 0)
            self._read()
            self._follow(self._occupants[slot])

    def _restart(self) -> None:
        self._read()
        self.feed(signals.ProducerLost("the producer has ended"))
        self._occupants.clear()
        self._writes = self._prefill()
        self._is_in_a_step = False
