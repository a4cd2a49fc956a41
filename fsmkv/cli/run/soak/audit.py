"""Between rounds: nothing may be held, and each rank must be the size that it was after the warm-up."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fsmkv.cli.run import units
from fsmkv.cli.run.messages import Holdings, LetGo
from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.ranks import RankLostError, ask_all
from fsmkv.cli.run.sides import Place
from fsmkv.cli.run.soak.fleet import Fleet
from fsmkv.cli.run.summary import Check, Usage

MAX_MEMORY_GROWTH_BYTES = 12 << 20
"""Room for the engine's bounded tables to fill, and for the allocator's own slack."""

SETTLE_SECONDS = 10.0
STEADY_SECONDS = 0.25


class Auditor:
    def __init__(self, plan: Plan, fleet: Fleet) -> None:
        self.growth = Usage(0, 0, 0, 0)
        """The most that any rank has shown."""
        self._plan = plan
        self._fleet = fleet
        self._baselines: dict[Place, Usage] = {}

    def audit(self) -> Iterator[tuple[Check, str]]:
        """The breaches. No request may be in flight. Raises `RankLostError`."""
        # Memory is measured while the links stand, as what one of them has gathered would go with it.
        memory = {place: self._usage(place).memory for place in self._fleet.pids}
        for rank, holdings in ask_all(self._plan, self._fleet.ranks, LetGo(), Holdings).items():
            for name, count in msgspec.structs.asdict(holdings).items():
                if count:
                    yield (
                        Check.HELD,
                        f"{rank.place} is left with {units.count(count, name.removesuffix('s'))}",
                    )
        if not self._baselines:
            for place, usage in self._steady_usages().items():
                self._baselines[place] = msgspec.structs.replace(usage, memory=memory[place])
            return
        for place, baseline in self._baselines.items():
            usage = msgspec.structs.replace(self._settled_usage(place), memory=memory[place])
            yield from self._compare(place, baseline, usage)

    def _compare(self, place: Place, baseline: Usage, usage: Usage) -> Iterator[tuple[Check, str]]:
        for name in Usage.__struct_fields__:
            before, now = getattr(baseline, name), getattr(usage, name)
            setattr(self.growth, name, max(getattr(self.growth, name), now - before))
            check = Check(name)
            if check is Check.MEMORY and now - before > MAX_MEMORY_GROWTH_BYTES:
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
        memory=(int(status["RssAnon"]) + int(status["VmSwap"])) << 10,
        descriptors=len(os.listdir(folder / "fd")),
        threads=int(status["Threads"]),
        segments=len(re.findall(rb"(?m)^\S+ ...s .* /(?:dev/|memfd:|SYSV)", (folder / "maps").read_bytes())),
    )


def _counts(usage: Usage) -> tuple[int, int, int]:
    return usage.descriptors, usage.threads, usage.segments
