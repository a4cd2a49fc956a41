"""Checks several engines: each alone, and what they said to each other."""

from fsmkv.trace.checking.breach import Breach
from fsmkv.trace.checking.engine import EngineCheck
from fsmkv.trace.checking.pairing import Pairing
from fsmkv.trace.format import Header

MAX_BREACHES = 1000


class Checker:
    def __init__(self) -> None:
        self.breaches: list[Breach] = []
        self.pairing = Pairing()

    def add_engine(self, header: Header, name: str = "") -> EngineCheck:
        """Start on one engine. Do so for all before they talk to each other."""
        return EngineCheck(header, name or header.address, self.pairing, self.note)

    def finish(self) -> list[Breach]:
        self.pairing.finish()
        return self.breaches

    def note(self, breach: Breach) -> None:
        if len(self.breaches) < MAX_BREACHES:
            self.breaches.append(breach)
