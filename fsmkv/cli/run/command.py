"""The options and exit status of `fsmkv run`."""

import math
import signal
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fsmkv import transports
from fsmkv.cli import SECRET_VARIABLE, output
from fsmkv.cli.run import launch
from fsmkv.cli.run.faults import soak
from fsmkv.cli.run.launch import GENERATED_REQUESTS, Invocation
from fsmkv.cli.run.messages import Summary
from fsmkv.cli.run.models import ONE_RANK, PRESETS, Parallelism
from fsmkv.cli.run.plan import MAX_FAULTS, MAX_IN_FLIGHT, Options, PlanError, Role
from fsmkv.cli.run.report import show_summary
from fsmkv.gpu import cuda
from fsmkv.runtime import addresses
from fsmkv.runtime.arguments import device
from fsmkv.workload.requests import MAX_REQUESTS

MAX_LAYER_SECONDS = 10
MAX_OPTION_TOKENS = 10**9
TRANSPORTS = transports.choices()


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    def check(value: str) -> str:
        if value.lower() not in names:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(names)}.")
        return value.lower()

    return check


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


def _parallelism(text: str) -> Parallelism:
    try:
        return Parallelism.parse(text)
    except ValueError as error:
        raise typer.BadParameter(f"{error}.") from None


def run(
    workload: Annotated[
        Path | None,
        typer.Argument(
            metavar="WORKLOAD",
            help="Requests as CSV or JSON lines, or recorded traces. Without it, they are generated.",
        ),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=MAX_REQUESTS,
            help=f"Serve the file's first N requests, or generate N in place of {GENERATED_REQUESTS}.",
        ),
    ] = None,
    model: Annotated[
        str, typer.Option(metavar="PRESET", callback=_one_of(PRESETS), help=f"One of {', '.join(PRESETS)}.")
    ] = "llama3-8b",
    prefill: Annotated[
        Parallelism | None,
        typer.Option(
            metavar="tp=N,pp=N,cp=N",
            parser=_parallelism,
            help="Prefill's ranks. Each size defaults to 1. With cp, interleave=N deals N tokens at a time.",
        ),
    ] = None,
    decode: Annotated[
        Parallelism | None,
        typer.Option(
            metavar="tp=N,pp=N,cp=N",
            parser=_parallelism,
            help="Decode's ranks. With receivers=N, N such servers each get every request.",
        ),
    ] = None,
    transport: Annotated[
        str,
        typer.Option(metavar="NAME", callback=_one_of(TRANSPORTS), help=f"One of {', '.join(TRANSPORTS)}."),
    ] = "auto",
    device: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Where the pools lie: cpu, one GPU such as cuda:0, or cuda for all in turn."
        ),
    ] = "cpu",
    push: Annotated[bool, typer.Option("--push", help="Prefill pushes, in place of decode pulling.")] = False,
    layerwise: Annotated[
        bool, typer.Option("--layerwise", help="Move each layer as soon as it is written.")
    ] = False,
    chunk_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_OPTION_TOKENS, help="Prefill N tokens at a time, and move each chunk."
        ),
    ] = None,
    layer_seconds: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0,
            max=MAX_LAYER_SECONDS,
            callback=_finite,
            help="Simulated compute time for one layer of one chunk.",
        ),
    ] = 0.0,
    speed: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            min=0.001,
            callback=_finite,
            help="Follow the recorded arrival times, X times as fast. By default, ignore them.",
        ),
    ] = None,
    in_flight: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_IN_FLIGHT, help="The most requests to serve at once.")
    ] = 16,
    pool_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_OPTION_TOKENS, help="Each rank's pool, in place of a fitted one."
        ),
    ] = None,
    faults: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            max=MAX_FAULTS,
            help="Kill or pause a rank N times, cut links and cancel requests, and check that all holds.",
        ),
    ] = 0,
    seed: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, max=2**32 - 1, help="Decides generated requests, block order and faults."
        ),
    ] = 0,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each process's trace there, for fsmkv replay.")
    ] = None,
    side: Annotated[
        Role | None,
        typer.Option(
            metavar="prefill|decode",
            case_sensitive=False,
            help="Play this side alone, while another host plays the other.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help=f"With --side, wait here for the other host. Both need ${SECRET_VARIABLE}.",
        ),
    ] = None,
    peer: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="With --side, call the host that listens there.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Serve a workload with real prefill and decode processes, and check every byte.

    \b
    Examples:
      fsmkv run
      fsmkv run trace.jsonl --model tiny --transport tcp --json
      fsmkv run --push --layerwise --chunk-tokens 512 --layer-seconds 0.002
      fsmkv run --prefill tp=4 --decode tp=2,pp=2
      fsmkv run --model hybrid --prefill pp=4 --decode tp=2,cp=2
      fsmkv run --model tiny --faults 10 --seed 1
      fsmkv run --device cuda --layerwise
      fsmkv run --side prefill --listen 10.0.0.1:7000    # on one host
      fsmkv run --side decode --peer 10.0.0.1:7000       # and on another
      mpiexec -n 3 fsmkv run --prefill tp=2 --transport mpi
    """
    options = Options(
        model=model,
        prefill=prefill or ONE_RANK,
        decode=decode or ONE_RANK,
        transport=transport,
        device=device,
        seed=seed,
        in_flight=in_flight,
        pool_tokens=pool_tokens,
        speed=speed,
        push=push,
        layerwise=layerwise,
        chunk_tokens=chunk_tokens,
        layer_seconds=layer_seconds,
        faults=faults,
    )
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, _unwind)

    with output.refusing_unusable_input():
        options.require_fit()
        _require_device(device)
        summary = _launch(Invocation(options, workload, requests, record), side, listen, peer)
    if summary is not None:
        _report(summary, as_json=as_json)


def _launch(
    invocation: Invocation, side: Role | None, listen: str | None, peer: str | None
) -> Summary | None:
    mpi_size, by_mpi = launch.mpi_job_size(), invocation.options.transport == "mpi"
    if invocation.options.faults:
        if mpi_size > 1 or (side, listen, peer) != (None, None, None):
            raise PlanError("--faults restarts its own ranks, so it goes with neither --side nor mpiexec")
        return soak(invocation)
    if (side, listen, peer) == (None, None, None):
        if by_mpi and not mpi_size:
            launch.start_again_under_mpiexec(invocation.options)
        # Batch systems start even a lone command as a job of one.
        return launch.as_mpi_job(invocation) if by_mpi or mpi_size > 1 else launch.on_one_host(invocation)
    if by_mpi or mpi_size > 1:
        raise PlanError("--side, --listen and --peer do not go with MPI, where mpiexec chooses the hosts")
    if side and listen is not None and peer is None:
        addresses.split("--listen", listen, any_port=True)
        return launch.as_listening_host(invocation, side, listen)
    if side and peer is not None and listen is None:
        addresses.split("--peer", peer)
        return launch.as_calling_host(invocation, side, peer)
    raise PlanError("a run on two hosts needs --side on both, with --listen on one and --peer on the other")


def _report(summary: Summary, *, as_json: bool) -> None:
    if as_json:
        output.print_json(summary)
    else:
        show_summary(summary)
    if summary.error:
        output.fail(summary.error)
    if summary.faults:
        for check, breach in summary.faults.breaches.items():
            output.fail(f"the check of {check} failed: {breach}")
    elif summary.failed:
        output.fail(f"{summary.failed:,} of {summary.requests:,} requests failed")


def _unwind(signal_number: int, _frame: object) -> NoReturn:
    """Leave through the `finally` clauses, with the status that a shell gives a signal."""
    raise SystemExit(128 + signal_number)


def _require_device(name: str) -> None:
    """Raises `fsmkv.Error`."""
    if (number := device(name)) is not None:
        cuda.require_device(number)
