"""Starts a run's processes, talks to them, and sees that none outlives it."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from fsmkv.cli.run.messages import (
    AnyMessage,
    Channel,
    Listening,
    Meet,
    Message,
    Ready,
    Role,
    Start,
    Stopped,
    narrow,
)
from fsmkv.cli.run.plan import Plan, PlanError

EXIT_GRACE_SECONDS = 3.0


class RankLostError(Exception):
    """A rank died, gave up or stopped answering."""


class Rank:
    """The router's handle on one worker process."""

    def __init__(self, role: Role) -> None:
        self.role = role
        self.transport: str | None = None
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours.detach())
        with theirs:
            # The role is there for whoever reads `ps`. Our own import path makes it run this very fsmkv.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fsmkv.cli.run.worker", role, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches the router alone, which then stops the ranks in good order.
            )

    def __str__(self) -> str:
        return f"the {self.role} process (pid {self._process.pid})"

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: Message) -> None:
        # If it has gone, `receive` will say so, after whatever it said last.
        with contextlib.suppress(EOFError):
            self._channel.send(message)

    def receive(self) -> AnyMessage:
        try:
            return self._channel.receive()
        except EOFError:
            status = self.reap(time.monotonic() + EXIT_GRACE_SECONDS)
            raise RankLostError(f"{self} {_describe_exit(status)}") from None

    def dismiss(self) -> None:
        self._channel.close()

    def reap(self, deadline: float) -> int:
        """Wait for the process to end, killing it at the deadline or if the wait is interrupted."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            self._process.kill()
        return self._process.wait()


@contextlib.contextmanager
def start_ranks(plan: Plan) -> Iterator[list[Rank]]:
    """Prefill and decode, linked and ready to serve. Raises `PlanError` if either cannot set itself up."""
    ranks: list[Rank] = []
    try:
        for role in Role:
            try:
                ranks.append(Rank(role))
            except OSError as error:
                raise PlanError(f"the {role} process could not start: {error.strerror}") from None
            ranks[-1].send(Start(role, plan))
        addresses = [narrow(_answer(rank, plan), Listening).address for rank in ranks]
        for rank, peer in zip(ranks, reversed(addresses), strict=True):
            rank.send(Meet(peer))
        for rank in ranks:
            rank.transport = narrow(_answer(rank, plan), Ready).transport
        yield ranks
    finally:
        for rank in ranks:
            rank.dismiss()
        deadline = time.monotonic() + EXIT_GRACE_SECONDS
        for rank in ranks:
            rank.reap(deadline)


def wait_for_any(ranks: Sequence[Rank], seconds: float) -> list[Rank]:
    """The ranks that have something to say, or have gone, within that time."""
    return select.select(ranks, [], [], seconds)[0]


def _answer(rank: Rank, plan: Plan) -> AnyMessage:
    if not wait_for_any([rank], plan.patience):
        raise RankLostError(f"{rank} did not start within {plan.patience:.0f} s")
    message = rank.receive()
    if isinstance(message, Stopped):
        raise PlanError(f"the {rank.role} process could not start: {message.cause}")
    return message


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited unexpectedly, with status {status}"
    hint = "; the kernel does that when memory runs out" if -status == signal.SIGKILL else ""
    return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"
