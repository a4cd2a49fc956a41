"""Suggests keys for one that was mistyped, at little cost to the replay."""

import difflib
from collections import deque

MAX_CANDIDATES = 2_000
MAX_COMPARED_CHARACTERS = 100  # comparing is quadratic
MAX_SUGGESTIONS = 3


class NearKeys:
    """Any key that contains the wanted one is a candidate, and so are the latest."""

    def __init__(self, wanted: str) -> None:
        self.wanted = wanted
        self._folded = wanted.strip().casefold()
        self._containing: set[str] = set()
        self._latest: deque[str] = deque(maxlen=MAX_CANDIDATES)

    def add(self, key: str) -> None:
        self._latest.append(key)
        if len(self._containing) < MAX_CANDIDATES and self._folded in key.casefold():
            self._containing.add(key)

    def best(self) -> list[str]:
        if self._containing:
            return sorted(self._containing, key=lambda key: (len(key), key))[:MAX_SUGGESTIONS]
        by_start = {key.casefold()[:MAX_COMPARED_CHARACTERS]: key for key in self._latest}
        matches = difflib.get_close_matches(self._folded[:MAX_COMPARED_CHARACTERS], by_start, MAX_SUGGESTIONS)
        return [by_start[match] for match in matches]
