"""The command line of `python -m benchmarks`, which `make bench` runs."""

import msgspec
import typer

from benchmarks import goals, suite
from fsmkv.cli import output
from fsmkv.cli.bench import chart, command, report, runner

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class Document(report.Document, frozen=True, kw_only=True):
    goals: list[goals.Result]


@app.command()
def main(
    workloads: command.Workloads = None,
    contenders: command.Contenders = None,
    rounds: command.Rounds = None,
    device: command.Device = "cpu",
    as_json: output.AsJson = False,
    markdown: command.Markdown = False,
    chart_file: command.ChartFile = None,
    saved: command.Saved = None,
) -> None:
    """Measure fsmkv beside whichever rivals are installed, and judge the project's goals.

    A failed transfer or check gives exit status 1; a missed goal does not. `fsmkv bench --help` lists
    fsmkv's own workloads and contenders. These are added to them.

    \b
    Workloads:
      delay      A with 10 ms of round trip

    \b
    Contenders:
      shm        ucx-c, nixl-shm, nixl-packed-shm
      TCP        sockets-auto, sockets-256k, nixl-tcp, nixl-packed-tcp,
                 mooncake-tcp, iperf3-1, iperf3-8
      libraries  ucxx-packed, nixl-pieces, mpi-packed, mpi-datatypes
    """
    command.check_outputs(as_json, markdown, chart_file, device)
    with output.reporting_shortages():
        found = command.obtain_report(suite.SUITE, workloads or [], contenders or [], rounds, device, saved)
    results = goals.judge(found)
    if as_json:
        output.print_json(Document(**msgspec.structs.asdict(report.document(found)), goals=results))
    else:
        report.show(found, goals.table(results), markdown=markdown)
    if chart_file and isinstance(found, runner.Report):
        chart.draw(chart_file, goals.bars(found), found.machine, mark="the goal")
    output.finish(ok=found.ok)


if __name__ == "__main__":
    app()
