"""The options of `fsmkv doctor`, and its report."""

import asyncio
import shutil
import sys
import textwrap
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

import msgspec
import typer

from fsmkv.cli import output
from fsmkv.cli.doctor import peer, trials
from fsmkv.cli.doctor.findings import Finding
from fsmkv.cli.doctor.limits import LIMITS
from fsmkv.cli.output import Grade
from fsmkv.cli.run.launching.two_hosts import SECRET_VARIABLE
from fsmkv.errors import Error
from fsmkv.handlers.reasons import printable
from fsmkv.runtime import addresses, arguments

MAX_TIMEOUT_SECONDS = 3600
CHECKS = (*LIMITS, *trials.TRIALS)

_NAME_COLUMNS, _STATUS_COLUMNS = 16, 9
_MARGIN = " " * (_NAME_COLUMNS + _STATUS_COLUMNS)
_COLOURS = {Grade.OK: "green", Grade.WARNING: "yellow", Grade.FAILED: "red"}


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
    checks = asyncio.run(_gather(findings, show=not as_json))
    failed = [finding.name for finding in checks if finding.status is Grade.FAILED]
    if as_json:
        output.print_json(Report(not failed, checks))
    else:
        typer.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing failed.")
    output.finish(ok=not failed)


def _plan(
    address: str | None, only: Sequence[str], transport: str | None, timeout: float
) -> AsyncIterator[Finding]:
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
    arguments.transports(transport := "auto" if transport is None else transport)
    return peer.examine(address, transport, timeout)


async def _examine_host(names: Sequence[str], timeout: float) -> AsyncIterator[Finding]:
    for name in names:
        yield LIMITS[name](name) if name in LIMITS else await trials.attempt(name, timeout)


async def _gather(findings: AsyncIterator[Finding], *, show: bool) -> list[Finding]:
    gathered = []
    async for finding in findings:
        gathered.append(finding)
        if show:
            _show(finding)
    return gathered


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
