"""What became of one operation: its states, the time in each, and how it ended or waits."""

import attrs

from fsmkv.entities.outcome import Outcome

MAX_STAGES_IN_A_STORY = 1024

AttemptName = tuple[str, int]  # the receiver's incarnation, and its number for the pull


@attrs.define
class Stage:
    """The `seconds` that an operation spent in a `state`, to which `trigger` led it at `began_at`."""

    state: str
    trigger: str
    began_at: float
    seconds: float = 0.0


@attrs.define(eq=False)
class Story:
    """One operation on `key` in one `process`: its `peer`, its `stages`, and its `outcome` if it has one.

    `began_at` and `ended_at` are on the clock of that `incarnation` of the engine. If it is still open, the
    latter is the end of the trace, and `waits_for` says what it lacks. Other fields serve the replay.

    Besides the kinds of operation, `kind` can be "decline" or "refuse", which are over at once, or
    "unoffered" for a key that peers asked for or declined and this engine never offered; or "unexpected" for
    a push that it never expected.
    """

    process: str
    incarnation: str
    kind: str
    key: str
    began_at: float
    peer: str = ""
    stages: list[Stage] = attrs.Factory(list)
    attempts: list[AttemptName] = attrs.Factory(list)  # shared with the other side's story
    ended_at: float = 0.0
    outcome: Outcome | None = None
    waits_for: str | None = None
    lacks_ready: bool = False
    has_asked: bool = False
    is_for_a_group: bool = False

    @property
    def seconds(self) -> float:
        """From its call to its outcome, or to the end of the trace."""
        return self.ended_at - self.began_at

    @property
    def status(self) -> str:
        """The outcome's status; OPEN; or NONE for the kinds that have no outcome."""
        return self.outcome.status.name if self.outcome else "OPEN" if self.waits_for else "NONE"

    def enter(self, state: str, trigger: str, time: float) -> None:
        self.stop_clock(time)
        if len(self.stages) == MAX_STAGES_IN_A_STORY:  # a kept offer can change state for ever
            self.stages[-2].seconds += self.stages.pop().seconds
        self.stages.append(Stage(state, trigger, time))

    def stop_clock(self, time: float) -> None:
        self.ended_at = time
        if self.stages:
            self.stages[-1].seconds = time - self.stages[-1].began_at
