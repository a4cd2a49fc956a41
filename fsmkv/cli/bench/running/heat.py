"""Runs trials side by side, so that a change in the machine's speed falls on all of them alike."""

import contextlib
import random
from typing import Any

import attrs

from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.reporting.figures import Absence, Figures
from fsmkv.cli.bench.running.pair import Pair
from fsmkv.cli.bench.trials.trial import Trial


@attrs.define
class Findings:
    figures: list[Figures] = attrs.field(factory=list)
    skipped: list[Absence] = attrs.field(factory=list)
    failed: list[Absence] = attrs.field(factory=list)

    def note_absence(self, workload: str, trial: Trial[Any], error: TrialError | UnavailableError) -> None:
        absences = self.failed if isinstance(error, TrialError) else self.skipped
        absences.append(Absence(workload=workload, contender=trial.contender.name, reason=str(error)))


@attrs.frozen
class Heat:
    """The trials of one workload that are compared with each other. Only one heat's pools exist at a time."""

    workload: str
    trials: list[Trial[Any]]
    rounds: int

    def without_unavailable(self, findings: Findings) -> "Heat":
        available = []
        for trial in self.trials:
            try:
                trial.contender.require()
                available.append(trial)
            except UnavailableError as error:
                findings.note_absence(self.workload, trial, error)
        return attrs.evolve(self, trials=available)

    def run(self, findings: Findings) -> None:
        """Give each trial a turn to warm up, then one a round. One that fails drops out; the rest go on."""
        order = random.Random(0)
        with contextlib.ExitStack() as pairs:
            samples: dict[Pair[Any], list[Any]] = {
                pairs.enter_context(contextlib.closing(Pair(trial))): [] for trial in self.trials
            }
            for _ in range(1 + self.rounds):
                for pair in order.sample(list(samples), len(samples)):
                    try:
                        samples[pair].append(pair.take_turn())
                    except (TrialError, UnavailableError) as error:
                        findings.note_absence(self.workload, pair.trial, error)
                        pair.close()
                        del samples[pair]
        findings.figures += [pair.trial.summarise(timed) for pair, (_warm_up, *timed) in samples.items()]
