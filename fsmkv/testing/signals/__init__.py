"""A relay's core against simulated producers, which know what is really written."""

import random

from fsmkv.testing.signals.run import RelayRun
from fsmkv.testing.signals.slots import SlotsRun
from fsmkv.testing.signals.words import WordsRun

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
