"""`python -m fsmkv.testing.races [--rewrite] [FILE...]` plays scripts, and can bring them up to date."""

from pathlib import Path
from typing import Annotated

import typer

from fsmkv.testing.races import run_races

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def play(
    files: Annotated[list[Path] | None, typer.Argument(exists=True, dir_okay=False)] = None,
    rewrite: Annotated[bool, typer.Option("--rewrite", help="Write what happened into the files.")] = False,
) -> None:
    """Play the given scripts, or all of the package's."""
    playbacks = run_races(files or None)
    failures = 0
    for playback in playbacks:
        if playback.ok:
            continue
        if rewrite and playback.rewritten is not None:
            playback.path.write_text(playback.rewritten, encoding="utf-8")
            typer.echo(f"rewrote {playback.path.name}")
        else:
            failures += 1
            typer.echo(playback.problem)
    typer.echo(f"{len(playbacks) - failures} of {len(playbacks)} scripts hold")
    raise typer.Exit(1 if failures else 0)


if __name__ == "__main__":
    app()
