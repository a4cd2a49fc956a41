"""One rank's process: an engine, a pool, and a loop that sleeps until there is something to do.

It lives as long as its channel to the router, so it ends however the router does, even by SIGKILL.
"""

import contextlib
import os
import selectors
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn, Protocol

import numpy as np

import fsmkv
from fsmkv.cli.run import recording
from fsmkv.cli.run.decode import Decode
from fsmkv.cli.run.messages import (
    Channel,
    Listening,
    Meet,
    Message,
    Ready,
    Role,
    Serve,
    Start,
    Stopped,
    narrow,
)
from fsmkv.cli.run.plan import Options
from fsmkv.cli.run.prefill import Prefill


class Scheduler(Protocol):
    """One side's policy. None of its calls waits."""

    def add(self, order: Serve) -> None:
        """Queue a request."""

    def idle_seconds(self) -> float | None:
        """How long there is nothing to do, unless a request or an outcome comes. `None` is for ever."""

    def step(self) -> Iterator[Message]:
        """Collect outcomes, do a bounded amount of work, and report the requests that are over."""


SCHEDULERS: dict[Role, Callable[[fsmkv.Engine, fsmkv.Cache, Options, str], Scheduler]] = {
    Role.PREFILL: Prefill,
    Role.DECODE: Decode,
}


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The router decides what an interrupt means.
    # NumPy copies rows that are shorter than its buffer, which slows writing and checking by a third.
    np.setbufsize(512)
    channel = Channel(descriptor)
    with contextlib.suppress(EOFError):
        try:
            _work(channel)
        except (fsmkv.Error, MemoryError) as error:
            channel.send(Stopped(str(error) or "out of memory"))


def _work(channel: Channel) -> NoReturn:
    start = narrow(channel.receive(), Start)
    plan = start.plan
    folder = plan.options.record
    trace = None if folder is None else recording.trace_path(Path(os.fsdecode(folder)), start.role)
    with fsmkv.Engine(
        transport=plan.transport, lease=plan.patience, timeout=plan.patience, record=trace
    ) as engine:
        cache = engine.allocate(plan.options.layout, plan.pool_blocks)
        channel.send(Listening(engine.address))
        peer = narrow(channel.receive(), Meet).peer
        scheduler = SCHEDULERS[start.role](engine, cache, plan.options, peer)
        if start.role is Role.DECODE:
            # Only to spare the first requests the handshake. If it fails, their outcomes will say why.
            engine.link([peer]).wait()
        channel.send(Ready(engine.stats()["transports"].get(peer)))
        _serve(channel, engine, scheduler)


def _serve(channel: Channel, engine: fsmkv.Engine, scheduler: Scheduler) -> NoReturn:
    with selectors.DefaultSelector() as selector:
        selector.register(channel, selectors.EVENT_READ)
        selector.register(engine, selectors.EVENT_READ)
        while True:
            selector.select(scheduler.idle_seconds())
            while channel.has_message():
                scheduler.add(narrow(channel.receive(), Serve))
            for report in scheduler.step():
                channel.send(report)


if __name__ == "__main__":
    main(int(sys.argv[-1]))
