"""`fsmkv doctor`: what works on this host or towards a peer, what does not, why, and the remedy.

Whatever loads a library or makes an engine is left to a `probe`, in a process of its own.
"""

import asyncio
import contextlib
import errno
import math
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import IO, Annotated

import msgspec
import typer

from fsmkv import Status, transports
from fsmkv.cli import SECRET_VARIABLE, children, given_secret, output
from fsmkv.cli.output import Grade
from fsmkv.cli.probe import (
    AMPLE_DESCRIPTORS,
    DESCRIPTORS_A_LINK,
    MARK,
    MORE_DESCRIPTORS,
    MORE_MEMORY,
    TRIALS,
    Finding,
)
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.errors import Error
from fsmkv.handlers.reasons import printable
from fsmkv.runtime import addresses
from fsmkv.runtime.handshake import PROTOCOL_VERSION, Line, RefusedError, VersionError, prove_as_dialer
from fsmkv.transports import rdma, room

MAX_TIMEOUT_SECONDS = 3600
MAX_LINE_BYTES = 64 << 10
EXIT_SECONDS = 2.0
AMPLE_SHARED_BYTES = 1 << 30
DESCRIPTORS_A_PROBE = 32
CHECKS = ("shm-space", "descriptors", "rdma", *TRIALS)

_NAME_COLUMNS, _STATUS_COLUMNS = 16, 9
_MARGIN = " " * (_NAME_COLUMNS + _STATUS_COLUMNS)
_COLOURS = {Grade.OK: "green", Grade.WARNING: "yellow", Grade.FAILED: "red"}

_NOBODY = (
    "Check that the engine is running, and that this is its .address. By default it listens on loopback "
    "alone, at a new port each time: give it listen=, and in a container publish that port."
)
_NO_ROUTE = "Check the host's name, the route to it, and that firewalls let this port through."
_WRONG_PORT = "Give the engine's .address, and not another of the server's ports, such as its HTTP one."
_NO_LINK = (
    "The peer's log may say more. To check this host's own transports, run fsmkv doctor with no address."
)
_NO_RDMA = "This host has no active RDMA port."
_FORBIDDEN_CALL = "A seccomp filter kills a process for one of its system calls. Have it allow the call."


class Report(msgspec.Struct, frozen=True):
    """What `--json` prints."""

    ok: bool
    checks: list[Finding]


def doctor(
    address: Annotated[
        str | None,
        typer.Argument(help=f"An engine's HOST:PORT. Its secret, if it has one, goes in ${SECRET_VARIABLE}."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help=f"Make just this check; may be repeated. {', '.join(CHECKS)}."),
    ] = None,
    transport: Annotated[
        str | None, typer.Option(metavar="NAME", help="With an address, link with this transport, not auto.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long each check may take.")] = 60,
    as_json: output.AsJson = False,
) -> None:
    """Say what works on this host, what does not, why, and the remedy.

    It tries a transfer on each transport and on the GPU. Given an address, it checks the way to that engine
    instead: the connection, the version, the secret and the transport. What is optional and absent is not
    a failure.

    \b
    Examples:
      fsmkv doctor
      fsmkv doctor --only shm --only gpu --json
      FSMKV_SECRET=... fsmkv doctor 10.0.0.1:7000
    """
    with output.refusing_unusable_input():
        findings = _plan(address, only or [], transport, timeout)
    checks = []
    for finding in findings:
        checks.append(finding)
        if not as_json:
            _show(finding)
    failed = [finding.name for finding in checks if finding.status is Grade.FAILED]
    if as_json:
        output.print_json(Report(not failed, checks))
    else:
        typer.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing failed.")
    output.finish(ok=not failed)


def _plan(
    address: str | None, only: Sequence[str], transport: str | None, timeout: float
) -> Iterator[Finding]:
    if not 0 < timeout <= MAX_TIMEOUT_SECONDS:
        raise Error(f"--timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS:,}, not {timeout:g}")
    if address is None:
        if transport is not None:
            raise Error("--transport goes with an address. To try one transport on this host, use --only")
        if unknown := [name for name in only if name not in CHECKS]:
            raise Error(f"--only must be one of {', '.join(CHECKS)}; not {unknown[0]!r:.60}")
        return _examine_host([name for name in CHECKS if name in only or not only], timeout)
    if only:
        raise Error("--only chooses among the checks of this host, so it does not go with an address")
    addresses.split("the argument", address)
    transports.resolve(transport := "auto" if transport is None else transport)
    return _examine_peer(address, transport, timeout)


def _examine_host(names: Sequence[str], timeout: float) -> Iterator[Finding]:
    # No small trial runs into these.
    limits = {"shm-space": _shared_memory, "descriptors": _descriptors, "rdma": _rdma_devices}
    for name in names:
        yield limits[name](name) if name in limits else _try_transfer(name, timeout)


def _shared_memory(name: str) -> Finding:
    free = room.free_memory()
    detail = f"{free.size >> 20:,} MiB of memory is {free.source}."
    if free.size >= AMPLE_SHARED_BYTES:
        return Finding(name, Grade.OK, detail)
    return Finding(name, Grade.WARNING, f"Only {detail}", MORE_MEMORY)


def _descriptors(name: str) -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit >= AMPLE_DESCRIPTORS:
        return Finding(name, Grade.OK, f"A process may open {limit:,}.")
    detail = f"A process may open only {limit:,}, and each link takes up to {DESCRIPTORS_A_LINK}."
    return Finding(name, Grade.WARNING, detail, MORE_DESCRIPTORS)


def _rdma_devices(name: str) -> Finding:
    if not (ports := rdma.active_ports()):
        return Finding(name, Grade.ABSENT, _NO_RDMA)
    detail = f"This host has RDMA on {', '.join(ports)}"
    if remedy := rdma.why_hidden():
        return Finding(name, Grade.WARNING, f"{detail}.", f"{remedy}.")
    if (limit := rdma.locking_limit()) is not None and limit < room.free_memory().size:
        detail += f", which pins memory, but ulimit -l allows only {limit >> 10:,} KiB."
        return Finding(name, Grade.WARNING, detail, f"Raise it: {rdma.MORE_LOCKED_MEMORY}.")
    return Finding(name, Grade.OK, f"{detail}.")


def _try_transfer(name: str, timeout: float) -> Finding:
    trial = TRIALS[name]
    if trial.modules and not any(map(find_spec, trial.modules)):
        return Finding(name, Grade.ABSENT, f"{trial.modules[0]} is not installed.", trial.install)
    if trial.is_over_rdma and not rdma.active_ports():
        return Finding(name, Grade.ABSENT, _NO_RDMA)
    # The two are siblings, as a server's are: the kernel may let a parent read what a sibling cannot.
    commands = [_probe_command(timeout, role, name) for role in ("receive", "send")]
    if trial.transport == "mpi":
        if not (mpiexec := children.find_mpiexec()):
            return Finding(name, Grade.ABSENT, "mpi4py is installed, but there is no mpiexec.", trial.install)
        commands = [[mpiexec, "-n", "2", *_probe_command(timeout, "by-rank", name)]]
    finding = _run_probes(name, commands, timeout, trial.remedy + trial.install)
    if trial.is_over_rdma and finding.status is Grade.FAILED:
        detail = f"It cannot use RDMA, so between hosts it would take TCP. {finding.detail}"
        return Finding(name, Grade.WARNING, detail, f"{rdma.remedy(trial.transport)}.")
    return finding


def _examine_peer(address: str, transport: str, timeout: float) -> Iterator[Finding]:
    """The way to a running engine, as far as the first step that fails. No cache moves."""
    seconds = min(timeout, HANDSHAKE_SECONDS)
    with asyncio.Runner() as runner:
        try:
            connection = runner.run(_connect(address, seconds))
        except (OSError, UnicodeError) as problem:
            yield _unreached(address, problem, seconds)
            return
        with connection:
            yield Finding("connection", Grade.OK, f"Something listens at {address}.")
            numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
            near, _ = socket.getnameinfo(connection.getsockname(), numeric)
            refusal = runner.run(_shake_hands(connection, seconds))
    yield from _read_handshake(refusal, seconds)
    if not refusal:
        command = _probe_command(timeout, "link", "link", address, transport, near)
        yield _run_probes("link", [command], timeout, _NO_LINK)


async def _connect(address: str, seconds: float) -> socket.socket:
    async with asyncio.timeout(seconds):
        return await addresses.connect(await addresses.resolve(address))


def _unreached(address: str, problem: Exception, seconds: float) -> Finding:
    if isinstance(problem, ConnectionRefusedError):
        return Finding("connection", Grade.FAILED, f"Nobody listens at {address}.", _NOBODY)
    number = getattr(problem, "errno", None)
    cause = os.strerror(number).lower() if number else str(problem) or f"no answer came in {seconds:g} s"
    return Finding("connection", Grade.FAILED, f"{address} cannot be reached: {cause}.", _NO_ROUTE)


async def _shake_hands(connection: socket.socket, seconds: float) -> RefusedError | OSError | None:
    try:
        async with asyncio.timeout(seconds):
            await prove_as_dialer(Line(connection), given_secret())
    except (RefusedError, OSError) as refusal:
        return refusal
    return None


def _read_handshake(refusal: RefusedError | OSError | None, seconds: float) -> Iterator[Finding]:
    is_denied = isinstance(refusal, RefusedError) and refusal.status is Status.DENIED
    if isinstance(refusal, TimeoutError):
        detail = f"It said nothing for {seconds:g} s, so it is not an fsmkv engine, or is a paused one."
        yield Finding("protocol", Grade.FAILED, detail, _WRONG_PORT)
        return
    if refusal and not (is_denied or isinstance(refusal, VersionError)):
        sign = "it hung up" if isinstance(refusal, OSError) else "it answered in another protocol"
        yield Finding("protocol", Grade.FAILED, f"It is not an fsmkv engine: {sign}.", _WRONG_PORT)
        return
    yield Finding("protocol", Grade.OK, "It is an fsmkv engine.")
    if isinstance(refusal, VersionError):
        yield Finding("version", Grade.FAILED, f"They differ: {refusal}.", "Install one fsmkv on both hosts.")
        return
    yield Finding("version", Grade.OK, f"Both have protocol version {PROTOCOL_VERSION}.")
    yield _judge_secret(is_denied)


def _judge_secret(is_denied: bool) -> Finding:
    if not is_denied:
        detail = "Both have the same one." if given_secret() else "Neither has one."
        return Finding("secret", Grade.OK, detail)
    remedy = f"Set {SECRET_VARIABLE} to the engine's secret"
    if not given_secret():
        return Finding("secret", Grade.FAILED, f"It has one, and {SECRET_VARIABLE} is not set.", f"{remedy}.")
    remedy += ", or unset it if the engine has none. Look out for a newline at the end of either."
    return Finding("secret", Grade.FAILED, f"The one in {SECRET_VARIABLE} is not the engine's.", remedy)


def _probe_command(timeout: float, *arguments: str) -> list[str]:
    """Its process ends by itself soon after the timeout, even if the doctor has been killed."""
    lifetime = math.ceil(timeout + 3 * EXIT_SECONDS)
    return [*children.python("fsmkv.cli.probe"), str(lifetime), *arguments]


def _run_probes(name: str, commands: Sequence[Sequence[str]], timeout: float, remedy: str) -> Finding:
    """`remedy` is for a failure that has none of its own."""
    try:
        with tempfile.TemporaryFile() as log:
            finding = _watch(name, commands, timeout, log)
    except OSError as problem:
        hint = MORE_DESCRIPTORS if problem.errno == errno.EMFILE else ""
        finding = Finding(name, Grade.FAILED, f"Its processes could not start: {problem}.", hint)
    if finding.status is Grade.FAILED and not finding.remedy:
        # A probe with no descriptor left drops its calls, and the caller cannot tell why.
        is_starved = resource.getrlimit(resource.RLIMIT_NOFILE)[0] < DESCRIPTORS_A_PROBE
        return msgspec.structs.replace(finding, remedy=MORE_DESCRIPTORS if is_starved else remedy)
    return finding


def _watch(name: str, commands: Sequence[Sequence[str]], timeout: float, log: IO[bytes]) -> Finding:
    with _started(commands, log) as probes:
        try:
            finding = _first_finding(probes, time.monotonic() + timeout)
        except (TimeoutError, subprocess.TimeoutExpired):
            return Finding(name, Grade.FAILED, f"It did not finish within {timeout:g} s.{_last_words(log)}")
        except subprocess.CalledProcessError as ended:
            detail = f"Its process {children.ending(ended.returncode)}.{_last_words(log)}"
            hint = _FORBIDDEN_CALL if -ended.returncode == signal.SIGSYS else ""
            return Finding(name, Grade.FAILED, detail, hint)
        if finding.status in (Grade.OK, Grade.WARNING):
            children.wait(probes, EXIT_SECONDS)  # They are tidying up.
        return finding


@contextlib.contextmanager
def _started(commands: Sequence[Sequence[str]], log: IO[bytes]) -> Iterator[list[children.Child]]:
    probes: list[children.Child] = []
    with contextlib.ExitStack() as pipes:
        try:
            for command in commands:
                probe = children.Child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
                probes.append(pipes.enter_context(probe))
            yield probes
        finally:
            for probe in probes:
                probe.signal_group(signal.SIGTERM)  # before SIGKILL, since only mpiexec can stop its ranks
            children.stop(probes, EXIT_SECONDS)


def _first_finding(probes: Sequence[children.Child], deadline: float) -> Finding:
    """Any other marked line goes to the first probe. If that one ends, or any fails, there is no finding."""
    for probe, line in _lines(probes, deadline):
        if line is None:
            if (status := probe.wait(deadline - time.monotonic())) or probe is probes[0]:
                raise subprocess.CalledProcessError(status, probe.args)
        elif said := line.partition(MARK)[2]:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(said, type=Finding)
            if probes[0].stdin:
                with contextlib.suppress(BrokenPipeError):
                    os.write(probes[0].stdin.fileno(), said + b"\n")
    raise TimeoutError


def _lines(
    probes: Sequence[children.Child], deadline: float
) -> Iterator[tuple[children.Child, bytes | None]]:
    """What each writes before the deadline, and then `None` if its output ends."""
    writers = {probe.stdout.fileno(): probe for probe in probes if probe.stdout}
    unfinished = dict.fromkeys(writers, b"")
    while (seconds := deadline - time.monotonic()) > 0:
        for descriptor in select.select(list(writers), [], [], seconds)[0]:
            if not (more := os.read(descriptor, MAX_LINE_BYTES)):
                yield writers.pop(descriptor), None
                continue
            *lines, rest = (unfinished[descriptor] + more).split(b"\n")
            unfinished[descriptor] = rest[-MAX_LINE_BYTES:]
            yield from ((writers[descriptor], line) for line in lines)


def _last_words(log: IO[bytes]) -> str:
    words = children.last_words(log)
    return f" Its last words were: {words}" if words else ""


def _show(finding: Finding) -> None:
    status = typer.style(finding.status.ljust(_STATUS_COLUMNS), _COLOURS.get(finding.status))
    typer.echo(f"{finding.name:<{_NAME_COLUMNS}}{status}{_wrapped(finding.detail)}")
    if finding.remedy:
        typer.echo(_MARGIN + _wrapped(f"Remedy: {finding.remedy}"))


def _wrapped(text: str) -> str:
    """In a file or a pipe it stays one line, for grep."""
    width = max(shutil.get_terminal_size().columns - len(_MARGIN), 40) if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    return f"\n{_MARGIN}".join(lines)
