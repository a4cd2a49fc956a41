"""Starts the ranks that are this process's children, and sees that none outlives it."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from fsmkv.cli import children
from fsmkv.cli.run import channel
from fsmkv.cli.run.channel import Channel
from fsmkv.cli.run.messages import Posting, Site
from fsmkv.cli.run.plan import PlanError
from fsmkv.cli.run.sides import Place

EXIT_GRACE_SECONDS = 3.0
EXIT_GRACE_SECONDS_A_RANK = 0.25


class Process:
    """A worker. It takes over `to_router`, and has its parent on standard input."""

    def __init__(self, place: Place, site: Site, to_router: Channel) -> None:
        self.place = place
        self._lifeline, theirs = channel.pair()
        with theirs, to_router:
            # The place is there for whoever reads `ps`.
            self._process = subprocess.Popen(
                [*children.python("fsmkv.cli.run.rank.worker"), str(place), str(to_router.fileno())],
                env=children.environment(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[to_router.fileno()],
                process_group=0,  # Ctrl-C reaches the parent alone, which then stops the ranks in good order.
            )
        self._lifeline.send(Posting(place, site))

    def __str__(self) -> str:
        return f"the {self.place} process (pid {self._process.pid})"

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def has_crashed(self) -> bool:
        return bool(self._process.poll())

    def send_signal(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def dismiss(self) -> None:
        self._lifeline.socket.close()

    def reap(self, deadline: float) -> int:
        """Wait for the process to end, killing it at the deadline or if the wait is interrupted."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            self._process.kill()
        return self._process.wait()

    def obituary(self) -> str:
        """For a process that has fallen silent."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_GRACE_SECONDS)
        status = self._process.returncode
        if status is None:
            return f"{self} has stopped answering"
        hint = "; the kernel does that when memory runs out" if -status == signal.SIGKILL else ""
        return f"{self} {children.ending(status)}{hint}"


@contextlib.contextmanager
def start(to_router: Mapping[Place, Channel], site: Site) -> Iterator[list[Process]]:
    """A worker for each place. Raises `PlanError`."""
    processes: list[Process] = []
    try:
        for place, its_channel in to_router.items():
            try:
                processes.append(Process(place, site, its_channel))
            except OSError as error:
                raise PlanError(f"the {place} process could not start: {error.strerror}") from None
        yield processes
    finally:
        stop(processes)


def stop(processes: Sequence[Process], grace: float = EXIT_GRACE_SECONDS) -> None:
    for process in processes:
        process.dismiss()
    deadline = time.monotonic() + grace + EXIT_GRACE_SECONDS_A_RANK * len(processes)
    for process in processes:
        process.reap(deadline)
