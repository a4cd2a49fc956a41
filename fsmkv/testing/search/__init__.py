"""An exhaustive search of every interleaving of the production handlers, for one P and one D."""

from collections.abc import Iterable

from fsmkv.testing.search.configurations import FULL, QUICK, Configuration
from fsmkv.testing.search.explorer import Exploration, explore

__all__ = ["FULL", "QUICK", "Configuration", "Exploration", "explore", "search"]


def search(configurations: Iterable[Configuration] = QUICK) -> list[Exploration]:
    return [explore(configuration) for configuration in configurations]
