"""Virtual time, and the processes that live in it."""

import heapq
import itertools
import math
from collections.abc import Callable

Action = Callable[[], object]


class Agenda:
    """What is due to happen, in order of time and then of scheduling. An action may itself call `run`."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Process | None, Action]] = []
        self._next_place = itertools.count().__next__

    def after(self, seconds: float, action: Action, process: "Process | None" = None) -> None:
        heapq.heappush(self._due, (self.now + seconds, self._next_place(), process, action))

    def run(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Let that much time pass, or less if `until` comes true. Says whether it did."""
        end, due = self.now + seconds, self._due
        while not until():
            if not due or due[0][0] > end:
                self.now = max(self.now, end)
                return False
            self.now, _, process, action = heapq.heappop(due)
            if process is None or process.is_running:
                action()
            elif process.is_alive:
                process.postponed.append(action)
        return True


class Process:
    """It has a clock of its own. Its actions wait while it is paused, and are dropped once it is dead."""

    def __init__(self, agenda: Agenda, clock_offset: float, clock_rate: float) -> None:
        self.is_alive = self.is_running = True
        self.postponed: list[Action] = []
        self._agenda = agenda
        self._offset, self._rate = clock_offset, clock_rate
        self._stopped_at = self._paused_until = self._time_paused = 0.0

    @property
    def clock(self) -> float:
        return self._offset + self._rate * self._agenda.now

    @property
    def uptime(self) -> float:
        """For how long it has been able to work, by its own clock."""
        return self._rate * ((self._agenda.now if self.is_running else self._stopped_at) - self._time_paused)

    def seconds_until(self, clock: float) -> float:
        return max(0.0, clock - self.clock) / self._rate

    def after(self, seconds: float, action: Action) -> None:
        self._agenda.after(seconds, action, self)

    def pause(self, seconds: float = math.inf) -> None:
        if self.is_running:
            self.is_running, self._stopped_at = False, self._agenda.now
        self._paused_until = max(self._paused_until, self._agenda.now + seconds)
        if seconds != math.inf:
            self._agenda.after(seconds, self._resume_if_due)

    def resume(self) -> None:
        if self.is_running or not self.is_alive:
            return
        self.is_running, self._paused_until = True, 0.0
        self._time_paused += self._agenda.now - self._stopped_at
        for action in self.postponed:
            self.after(0, action)
        self.postponed.clear()

    def kill(self) -> None:
        self.pause()
        self.is_alive = False
        self.postponed.clear()

    def _resume_if_due(self) -> None:
        if self._agenda.now >= self._paused_until:
            self.resume()
