"""A relay's invariants, and the words for its stories."""

from collections import deque

from fsmkv.entities import signals
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.signals import HALF_THE_STEPS, MAX_CHUNKS_REMEMBERED, STEPS, UNSET
from fsmkv.trace.checking.breach import ONE_OUTCOME
from fsmkv.trace.checking.node import NodeCheck
from fsmkv.trace.format import Entry
from fsmkv.trace.story import Story

SIGNALLED_FIRST = "No layer is declared before it is signalled"

_AWAITED = {
    "WAITING": "prefill's first signal",
    "STREAMING": "the signal for its next layer",
    "PAUSED": "prefill's next chunk",
}

Call = signals.StepFollowed | signals.SlotFollowed


class RelayCheck(NodeCheck):
    def start(self) -> None:
        # None for one that began before the trace did.
        self._calls: dict[int, Call | None] = {each.operation: None for each in self.header.operations}
        self._words = None if self.header.first else (UNSET, UNSET)
        self._chunks: dict[int, deque[tuple[int, int, float]]] = {}  # reach, layers, and sent after

    def judge(self, entry: Entry) -> None:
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

    def _was_signalled(self, call: Call, declared: signals.Declare) -> bool:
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
