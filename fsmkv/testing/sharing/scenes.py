"""The scenes, and the search that puts each fault before each store of each process."""

from collections.abc import Iterator

import attrs

from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row, rows_taken
from fsmkv.testing.sharing.run import PATIENCE_SECONDS, Role, Run, Scene
from fsmkv.testing.sharing.scheduler import Fault

_LONG = 2.5 * PATIENCE_SECONDS

SCENES = (
    Scene(
        "two containers with one tgid, on two devices",
        [
            Role("one", 7, devices=0b11, ending="dies holding"),
            Role("other", 7, timeouts=(None, None, None)),
        ],
    ),
    Scene(
        "a plain worker dies holding the lock",
        [
            Role("plain", 10, "plain", ending="dies holding"),
            Role("ticketed", 11, devices=0b11, timeouts=(None, None), starts_after=0.01),
        ],
    ),
    Scene(
        "a crowd at the mailbox",
        [
            Role("first", 10, "plain", ending="leaves"),
            Role("second", 11, "plain", devices=0b10, is_visible=False),
            Role("on no device", 12, "plain", devices=0b100),
            Role("undecided", 13, "plain", ending="withdraws"),
        ],
    ),
    Scene("a false answer", [Role("confused", 10, "plain", ending="scribbles")]),
    Scene(
        "impatience",
        [
            Role("holder", 10, holds_for=0.05),
            Role("hasty", 11, timeouts=(0, 0.01, None), starts_after=0.02),
        ],
    ),
    Scene(
        "holders without slots",
        [
            Role("slow", 10, "intruder", holds_for=0.04),
            Role("stopped", 11, "intruder", devices=0b10, stops_for=_LONG, ending="dies holding"),
            Role("slower", 12, "intruder", holds_for=_LONG),
        ],
    ),
    Scene(
        "eviction before the daemon's patience ends",
        [Role("stopped", 10, stops_for=0.08, timeouts=(None, None)), Role("waiting", 11, starts_after=0.01)],
        evict_after=0.04,
    ),
    Scene(
        "eviction after it",
        [
            Role("stopped", 10, "plain", stops_for=_LONG),
            Role("resting", 11, devices=0b10, rests_for=_LONG, timeouts=(None, None)),
        ],
        evict_after=0.09,
    ),
)


@attrs.define
class Simulated:
    runs: int = 0
    rows: set[Row] = attrs.Factory(set)

    def __str__(self) -> str:
        return f"{self.runs:,} runs, with a fault at each store"


def simulate(seed: int, scenes: tuple[Scene, ...] = SCENES) -> Simulated:
    total = Simulated()
    for scene in scenes:
        for fault in _faults(scene, _run(scene, seed, None, total)):
            _run(scene, seed, fault, total)
    return total


def _faults(scene: Scene, steps: dict[str, int]) -> Iterator[Fault]:
    interruptible = {role.name for role in scene.roles if role.kind == "ticketed"}
    for victim, count in steps.items():
        for step in range(1, count + 1):
            yield Fault(victim, step, "kill")
            yield Fault(victim, step, "pause", _LONG)
            if victim in interruptible:
                yield Fault(victim, step, "interrupt")


def _run(scene: Scene, seed: int, fault: Fault | None, total: Simulated) -> dict[str, int]:
    run = Run(scene, seed, fault)
    try:
        return run.run()
    except Exception as problem:
        raise BreachError(f"{scene.name}, seed {seed}, {fault}: {problem!r}") from problem
    finally:
        total.runs += 1
        total.rows |= rows_taken(run.steps)
