"""Every way for a busy link to end, in every state and at either end. Chance alone takes too long."""

import itertools
from collections.abc import Callable

from fsmkv.entities.limits import NOTICE_ANSWER_SECONDS
from fsmkv.entities.messages import AnyMessage, Goodbye
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.fleet import ADDRESSES, LONGEST_TIMEOUT, SILENCE, Fleet
from fsmkv.testing.judge import ILLEGAL_MESSAGES
from fsmkv.testing.simulation import Simulation

_MOMENT = 0.01  # ample for an exchange of messages


class Drill:
    """The peer is paused throughout, so the link stays as the approach left it until the ending."""

    def __init__(self, simulation: Simulation, *, as_client: bool) -> None:
        self.simulation = simulation
        self.fleet = Fleet(simulation, "shm", max_links=len(ADDRESSES))
        client, server, _ = self.fleet.callers
        self.subject, self.peer = (client, server) if as_client else (server, client)
        client.receive("x", server.engine.address, ready=False)
        self.fleet.agenda.run(_MOMENT, until=lambda: server.service.station.ends)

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
        (link,) = self.subject.service.core.links.values()
        self.fleet.agenda.run(2 * SILENCE, until=lambda: link.silent_for >= SILENCE)
        self.unlink()

    def draining(self) -> None:
        self.linked()
        self.unlink()
        self.simulation.run(1.5 * NOTICE_ANSWER_SECONDS)

    def silence(self) -> None:
        self.simulation.run(2 * SILENCE)

    def late_answer(self) -> None:
        self.simulation.resume(self.peer.engine)

    def cut(self) -> None:
        self.simulation.cut(self.subject.engine)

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
        for end in self.subject.service.station.ends.values():
            end.forge(message)


Move = Callable[[Drill], None]

_APPROACHES = (Drill.greeting, Drill.linked, Drill.notified, Drill.leaving, Drill.draining)
_ENDINGS = (
    Drill.silence,
    Drill.late_answer,
    Drill.cut,
    Drill.unlink,
    Drill.force,
    Drill.goodbye,
    Drill.violation,
)


def run_drills() -> Coverage:
    return Coverage.sum(itertools.starmap(_run, itertools.product((True, False), _APPROACHES, _ENDINGS)))


def _run(as_client: bool, approach: Move, ending: Move) -> Coverage:
    with Simulation() as simulation:
        drill = Drill(simulation, as_client=as_client)
        approach(drill)
        ending(drill)
        simulation.run(_MOMENT)
        drill.fleet.recover()
    return drill.fleet.coverage()
