"""The invariants of the node's daemon and of its workers."""

from fsmkv.entities import daemon, locking
from fsmkv.machines.mailbox import MAILBOX
from fsmkv.trace.checking.node import NodeCheck
from fsmkv.trace.format import Entry
from fsmkv.trace.story import Story

ONE_OWNER = "A slot has one owner"
ONLY_FROM_THE_GONE = "A slot is taken only from a worker that is gone"
GRANTED_WHEN_TAKEN = "A lock is granted only when it has been taken"


class DaemonCheck(NodeCheck):
    """It knows nothing of the slots that were filled before its trace began."""

    def start(self) -> None:
        self._owners: dict[int, daemon.Name] = {}
        self._members: dict[int, daemon.Name] = {}
        self._unseen: set[int] = set()

    def judge(self, entry: Entry) -> None:
        match entry.event:
            case daemon.SlotSeen(slot, name):
                self._owners.pop(slot, None)
                if name:
                    self._owners[slot] = name
            case daemon.Unseen(member):
                self._unseen.add(member)
        for effect in entry.effects:
            self._judge_effect(entry.event, effect)

    def key(self, machine: str, entity: int, entry: Entry) -> str:
        if machine == MAILBOX.name:
            return machine
        return str(self._members[entity].tgid) if entity in self._members else f"member {entity}"

    def _judge_effect(self, event: object, effect: object) -> None:
        match effect:
            case daemon.Follow(member, name):
                self._members[member] = name
            case daemon.Assign(slot, name):
                if slot in self._owners:
                    self.breach(ONE_OWNER, f"slot {slot} went to {name.tgid} from {self._owners[slot].tgid}")
                self._owners[slot] = name
            case daemon.Answer(name, slot) if self._owners.get(slot, name) != name:
                self.breach(ONE_OWNER, f"{name.tgid} was told of slot {slot}, which is another's")
            case daemon.Vacate(slot):
                self._owners.pop(slot, None)
            case daemon.Forget(member) if member in self._members:
                name = self._members.pop(member)
                may_be_silenced = member in self._unseen or self.header.settings.evict_after is not None
                if isinstance(event, daemon.Tick) and not may_be_silenced:
                    self.breach(ONLY_FROM_THE_GONE, f"process {name.tgid} was only silent")
                self._unseen.discard(member)


class WorkerCheck(NodeCheck):
    def judge(self, entry: Entry) -> None:
        is_granted = any(isinstance(effect, locking.Grant) for effect in entry.effects)
        if is_granted and not isinstance(entry.event, locking.Took):
            self.breach(GRANTED_WHEN_TAKEN, f"it was granted on {type(entry.event).__name__}")

    def key(self, machine: str, entity: int, entry: Entry) -> str:
        return f"slot {self.header.settings.slot}"

    def awaited(self, story: Story) -> str | None:
        return {"QUEUED": "its turn", "HELD": "its own release"}.get(story.states[-1].state)
