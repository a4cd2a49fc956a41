"""Feeds a relay's core, and holds what it declares against what is written."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable

import attrs

from fsmkv.entities import signals
from fsmkv.entities.outcome import Status
from fsmkv.handlers.signals import dispatch
from fsmkv.testing.breach import BreachError
from fsmkv.trace.check import Breach
from fsmkv.trace.format import Entry, Header
from fsmkv.trace.node_check import RelayCheck
from fsmkv.trace.node_kinds import RELAY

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
