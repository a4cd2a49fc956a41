"""Between rounds: nothing may be held, and each rank must be the size that it was after the warm-up."""

import os
import re
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fsmkv.cli import units
from fsmkv.cli.run.messages import Holdings, LetGo
from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.routing.ranks import RankLostError, ask_all
from fsmkv.cli.run.sides import Place
from fsmkv.cli.run.soak.fleet import Fleet
from fsmkv.cli.run.summary import Check, Usage
from fsmkv.entities.limits import MAX_REMEMBERED_KEYS, MEMORY_OF_A_FAILURE_SECONDS

MEMORY_SLACK_BYTES = 8 << 20
BYTES_A_REMEMBERED_FAILURE = 5 << 10

SETTLE_SECONDS = 10.0
STEADY_SECONDS = 0.25


class Allowance:
    """How far a rank's memory may grow: by some slack, and by the failures that its engine must remember."""

    def __init__(self) -> None:
        self.nbytes = MEMORY_SLACK_BYTES
        self._failed_at: deque[float] = deque(maxlen=MAX_REMEMBERED_KEYS)

    def note_failure(self, now: float) -> None:
        self._failed_at.append(now)
        while self._failed_at[0] < now - MEMORY_OF_A_FAILURE_SECONDS:
            self._failed_at.popleft()
        # It never shrinks, as an allocator seldom gives memory back.
        self.nbytes = max(self.nbytes, MEMORY_SLACK_BYTES + len(self._failed_at) * BYTES_A_REMEMBERED_FAILURE)


class Auditor:
    def __init__(self, plan: Plan, fleet: Fleet) -> None:
        self.growth = Usage(0, 0, 0, 0)
        """The most that any rank has shown."""
        self.allowance = Allowance()
        self._plan = plan
        self._fleet = fleet
        self._baselines: dict[Place, Usage] = {}

    def audit(self) -> Iterator[tuple[Check, str]]:
        """The breaches. No request may be in flight. Raises `RankLostError`."""
        # Memory is measured while the links stand, as what one of them has gathered would go with it.
        memory = {place: self._usage(place).memory_bytes for place in self._fleet.pids}
        for rank, holdings in ask_all(self._plan, self._fleet.ranks, LetGo(), Holdings).items():
            for name, count in msgspec.structs.asdict(holdings).items():
                if count:
                    yield (
                        Check.HELD,
                        f"{rank.place} is left with {units.count(count, name.removesuffix('s'))}",
                    )
        if not self._baselines:
            for place, usage in self._steady_usages().items():
                self._baselines[place] = msgspec.structs.replace(usage, memory_bytes=memory[place])
            return
        for place, baseline in self._baselines.items():
            usage = msgspec.structs.replace(self._settled_usage(place), memory_bytes=memory[place])
            yield from self._compare(place, baseline, usage)

    def _compare(self, place: Place, baseline: Usage, usage: Usage) -> Iterator[tuple[Check, str]]:
        for name in Usage.__struct_fields__:
            before, now = getattr(baseline, name), getattr(usage, name)
            setattr(self.growth, name, max(getattr(self.growth, name), now - before))
            check = Check(name.removesuffix("_bytes"))
            if check is Check.MEMORY and now - before > self.allowance.nbytes:
                yield check, f"{place} grew from {units.size(before)} to {units.size(now)}"
            elif check is not Check.MEMORY and now > before:
                yield check, f"{place} went from {before} {name} to {now}"

    def _steady_usages(self) -> dict[Place, Usage]:
        """A link's last descriptors close a moment after its unlink has ended."""
        earlier = None
        while True:
            usages = {place: self._usage(place) for place in self._fleet.pids}
            counts = [_counts(usage) for usage in usages.values()]
            if counts == earlier:
                return usages
            earlier = counts
            time.sleep(STEADY_SECONDS)

    def _settled_usage(self, place: Place) -> Usage:
        deadline, limits = time.monotonic() + SETTLE_SECONDS, _counts(self._baselines[place])
        while True:
            usage = self._usage(place)
            is_flat = all(count <= limit for count, limit in zip(_counts(usage), limits, strict=True))
            if is_flat or time.monotonic() > deadline:
                return usage
            time.sleep(0.01)

    def _usage(self, place: Place) -> Usage:
        try:
            return usage_of(self._fleet.pids[place])
        except (OSError, KeyError):  # A process that has just died has a status, but no memory in it.
            raise RankLostError(self._fleet[place].obituary()) from None


def usage_of(pid: int) -> Usage:
    """By the kernel's account, and not the process's own."""
    folder = Path(f"/proc/{pid}")
    status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
    return Usage(
        memory_bytes=(int(status["RssAnon"]) + int(status["VmSwap"])) << 10,
        descriptors=len(os.listdir(folder / "fd")),
        threads=int(status["Threads"]),
        segments=len(re.findall(rb"(?m)^\S+ ...s .* /(?:dev/|memfd:|SYSV)", (folder / "maps").read_bytes())),
    )


def _counts(usage: Usage) -> tuple[int, int, int]:
    return usage.descriptors, usage.threads, usage.segments
