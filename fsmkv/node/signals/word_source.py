"""Reads the step and layer words, and works out whose they are."""

from collections.abc import Iterator

from fsmkv.entities.signals import HALF_THE_STEPS, STEPS, UNSET, Event, ProducerFound, ProducerLost, WordsRead
from fsmkv.node.signals.liveness import Lock, Process
from fsmkv.node.signals.segment import Segment, read_pair


class WordSource:
    """A successor's first step would make a dead producer's last look complete, so none is taken for it."""

    def __init__(self, name: str, segment: Segment, resume: bool | None) -> None:
        self.name = name
        self._segment = segment
        self._producer: Lock | Process | None = None
        self._is_lost = False
        self._seen = UNSET, UNSET
        self._layer = UNSET  # as last read, whoever wrote it
        self._news: list[Event] = []
        with segment.lock.keeping_producers_out() as is_free:
            self._owner = segment.owner()
            if resume is False or (is_free and (resume is None or segment.is_new)):
                segment.unset()
                if not is_free:
                    self._producer = segment.lock
            elif is_free:  # the caller vouches for what came before
                self._adopt(None, segment.read_step() - HALF_THE_STEPS)
            else:
                self._adopt(segment.lock, self._owner.first_step)

    def watch(self, process: Process) -> None:
        if isinstance(self._producer, Lock) or (self._producer and self._producer.pid == process.pid):
            return
        if self._producer or self._is_lost:
            self._adopt(process, self._segment.read_step() + 1)
        self._producer = process

    def read(self) -> Iterator[Event]:
        # In this order: words that are read while the owner stays the same are that owner's.
        has_ended = self._producer is not None and self._producer.has_ended()
        words = read_pair(self._segment.read_step, self._segment.read_layer)
        self._layer = words[1]
        if (owner := self._segment.owner()) != self._owner:
            self._owner = owner
            self._adopt(self._segment.lock, owner.first_step)
        if self._news:
            news, self._news = self._news, []
            yield from news
            yield from self.read()
            return
        if isinstance(self._producer, Process) and words[0] != self._seen[0] and self._producer.has_ended():
            has_ended, words = True, self._seen  # the new step may be a successor's
        if words != self._seen:
            self._seen = words
            yield WordsRead(*words)
        if has_ended:
            self._producer, self._is_lost = None, True
            yield ProducerLost("the producer has ended")

    def wait(self, timeout: float) -> None:
        """Our own producers end the wait at once."""
        self._segment.layer.wait(0, self._layer, timeout)

    def close(self) -> None:
        self._segment.lock.close()

    def _adopt(self, producer: Lock | Process | None, first_step: int) -> None:
        if self._producer:
            self._news.append(ProducerLost("the producer was replaced"))
        self._news.append(ProducerFound(self._segment.read_step(), first_step % STEPS))
        self._producer, self._is_lost, self._seen = producer, False, (UNSET, UNSET)
