"""`python -m fsmkv.testing.stories [--rewrite] [FILE...]` plays stories, and can bring them up to date."""

from pathlib import Path
from typing import Annotated

import typer

from fsmkv.testing.stories.runner import run_stories

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def play(
    files: Annotated[list[Path] | None, typer.Argument(exists=True, dir_okay=False)] = None,
    rewrite: Annotated[bool, typer.Option("--rewrite", help="Write what happened into the files.")] = False,
) -> None:
    """Play the given stories, or all of the package's."""
    tellings = run_stories(files or None)
    failures = 0
    for telling in tellings:
        if telling.ok:
            continue
        if rewrite and telling.retold is not None:
            telling.path.write_text(telling.retold, encoding="utf-8")
            typer.echo(f"rewrote {telling.path.name}")
        else:
            failures += 1
            typer.echo(telling.problem)
    typer.echo(f"{len(tellings) - failures} of {len(tellings)} stories hold")
    raise typer.Exit(1 if failures else 0)


if __name__ == "__main__":
    app()
