"""The command line of `fsmkv bench`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fsmkv.cli import output
from fsmkv.errors import Error

_WORKLOADS = "Comma-separated; all by default."
_CONTENDERS = "Comma-separated; all by default. A name's first word stands for all that share it."
_DEVICE = "cpu, or a GPU such as cuda or cuda:1."
_ROUNDS = "Timed turns for each contender; by default 5, or fewer where they are long."
_CHART = "Also draw the table of goals in this file, as SVG."
_SAVED = "Measure nothing, and show the report that --json gave in this file."


def bench(
    workloads: Annotated[
        list[str] | None, typer.Option("--workloads", "-w", metavar="NAMES", help=_WORKLOADS)
    ] = None,
    contenders: Annotated[
        list[str] | None, typer.Option("--contenders", "-c", metavar="NAMES", help=_CONTENDERS)
    ] = None,
    rounds: Annotated[int | None, typer.Option("--rounds", "-r", min=1, metavar="N", help=_ROUNDS)] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help=_DEVICE)] = "cpu",
    as_json: output.AsJson = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    chart_file: Annotated[Path | None, typer.Option("--chart", metavar="FILE", help=_CHART)] = None,
    saved: Annotated[Path | None, typer.Option("--from", metavar="FILE", help=_SAVED)] = None,
) -> None:
    """Measure fsmkv's speed beside memcpy and whichever peers are installed.

    Every byte is checked. A failed transfer or check gives exit status 1; a missed goal does not.

    \b
    Workloads:
      A          8,192 pieces of 32 KiB
      B          8,192 pieces of 4 KiB
      C          64 pieces of 4 KiB, for latency
      D          65,536 pieces of 512 bytes, a quarter of the heads
      sweep      32 MiB in pieces of 128B, 768B, 2KiB, 12KiB, 192KiB and 2MiB,
                 each of which is a workload too
      calls      how long offer and pull keep their caller
      flight     the rate of C with many in flight
      gil        A beside busy Python
      tail       C during a stream of A
      delay      A with 10 ms of round trip
      blocks     ten times the blocks
      scale      ten times the links and open operations
      idle       processor time at rest
      layerwise  the time left after the last layer
      replay     the time to replay small transfers, against recording them
      daemon     registration, locking and recovery under the node daemon

    \b
    Contenders:
      memory     memcpy-1, memcpy-2, fsmkv-shm, fsmkv-registered,
                 fsmkv-recorded, ucx-c, nixl-shm, nixl-packed-shm
      TCP        fsmkv-tcp, sockets-auto, sockets-256k, nixl-tcp,
                 nixl-packed-tcp, mooncake-tcp, iperf3-1, iperf3-8
      libraries  fsmkv-ucx, ucxx-packed, fsmkv-nixl, fsmkv-nixl-direct,
                 nixl-pieces, fsmkv-mpi, mpi-packed, mpi-datatypes
      on a GPU   ipc, copy, to-device, to-host, to-device-staged,
                 to-host-staged, tcp; for A, B and D

    \b
    Examples:
      fsmkv bench
      fsmkv bench --workloads A,C --contenders fsmkv,memcpy --rounds 9
      fsmkv bench --device cuda --json
    """
    # Imported here, so that the other subcommands do not pay for them.
    from rich.console import Console

    from fsmkv.cli.bench import benchmark, plan
    from fsmkv.cli.bench.gpu import benchmark as on_a_gpu
    from fsmkv.cli.bench.reporting import chart, document, tables
    from fsmkv.cli.bench.reporting.figures import DeviceReport, Report
    from fsmkv.runtime import arguments

    report: Report | DeviceReport
    progress = partial(typer.echo, err=True)
    with output.refusing_unusable_input():
        if as_json and markdown:
            raise Error("choose one of --json and --markdown")
        if saved and (workloads or contenders or rounds or device != "cpu"):
            raise Error("--from shows a whole report, so it takes no choice of what to measure")
        if chart_file:
            chart.require_place(chart_file, on_a_gpu=device != "cpu")
        if saved:
            report = document.load(saved)
        elif (gpu := arguments.device(device)) is None:
            report = benchmark.run(plan.plan(workloads or [], contenders or [], rounds), progress)
        else:
            report = on_a_gpu.run(gpu, workloads or [], contenders or [], rounds, progress)

    if as_json:
        output.print_json(document.of(report))
    else:
        tables.show(report, Console(highlight=False), markdown=markdown)
    if chart_file and isinstance(report, Report):
        chart_file.write_text(chart.as_svg(report), encoding="utf-8")
    output.finish(ok=report.ok)
