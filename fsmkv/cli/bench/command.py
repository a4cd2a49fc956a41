"""The command line of `fsmkv bench`. `make bench` takes the same options."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fsmkv.cli import output
from fsmkv.errors import Error
from fsmkv.runtime import arguments

# The rest of the benchmark is imported when it runs, so that the other subcommands do not pay for it.
if TYPE_CHECKING:
    from fsmkv.cli.bench.report import AnyReport
    from fsmkv.cli.bench.runner import Suite

_WORKLOADS = "Comma-separated; all by default."
_CONTENDERS = "Comma-separated; all by default. A name's first word stands for all that share it."
_ROUNDS = "Timed rounds for each contender; by default 5 for most workloads."
_CHART = "Also draw the ratios on A to D in this file, as SVG."
_SAVED = "Measure nothing, and show the report that --json gave in this file."

Workloads = Annotated[list[str] | None, typer.Option("--workloads", "-w", metavar="NAMES", help=_WORKLOADS)]
Contenders = Annotated[
    list[str] | None, typer.Option("--contenders", "-c", metavar="NAMES", help=_CONTENDERS)
]
Rounds = Annotated[int | None, typer.Option("--rounds", "-r", min=1, metavar="N", help=_ROUNDS)]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, or a GPU such as cuda or cuda:1.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")]
ChartFile = Annotated[Path | None, typer.Option("--chart", metavar="FILE", help=_CHART)]
Saved = Annotated[Path | None, typer.Option("--from", metavar="FILE", help=_SAVED)]


def bench(
    workloads: Workloads = None,
    contenders: Contenders = None,
    rounds: Rounds = None,
    device: Device = "cpu",
    as_json: output.AsJson = False,
    markdown: Markdown = False,
    chart_file: ChartFile = None,
    saved: Saved = None,
) -> None:
    """Measure fsmkv's speed on this host or GPU, beside a plain copy.

    Every byte is checked, and a failed transfer or check gives exit status 1. To measure other libraries
    too, run `make bench` in a checkout.

    \b
    Workloads:
      A          8,192 pieces of 32 KiB
      B          8,192 pieces of 4 KiB
      C          64 pieces of 4 KiB, for latency
      D          65,536 pieces of 512 bytes, a quarter of the heads
      dealt      32 MiB in rows of 512 bytes, dealt among four ranks
      sweep      32 MiB in pieces of 128B, 768B, 2KiB, 12KiB, 192KiB and 2MiB,
                 each of which is a workload too
      calls      how long offer and pull keep their caller
      flight     the rate of C with many in flight
      server     C beside busy Python, and with cold processor caches
      gil        A beside busy Python
      tail       C during a stream of A
      scale      an operation's processor time with ten times the blocks,
                 peers, caches and open operations
      memory     its memory, likewise
      idle       processor time at rest
      import     the time to import fsmkv
      layerwise  the time left after the last layer
      replay     the time to replay small transfers, against recording them
      daemon     registration, locking and recovery under the node daemon

    \b
    Contenders:
      shm        memcpy-1, memcpy-2, fsmkv-shm, fsmkv-registered, fsmkv-recorded
      TCP        fsmkv-tcp
      libraries  fsmkv-ucx, fsmkv-nixl, fsmkv-nixl-direct, fsmkv-mpi
      on a GPU   ipc, two-gpus, copy, to-device, to-host,
                 to-device-staged, to-host-staged, tcp; for A, B and D

    \b
    Examples:
      fsmkv bench
      fsmkv bench --workloads A,C --contenders fsmkv,memcpy --rounds 9
      fsmkv bench --device cuda --json
    """
    from fsmkv.cli.bench import chart, report, runner

    check_outputs(as_json, markdown, chart_file, device)
    found = obtain_report(runner.SUITE, workloads or [], contenders or [], rounds, device, saved)
    if as_json:
        output.print_json(report.document(found))
    else:
        report.show(found, markdown=markdown)
    if chart_file and isinstance(found, runner.Report):
        chart.draw(chart_file, chart.bars(found), found.machine)
    output.finish(ok=found.ok)


def check_outputs(as_json: bool, markdown: bool, chart_file: Path | None, device: str) -> None:
    """Refuse before the run, and not minutes later."""
    with output.refusing_unusable_input():
        if as_json and markdown:
            raise Error("choose one of --json and --markdown")
        if chart_file and device != "cpu":
            raise Error("there is no chart of a run on a GPU")
        if chart_file and not _is_writable(chart_file):
            raise Error(f"the chart cannot be written to {str(chart_file)!r}")


def _is_writable(path: Path) -> bool:
    is_new = path.parent.is_dir() and not path.exists()
    return not path.is_dir() and os.access(path.parent if is_new else path, os.W_OK)


def obtain_report(
    suite: "Suite",
    workloads: list[str],
    contenders: list[str],
    rounds: int | None,
    device: str,
    saved: Path | None,
) -> "AnyReport":
    """Measure on the host or a GPU, or read what an earlier run saved."""
    from fsmkv.cli.bench import gpu, report, runner

    progress = partial(typer.echo, err=True)
    with output.refusing_unusable_input():
        if saved and (workloads or contenders or rounds or device != "cpu"):
            raise Error("--from shows a whole report, so it takes no choice of what to measure")
        if saved:
            return report.load(saved)
        if (number := arguments.device(device)) is None:
            return runner.run(suite.plan(workloads, contenders, rounds), progress)
        return gpu.run(number, workloads, contenders, rounds, progress)
