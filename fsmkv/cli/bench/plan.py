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
    FSMKV_TCP_FAR_OFF,
    IPERF,
    Contender,
    Entrant,
    Medium,
    family_of,
)
from fsmkv.cli.bench.errors import UnusableError
from fsmkv.cli.bench.running.heat import Heat
from fsmkv.cli.bench.trials.daemon import DaemonTrial
from fsmkv.cli.bench.trials.delay import DelayTrial, IperfTrial
from fsmkv.cli.bench.trials.layerwise import LayerwiseTrial
from fsmkv.cli.bench.trials.replaying import ReplayTrial
from fsmkv.cli.bench.trials.responsiveness.blocks import BlocksTrial
from fsmkv.cli.bench.trials.responsiveness.calls import CallsTrial, SubmitTrial
from fsmkv.cli.bench.trials.responsiveness.flight import FlightTrial
from fsmkv.cli.bench.trials.responsiveness.gil import GilTrial
from fsmkv.cli.bench.trials.responsiveness.idle import IdleTrial
from fsmkv.cli.bench.trials.responsiveness.scale import ScaleTrial
from fsmkv.cli.bench.trials.responsiveness.tail import TailTrial
from fsmkv.cli.bench.trials.speed import SpeedTrial
from fsmkv.cli.bench.trials.trial import Trial


@attrs.frozen
class Measurement:
    trial: Callable[[Any], Trial[Any]]
    open_to: Sequence[Entrant]
    rounds: int = 5


def _on_d(contender: Contender) -> SpeedTrial:
    takes_seconds = contender.name in ("nixl-tcp", "mooncake-tcp")
    return SpeedTrial(
        contender, attrs.evolve(workloads.D, transfers_per_turn=1) if takes_seconds else workloads.D
    )


def _calls(contender: Contender) -> Trial[Any]:
    return CallsTrial(contender) if contender is FSMKV_SHM else SubmitTrial(contender)


def _delay(entrant: Entrant) -> Trial[Any]:
    return DelayTrial(entrant) if isinstance(entrant, Contender) else IperfTrial(entrant)


def _named(*names: str) -> list[Contender]:
    return [each for each in CONTENDERS if each.name in names or family_of(each.name) in names]


_BUILT_IN = FSMKV_SHM, FSMKV_TCP
_SWEPT = _named("memcpy", "fsmkv-shm", "fsmkv-registered", "ucx-c", "fsmkv-tcp", "sockets")

MEASUREMENTS = {
    "A": Measurement(partial(SpeedTrial, workload=workloads.A), CONTENDERS),
    "B": Measurement(partial(SpeedTrial, workload=workloads.B), CONTENDERS),
    "C": Measurement(partial(SpeedTrial, workload=workloads.C), CONTENDERS),
    "D": Measurement(_on_d, CONTENDERS),
    **{
        name: Measurement(partial(SpeedTrial, workload=workload), _SWEPT, rounds=3)
        for name, workload in workloads.SWEEP.items()
    },
    "calls": Measurement(_calls, _named("fsmkv-shm", "nixl-shm")),
    "flight": Measurement(FlightTrial, [*_BUILT_IN, *_named("nixl-shm", "nixl-tcp")]),
    "gil": Measurement(GilTrial, _BUILT_IN),
    "tail": Measurement(TailTrial, _BUILT_IN),
    "delay": Measurement(_delay, (FSMKV_TCP_FAR_OFF, *IPERF), rounds=3),
    "blocks": Measurement(BlocksTrial, _BUILT_IN),
    "scale": Measurement(ScaleTrial, _BUILT_IN, rounds=3),
    "idle": Measurement(IdleTrial, _BUILT_IN, rounds=3),
    "layerwise": Measurement(LayerwiseTrial, _BUILT_IN),
    "replay": Measurement(ReplayTrial, (FSMKV_RECORDED,), rounds=1),
    "daemon": Measurement(DaemonTrial, (FSMKV_SHM,)),
}


def plan(
    workload_names: Sequence[str], contender_names: Sequence[str], rounds: int | None = None
) -> list[Heat]:
    """One heat for each workload and medium. Naming no workloads, or no contenders, chooses them all."""
    workload_choices = {name: [name] for name in MEASUREMENTS} | {"sweep": list(workloads.SWEEP)}
    chosen_workloads = choose("workload", workload_names, workload_choices)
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
    for contender in (*CONTENDERS, *IPERF):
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
