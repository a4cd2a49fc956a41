"""Ranks that can be paused, and killed and started again at the same address."""

import contextlib
import signal
import socket
from collections.abc import Iterator, Sequence

import msgspec

from fsmkv.cli.run.messages import Meet, Site
from fsmkv.cli.run.plan import Plan, PlanError
from fsmkv.cli.run.routing import processes
from fsmkv.cli.run.routing.processes import Process
from fsmkv.cli.run.routing.ranks import Rank, RankLostError, make_ready, rejoin, start_one
from fsmkv.cli.run.sides import Place, Role
from fsmkv.runtime import addresses


class Fleet:
    """No process or port outlives `stack`."""

    def __init__(self, plan: Plan, site: Site, stack: contextlib.ExitStack) -> None:
        self._plan = plan
        self._ranks: dict[Place, Rank] = {}
        self._processes: dict[Place, Process] = {}
        self._sites = {
            place: msgspec.structs.replace(site, listen=stack.enter_context(_reserved_address()))
            for place in plan.options.places(*Role)
        }
        stack.callback(self.dismiss)
        for place in self._sites:
            self._processes[place], channel = start_one(place, self._sites[place])
            self._ranks[place] = Rank(place, channel, self._processes[place])

    @property
    def ranks(self) -> Sequence[Rank]:
        return list(self._ranks.values())

    @property
    def pids(self) -> dict[Place, int]:
        return {place: process.pid for place, process in self._processes.items()}

    def __getitem__(self, place: Place) -> Rank:
        return self._ranks[place]

    def make_ready(self) -> set[str]:
        return make_ready(self._plan, self.ranks)

    @contextlib.contextmanager
    def paused(self, *places: Place) -> Iterator[None]:
        try:
            for place in places:
                self._processes[place].send_signal(signal.SIGSTOP)
            yield
        finally:
            for place in places:
                self._processes[place].send_signal(signal.SIGCONT)

    def kill(self, place: Place) -> None:
        """Raises `RankLostError` if it had died by itself."""
        process = self._processes[place]
        if process.has_ended or process.reap(deadline=0) != -signal.SIGKILL:
            raise RankLostError(process.obituary())
        process.dismiss()

    def restart(self, place: Place) -> None:
        """Raises `RankLostError`."""
        rank, options = self._ranks[place], self._plan.options
        rank.channel.socket.close()
        sides = ([self._sites[it].listen for it in options.places(role)] for role in Role)
        try:
            self._processes[place], rank.channel = start_one(place, self._sites[place])
            rank.home = self._processes[place]
            rejoin(self._plan, rank, Meet(*sides))
        except PlanError as error:
            raise RankLostError(str(error)) from None

    def dismiss(self, grace: float = processes.EXIT_GRACE_SECONDS) -> list[Process]:
        """End them all, and give those that did not leave in good order."""
        processes.stop(list(self._processes.values()), grace)
        for rank in self._ranks.values():
            rank.channel.socket.close()
        return [process for process in self._processes.values() if process.has_crashed]


@contextlib.contextmanager
def _reserved_address() -> Iterator[str]:
    """While its rank is dead the port refuses calls, and the system gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield addresses.join(*holder.getsockname())
