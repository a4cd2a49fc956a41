"""Judges runs, recorded or simulated, by `specs/invariants.md`.

It sees only what goes into a core and what comes out, and keeps books of its own. It never consults a table
or a record, since those always agree with themselves.
"""

from fsmkv.trace.format import Header
from fsmkv.trace.join import Join
from fsmkv.trace.watch import Breach, Watch

MAX_BREACHES = 1000


class Checker:
    def __init__(self) -> None:
        self.breaches: list[Breach] = []
        self.join = Join()

    def watch(self, header: Header, name: str = "") -> Watch:
        """Start on one engine. Do so for all before they talk to each other."""
        return Watch(header, name or header.address, self.join, self.note)

    def finish(self) -> list[Breach]:
        self.join.finish()
        return self.breaches

    def note(self, breach: Breach) -> None:
        if len(self.breaches) < MAX_BREACHES:
            self.breaches.append(breach)
