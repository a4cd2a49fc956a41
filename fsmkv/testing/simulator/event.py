"""What a simulated engine takes as `after`."""

from collections.abc import Callable


class SimulatedEvent:
    """Made by `Simulation.event`. It stands for a GPU event, and passes when the test says so."""

    def __init__(self) -> None:
        self._is_over = False
        self._failure: str | None = None
        self._watchers: list[Callable[[str | None], object]] = []

    def complete(self, failure: str | None = None) -> None:
        """The work before the event is done; or, given a failure, the GPU has failed in that way."""
        if not self._is_over:
            self._is_over, self._failure = True, failure
            while self._watchers:
                self._watchers.pop(0)(failure)

    def _when_passed(self, report: Callable[[str | None], object]) -> None:
        if self._is_over:
            report(self._failure)
        else:
            self._watchers.append(report)
