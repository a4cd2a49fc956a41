"""What can go wrong in a simulation, and the seeded draws that decide when it does."""

import random
from typing import Any, Literal

import attrs

from fsmkv.errors import Error

Fault = Literal["cut", "pause", "crash", "failed_copy", "cancel", "corrupt", "partition"]

USUAL_SECONDS = 1e-4  # for a message to arrive, or a job to move a few pieces
LONGEST_JOB_LAG_SECONDS = 0.25
RETRANSMISSION_SECONDS = 0.2  # TCP's first wait, which doubles with each try
WORST_CLOCK_DRIFT = 0.05

_FAULTS: tuple[Fault, ...] = ("cut", "pause", "crash", "failed_copy", "cancel", "corrupt", "partition")


def _within(least: float, most: float) -> Any:
    def check(_: object, field: "attrs.Attribute[float]", value: object) -> None:
        if not isinstance(value, int | float) or not least <= value <= most:
            raise Error(f"{field.name} must be a number from {least:g} to {most:g}, not {value!r:.60}")

    return check


@attrs.frozen(kw_only=True)
class Faults:
    """The chance of each fault at each step of an engine's work. A transfer takes about eight steps.

    `delay` makes a message late and `slow_copy` a part of a copy, by up to `longest_delay` seconds. `cut`
    breaks a connection, `pause` freezes an engine for up to `longest_pause` seconds, and `crash` kills it.
    `failed_copy` and `cancel` strike one operation. `corrupt` changes a bit on its way to an engine, and
    `partition` cuts an engine off for up to `longest_pause` seconds. Heartbeats are not steps, so an idle
    engine is left in peace.
    """

    delay: float = attrs.field(default=0.0, validator=_within(0, 1))  # of a message
    slow_copy: float = attrs.field(default=0.0, validator=_within(0, 1))
    cut: float = attrs.field(default=0.0, validator=_within(0, 1))
    pause: float = attrs.field(default=0.0, validator=_within(0, 1))
    crash: float = attrs.field(default=0.0, validator=_within(0, 1))
    failed_copy: float = attrs.field(default=0.0, validator=_within(0, 1))
    cancel: float = attrs.field(default=0.0, validator=_within(0, 1))
    corrupt: float = attrs.field(default=0.0, validator=_within(0, 1))
    partition: float = attrs.field(default=0.0, validator=_within(0, 1))
    longest_delay: float = attrs.field(default=1.0, validator=_within(0, 1e6))
    longest_pause: float = attrs.field(default=60.0, validator=_within(0, 1e6))


class Chance(random.Random):
    """Every choice that a simulation makes."""

    def __init__(self, seed: int, faults: Faults) -> None:
        super().__init__(seed)
        self.adopt(faults)

    def adopt(self, faults: Faults) -> None:
        self.faults = faults
        self._weights = [getattr(faults, fault) for fault in _FAULTS]
        self._chance_of_any = sum(self._weights)

    def next_fault(self) -> Fault | None:
        if self.random() >= self._chance_of_any:
            return None
        return self.choices(_FAULTS, self._weights)[0]

    def latency(self) -> float:
        return self._duration(self.faults.delay, self.faults.longest_delay)

    def job_lag(self) -> float:
        """Bounded, as a hung local device is the one thing that may delay an outcome."""
        return self._duration(self.faults.slow_copy, min(self.faults.longest_delay, LONGEST_JOB_LAG_SECONDS))

    def length_of_a_pause(self) -> float:
        return self._up_to(self.faults.longest_pause)

    def _duration(self, chance_of_delay: float, longest: float) -> float:
        usual = USUAL_SECONDS * (0.1 + 1.8 * self.random())
        return usual + self._up_to(longest) if self.random() < chance_of_delay else usual

    def _up_to(self, longest: float) -> float:
        """Mostly short, yet often enough near the longest."""
        return longest * self.random() ** 3
