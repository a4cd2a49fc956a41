"""The traces of the cores in `fsmkv.node`: how each kind is replayed, checked and explained.

An engine does not load this module.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from fsmkv.entities import daemon, locking, signals
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.signals import HALF_THE_STEPS, MAX_CHUNKS_REMEMBERED, STEPS, UNSET
from fsmkv.handlers import daemon as daemon_handlers
from fsmkv.handlers import locking as locking_handlers
from fsmkv.handlers import signals as relay_handlers
from fsmkv.machines.daemon import DEVICE_LOCK, LIVENESS, MAILBOX
from fsmkv.machines.signals import LAYER_SIGNAL
from fsmkv.machines.table import Table
from fsmkv.trace.check import ALONG_ROWS, ONE_OUTCOME, Breach, jump
from fsmkv.trace.format import Entry, Header, OpenOperation
from fsmkv.trace.kinds import Kind
from fsmkv.trace.story import BEFORE_THE_TRACE, Draft, Story

ONE_OWNER = "A slot has one owner"
ONLY_FROM_THE_GONE = "A slot is taken only from a worker that is gone"
GRANTED_WHEN_TAKEN = "A lock is granted only when it has been taken"
SIGNALLED_FIRST = "No layer is declared before it is signalled"

_AWAITED = {
    "WAITING": "prefill's first signal",
    "STREAMING": "the signal for its next layer",
    "PAUSED": "prefill's next chunk",
}

_FollowCall = signals.StepFollowed | signals.SlotFollowed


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
            story.enter(each.state, BEFORE_THE_TRACE, each.began_at)
        self.start()

    def start(self) -> None:
        """Set up what `check_entry` remembers. The trace may begin in the middle of a run."""

    def check_entry(self, entry: Entry) -> None:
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
        self.check_entry(entry)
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


class DaemonCheck(NodeCheck):
    """It knows nothing of the slots that were filled before its trace began."""

    def start(self) -> None:
        self._owners: dict[int, daemon.WorkerName] = {}
        self._members: dict[int, daemon.WorkerName] = {}
        self._unseen: set[int] = set()

    def check_entry(self, entry: Entry) -> None:
        match entry.event:
            case daemon.SlotSeen(slot, name):
                self._owners.pop(slot, None)
                if name:
                    self._owners[slot] = name
            case daemon.Unseen(member):
                self._unseen.add(member)
        for effect in entry.effects:
            self._check_effect(entry.event, effect)

    def key(self, machine: str, entity: int, entry: Entry) -> str:
        if machine == MAILBOX.name:
            return machine
        return str(self._members[entity].tgid) if entity in self._members else f"member {entity}"

    def _check_effect(self, event: object, effect: object) -> None:
        match effect:
            case daemon.Track(member, name):
                self._members[member] = name
            case daemon.Assign(slot, name):
                if slot in self._owners:
                    self.breach(ONE_OWNER, f"slot {slot} went to {name.tgid} from {self._owners[slot].tgid}")
                self._owners[slot] = name
            case daemon.Respond(name, slot) if self._owners.get(slot, name) != name:
                self.breach(ONE_OWNER, f"{name.tgid} was told of slot {slot}, which is another's")
            case daemon.Vacate(slot):
                self._owners.pop(slot, None)
            case daemon.Untrack(member) if member in self._members:
                name = self._members.pop(member)
                may_be_silenced = member in self._unseen or self.header.settings.evict_after is not None
                if isinstance(event, daemon.DaemonTick) and not may_be_silenced:
                    self.breach(ONLY_FROM_THE_GONE, f"process {name.tgid} was only silent")
                self._unseen.discard(member)


class WorkerCheck(NodeCheck):
    def check_entry(self, entry: Entry) -> None:
        is_granted = any(isinstance(effect, locking.ReportAcquired) for effect in entry.effects)
        if is_granted and not isinstance(entry.event, locking.Took):
            self.breach(GRANTED_WHEN_TAKEN, f"it was granted on {type(entry.event).__name__}")

    def key(self, machine: str, entity: int, entry: Entry) -> str:
        return f"slot {self.header.settings.slot}"

    def awaited(self, story: Story) -> str | None:
        return {"QUEUED": "its turn", "HELD": "its own release"}.get(story.states[-1].state)


class RelayCheck(NodeCheck):
    def start(self) -> None:
        # None for one that began before the trace did.
        self._calls: dict[int, _FollowCall | None] = {each.operation: None for each in self.header.operations}
        self._words = None if self.header.first else (UNSET, UNSET)
        self._chunks: dict[int, deque[tuple[int, int, float]]] = {}  # reach, layers, and sent after

    def check_entry(self, entry: Entry) -> None:
        match entry.event:
            case signals.StepFollowed() | signals.SlotFollowed() as call:
                self._calls[call.request] = call
            case signals.WordsRead(step, layer):
                if layer >= 0 or (self._words and self._words[0] != step):
                    self._words = step, layer
            case signals.ProducerFound(step):
                self._words = step, UNSET
            case signals.MessageRead() as message:
                self._note(message)
        self._finishes = (effect for effect in entry.effects if isinstance(effect, signals.Finish))
        for effect in entry.effects:
            if effect.request not in self._calls:
                self.breach(ONE_OUTCOME, f"request {effect.request} was acted on when it was not open")
            elif isinstance(effect, signals.Finish):
                del self._calls[effect.request]
            elif (followed := self._calls[effect.request]) and not self._was_signalled(followed, effect):
                self.breach(SIGNALLED_FIRST, f"{effect.layers} layers of {followed.key!r} were declared")

    def key(self, machine: str, entity: int, entry: Entry) -> str:
        return str(getattr(entry.event, "key", ""))

    def outcome(self, story: Story, entry: Entry) -> Outcome | None:
        """Requests finish in the order of their last steps."""
        if finish := next(self._finishes, None):
            return Outcome(key=story.key, kind="offer", status=finish.status, reason=finish.reason)
        return None

    def awaited(self, story: Story) -> str | None:
        return _AWAITED.get(story.states[-1].state)

    def _note(self, message: signals.MessageRead) -> None:
        for slot, cached, tokens in message.chunks:
            chunks = self._chunks.setdefault(slot, deque(maxlen=MAX_CHUNKS_REMEMBERED))
            if chunks and chunks[-1][0] == cached + tokens and chunks[-1][1] <= message.layer:
                chunks.pop()
            chunks.append((cached + tokens, message.layer + 1, message.sent_after))

    def _was_signalled(self, call: _FollowCall, declared: signals.Declare) -> bool:
        if declared.last and declared.layers < self.header.settings.layers:
            return False
        if isinstance(call, signals.SlotFollowed):
            return (self.header.first > 0 and call.since <= self.header.time) or any(
                (declared.end or 0) <= reach and declared.layers <= layers and call.since <= sent_after
                for reach, layers, sent_after in self._chunks.get(call.slot, ())
            )
        if self._words is None:
            return True
        step, layer = self._words
        behind = (step - call.step) % STEPS
        return step != UNSET and (behind <= HALF_THE_STEPS if behind else declared.layers <= layer + 1)


def _open_requests(core: signals.RelayCore) -> tuple[OpenOperation, ...]:
    return tuple(
        OpenOperation(each.id, each.id, LAYER_SIGNAL.name, each.key, each.state, each.followed_at)
        for each in core.requests.values()
    )


DAEMON_KIND = Kind(
    name="daemon",
    revision=1,
    tables=(MAILBOX, LIVENESS),
    core=daemon.DaemonCore,
    settings=daemon.DaemonSettings,
    event=daemon.DaemonEvent,
    effect=daemon.DaemonEffect,
    step=daemon_handlers.step,
)

WORKER_KIND = Kind(
    name="worker",
    revision=1,
    tables=(DEVICE_LOCK,),
    core=locking.LockCore,
    settings=locking.LockSettings,
    event=locking.LockEvent,
    effect=locking.LockEffect,
    step=locking_handlers.step,
)

RELAY_KIND = Kind(
    name="relay",
    revision=1,
    tables=(LAYER_SIGNAL,),
    core=signals.RelayCore,
    settings=signals.RelaySettings,
    event=signals.RelayEvent,
    effect=signals.RelayEffect,
    step=relay_handlers.step,
    open_operations=_open_requests,
)

# Each of these kinds is checked alone, whereas engines are checked together.
NODE_CHECKS: dict[Kind, type[NodeCheck]] = {
    DAEMON_KIND: DaemonCheck,
    WORKER_KIND: WorkerCheck,
    RELAY_KIND: RelayCheck,
}
