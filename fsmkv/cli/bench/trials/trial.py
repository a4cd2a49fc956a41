"""What a measurement asks of one contender."""

from collections.abc import Generator
from multiprocessing.connection import Connection
from typing import Protocol, TypeVar

from fsmkv.cli.bench.contenders import Entrant
from fsmkv.cli.bench.reporting.figures import Figures

Sample = TypeVar("Sample")


class Trial(Protocol[Sample]):
    """The scripts of a prefill and a decode process. Each is given a connection to the other."""

    @property
    def contender(self) -> Entrant: ...

    @property
    def pool_bytes(self) -> int:
        """The memory that the caches of both sides take together."""

    def prefill(self, decode: Connection) -> None:
        """Answer `decode` until it hangs up."""

    def decode(self, prefill: Connection) -> Generator[Sample, None, None]:
        """Take turns for as long as asked, yielding what each measured. Both sides idle between turns."""

    def summarise(self, samples: list[Sample]) -> Figures: ...
