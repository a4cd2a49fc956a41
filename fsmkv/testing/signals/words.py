"""The real reader of the words, with a producer that may act between any two of its loads."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, cast

from fsmkv.entities.signals import STEPS, UNSET, StepFollowed
from fsmkv.node.signals.liveness import Lock, Process
from fsmkv.node.signals.segment import Owner
from fsmkv.node.signals.word_source import WordSource
from fsmkv.testing.signals.run import SETTINGS, Moves, Prompt, RelayRun


class _Lock(Lock):
    def __init__(self, run: "WordsRun") -> None:
        self._run = run

    @contextlib.contextmanager
    def keeping_producers_out(self) -> Iterator[bool]:
        yield not (self._run.is_ours and self._run.is_alive)
        self._run.interleave()


class _Process(Process):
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
