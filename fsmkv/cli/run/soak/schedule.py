"""Which fault strikes whom, and at which request. The seed alone decides."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from fsmkv.cli.run.plan import Options
from fsmkv.cli.run.sides import Place, Role

WARM_UP_SHARE = 0.05
LAST_CALM_SHARE = 0.1
REQUESTS_A_CANCEL = 200
REQUESTS_A_CUT = 1000
SHORTEST_ABSENCE_SECONDS = 0.01
LONGEST_DEATH_SECONDS = 4.0  # longer than a transfer redials
LONGEST_PAUSE_SECONDS = 10.0  # longer than a peer may be silent


@attrs.frozen
class Kill:
    place: Place
    seconds: float
    """Until it is started again."""


@attrs.frozen
class Pause:
    place: Place
    seconds: float


@attrs.frozen
class Cut:
    place: Place
    choice: int
    """Of the connection or peer, among those that the rank then has."""
    by_unlinking: bool


@attrs.frozen
class Cancel:
    place: Place
    choice: int
    """Of the operation, among those that the rank then has open."""


Fault = Kill | Pause | Cut | Cancel


class Blow(NamedTuple):
    after: int
    """How many requests the ranks have been given by then."""
    fault: Fault


@attrs.frozen
class Round:
    """Once the requests before `calm_from` have ended, the rest, up to `stop`, must all succeed."""

    blows: Sequence[Blow]
    calm_from: int
    stop: int


def rounds(options: Options, requests: int) -> Iterator[Round]:
    """One with no fault comes first, and one last."""
    chance = random.Random(f"faults {options.seed}")
    first, last = round(requests * WARM_UP_SHARE), round(requests * (1 - LAST_CALM_SHARE))
    bounds = [first + (last - first) * number // options.faults for number in range(options.faults + 1)]
    yield Round((), 0, first)
    for (start, stop), fault in zip(
        itertools.pairwise(bounds), _process_faults(options, chance), strict=False
    ):
        # The process fault is last, so that it is still in every rank's trace when the round ends.
        calm_from = stop - min(2 * options.in_flight, (stop - start) // 4)
        climax = calm_from - chance.randint(0, (stop - calm_from) // 2)
        lesser = _lesser_faults(options, chance, stop - start)
        blows = sorted(
            (Blow(chance.randrange(start + 1, climax), it) for it in lesser), key=lambda it: it.after
        )
        yield Round([*blows, Blow(climax, fault)], calm_from, stop)
    yield Round((), last, requests)


def _process_faults(options: Options, chance: random.Random) -> Iterator[Kill | Pause]:
    """They take turns. A side of several ranks has one that is never killed, in which a leak can build up."""
    everyone = options.places(*Role)
    spared = [chance.choice(options.places(role)) for role in Role if options.side(role).ranks > 1]
    mortals = [place for place in everyone if place not in spared]
    while True:
        yield Kill(chance.choice(mortals), _absence(chance, LONGEST_DEATH_SECONDS))
        yield Pause(chance.choice(everyone), _absence(chance, LONGEST_PAUSE_SECONDS))


def _absence(chance: random.Random, longest: float) -> float:
    """Each order of magnitude is as likely as the next."""
    return float(SHORTEST_ABSENCE_SECONDS * (longest / SHORTEST_ABSENCE_SECONDS) ** chance.random())


def _lesser_faults(options: Options, chance: random.Random, requests: int) -> Iterator[Cut | Cancel]:
    everyone = options.places(*Role)
    for _ in range(-(-requests // REQUESTS_A_CUT)):
        yield Cut(chance.choice(everyone), chance.getrandbits(16), by_unlinking=chance.random() < 0.25)
    for _ in range(-(-requests // REQUESTS_A_CANCEL)):
        yield Cancel(chance.choice(everyone), chance.getrandbits(16))
