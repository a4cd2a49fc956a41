"""The options and exit status of `fsmkv run`."""

import enum
import math
import os
import signal
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import typer

from fsmkv.cli.run import display, recording
from fsmkv.cli.run.plan import MAX_IN_FLIGHT, Options, Plan, PlanError, make_plan
from fsmkv.cli.run.presets import PRESETS
from fsmkv.cli.run.ranks import RankLostError, start_ranks
from fsmkv.cli.run.router import Router
from fsmkv.cli.run.tally import Summary, Tally
from fsmkv.cli.workload import MAX_REQUESTS, Request, WorkloadError, generate_workload, read_workload
from fsmkv.transports import room

GENERATED_REQUESTS = 200
MAX_LAYER_MS = 10_000
MAX_OPTION_TOKENS = 10**9
TRANSPORTS = ("auto", "shm", "tcp")


class ExitStatus(enum.IntEnum):
    FAILED = 1
    UNUSABLE = 2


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


def run(
    workload: Annotated[
        Path | None,
        typer.Argument(
            metavar="WORKLOAD",
            help="A request trace: Mooncake's JSON lines or Azure's CSV. Without it, one is generated.",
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
        str, typer.Option(metavar="|".join(PRESETS), callback=_one_of(PRESETS), help="The cache's shape.")
    ] = "llama3-8b",
    transport: Annotated[
        str, typer.Option(metavar="|".join(TRANSPORTS), callback=_one_of(TRANSPORTS), help="How bytes move.")
    ] = "auto",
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
    layer_ms: Annotated[
        float,
        typer.Option(
            metavar="MS",
            min=0,
            max=MAX_LAYER_MS,
            callback=_finite,
            help="Simulated compute time for one layer of one chunk.",
        ),
    ] = 0.0,
    paced: Annotated[bool, typer.Option("--paced", help="Follow the recorded arrival times.")] = False,
    speed: Annotated[
        float | None,
        typer.Option(metavar="X", min=0.001, callback=_finite, help="Follow them, X times as fast."),
    ] = None,
    in_flight: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_IN_FLIGHT, help="The most requests to serve at once.")
    ] = 16,
    pool_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_OPTION_TOKENS, help="Each side's pool, in place of a fitted one."
        ),
    ] = None,
    seed: Annotated[
        int,
        typer.Option(metavar="N", min=0, max=2**32 - 1, help="Decides generated requests and block order."),
    ] = 0,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each process's trace there, for fsmkv replay.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Serve a workload with real prefill and decode processes, and check every byte.

    \b
    Examples:
      fsmkv run
      fsmkv run trace.jsonl --model tiny --transport tcp --json
      fsmkv run --push --layerwise --chunk-tokens 512 --layer-ms 2
    """
    options = Options(
        model=model,
        transport=transport,
        seed=seed,
        in_flight=in_flight,
        pool_tokens=pool_tokens,
        speed=speed or (1.0 if paced else None),
        push=push,
        layerwise=layerwise,
        chunk_tokens=chunk_tokens,
        layer_seconds=layer_ms / 1000,
        record=None if record is None else os.fsencode(record),
    )
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, _unwind)

    try:
        if workload is None:
            source = f"from seed {seed}"
            load = generate_workload(requests or GENERATED_REQUESTS, seed)
        else:
            source = f"from {workload}"
            load = read_workload(workload, requests)
        plan = make_plan(options, load, room.free_memory(), room.free_shared_memory())
        earlier_traces = None if record is None else recording.prepare(record)
        display.show_plan(plan, source, len(load), earlier_traces)
        summary = _serve(plan, load)
    except WorkloadError as error:
        _fail(f"{workload}: {error}", ExitStatus.UNUSABLE)
    except PlanError as error:
        _fail(str(error), ExitStatus.UNUSABLE)

    if as_json:
        typer.echo(msgspec.json.encode(summary).decode())
    else:
        display.show_summary(summary)
    if summary.error:
        _fail(summary.error, ExitStatus.FAILED)
    if summary.failed:
        _fail(f"{summary.failed:,} of {summary.requests:,} requests failed", ExitStatus.FAILED)


def _serve(plan: Plan, requests: Sequence[Request]) -> Summary:
    tally = Tally(plan, requests)
    try:
        with display.show_progress(tally, len(requests)) as update, start_ranks(plan) as ranks:
            tally.transport = next((rank.transport for rank in ranks if rank.transport), plan.transport)
            tally.start_clock()
            for served in Router(plan, ranks, requests).serve():
                tally.add(served)
                update()
    except RankLostError as error:
        return tally.summary(str(error))
    return tally.summary()


def _unwind(signal_number: int, _frame: object) -> NoReturn:
    """Leave through the `finally` clauses, with the status that a shell gives a signal."""
    raise SystemExit(128 + signal_number)


def _fail(message: str, status: ExitStatus) -> NoReturn:
    display.show_error(message)
    raise typer.Exit(status)
