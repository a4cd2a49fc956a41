"""What became of one operation: its states, the time in each, and how it ended or waits."""

import attrs

from fsmkv.entities.outcome import Outcome

MAX_STATES_IN_A_STORY = 1024

AttemptName = tuple[str, int]  # the receiver's incarnation, and its number for the pull


@attrs.define
class Stay:
    """The `seconds` that an operation spent in a `state`, to which `trigger` led it at `began_at`.

    Both names are those of the machine's table, as `Operation.state` gives them. If the trace begins after
    the step, `trigger` is "EARLIER EVENTS".
    """

    state: str
    trigger: str
    began_at: float
    seconds: float = 0.0


@attrs.define(eq=False)
class Story:
    """One operation on `key` in one `process`: its `peer`, its `states`, and its `outcome` if it has one.

    `began_at` and `ended_at` are on the clock of that `incarnation` of the engine. If it is still open, the
    latter is the end of the trace, and `waits_for` says what it lacks. `attempts` names each pull
    that it took part in, by incarnation and number, so the two sides of a transfer have one in common.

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
    states: list[Stay] = attrs.Factory(list)
    attempts: list[AttemptName] = attrs.Factory(list)
    ended_at: float = 0.0
    outcome: Outcome | None = None
    waits_for: str | None = None

    @property
    def seconds(self) -> float:
        """From its call to its outcome, or to the end of the trace."""
        return self.ended_at - self.began_at

    @property
    def status(self) -> str:
        """The outcome's status; OPEN; or NONE for the kinds that have no outcome."""
        return self.outcome.status.name if self.outcome else "OPEN" if self.waits_for else "NONE"


@attrs.define(eq=False)
class Draft(Story):
    """A story while it is being told."""

    lacks_ready: bool = False
    has_asked: bool = False
    is_for_a_group: bool = False

    def enter(self, state: str, trigger: str, time: float) -> None:
        self.stop_clock(time)
        if len(self.states) == MAX_STATES_IN_A_STORY:  # a kept offer can change state for ever
            self.states[-2].seconds += self.states.pop().seconds
        self.states.append(Stay(state.upper(), trigger.upper(), time))

    def stop_clock(self, time: float) -> None:
        self.ended_at = time
        if self.states:
            self.states[-1].seconds = time - self.states[-1].began_at
