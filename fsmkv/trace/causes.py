"""Says what held an attempt up: whose call it awaited, and which of its processes did not run."""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsmkv.handlers.reasons import duration
from fsmkv.trace import wording
from fsmkv.trace.rerun import Process
from fsmkv.trace.stalls import LEAST_STALL_SECONDS, MAX_STALLS, Stall
from fsmkv.trace.story import BEFORE_THE_TRACE, Story

MAX_CAUSES = 4  # of each sort, in one attempt

_LEAST_SHARE = 0.1  # of an operation's time, for a wait to be worth a sentence
_BLUR_SECONDS = 0.1  # how well a stall's start is known


class PlacedStall(NamedTuple):
    """On the axis that all processes share."""

    start: float
    process: Process
    stall: Stall

    def overlap(self, start: float, end: float) -> float:
        return min(end, self.start + self.stall.seconds) - max(start, self.start)


class _Delay(NamedTuple):
    story: Story
    seconds: float
    awaited: str
    is_own: bool  # it awaited its own caller, and not a peer


class Causes:
    """For the processes of one replay."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes = {process.incarnation: process for process in processes}
        placed = (PlacedStall(s.began_at + p.clock_offset, p, s) for p in processes for s in p.stalls)
        self.stalls = sorted(placed, key=lambda each: each.start)
        self._longest = max((each.stall.seconds for each in self.stalls), default=0.0)
        self.stalls = [each for each in self.stalls if not self._is_explained(each)]

    def between(self, since: float, until: float) -> list[PlacedStall]:
        return [each for each in self.stalls if each.overlap(since, until) >= 0]

    def start_of(self, story: Story) -> float:
        return story.began_at + self._processes[story.incarnation].clock_offset

    def of(self, stories: Sequence[Story]) -> list[str]:
        """A sentence for each thing that held up these sides of one attempt, the stalls first."""
        stalls = self._stalls_of(stories)
        longest = heapq.nlargest(MAX_CAUSES, stalls, key=lambda each: each.stall.seconds)
        sentences = [self.sentence(each) for each in stalls if each in longest]
        if len(stalls) > len(longest):
            sentences.append(f"Those are the longest of {len(stalls):,} stalls.")
        stalled = {each.stall.incarnation or each.process.incarnation for each in stalls}
        cleared: dict[str, None] = {}
        for story, seconds, awaited, is_own in self._longest_delays(stories):
            sentences.append(f"{story.process} waited {duration(seconds)} for {awaited}.")
            may_have_stalled = story.incarnation in stalled or not self._has_every_stall(story)
            if is_own and seconds >= LEAST_STALL_SECONDS and not may_have_stalled:
                cleared[story.process] = None
        sentences += (
            f"{name} ran normally meanwhile, so its caller's own work was slow." for name in cleared
        )
        return sentences

    def sentence(self, placed: PlacedStall) -> str:
        name, stall = placed.process.name, placed.stall
        when = f"{duration(stall.seconds)} from {wording.moment(placed.start)}"
        if stall.kind == "frozen":
            return f"{name} was frozen for {when}, as by SIGSTOP or a lack of CPU. No thread of it ran."
        if stall.kind == "python":
            return f"The Python of {name} was stalled for {when}, as by a held GIL. Its other threads ran."
        peer = self._name(stall.incarnation, stall.peer)
        return f"{peer} did not answer {name} for at least {when}: it was frozen or cut off."

    def _has_every_stall(self, story: Story) -> bool:
        """Some may have gone with a file that was deleted, or have been too short to keep."""
        process = self._processes[story.incarnation]
        began_in_the_trace = story.states[0].trigger != BEFORE_THE_TRACE
        return process.is_watched and began_in_the_trace and len(process.stalls) < MAX_STALLS

    def _longest_delays(self, stories: Sequence[Story]) -> list[_Delay]:
        """Those for a peer, and then those for a side's own caller, which may explain them."""
        delays = (delay for story in stories for delay in self._delays(story))
        long = [each for each in delays if each.seconds > _LEAST_SHARE * each.story.seconds]
        long.sort(key=lambda each: each.seconds, reverse=True)
        for_peers, for_callers = ([each for each in long if each.is_own is it] for it in (False, True))
        return for_peers[:MAX_CAUSES] + for_callers[:MAX_CAUSES]

    def _delays(self, story: Story) -> Iterator[_Delay]:
        if seconds := wording.totals(story.states).get("AWAITED"):
            yield _Delay(story, seconds, "its own caller's offer()", is_own=True)
        for wait in story.waits:
            whose = self._name(wait.incarnation, wait.peer) if wait.peer else "its own caller"
            awaited = f"{whose}'s ready(){' or GPU event' * wait.has_events}"
            yield _Delay(story, wait.seconds, awaited, is_own=not wait.peer)

    def _name(self, incarnation: str, address: str) -> str:
        return self._processes[incarnation].name if incarnation in self._processes else address

    def _stalls_of(self, stories: Sequence[Story]) -> list[PlacedStall]:
        if not self.stalls:
            return []
        own = {story.incarnation for story in stories}
        incarnations = own | {wait.incarnation for story in stories for wait in story.waits}
        addresses = {address for story in stories for address in wording.peers(story)}

        def concerns_them(process: Process, stall: Stall) -> bool:
            if stall.kind == "silent":
                return process.incarnation in own and (
                    stall.incarnation in incarnations or stall.peer in addresses
                )
            return process.incarnation in incarnations or process.address in addresses

        start = min(map(self.start_of, stories))
        end = max(self.start_of(story) + story.seconds for story in stories)
        return [each for each in self._during(start, end) if concerns_them(each.process, each.stall)]

    def _during(self, start: float, end: float) -> Iterator[PlacedStall]:
        first, past = (
            bisect.bisect(self.stalls, time, key=lambda each: each.start)
            for time in (start - self._longest, end)
        )
        return (each for each in self.stalls[first:past] if each.overlap(start, end) > _BLUR_SECONDS)

    def _is_explained(self, placed: PlacedStall) -> bool:
        """Whether this is a peer's silence, and that peer's own trace says that it was frozen."""
        start, end = placed.start, placed.start + placed.stall.seconds
        return placed.stall.kind == "silent" and any(
            each.stall.kind == "frozen"
            and each.process.incarnation == placed.stall.incarnation
            and each.overlap(start, end) > placed.stall.seconds / 2
            for each in self._during(start, end)
        )
