"""`fsmkv daemon`: the owner of the memory on which this host's servers take turns."""

import contextlib
import logging
import re
import select
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fsmkv.cli import output
from fsmkv.entities.checks import seconds
from fsmkv.entities.daemon import PATIENCE_SECONDS, SUSPICION_SECONDS
from fsmkv.errors import Error
from fsmkv.handlers.reasons import duration
from fsmkv.node.daemon import Daemon, NodeStatus, absent_status, log, read_status
from fsmkv.node.segment import DEFAULT_NAME, NAME_VARIABLE, DaemonLostError, Segment, checked_name

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_NAME = f"The shared segment's name; by default ${NAME_VARIABLE}, or else {DEFAULT_NAME}."
_POOL_SIZE = (
    "Of each pool, as in 512MiB or 40GiB; by default half of a GPU's free memory, or 64MiB on the host."
)
_PATIENCE = "How long a live worker may keep the mailbox, or its place in a lock's queue while it is silent."
_EVICT = "Take the slot and locks of a live worker that is silent this long. It may then still write."

Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help=_NAME)]

daemon = typer.Typer(rich_markup_mode=None, subcommand_metavar="[COMMAND]")


@daemon.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    name: Name = None,
    pool_size: Annotated[str | None, typer.Option(metavar="BYTES", help=_POOL_SIZE)] = None,
    host: Annotated[
        bool, typer.Option("--host-memory", help="Share host memory, even where there is a GPU.")
    ] = False,
    patience: Annotated[float, typer.Option(metavar="SECONDS", help=_PATIENCE)] = PATIENCE_SECONDS,
    evict_after: Annotated[float | None, typer.Option(metavar="SECONDS", help=_EVICT)] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a trace, for fsmkv replay.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Own each device's memory, so that several servers can take turns on it.

    It prints its status once it is ready, and serves until SIGTERM or SIGINT.

    \b
    Examples:
      fsmkv daemon
      fsmkv daemon --host-memory --pool-size 512MiB --record daemon.jsonl
    """
    if context.invoked_subcommand:
        return
    signals: list[int] = []
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda caught, _: signals.append(caught))
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.addFilter(_can_be_written_at_once)
    with output.refusing_unusable_input():
        server = Daemon(
            checked_name(name),
            pool_size=None if pool_size is None else _bytes(pool_size),
            host=host,
            patience=_duration("--patience", patience),
            evict_after=_duration("--evict-after", evict_after) if evict_after is not None else None,
            record=record,
        )
    with contextlib.suppress(OSError):  # workers matter more than a closed terminal
        _show(read_status(server.segment, is_the_daemon=True), as_json)
    server.serve(lambda: bool(signals))


@daemon.command()
def status(context: typer.Context, name: Name = None, as_json: output.AsJson = False) -> None:
    """Show the workers, the holders and their ages. Exit status 1 means that no daemon is running.

    \b
    Examples:
      fsmkv daemon status
      fsmkv daemon status --name /my-servers --json
    """
    earlier = context.parent.params if context.parent else {}
    with output.refusing_unusable_input():
        name = checked_name(earlier.get("name") if name is None else name)
        try:
            with contextlib.closing(Segment.attach(name)) as segment:
                found = read_status(segment)
        except DaemonLostError:
            found = absent_status(name)
    _show(found, as_json or earlier.get("as_json", False))
    output.finish(ok=found.daemon.running)


def _can_be_written_at_once(_: logging.LogRecord) -> bool:
    """A log that nobody reads must not stop the daemon, and with it every worker."""
    try:
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, TypeError, ValueError):
        return False


def _duration(option: str, value: float) -> float:
    return seconds(option, value, SUSPICION_SECONDS)


def _bytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,9})?) ?(?:([kmgt])(?:ib)?|b)?", text.strip().lower())
    if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) < 1:
        raise Error(
            f"--pool-size must be a number of bytes above 0, or of KiB, MiB, GiB or TiB, not {text!r:.60}"
        )
    return size


def _show(found: NodeStatus, as_json: bool) -> None:
    if as_json:
        output.print_json(found)
    else:
        typer.echo("\n".join(_lines(found)))


def _lines(found: NodeStatus) -> Iterator[str]:
    pid, beat = found.daemon.pid, _ago(found.daemon.heartbeat_age_seconds)
    if found.daemon.running:
        yield f"{found.name}: daemon {pid}, last heartbeat {beat} ago"
    else:
        yield f"{found.name}: no fsmkv daemon is running" + (f"; {pid} last beat {beat} ago" if pid else "")
    if found.mailbox is None:
        return
    workers = output.count(len(found.workers), "worker")
    yield f"mailbox {found.mailbox}, {workers}, {output.count(found.free_slots, 'slot')} free"
    for each in found.devices:
        lock = "free" + (f", last held by {each.last_holder}" if each.last_holder else "")
        if each.holder is not None:
            lock = f"held by {each.holder} for {_ago(each.held_seconds)}"
        queue = f"; slots waiting: {', '.join(map(str, each.waiting))}" if each.waiting else ""
        yield f"device {each.device}: {output.size(each.bytes)} of {each.memory} memory, {lock}{queue}"
    row = "{:>4}  {:>8}  {:<6}  {:>6}  {:<8}{:>10}{:>12}".format
    if found.workers:
        yield "\n" + row("slot", "tgid", "kind", "device", "state", "heartbeat", "age")
    for worker in found.workers:
        kind, device = "plain" if worker.plain else "fsmkv", "?" if worker.device is None else worker.device
        ages = map(_ago, (worker.heartbeat_age_seconds, worker.age_seconds))
        yield row(worker.slot, worker.tgid, kind, device, worker.state, *ages)


def _ago(age: float | None) -> str:
    return "?" if age is None else duration(age)
