"""Judges and explains the trace of a core that stands alone, as those in `fsmkv.node` do."""

from collections.abc import Callable, Iterable
from typing import Any

from fsmkv.entities.outcome import Outcome
from fsmkv.machines.table import Table
from fsmkv.trace.checking.breach import ALONG_ROWS, Breach, jump
from fsmkv.trace.format import Entry, Header
from fsmkv.trace.story import Draft, Story


class NodeCheck:
    """Tells a story of each entity from its steps. A subclass adds its core's invariants and words."""

    def __init__(
        self,
        header: Header,
        tables: Iterable[Table[Any, Any]],
        process: str,
        on_story: Callable[[Story], None],
        on_breach: Callable[[Breach], None],
    ) -> None:
        self.header = header
        self._process, self._on_story, self._on_breach = process, on_story, on_breach
        self._number, self._now = header.first, header.time
        self._lasting = {(t.name, state) for t in tables for (state, _), to in t.rows.items() if to != state}
        self._stories: dict[tuple[str, int], Draft] = {}  # by machine and entity
        for each in header.operations:
            story = self._begin(each.kind, each.entity, each.key, each.began_at)
            story.enter(each.state, "earlier events", each.began_at)
        self.start()

    def start(self) -> None:
        """Open the books that `judge` keeps. The trace may begin in the middle of a run."""

    def judge(self, entry: Entry) -> None:
        """Call `breach` for each invariant that the entry breaks."""

    def key(self, machine: str, entity: int, entry: Entry) -> str:
        """What `--key` calls an entity, given the first entry that shows it."""
        return f"{machine} {entity}"

    def outcome(self, story: Story, entry: Entry) -> Outcome | None:
        """Of a story that the entry ends, if it is one that can succeed or fail."""
        return None

    def awaited(self, story: Story) -> str | None:
        """What a story that the trace leaves unfinished waits for, if it is to be listed as open."""
        return None

    def breach(self, invariant: str, detail: str) -> None:
        self._on_breach(Breach(self._process, self._number, invariant, detail))

    def see(self, entry: Entry) -> None:
        self._number, self._now = entry.number, entry.time
        self.judge(entry)
        for machine, entity, source, trigger, destination in entry.steps:
            if (machine, source) not in self._lasting:
                continue  # a late event
            story = self._stories.get((machine, entity))
            if story is None:
                story = self._begin(machine, entity, self.key(machine, entity, entry), entry.time)
            elif (was := story.states[-1].state.lower()) != source:
                self.breach(ALONG_ROWS, jump(machine, entity, source, was))
            if (machine, destination) not in self._lasting:
                story.outcome = self.outcome(story, entry)
                self._end(machine, entity)
            elif source != destination or not story.states:
                story.enter(destination, trigger, entry.time)

    def finish(self) -> None:
        for (machine, entity), story in list(self._stories.items()):
            story.waits_for = self.awaited(story)
            self._end(machine, entity)

    def _begin(self, machine: str, entity: int, key: str, time: float) -> Draft:
        story = Draft(self._process, self.header.incarnation, machine, key, time)
        self._stories[machine, entity] = story
        return story

    def _end(self, machine: str, entity: int) -> None:
        story = self._stories.pop((machine, entity))
        story.stop_clock(self._now)
        self._on_story(story)
