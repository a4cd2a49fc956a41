"""Each fault of a link or a transfer, in each of its states. Chance alone takes long to pair some."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fsmkv.entities import limits
from fsmkv.entities.messages import AnyMessage, Goodbye
from fsmkv.testing import invariants
from fsmkv.testing.blocks import (
    TOKENS,
)
from fsmkv.testing.breach import BreachError
from fsmkv.testing.callers import (
    ADDRESSES,
    LEASE,
    LONGEST_TIMEOUT,
    SILENCE,
    Cluster,
)
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.invariants import ILLEGAL_MESSAGES
from fsmkv.testing.seeded import Faults
from fsmkv.testing.simulation import Simulation

Drill = TypeVar("Drill", "LinkDrill", "TransferDrill")

_MOMENT = 0.01  # ample for an exchange of messages


def run_drills() -> Coverage:
    link, transfer = LinkDrill, TransferDrill
    link_drills = itertools.product(
        [partial(link, as_client=True), partial(link, as_client=False)],
        [link.greeting, link.linked, link.notified, link.leaving, link.draining, link.failing],
        [
            link.silence,
            link.late_answer,
            link.cut,
            link.break_the_data_connection,
            link.notice,
            link.unlink,
            link.force,
            link.goodbye,
            link.violation,
        ],
    )
    transfer_drills = itertools.product(
        [partial(transfer, transport="shm"), partial(transfer, transport="tcp")],
        [transfer.awaited, transfer.writing, transfer.written, transfer.confirming, transfer.short_of_room],
        [
            transfer.make_room,
            transfer.cancel_the_pull,
            transfer.withdraw_the_pull,
            transfer.cancel_the_push,
            transfer.decline,
            transfer.refuse,
            transfer.pull_from_elsewhere,
            transfer.cut_off_the_destination,
            transfer.crash_the_source,
        ],
    )
    return Coverage.sum(
        [*(_run_drill(*each) for each in link_drills), *(_run_drill(*each) for each in transfer_drills)]
    )


def _run_drill(
    set_up: Callable[[Simulation], Drill],
    reach_the_state: Callable[[Drill], None],
    fault: Callable[[Drill], None],
) -> Coverage:
    with Simulation() as simulation:
        drill = set_up(simulation)
        reach_the_state(drill)
        fault(drill)
        simulation.run(_MOMENT)
        drill.cluster.recover()
    return simulation._world.covered()


class LinkDrill:
    """A busy link, seen from one end. Its peer is paused, so that it stays in a state until the fault."""

    def __init__(self, simulation: Simulation, *, as_client: bool) -> None:
        self.simulation = simulation
        self.cluster = Cluster(simulation, "shm", max_links=len(ADDRESSES))
        client, server, _ = self.cluster.callers
        self.subject, self.peer = (client, server) if as_client else (server, client)
        server.send("x", keep=True)
        client.receive("x", server.engine.address, ready=False)
        self.cluster.world.run(_MOMENT, until=lambda: server.process.ends)

    def greeting(self) -> None:
        self._pause_the_peer()
        self.simulation.run(_MOMENT)

    def linked(self) -> None:
        self.simulation.run(_MOMENT)
        self._pause_the_peer()

    def notified(self) -> None:
        self.simulation.run(_MOMENT)
        self.peer.unlink([self.subject.engine.address], LONGEST_TIMEOUT, force=False)
        self.linked()

    def leaving(self) -> None:
        """So late that the peer is given up before the notice is."""
        self.linked()
        core, late = self.subject.process.core, SILENCE - LEASE / 4
        self.cluster.world.run(2 * SILENCE, until=lambda: invariants.longest_silence(core) >= late)
        self.unlink()

    def draining(self) -> None:
        self.linked()
        self.unlink()
        self.simulation.run(1.5 * limits.NOTICE_ANSWER_SECONDS)

    def failing(self) -> None:
        self.linked()
        self.break_the_data_connection()
        self.simulation.run(_MOMENT)

    def silence(self) -> None:
        self.simulation.run(2 * SILENCE)
        if invariants.count_peers(self.subject.process.core):
            raise BreachError("a link outlasted its peer's silence")

    def late_answer(self) -> None:
        self.simulation.resume(self.peer.engine)

    def cut(self) -> None:
        self.simulation.cut(self.subject.engine)

    def break_the_data_connection(self) -> None:
        for end in self.subject.process.ends.values():
            end.break_data_connection()

    def notice(self) -> None:
        self.simulation.resume(self.peer.engine)
        self.peer.unlink([self.subject.engine.address], LONGEST_TIMEOUT, force=False)

    def unlink(self) -> None:
        self.subject.unlink([self.peer.engine.address], LONGEST_TIMEOUT, force=False)

    def force(self) -> None:
        self.subject.unlink([self.peer.engine.address], LONGEST_TIMEOUT, force=True)

    def goodbye(self) -> None:
        self._hear(Goodbye("it has had enough"))

    def violation(self) -> None:
        self._hear(ILLEGAL_MESSAGES[0])

    def _pause_the_peer(self) -> None:
        self.simulation.pause(self.peer.engine)

    def _hear(self, message: AnyMessage) -> None:
        for end in self.subject.process.ends.values():
            end.arrive(end.received(message))


class TransferDrill:
    """A push to one engine, which another pulls a part at a time."""

    def __init__(self, simulation: Simulation, transport: str) -> None:
        self.simulation = simulation
        self.cluster = Cluster(simulation, transport, max_links=len(ADDRESSES))
        self.source, self.reader, self.destination = self.cluster.callers
        simulation.faults = Faults(slow_copy=1, longest_delay=10 * _MOMENT)

    def awaited(self) -> None:
        self.reader.receive("x", self.source.engine.address, ready=False)
        self.make_room()
        self.simulation.run(_MOMENT)

    def writing(self) -> None:
        self.awaited()
        if push := self.source.send("x", self.destination.engine.address, ready=False):
            self.source.declare(push, layers=1, end=TOKENS // 2)
        self.simulation.run(_MOMENT / 10)

    def written(self) -> None:
        self.writing()
        for push in self.source.unready():
            self.source.declare_all(push)

    def confirming(self) -> None:
        self.written()
        (pull,) = self.reader.recent()
        self.cluster.world.run(LONGEST_TIMEOUT, until=lambda: pull.operation.state == "CONFIRMING")

    def short_of_room(self) -> None:
        """All is written, but the reader has room for only one layer."""
        if pull := self.reader.receive("x", self.source.engine.address, ready=False):
            self.reader.declare(pull, layers=1, end=TOKENS)
        self.source.send("x", self.destination.engine.address)
        self.simulation.run(100 * _MOMENT)

    def make_room(self) -> None:
        for pull in self.reader.unready():
            self.reader.declare_all(pull)

    def cancel_the_pull(self) -> None:
        for pull in self.reader.recent():
            self.reader.cancel(pull)

    def withdraw_the_pull(self) -> None:
        for pull in self.reader.recent():
            self.reader.withdraw(pull)

    def cancel_the_push(self) -> None:
        for push in self.source.recent():
            self.source.cancel(push)

    def decline(self) -> None:
        self.destination.decline(self.source.engine.address, "x")

    def refuse(self) -> None:
        self.source.engine.refuse("x")

    def pull_from_elsewhere(self) -> None:
        self.destination.receive("x", self.source.engine.address)

    def cut_off_the_destination(self) -> None:
        self.simulation.cut(self.destination.engine)

    def crash_the_source(self) -> None:
        self.simulation.crash(self.source.engine)
