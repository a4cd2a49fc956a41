"""What a person sees of a run: the plan and the progress on standard error, the result on standard output."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fsmkv.cli.run import units
from fsmkv.cli.run.plan import Options, Plan
from fsmkv.cli.run.sides import Role
from fsmkv.cli.run.summary import Percentiles, Summary
from fsmkv.cli.run.tally import Tally
from fsmkv.handlers.reasons import printable

LOG_INTERVAL_SECONDS = 5.0


def show_error(message: str) -> None:
    _console(stderr=True).print(Text.assemble(("Error: ", "bold red"), printable(message)), soft_wrap=True)


def show_note(message: str) -> None:
    _console(stderr=True).print(printable(message), soft_wrap=True)


def show_plan(
    plan: Plan, source: str, requests: int, record: Path | None, earlier_traces: Path | None
) -> None:
    options = plan.options
    pace = "as fast as they are served" if options.speed is None else f"at {options.speed:g}x their own pace"
    transport = plan.transport
    if transport != options.transport:
        transport += " (too little shared memory is free for shm)"
    pools = f"{plan.pool_tokens:,} tokens ({units.size(plan.pool_bytes)}) a side"
    if options.device != "cpu":
        pools += f" on {options.device}"
    rows = {
        "Workload": f"{units.count(requests, 'request')} {source}, {pace}",
        "Model": f"{options.model}, {units.size(options.layout.token_bytes)} a token",
        "Ranks": "; ".join(_side(options, role) for role in Role),
        "Pools": f"{pools}, up to {units.count(options.in_flight, 'request')} in flight",
        "Transfer": f"{_manner(options)}, transport {transport}",
    }
    if record is not None:
        moved = f" (the last run's are now in {earlier_traces})" if earlier_traces else ""
        rows["Traces"] = f"in {record}{moved}"
    _show_rows(_console(stderr=True), rows)


@contextlib.contextmanager
def show_progress(tally: Tally, total: int) -> Iterator[Callable[[], None]]:
    """A function to call when the tally changes. It moves a bar on a terminal, and elsewhere logs a line."""
    console = _console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
        refresh_per_second=5,
    )
    task = bar.add_task("starting the processes and their pools", total=total)
    logged_at = time.monotonic()

    def update() -> None:
        nonlocal logged_at
        failed = f", {tally.failed:,} failed" if tally.failed else ""
        status = f"{tally.served:,} of {total:,} requests{failed}, {units.size(tally.nbytes)}"
        bar.update(task, completed=tally.served, description=status)
        if bar.disable and time.monotonic() - logged_at >= LOG_INTERVAL_SECONDS:
            logged_at = time.monotonic()
            console.print(status)

    console.print()
    with contextlib.nullcontext() if bar.disable else bar:
        yield update


def show_summary(summary: Summary) -> None:
    console = _console(stderr=False)
    hits = f"{summary.hit_tokens:,} ({summary.hit_tokens / summary.prompt_tokens:.0%})"
    rate = f"{summary.bytes_per_second / 1e9:.3g} GB/s by {summary.transport}"
    rows = {
        "Requests": f"{summary.ok:,} ok, {summary.failed:,} failed, in {summary.seconds:.1f} s",
        "Tokens": f"{summary.prompt_tokens:,} in prompts, of which {hits} were prefix hits",
        "Moved": f"{units.size(summary.bytes)} at {rate}, over {summary.transfer_seconds:.2f} s of transfer",
    }
    _show_rows(console, rows)
    if summary.latency_ms and summary.end_to_end_ms:
        console.print()
        console.print(_latency_table({"Transfer": summary.latency_ms, "End to end": summary.end_to_end_ms}))
    console.print()
    for failure in summary.failures:
        console.print(printable(failure), soft_wrap=True)
    if not summary.failed:
        console.print("Every byte was checked, and every byte was right.", style="bold green")


def _side(options: Options, role: Role) -> str:
    side = options.side(role)
    replicas = side.replicas(options.layout)
    return f"{role} {side}" + (f" (each head on {replicas} ranks)" if replicas > 1 else "")


def _manner(options: Options) -> str:
    parts = ["push" if options.push else "pull"]
    if options.layerwise:
        parts.append("layer by layer")
    if options.chunk_tokens:
        parts.append(f"in chunks of {units.count(options.chunk_tokens, 'token')}")
    if options.layer_ms:
        parts.append(f"{options.layer_ms:g} ms of compute a layer")
    return ", ".join(parts)


def _show_rows(console: Console, rows: dict[str, str]) -> None:
    for label, text in rows.items():
        console.print(Text.assemble((f"{label:<12}", "bold"), printable(text)), soft_wrap=True)


def _latency_table(rows: dict[str, Percentiles]) -> Table:
    table = Table("Latency, ms", box=None, pad_edge=False)
    for name in Percentiles.__struct_fields__:
        table.add_column(name, justify="right", min_width=7)
    for label, percentiles in rows.items():
        table.add_row(label, *(f"{value:,.2f}" for value in msgspec.structs.astuple(percentiles)))
    return table


def _console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
