"""From the names on the command line to the heats of a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import attrs

from fsmkv.cli.bench import workloads
from fsmkv.cli.bench.contenders import (
    CONTENDERS,
    FSMKV_RECORDED,
    FSMKV_SHM,
    FSMKV_TCP,
    Contender,
    Medium,
    family_of,
)
from fsmkv.cli.bench.daemon import DaemonTrial
from fsmkv.cli.bench.errors import UnusableError
from fsmkv.cli.bench.heat import Heat
from fsmkv.cli.bench.layerwise import LayerwiseTrial
from fsmkv.cli.bench.replaying import ReplayTrial
from fsmkv.cli.bench.scale import ScaleTrial
from fsmkv.cli.bench.speed import SpeedTrial
from fsmkv.cli.bench.trial import Trial


@attrs.frozen
class Measurement:
    trial: Callable[[Contender], Trial[Any]]
    open_to: Sequence[Contender]
    rounds: int = 5


# Mooncake's queue cannot be made long enough.
_TAKE_65536_PIECES = [each for each in CONTENDERS if family_of(each.name) != "mooncake"]

MEASUREMENTS = {
    "A": Measurement(partial(SpeedTrial, workload=workloads.A), CONTENDERS),
    "B": Measurement(partial(SpeedTrial, workload=workloads.B), CONTENDERS),
    "C": Measurement(partial(SpeedTrial, workload=workloads.C), CONTENDERS),
    "D": Measurement(partial(SpeedTrial, workload=workloads.D), _TAKE_65536_PIECES),
    "layerwise": Measurement(LayerwiseTrial, (FSMKV_SHM, FSMKV_TCP)),
    "scale": Measurement(ScaleTrial, (FSMKV_SHM, FSMKV_TCP), rounds=1),  # A turn is thousands of operations.
    "replay": Measurement(ReplayTrial, (FSMKV_RECORDED,), rounds=1),
    "daemon": Measurement(DaemonTrial, (FSMKV_SHM,)),
}


def plan(
    workload_names: Sequence[str], contender_names: Sequence[str], rounds: int | None = None
) -> list[Heat]:
    """One heat for each workload and medium. Naming no workloads, or no contenders, chooses them all."""
    chosen_workloads = choose("workload", workload_names, {name: [name] for name in MEASUREMENTS})
    chosen_contenders = choose("contender", contender_names, _contender_choices())

    heats = []
    for name in chosen_workloads:
        measurement = MEASUREMENTS[name]
        entrants = [contender for contender in measurement.open_to if contender.name in chosen_contenders]
        if workload_names and not entrants:
            needed = " or ".join(contender.name for contender in measurement.open_to)
            raise UnusableError(f"workload {name} needs {needed} among the contenders")
        for medium in get_args(Medium):
            if trials := [measurement.trial(entrant) for entrant in entrants if entrant.medium == medium]:
                heats.append(Heat(name, trials, rounds or measurement.rounds))
    return heats


def _contender_choices() -> dict[str, list[str]]:
    choices: dict[str, list[str]] = {}
    for contender in CONTENDERS:
        choices.setdefault(family_of(contender.name), []).append(contender.name)
        choices[contender.name] = [contender.name]
    return choices


def choose(kind: str, lists: Iterable[str], choices: Mapping[str, list[str]]) -> list[str]:
    """What the words of comma-separated lists stand for, in any letter case, and each once."""
    meanings = {word.casefold(): names for word, names in choices.items()}
    words = [word.strip() for listed in lists for word in listed.split(",")] or list(choices)
    for word in words:
        if word.casefold() not in meanings:
            raise UnusableError(f"there is no {kind} {word!r}; choose from {', '.join(choices)}")
    return list(dict.fromkeys(name for word in words for name in meanings[word.casefold()]))
