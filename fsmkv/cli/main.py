"""The `fsmkv` command: its own options, and the list of its subcommands."""

from importlib import metadata
from typing import Annotated

import typer

from fsmkv.cli.bench.command import bench
from fsmkv.cli.check import check
from fsmkv.cli.daemon import daemon
from fsmkv.cli.diagram import diagram
from fsmkv.cli.doctor.command import doctor
from fsmkv.cli.replay.command import replay
from fsmkv.cli.run.command import run

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # Plain text: errors quote users' arguments, and end up in logs as often as on a screen.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(run)
app.command()(replay)
app.command()(check)
app.command()(diagram)
app.command()(bench)
app.command()(doctor)
app.add_typer(daemon, name="daemon")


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
