"""A run's figures, and what a person sees of them.

The plan and the progress go to standard error, and the result to standard output.
"""

import contextlib
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fsmkv.cli import output
from fsmkv.cli.run.messages import Percentiles, SoakCheck, SoakReport, Summary
from fsmkv.cli.run.plan import Options, Plan, Role
from fsmkv.cli.run.router import Served
from fsmkv.handlers.reasons import printable
from fsmkv.workload.requests import Request

MAX_LISTED_FAILURES = 10
LOG_INTERVAL_SECONDS = 5.0


class Totals:
    """Running totals, and four numbers for each good request."""

    def __init__(self, plan: Plan, requests: Sequence[Request]) -> None:
        self.served = self.failed = self.nbytes = 0
        self.transport = plan.options.transport  # until the engines have chosen
        self._plan = plan
        self._requests = requests
        self._hit_tokens = self._peak_in_flight = 0
        self._failures: list[str] = []
        self._arrived, self._begun, self._unblocked, self._landed = (array("d") for _ in range(4))
        self._started_at = self._ended_at = self._busy_seconds = 0.0

    def start_clock(self) -> None:
        self._started_at = self._ended_at = time.monotonic()

    def add(self, served: Served) -> None:
        sent, received = served.sent, served.received
        self.served += 1
        self._ended_at = time.monotonic()
        self._peak_in_flight = max(self._peak_in_flight, served.in_flight)
        if failure := served.failure:
            self.failed += 1
            if len(self._failures) < MAX_LISTED_FAILURES:
                self._failures.append(f"request {received.number}: {failure}")
            return
        self.nbytes += received.nbytes
        self._hit_tokens += received.hit_tokens
        self._arrived.append(served.arrived_at)
        self._begun.append(max(sent.first_written_at, received.asked_at))
        self._unblocked.append(max(sent.last_written_at, received.asked_at))
        self._landed.append(received.landed_at)
        self._busy_seconds += received.busy_seconds

    def summary(self, error: str | None = None) -> Summary:
        """The figures so far. A request that was never served counts as failed."""
        options, ok = self._plan.options, self.served - self.failed
        # Both overstate the time that bytes were moving: one by the pauses in a stream, one by overlaps.
        transfer_seconds = min(covered_seconds(self._begun, self._landed), self._busy_seconds)
        return Summary(
            requests=len(self._requests),
            ok=ok,
            failed=len(self._requests) - ok,
            prompt_tokens=sum(request.tokens for request in self._requests),
            hit_tokens=self._hit_tokens,
            bytes=self.nbytes,
            model=options.model,
            prefill=options.prefill,
            decode=options.decode,
            transport=self.transport,
            token_bytes=options.preset.token_bytes,
            replicas=options.decode.replicas(options.preset),
            pool_tokens=self._plan.pool_tokens,
            peak_in_flight=self._peak_in_flight,
            seconds=round(self._ended_at - self._started_at, 6),
            transfer_seconds=round(transfer_seconds, 6),
            bytes_per_second=round(self.nbytes / transfer_seconds) if transfer_seconds else 0,
            latency_seconds=_percentiles(self._unblocked, self._landed),
            end_to_end_seconds=_percentiles(self._arrived, self._landed),
            failures=self._failures,
            error=error,
        )


def covered_seconds(starts: Sequence[float], ends: Sequence[float]) -> float:
    """How long at least one of these intervals was open."""
    # Sorting each end apart pairs them differently, but covers the same time.
    opened, closed = np.sort(starts), np.sort(ends)
    opened[1:] = np.maximum(opened[1:], closed[:-1])
    return float(np.sum((closed - opened).clip(0)))


def _percentiles(starts: Sequence[float], ends: Sequence[float]) -> Percentiles | None:
    if not starts:
        return None
    seconds = np.subtract(ends, starts).clip(0)  # Two hosts' clocks are not matched exactly.
    return Percentiles(*(round(float(it), 6) for it in np.percentile(seconds, [50, 90, 99, 100])))


def show_note(message: str) -> None:
    _console(stderr=True).print(printable(message), soft_wrap=True)


def show_plan(
    plan: Plan,
    source: str,
    requests: int,
    notes: Sequence[str],
    record: Path | None,
    earlier_traces: Path | None,
) -> None:
    options = plan.options
    pace = "as fast as they are served" if options.speed is None else f"at {options.speed:g}x their own pace"
    pools = f"{plan.pool_tokens:,} tokens ({output.size(plan.pool_bytes)}) a side"
    if options.device != "cpu":
        pools += f" on {options.device}"
    state = f" and {output.size(options.preset.state_bytes)} of state a request" if plan.slots else ""
    rows = {
        "Workload": f"{output.count(requests, 'request')} {source}, {pace}",
        **({"Note": " ".join(notes)} if notes else {}),
        "Model": f"{options.model}, {output.size(options.preset.token_bytes)} a token{state}",
        "Ranks": "; ".join(_side(options, role) for role in Role),
        "Pools": f"{pools}, up to {output.count(options.in_flight, 'request')} in flight",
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
def show_progress(totals: Totals, total: int) -> Iterator[Callable[[], None]]:
    """A function to call when the totals change. It moves a bar on a terminal, and elsewhere logs a line."""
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
        if bar.disable and time.monotonic() - logged_at < LOG_INTERVAL_SECONDS:
            return
        failed = f", {totals.failed:,} failed" if totals.failed else ""
        status = f"{totals.served:,} of {total:,} requests{failed}, {output.size(totals.nbytes)}"
        bar.update(task, completed=totals.served, description=status)
        if bar.disable:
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
        "Moved": f"{output.size(summary.bytes)} at {rate}, over {summary.transfer_seconds:.2f} s of transfer",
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


def _show_soak(console: Console, summary: Summary, soak: SoakReport) -> None:
    ordered = {"kill": soak.kills, "pause": soak.pauses, "cut": soak.cuts, "cancel": soak.cancels}
    ordered["busy spell"] = soak.busy_spells
    struck = [f"{strike.replace('_', ' ')}: {count:,}" for strike, count in soak.struck.items() if count]
    rows = {
        "Faults": ", ".join(output.count(count, noun) for noun, count in ordered.items()),
        "Struck": ", ".join(struck) or "nothing",
        "Endings": ", ".join(f"{count:,} {status}" for status, count in soak.statuses.items()) or "none",
    }
    _show_rows(console, rows | ({"Traces": f"in {soak.traces}"} if soak.traces else {}))
    console.print()
    served, corrupted = sum(soak.statuses.values()), output.count(soak.corrupted_requests, "request")
    findings = {
        SoakCheck.BYTES: f"none was wrong behind an OK; {corrupted} failed a checksum",
        SoakCheck.OUTCOMES: "exactly one for each operation",
        SoakCheck.SUCCESS: f"{summary.ok / max(served, 1):.1%} of requests were OK",
        SoakCheck.RECOVERY: f"all {soak.calm_requests:,} requests with no fault about were OK",
        SoakCheck.HELD: f"no operation, block or link was left, in {output.count(soak.audits, 'audit')}",
        SoakCheck.MEMORY: f"no rank grew by more than {output.size(soak.growth.memory_bytes)}",
        SoakCheck.DESCRIPTORS: "flat",
        SoakCheck.THREADS: "flat",
        SoakCheck.SEGMENTS: "flat",
        SoakCheck.TRACES: f"{output.count(soak.replayed_events, 'event')} replayed",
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
    replicas = side.replicas(options.preset)
    return f"{role} {side}" + (f" (each head on {replicas} ranks)" if replicas > 1 else "")


def _manner(options: Options) -> str:
    parts = ["push" if options.push else "pull"]
    if options.layerwise:
        parts.append("layer by layer")
    if options.chunk_tokens:
        parts.append(f"in chunks of {output.count(options.chunk_tokens, 'token')}")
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
