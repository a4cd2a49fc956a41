"""The life of `fsmkv daemon`: claim the segment, provide the pools, serve, and clean up."""

import logging
import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from fsmkv.entities import daemon as core
from fsmkv.errors import Error
from fsmkv.handlers.sharing.members import Turn
from fsmkv.machines.liveness import LivenessTrigger
from fsmkv.machines.mailbox import MailboxTrigger
from fsmkv.node.recording import start_recording
from fsmkv.node.sharing import gpus, offsets, pools
from fsmkv.node.sharing.daemon import Daemon
from fsmkv.node.sharing.processes import Processes
from fsmkv.node.sharing.segment import Segment, open_file
from fsmkv.trace.node_kinds import DAEMON_KIND
from fsmkv.trace.record import MAX_TRACE_BYTES

log = logging.getLogger("fsmkv.daemon")

_WORTH_TELLING: dict[str, str] = {
    LivenessTrigger.VANISH: "fell silent, and its process cannot be found",
    LivenessTrigger.STALL: "is silent, but still exists",
    LivenessTrigger.EVICT: "was evicted",
}


class Service:
    def __init__(
        self,
        name: str,
        *,
        pool_size: int | None = None,
        host: bool = False,
        patience: float = core.PATIENCE_SECONDS,
        evict_after: float | None = None,
        record: Path | None = None,
    ) -> None:
        self._tgids: dict[int, int] = {}  # of the members before this turn
        gpu_count = 0 if host else _count_gpus()
        self.segment = segment = Segment.claim(name)
        try:
            # In this order, a beat that follows the new id means that the pools are there.
            segment.words.store64(offsets.DAEMON_BEAT, round(segment.now() * 1e6))
            segment.words.store64(offsets.DAEMON_PID, os.getpid())
            if gpu_count:
                self._kept_alive = pools.provide_on_gpus(segment, gpu_count, pool_size)
            else:
                pools.provide_on_host(segment, pool_size)
            devices = tuple(segment.select(offsets.POOL_SIZES, offsets.ALL_BITS))
            self._core = core.Core(core.Settings(devices, patience, evict_after))
            self._recorder = start_recording(DAEMON_KIND, self._core, name, record, MAX_TRACE_BYTES)
            segment.reveal()
        except BaseException:
            if not segment.owners():  # else the next daemon has work to do
                self._remove()
            segment.close()
            raise

    def serve(self, should_stop: Callable[[], bool]) -> None:
        """An exception leaves the segment and the pool for the next daemon, as a kill does."""
        fault = None
        try:
            with closing(self.segment), closing(Processes(self.segment.name)) as processes:
                daemon = Daemon(self.segment, processes, self._core, self._observe)
                while not should_stop():
                    daemon.serve_once()
                self._remove()
        except BaseException as problem:
            fault = f"the daemon stopped on {problem!r}"
            raise
        finally:
            if self._recorder:
                self._recorder.close(fault)

    def _observe(self, event: core.Event, turn: Turn) -> None:
        if self._recorder:
            self._recorder.record(event, turn)
        for _, entity, source, trigger, _ in turn.steps:
            if trigger is MailboxTrigger.EXPIRE:
                log.warning("The mailbox was left %s for too long, and has been reset.", source)
            elif trigger in _WORTH_TELLING:
                log.warning("Process %d %s.", self._tgids[entity], _WORTH_TELLING[trigger])
        self._tgids = {number: member.name.tgid for number, member in self._core.members.items()}

    def _remove(self) -> None:
        name = self.segment.name
        if not self.segment.has_its_name():
            with suppress(Error), open_file(name):
                return  # someone deleted the segment, and the names are now another daemon's
        pools.withdraw(self.segment)
        self.segment.unlink()


def _count_gpus() -> int:
    try:
        return gpus.count()
    except Error as problem:
        if Path("/dev/nvidiactl").exists():
            log.warning("Sharing host memory, since %s", problem)
        return 0
