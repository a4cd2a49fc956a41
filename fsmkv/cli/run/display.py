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

from fsmkv.cli import units
from fsmkv.cli.run.plan import Options, Plan
from fsmkv.cli.run.routing.tally import Tally
from fsmkv.cli.run.sides import Role
from fsmkv.cli.run.summary import Check, Percentiles, Soak, Summary
from fsmkv.handlers.reasons import printable

LOG_INTERVAL_SECONDS = 5.0


def show_note(message: str) -> None:
    _console(stderr=True).print(printable(message), soft_wrap=True)


def show_plan(
    plan: Plan, source: str, requests: int, record: Path | None, earlier_traces: Path | None
) -> None:
    options = plan.options
    pace = "as fast as they are served" if options.speed is None else f"at {options.speed:g}x their own pace"
    pools = f"{plan.pool_tokens:,} tokens ({units.size(plan.pool_bytes)}) a side"
    if options.device != "cpu":
        pools += f" on {options.device}"
    rows = {
        "Workload": f"{units.count(requests, 'request')} {source}, {pace}",
        "Model": f"{options.model}, {units.size(options.layout.token_bytes)} a token",
        "Ranks": "; ".join(_side(options, role) for role in Role),
        "Pools": f"{pools}, up to {units.count(options.in_flight, 'request')} in flight",
        "Transfer": f"{_manner(options)}, transport {options.transport}",
    }
    if options.faults:
        rows["Faults"] = (
            f"{options.faults:,} kills and pauses, with cuts and cancels, from seed {options.seed}"
        )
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
    if summary.latency_seconds and summary.end_to_end_seconds:
        console.print()
        console.print(
            _latency_table({"Transfer": summary.latency_seconds, "End to end": summary.end_to_end_seconds})
        )
    console.print()
    if summary.faults:
        _show_soak(console, summary, summary.faults)
        return
    for failure in summary.failures:
        console.print(printable(failure), soft_wrap=True)
    if not summary.failed:
        console.print("Every byte was checked, and every byte was right.", style="bold green")


def _show_soak(console: Console, summary: Summary, soak: Soak) -> None:
    struck = {"kill": soak.kills, "pause": soak.pauses, "cut": soak.cuts, "cancel": soak.cancels}
    rows = {
        "Faults": ", ".join(units.count(count, noun) for noun, count in struck.items()),
        "Endings": ", ".join(f"{count:,} {status}" for status, count in soak.statuses.items()) or "none",
    }
    _show_rows(console, rows | ({"Traces": f"in {soak.traces}"} if soak.traces else {}))
    console.print()
    served = sum(soak.statuses.values())
    findings = {
        Check.BYTES: "none was wrong behind an OK",
        Check.OUTCOMES: "exactly one for each operation",
        Check.SUCCESS: f"{summary.ok / max(served, 1):.1%} of requests were OK",
        Check.RECOVERY: f"all {soak.calm_requests:,} requests with no fault about were OK",
        Check.HELD: f"no operation, block or link was left, in {units.count(soak.audits, 'audit')}",
        Check.MEMORY: f"no rank grew by more than {units.size(soak.growth.memory_bytes)}",
        Check.DESCRIPTORS: "flat",
        Check.THREADS: "flat",
        Check.SEGMENTS: "flat",
        Check.TRACES: f"{units.count(soak.replayed_events, 'event')} replayed",
    }
    is_complete = served == summary.requests and not summary.error
    for check, finding in findings.items():
        if breach := soak.breaches.get(check):
            line = Text.assemble(("FAILED: ", "bold red"), printable(breach))
        else:
            line = Text(finding if is_complete else "no breach before the run stopped")
        console.print(Text.assemble((f"{check.capitalize():<12}", "bold"), line), soft_wrap=True)
    if is_complete and not soak.breaches:
        console.print("\nEvery check held.", style="bold green")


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
    if options.layer_seconds:
        parts.append(f"{options.layer_seconds * 1e3:g} ms of compute a layer")
    return ", ".join(parts)


def _show_rows(console: Console, rows: dict[str, str]) -> None:
    for label, text in rows.items():
        console.print(Text.assemble((f"{label:<12}", "bold"), printable(text)), soft_wrap=True)


def _latency_table(rows: dict[str, Percentiles]) -> Table:
    table = Table("Latency, ms", box=None, pad_edge=False)
    for name in Percentiles.__struct_fields__:
        table.add_column(name, justify="right", min_width=7)
    for label, percentiles in rows.items():
        table.add_row(label, *(f"{value * 1e3:,.2f}" for value in msgspec.structs.astuple(percentiles)))
    return table


def _console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
