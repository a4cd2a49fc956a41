"""What every command does alike: its `--json`, its errors, its exit status, and its words for quantities."""

import contextlib
import enum
import errno
import json
from collections.abc import Iterator
from typing import Annotated, NoReturn

import msgspec
import typer

from fsmkv.errors import Error
from fsmkv.handlers.reasons import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

_SHORTAGES = {errno.EAGAIN, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}


class ExitStatus(enum.IntEnum):
    OK = 0
    FAILED = 1
    UNUSABLE = 2


class Grade(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"  # it works, more slowly or only up to a point
    ABSENT = "absent"  # it is optional, and not here
    FAILED = "failed"


def print_json(document: msgspec.Struct) -> None:
    """In ASCII, which is safe on any terminal, and with null for a number that is not finite."""
    loose = json.dumps(msgspec.to_builtins(document, enc_hook=str))
    typer.echo(json.dumps(json.loads(loose, parse_constant=lambda _: None)))


def finish(*, ok: bool) -> NoReturn:
    raise typer.Exit(ExitStatus.OK if ok else ExitStatus.FAILED)


def fail(message: str, status: ExitStatus = ExitStatus.FAILED) -> NoReturn:
    typer.echo(typer.style("Error: ", "red", bold=True) + printable(message), err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def refusing_unusable_input(*other_errors: type[Exception]) -> Iterator[None]:
    """An `Error` ends the command, with its message."""
    errors: tuple[type[Exception], ...] = Error, *other_errors
    try:
        yield
    except errors as error:
        fail(str(error), ExitStatus.UNUSABLE)


@contextlib.contextmanager
def reporting_shortages() -> Iterator[None]:
    """Memory, descriptors, processes or disk can run out at any line. Other errors keep their traceback."""
    try:
        yield
    except MemoryError:
        fail("this process ran out of memory")
    except OSError as error:
        if error.errno not in _SHORTAGES:
            raise
        fail(f"the system refused what the command needs: {error}")


def size(nbytes: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB", "TiB":
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.1f}".removesuffix(".0") + f" {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
