"""The command line of `fsmkv bench`."""

from functools import partial
from typing import Annotated

import typer

_WORKLOADS = (
    "Comma-separated; all by default. A: 8192 pieces of 32 KiB. B: 8192 of 4 KiB. C: 64 of 4 KiB, for "
    "latency. D: 65,536 of 512 bytes, a quarter of the heads. "
    "layerwise: the time left after the last layer. scale: 512 links and 10,000 open operations. "
    "replay: the time to replay small transfers, against the time to record them. "
    "daemon: registration, locking and recovery under the node daemon."
)
_CONTENDERS = (
    "Comma-separated; all by default. memcpy-1, memcpy-2, fsmkv-shm, fsmkv-registered, fsmkv-recorded, "
    "fsmkv-tcp, nixl-shm, nixl-tcp, mooncake-tcp, fsmkv-ucx, ucxx-packed, fsmkv-nixl, fsmkv-nixl-direct, "
    "nixl-pieces, fsmkv-mpi, mpi-packed, mpi-datatypes; or a name's first word, for all that share it."
)
_DEVICE = (
    "cpu, or a GPU such as cuda or cuda:1. There the workloads are A, B and D, and the contenders are "
    "ipc, copy, to-device, to-host, to-device-staged, to-host-staged and tcp."
)
_ROUNDS = "Timed turns for each contender; by default 5, 3 on a GPU, and 1 of scale and of replay."


def bench(
    workloads: Annotated[
        list[str] | None, typer.Option("--workloads", "-w", metavar="NAMES", help=_WORKLOADS)
    ] = None,
    contenders: Annotated[
        list[str] | None, typer.Option("--contenders", "-c", metavar="NAMES", help=_CONTENDERS)
    ] = None,
    rounds: Annotated[int | None, typer.Option("--rounds", "-r", min=1, metavar="N", help=_ROUNDS)] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help=_DEVICE)] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Measure fsmkv's speed beside memcpy and whichever peers are installed.

    Every byte is checked. A failed transfer or check gives exit status 1; a missed goal does not.
    """
    # Imported here, so that the other subcommands do not pay for them.
    import msgspec
    from rich.console import Console

    from fsmkv.cli.bench import benchmark, plan, tables
    from fsmkv.cli.bench.errors import UnusableError
    from fsmkv.cli.bench.figures import DeviceReport, Report
    from fsmkv.cli.bench.gpu import benchmark as on_a_gpu
    from fsmkv.errors import Error
    from fsmkv.runtime import options

    report: Report | DeviceReport
    progress = partial(typer.echo, err=True)
    try:
        if (gpu := options.device(device)) is None:
            report = benchmark.run(plan.plan(workloads or [], contenders or [], rounds), progress)
        else:
            report = on_a_gpu.run(gpu, workloads or [], contenders or [], rounds, progress)
    except (UnusableError, Error) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None

    if as_json:
        typer.echo(msgspec.json.encode(report).decode())
    else:
        tables.show(report, Console(highlight=False))
    raise typer.Exit(0 if report.ok else 1)
