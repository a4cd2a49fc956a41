"""What passes between the tests and a scheduler: the requests, and the adapter that takes them."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from fsmkv.errors import Error
from fsmkv.layout.layout import view_dtype
from fsmkv.runtime.cache import Cache
from fsmkv.testing.simulation import SimulatedEvent
from fsmkv.workload.contents import Contents, Prompt, blocks_for

_contents: weakref.WeakKeyDictionary[Cache, Contents] = weakref.WeakKeyDictionary()


class Ending(Enum):
    SERVED = auto()
    FAILED = auto()
    ABORTED = auto()
    LOST = auto()  # with the process that had it


class Model:
    """What the requests of one run share: a GPU with one stream, and somebody to tell of wrong bytes."""

    def __init__(self, complain: Callable[[str], None]) -> None:
        self.complain = complain
        self.passes = 0  # that have been made
        self.stream: deque[tuple[Callable[[], object], SimulatedEvent]] = deque()

    def run_one(self) -> None:
        if self.stream:
            write, written = self.stream.popleft()
            write()
            self.passes += 1
            written.complete()

    def synchronise(self) -> None:
        while self.stream:
            self.run_one()


class Request:
    """Made by the tests: a prompt to transfer under `key`, from the engine at `prefill` to that at `decode`.

    It also stands in for the model. In its methods, `blocks` is the whole prompt's, or the one slot of state.
    """

    key: str
    prefill: str
    decode: str

    def __init__(self, key: str, prompt: Prompt, prefill: str, decode: str, model: Model) -> None:
        self.key, self.prefill, self.decode = key, prefill, decode
        self._prompt, self._model = prompt, model
        self._is_slow = False  # to generate
        self._ending: Ending | None = None

    @cached_property
    def tokens(self) -> tuple[int, ...]:
        """The prompt's token ids. Two prompts have the same keys and values just as far as these agree."""
        return tuple((self._prompt.tags(np.arange(self._prompt.tokens)) >> np.uint64(33)).tolist())

    def compute(
        self,
        cache: Cache,
        blocks: Sequence[int],
        *,
        start: int = 0,
        end: int | None = None,
        layers: Iterable[int] | None = None,
        wait: bool = True,
    ) -> SimulatedEvent:
        """A forward pass, which writes those tokens in those of the cache's layers; by default, all.

        Without `wait` it is only queued, as on a GPU, and is done when the event that it returns has passed.
        """
        tokens, written = range(self._prompt.tokens)[start:end], SimulatedEvent()
        contents = self._contents_of(cache, blocks, tokens.stop)
        chosen = list(range(len(cache.layers)) if layers is None else layers)
        self._model.stream.append(
            (partial(contents.write, self._prompt, list(blocks), chosen, tokens), written)
        )
        if wait:
            self._model.synchronise()
        return written

    def generate(self, cache: Cache, blocks: Sequence[int], *, start: int = 0) -> bool:
        """A step of decoding, which checks every byte from token `start`. Repeat it until it returns True."""
        contents = self._contents_of(cache, blocks, self._prompt.tokens)
        if wrong := contents.find_wrong_bytes(self._prompt, blocks, start):
            self._model.complain(f"The request with key {self.key!r} was decoded from {wrong}.")
        if not self._is_slow:
            self._end(Ending.SERVED)
        return not self._is_slow

    def fail(self) -> None:
        """Give its client an error."""
        self._end(Ending.FAILED)

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending

    def _contents_of(self, cache: Cache, blocks: Sequence[int], end: int) -> Contents:
        if not isinstance(cache, Cache):
            raise Error(f"cache must be one Cache, not {type(cache).__name__}")
        if len(blocks) < (needed := blocks_for(end, cache.layout)):
            raise Error(f"blocks must list {needed} for {end} tokens of {self.key!r}, not {len(blocks)}")
        if cache not in _contents:
            _contents[cache] = Contents(cache, view_dtype(cache.layout).itemsize)
        return _contents[cache]

    def __repr__(self) -> str:
        return f"<Request {self.key!r} of {self._prompt.tokens} tokens>"


class Adapter(Protocol):
    """The scheduler of one side, as the tests drive it."""

    def add(self, request: Request) -> None:
        """A request has arrived."""

    def abort(self, request: Request) -> None:
        """Its client has given up. It has been added, but may be over on this side."""

    def step(self) -> None:
        """One turn of the scheduler's loop, in which it polls its engine."""

    def free_blocks(self) -> Iterable[int] | Mapping[str, Iterable[int]]:
        """Those that it may hand out or evict. If its caches have pools of their own, by their names."""
