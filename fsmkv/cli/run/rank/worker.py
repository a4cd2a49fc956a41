"""One rank: an engine, a pool, and a loop that sleeps until there is something to do.

It lives as long as its channels to the router and to its parent, so it ends however they do, even by SIGKILL.
"""

import contextlib
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, Protocol

import numpy as np

import fsmkv
from fsmkv.cli.run import recording
from fsmkv.cli.run.channel import Channel
from fsmkv.cli.run.messages import (
    CancelOne,
    Clock,
    CutLink,
    LetGo,
    Listening,
    Meet,
    Message,
    Posting,
    Ready,
    Serve,
    Site,
    Start,
    Stopped,
    narrow,
)
from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.rank.decode import Decode
from fsmkv.cli.run.rank.devices import enter_device
from fsmkv.cli.run.rank.ledger import Ledger, SurplusOutcomeError
from fsmkv.cli.run.rank.pool import BlockPool
from fsmkv.cli.run.rank.prefill import Prefill
from fsmkv.cli.run.sides import Mover, Place, Role
from fsmkv.cli.run.soak.accomplice import Accomplice


class Scheduler(Protocol):
    """One side's policy. None of its calls waits."""

    ledger: Ledger
    pool: BlockPool

    def add(self, order: Serve) -> None:
        """Queue a request."""

    def idle_seconds(self) -> float | None:
        """How long there is nothing to do, unless a request or an outcome comes. `None` is for ever."""

    def step(self) -> Iterator[Message]:
        """Collect outcomes, do a bounded amount of work, and report the requests that are over."""


def main(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    router, parent = Channel(socket.socket(fileno=descriptor)), Channel(socket.socket(fileno=os.dup(0)))

    def leave_with_the_parent() -> None:
        with contextlib.suppress(EOFError):
            parent.receive()
        router.hang_up()

    with contextlib.suppress(EOFError):
        posting = narrow(parent.receive(), Posting)
        threading.Thread(target=leave_with_the_parent, daemon=True).start()
        work(router, posting.place, posting.site)


def work(router: Channel, place: Place, site: Site) -> None:
    """Serve until the router hangs up."""
    # NumPy copies rows that are shorter than its buffer, which slows writing and checking by a third.
    np.setbufsize(512)
    with router, contextlib.suppress(EOFError):
        try:
            plan = narrow(router.receive(), Start).plan
            with _new_engine(plan, place, site) as engine:
                accomplice = Accomplice(engine)
                _serve(router, accomplice, plan, *_set_up(router, engine, plan, place))
        except (fsmkv.Error, MemoryError, SurplusOutcomeError) as error:
            router.send(Stopped(str(error) or "out of memory", isinstance(error, SurplusOutcomeError)))
            # Closing with orders unread would reset the connection, and might lose the cause.
            while True:
                router.receive()


def _new_engine(plan: Plan, place: Place, site: Site) -> fsmkv.Engine:
    folder = site.record
    return fsmkv.Engine(
        listen=site.listen,
        advertise=site.advertise,
        secret=site.secret or None,
        transport=plan.options.transport,
        lease=plan.lease,
        timeout=plan.patience,
        record=None if folder is None else recording.trace_path(Path(os.fsdecode(folder)), place),
        record_limit=site.record_limit,
    )


def _set_up(router: Channel, engine: fsmkv.Engine, plan: Plan, place: Place) -> tuple[Mover, Scheduler]:
    device = enter_device(plan.options, place)
    cache = engine.allocate(place.part_of(plan.options.layout), plan.pool_blocks, device=device)
    router.send(Listening(engine.address))
    while isinstance(message := router.receive(), Clock):
        router.send(Clock(time.monotonic()))
    meet = narrow(message, Meet)

    scheduler: Scheduler
    if place.role is Role.PREFILL:
        mover = _act_as_one(engine, meet.prefill)
        scheduler = Prefill(mover, cache, plan.options, meet.decode)
        transports = set()
    else:
        mover = _act_as_one(engine, meet.decode)
        scheduler = Decode(mover, cache, plan.options, meet.prefill)
        transports = _link(engine, meet.prefill, plan.patience / 2)
    router.send(Ready(transports))
    return mover, scheduler


def _act_as_one(engine: fsmkv.Engine, ranks: list[str]) -> Mover:
    return fsmkv.Transceiver(engine, ranks) if len(ranks) > 1 else engine


def _link(engine: fsmkv.Engine, peers: list[str], timeout: float) -> set[str]:
    """This spares the first requests the handshakes, and refuses a run in which all of them would fail."""
    outcome = engine.link(peers, timeout=timeout).wait()
    if outcome and not outcome.ok:
        raise fsmkv.Error(outcome.reason)
    return {name for peer, name in engine.stats()["transports"].items() if peer in peers}


def _serve(
    router: Channel, accomplice: Accomplice, plan: Plan, mover: Mover, scheduler: Scheduler
) -> NoReturn:
    with selectors.DefaultSelector() as selector:
        selector.register(router, selectors.EVENT_READ)
        selector.register(mover, selectors.EVENT_READ)
        while True:
            has_orders = any(key.fileobj is router for key, _ in selector.select(scheduler.idle_seconds()))
            while has_orders:
                match router.receive():
                    case CancelOne(choice):
                        scheduler.ledger.cancel_one(choice)
                    case CutLink() as order:
                        accomplice.cut(order)
                    case LetGo():
                        router.send(accomplice.let_go(scheduler.pool.in_use, 2 * plan.lease))
                    case order:
                        scheduler.add(narrow(order, Serve))
                has_orders = router.has_message()
            for report in scheduler.step():
                router.send(report)


if __name__ == "__main__":
    main(int(sys.argv[-1]))
