"""`make figures`: one run that measures every figure of docs/benchmarks.md, and prints its tables.

Each part has its own process and its own file, so one that fails loses no other.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import typer
from rich.table import Table

from benchmarks import goals
from benchmarks.first_token import FirstTokens
from fsmkv.cli import output
from fsmkv.cli.bench import command, report
from fsmkv.cli.bench.report import MAIN_WORKLOADS, format_duration, format_lead, format_with_spread, new_table
from fsmkv.cli.bench.runner import Report, choose
from fsmkv.cli.bench.scheduler import Timings
from fsmkv.cli.bench.trials import median_and_spread
from fsmkv.cli.bench.workloads import SWEEP
from fsmkv.errors import Error

WORKLOADS = {
    "scheduler": "server,gil,calls,flight,tail,idle,layerwise,delay",
    "speed": "A,B,C,D",
    "sweep": "sweep,dealt",
    "scale": "scale,memory",
    "tools": "import,replay,daemon",
}
_SERVERS = {"vLLM": "vllm_connector", "SGLang": "sglang_backend"}  # The folders of `tests` that start them.
_SERVER_ROUNDS = 3
_ROOT = Path(__file__).parents[1]
_MEDIA = {"fsmkv-shm": "shm", "fsmkv-tcp": "tcp"}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    parts: Annotated[list[str] | None, typer.Argument(help="All by default.", show_default=False)] = None,
    rounds: command.Rounds = None,
    saved: Annotated[bool, typer.Option("--saved", help="Measure nothing, and print what was kept.")] = False,
    folder: Annotated[Path, typer.Option(help="Where each part is kept, as JSON.")] = Path("build/figures"),
    vllm: Annotated[Path, typer.Option(help="The Python that has vLLM.")] = Path(sys.executable),
    sglang: Annotated[Path, typer.Option(help="The Python that has SGLang.")] = Path(sys.executable),
) -> None:
    """Measure the figures of docs/benchmarks.md, and print its tables as Markdown.

    The parts are scheduler, speed, sweep, scale, tools, vLLM and SGLang. One that fails gives exit status 1,
    after the others have run. A win for a rival does not.
    """
    with output.refusing_unusable_input():
        chosen = choose("part", parts or [], {part: [part] for part in (*WORKLOADS, *_SERVERS)})
    files = {part: folder / f"{part.lower()}.json" for part in chosen}
    if not saved:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files.values():
            file.unlink(missing_ok=True)  # Or an interrupted run would leave the figures of two.
        for part, file in files.items():
            _measure(part, file, rounds, {"vLLM": vllm, "SGLang": sglang})

    reports: dict[str, Report] = {}
    servers: dict[str, FirstTokens] = {}
    missing = []
    for part, file in files.items():
        try:
            if part in WORKLOADS:
                reports[part] = report.load(file)
            else:
                servers[part] = msgspec.json.decode(file.read_bytes(), type=FirstTokens)
        except (Error, OSError, msgspec.DecodeError) as error:
            missing.append(f"FAILED: the part {part} has no figures ({error})")
    typer.echo("\n\n".join([*_page(reports, servers), *missing]))
    output.finish(ok=not missing and all(each.ok for each in reports.values()))


def _measure(part: str, file: Path, rounds: int | None, pythons: Mapping[str, Path]) -> None:
    typer.echo(f"Measuring {part}", err=True)
    began, environment = time.monotonic(), os.environ | {"PYTHONPATH": str(_ROOT)}
    if part in WORKLOADS:
        words = [sys.executable, "-m", "benchmarks", "--json", "--workloads", WORKLOADS[part]]
        with file.open("w") as kept:
            subprocess.run(words + [f"--rounds={rounds}"] * bool(rounds), env=environment, stdout=kept)
    else:
        script = _ROOT / "tests" / _SERVERS[part] / "first_token.py"
        try:
            subprocess.run(
                [pythons[part], script, file, str(rounds or _SERVER_ROUNDS)], env=environment, stdout=2
            )
        except OSError as error:
            typer.echo(error, err=True)
    typer.echo(f"{part} took {time.monotonic() - began:.0f} s", err=True)


def _page(reports: Mapping[str, Report], servers: Mapping[str, FirstTokens]) -> Iterator[str]:
    """Its paragraphs, with what a server feels first."""
    tables = [_first_tokens(servers)]
    if reports:
        whole = _joined(*reports.values())
        yield report.format_machine(whole.machine)
        yield ", ".join(f"{name} {version}" for name, version in whole.versions.items())
        tables += [
            _inside_a_server(whole.timings),
            report.ratio_grid(whole.ratios, MAIN_WORKLOADS),
            report.ratio_grid(whole.ratios, list(SWEEP)),
            report.speed_grid([each for each in whole.speed if each.contender in _MEDIA], MAIN_WORKLOADS),
            _felt_by_a_scheduler(whole),
            report.scaling_table(whole.scaling),
            _tools(whole),
        ]
    yield from (report.in_markdown(table) for table in tables if table.rows)
    for part, each in reports.items():
        yield from (f"In the part {part}: {line}" for line in report.cautions(each))


def _joined(first: Report, *others: Report) -> Report:
    fields = msgspec.structs.asdict(first)
    for other in others:
        for name, value in msgspec.structs.asdict(other).items():
            if isinstance(value, list):
                fields[name] = fields[name] + value
            elif isinstance(value, dict):
                fields[name] = fields[name] | value
    return Report(**fields)


def _first_tokens(servers: Mapping[str, FirstTokens]) -> Table:
    models = ", ".join({each.model.rpartition("/")[2] for each in servers.values()})
    labels, numbers = ["server", "prompt", "against"], ["fsmkv", "rival", "times as fast"]
    table = new_table(f"The time to the first token of {models}", labels, numbers)
    for name, server in servers.items():
        for case, seconds in server.seconds.items():
            ours = seconds["fsmkv"]
            for rival, theirs in seconds.items():
                if rival != "fsmkv":
                    lead = median_and_spread(np.median(theirs, axis=1) / np.median(ours, axis=1))
                    times = (format_duration(float(np.median(each))) for each in (ours, theirs))
                    table.add_row(f"{name} {server.version}", case, rival, *times, format_lead(*lead))
    return table


def _inside_a_server(timings: list[Timings]) -> Table:
    title = "C inside a server, against NIXL with its progress thread"
    table = new_table(title, ["transport", "situation"], ["fsmkv", "NIXL", "times as fast"])
    times = {each.contender: each.times for each in timings if each.workload == "server"}
    for contender, medium in _MEDIA.items():
        for situation, ours in times.get(contender, {}).items():
            cells = [format_duration(ours.seconds)]
            if theirs := times.get(f"nixl-{medium}", {}).get(situation):
                lead = median_and_spread(np.divide(theirs.round_seconds, ours.round_seconds))
                cells += [format_duration(theirs.seconds), format_lead(*lead)]
            table.add_row(f"`{medium}`", situation, *cells)
    return table


def _felt_by_a_scheduler(whole: Report) -> Table:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for what, contender, figure in _scheduler_figures(whole):
        if contender in _MEDIA:
            rows[what][contender] = figure
    table = new_table("What a scheduler feels", ["what is measured"], [f"`{it}`" for it in _MEDIA.values()])
    for what, row in rows.items():
        table.add_row(what, *(row.get(contender, "") for contender in _MEDIA))
    return table


def _scheduler_figures(whole: Report) -> Iterator[tuple[str, str, str]]:
    for each in whole.timings:
        if each.workload == "calls":
            for call, timing in each.times.items():
                what = f"The time that `{call}` keeps its caller on A"
                yield what, each.contender, format_duration(timing.seconds)
    judged = {
        "flight": ("The rate of C with 64 open at once, over NIXL's", format_lead),
        "gil": ("The GIL switch intervals that busy Python adds to A", format_with_spread),
        "tail": ("C's 99th percentile beside A, over its quiet median", format_with_spread),
        "idle": ("Processor time when idle, in percent of a core", format_with_spread),
    }
    for result in goals.judge_timings(whole.timings):
        if result.workload in judged:
            what, written = judged[result.workload]
            yield what, result.contender, written(result.ratio, result.spread)
    compared = {
        "delay": "The speed of A with a round trip of 10 ms, over `iperf3`'s",
        "dealt": "The speed of dealing 512-byte rows among four ranks, over `memcpy`'s",
    }
    for ratio in whole.ratios:
        if ratio.workload in compared:
            yield compared[ratio.workload], ratio.contender, format_lead(ratio.ratio, ratio.spread)
    for layers in whole.layerwise:
        yield (
            "The share of a transfer that is left after the last layer",
            layers.contender,
            f"{layers.share:.1%}",
        )


def _tools(whole: Report) -> Table:
    table = new_table("Other times", ["what is measured"], ["time"])
    for each in whole.timings:
        if each.workload == "import":
            table.add_row("`import fsmkv`", format_duration(each.times["import"].seconds))
    for replay in whole.replay:
        what = f"Replaying one side's trace, recorded in {replay.recording_seconds:.1f} s"
        table.add_row(what, f"{replay.replay_seconds:.1f} s")
    for daemon in whole.daemon:
        table.add_row("The node daemon's lock, when it is free", format_duration(daemon.lock.seconds))
        table.add_row("The same, after its holder is killed", format_duration(daemon.recovery.seconds))
    return table


if __name__ == "__main__":
    app()
