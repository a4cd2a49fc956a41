"""The `fsmkv` command: its own options, and the list of its subcommands."""

from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fsmkv.cli import output
from fsmkv.cli.bench.command import bench
from fsmkv.cli.check import check
from fsmkv.cli.daemon import daemon
from fsmkv.cli.diagram import diagram
from fsmkv.cli.doctor import doctor
from fsmkv.cli.replay import replay
from fsmkv.cli.run.command import run


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with output.reporting_shortages():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    # Plain text: errors quote users' arguments, and end up in logs as often as on a screen.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(short_help="Serve a workload with real processes, and check every byte.")(run)
app.command(short_help="Replay recorded traces, check them and explain them.")(replay)
app.command(short_help="Run the conformance tests.")(check)
app.command(short_help="Draw the state machines as Mermaid.")(diagram)
app.command(short_help="Measure the speed on this host, beside a plain copy.")(bench)
app.command(short_help="Say what works on this host, what does not, and why.")(doctor)
app.add_typer(daemon, name="daemon", short_help="Own the memory on which this host's servers take turns.")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"fsmkv {metadata.version('fsmkv')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Move an LLM's KV cache from prefill to decode processes.

    Exit status: 0 all is well, 1 a failed transfer or check, 2 unusable input.

    \b
    Examples:
      fsmkv run --record traces
      fsmkv replay traces --key request-7
      fsmkv doctor
    """
