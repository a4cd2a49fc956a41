"""Runs a check in processes of its own, so that a library that hangs or crashes is only a finding.

They speak in lines of JSON on standard output. The first `Finding` is the result. Any other line is passed
on to the standard input of the first process.
"""

import asyncio
import contextlib
import errno
import math
import os
import signal
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from typing import IO

import msgspec

from fsmkv.cli import children
from fsmkv.cli.doctor.findings import Finding
from fsmkv.cli.doctor.limits import MORE_DESCRIPTORS
from fsmkv.cli.output import Grade

EXIT_SECONDS = 2.0
MAX_QUOTED_BYTES = 400
MARK = b"fsmkv-doctor: "  # sets our lines apart from a library's or a launcher's

_FORBIDDEN_CALL = "A seccomp filter kills a process for one of its system calls. Have it allow the call."


class _EndedError(Exception):
    """A process has gone without a finding."""


def command(timeout: float, *arguments: str) -> list[str]:
    """Its process ends by itself soon after the timeout, even if the doctor has been killed."""
    lifetime = math.ceil(timeout + 3 * EXIT_SECONDS)
    return [*children.python("fsmkv.cli.doctor.patient"), str(lifetime), *arguments]


async def run(name: str, commands: Sequence[Sequence[str]], timeout: float, remedy: str) -> Finding:
    """`remedy` is for a failure that has none of its own."""
    try:
        with tempfile.TemporaryFile() as complaints:
            finding = await _watch(name, commands, timeout, complaints)
    except OSError as problem:
        hint = MORE_DESCRIPTORS if problem.errno == errno.EMFILE else ""
        finding = Finding(name, Grade.FAILED, f"Its processes could not start: {problem}.", hint)
    if finding.status is Grade.FAILED and not finding.remedy:
        return msgspec.structs.replace(finding, remedy=remedy)
    return finding


async def _watch(name: str, commands: Sequence[Sequence[str]], timeout: float, stderr: IO[bytes]) -> Finding:
    started: list[Process] = []
    finding = None
    try:
        for words in commands:
            started.append(await _start(words, stderr))
        async with asyncio.timeout(timeout):
            finding = await _first_finding(started)
        return finding
    except TimeoutError:
        return Finding(name, Grade.FAILED, f"It did not finish within {timeout:g} s.{_last_words(stderr)}")
    except _EndedError as ended:
        (status,) = ended.args
        hint = _FORBIDDEN_CALL if -status == signal.SIGSYS else ""
        return Finding(
            name, Grade.FAILED, f"Its process {children.ending(status)}.{_last_words(stderr)}", hint
        )
    finally:
        is_tidying_up = finding is not None and finding.status in (Grade.OK, Grade.WARNING)
        await asyncio.gather(*(_stop(child, is_tidying_up) for child in started))


async def _start(words: Sequence[str], stderr: IO[bytes]) -> Process:
    return await asyncio.create_subprocess_exec(
        *words, stdin=PIPE, stdout=PIPE, stderr=stderr, env=children.environment(), start_new_session=True
    )


async def _first_finding(started: Sequence[Process]) -> Finding:
    listeners = [asyncio.create_task(_listen(child, started[0])) for child in started]
    try:
        for listener in asyncio.as_completed(listeners):
            if finding := await listener:
                return finding
        raise _EndedError(0)
    finally:
        for listener in listeners:
            listener.cancel()
        await asyncio.gather(*listeners, return_exceptions=True)


async def _listen(child: Process, first: Process) -> Finding | None:
    while child.stdout and not child.stdout.at_eof():
        with contextlib.suppress(ValueError):  # a line too long to be ours
            if line := (await child.stdout.readline()).partition(MARK)[2]:
                with contextlib.suppress(msgspec.ValidationError):
                    return msgspec.json.decode(line, type=Finding)
                if first.stdin:
                    first.stdin.write(line)
    if (status := await child.wait()) or child is first:
        raise _EndedError(status)
    return None


async def _stop(child: Process, is_tidying_up: bool) -> None:
    """SIGTERM comes first, since only mpiexec can stop its ranks."""
    for blow in [None] * is_tidying_up + [signal.SIGTERM, signal.SIGKILL]:
        if blow and child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, blow)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(child.communicate(b""), EXIT_SECONDS)
            return


def _last_words(stderr: IO[bytes]) -> str:
    start = max(0, os.fstat(stderr.fileno()).st_size - MAX_QUOTED_BYTES)
    words = os.pread(stderr.fileno(), MAX_QUOTED_BYTES, start).decode(errors="replace").split()
    return f" Its last words were: {' '.join(words)}" if words else ""
