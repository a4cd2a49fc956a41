"""The names of the invariants, and the record of one that was broken."""

import attrs

ONE_OUTCOME = "One outcome"
RIGHT_BYTES = "Success means the right bytes"
BLOCKS_BACK = "An outcome hands the blocks back"
STOPS_ALONE = "Stopping needs no peer"
WRITTEN_FIRST = "Nothing is read before it is declared written"
ALONG_ROWS = "States move only along rows"
NAMES_THE_KEY = "A failure's reason names the key"
ONE_VERDICT = "A group has one verdict"


@attrs.frozen
class Breach:
    """An `invariant` that a `process` broke at the `event` of that number, with the `detail` in words."""

    process: str
    event: int
    invariant: str
    detail: str

    def __str__(self) -> str:
        return f"{self.process}, event {self.event}: {self.detail}. ({self.invariant}.)"


def jump(machine: str, entity: int, source: str, was: str) -> str:
    """The detail of a breach of `ALONG_ROWS`."""
    return f"{machine} {entity} stepped from {source.upper()} while it was in {was.upper()}"
