"""Both ends of the step and layer words."""

import os
import struct
from concurrent.futures import Future

from fsmkv.entities.checks import flag
from fsmkv.entities.signals import STEPS, UNSET, StepFollowed
from fsmkv.errors import Error
from fsmkv.layout.extent import MAX_TOKEN
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import whole
from fsmkv.node.signals import segment
from fsmkv.node.signals.access import LARGEST_INT32, PRIVATE, checked_mode
from fsmkv.node.signals.liveness import Process
from fsmkv.node.signals.producer import Producer
from fsmkv.node.signals.relay import Relay, Transfer
from fsmkv.node.signals.segment import Names, Segment
from fsmkv.node.signals.word_source import WordSource
from fsmkv.trace.record import MAX_TRACE_BYTES

_WRITES = struct.Struct("=ii")  # the layer word; then the step word, unless it is UNSET


class LayerWords:
    """Names one rank's words, as FastDeploy does in this environment. It opens nothing yet.

    `names.step` and `names.layer` name the shared memory, which is the host's, and lasts until `unlink`.
    """

    def __init__(
        self, rank: int = 0, device: int = 0, *, uuid: str | None = None, mode: int = PRIVATE
    ) -> None:
        """A `uuid` selects the names that `ENABLE_EP_DP=1` would, and stands in for `SHM_UUID`."""
        rank, device = whole("rank", rank, 0, LARGEST_INT32), whole("device", device, 0, LARGEST_INT32)
        if uuid is None and os.environ.get("ENABLE_EP_DP") == "1":
            uuid = os.environ.get("SHM_UUID", "")
        if uuid is not None and (not isinstance(uuid, str) or "/" in uuid or not uuid.isprintable()):
            raise Error(f"uuid, or SHM_UUID, must be printable text without a slash, not {uuid!r:.60}")
        suffix = f"{rank}.{device}" if uuid is None else f"tprank0_dprank{rank}_{uuid}"
        self.names = Names(
            step=f"splitwise_complete_prefilled_step_{suffix}",
            layer=f"splitwise_complete_prefilled_layer_{suffix}",
            owner=f"fsmkv_signal_owner_{suffix}",
        )
        self._mode = checked_mode(mode)

    def producer(self) -> "WordProducer":
        """Prefill's end. It makes the words if there are none, and raises if another producer has them."""
        return WordProducer(self.names.step, Segment(self.names, self._mode))

    def relay(
        self,
        layout: Layout,
        *,
        resume: bool | None = None,
        timeout: float = 60.0,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
    ) -> "WordRelay":
        """The sender's end, for caches of this layout.

        It unsets both words, unless it is to `resume`: by default, if one of our producers is running.
        """
        resume = None if resume is None else flag("resume", resume)
        return WordRelay(
            lambda: WordSource(self.names.step, Segment(self.names, self._mode), resume),
            layout,
            timeout,
            record,
            record_limit,
        )

    def unlink(self) -> None:
        """Remove the words. Neither end does, so that either can restart."""
        segment.unlink(self.names)

    def __repr__(self) -> str:
        return f"<fsmkv LayerWords {self.names.step!r}>"


class WordProducer(Producer):
    """Made by `LayerWords.producer`, for one thread at a time. No signal waits for the GPU or the relay."""

    def __init__(self, name: str, shared: Segment) -> None:
        super().__init__(shared.outlet())
        self._held.callback(shared.lock.close)
        if not shared.lock.claim():
            self.close()
            raise Error(f"another producer is signalling through {name!r}")
        self._segment = shared
        self._step: int | None = None
        self._step_issued = 0  # the count of signals, when the latest step was begun
        shared.announce(self._next_step())

    def begin_step(self, *, keep: bool = False) -> int:
        """The step's number, with which its requests are followed. `keep` stays in the present step.

        The words change only after every signal before this call. That says that the last step is written.
        """
        self._open_outlet()
        if not flag("keep", keep) or self._step is None:
            step = self._next_step()
            self._issue(_WRITES.pack(UNSET, step), None)
            self._step, self._step_issued = step, self._issued
        return self._step

    def _next_step(self) -> int:
        if self._step is not None and self._delivered() < self._step_issued:
            return (self._step + 1) % STEPS  # the word has yet to catch up
        return (self._segment.read_step() + 1) % STEPS

    def _signal_for(self, layer: int) -> bytes:
        if self._step is None:
            raise Error("begin_step() must come before layer_done()")
        return _WRITES.pack(layer, UNSET)


class WordRelay(Relay):
    """Made by `LayerWords.relay`. Thread-safe. It cancels a transfer whose signals cannot be trusted."""

    _source: WordSource

    def follow(
        self, operation: Transfer, step: int, *, end: int | None = None, last: bool = True
    ) -> Future[None]:
        """Declare each layer of an offer or a push, up to token `end`, as `step` writes it.

        With `last=False` the operation is left unfinished, for more chunks or for its `aux`. The future ends
        when all is declared, or with an `Error` that says why the operation was cancelled.

        Blocks are prefill's until they are signalled, and then the engine's until the outcome.
        """
        stamp, is_last = whole("step", step, 0, STEPS - 1), flag("last", last)
        token = None if end is None else whole("end", end, 0, MAX_TOKEN)
        return self._follow(
            operation, lambda number: StepFollowed(number, operation.key, stamp, token, is_last)
        )

    def watch(self, pid: int) -> None:
        """Name the process of a producer that is not ours, and of each successor, so that deaths are seen."""
        process = Process(whole("pid", pid, 1, LARGEST_INT32))
        if process.has_ended():
            raise Error(f"there is no process {pid} to watch")
        self._when_up_to_date(lambda: self._source.watch(process))
