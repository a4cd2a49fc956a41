"""`fsmkv check`: the conformance tests, run from the installed package."""

import importlib.util
import textwrap
from typing import Annotated

import msgspec
import typer

from fsmkv.cli import output
from fsmkv.machines import ALL_TABLES

_MAX_SEED = 1 << 62


class Check(msgspec.Struct, frozen=True):
    name: str
    status: output.Grade
    detail: str
    seconds: float


class Report(msgspec.Struct, frozen=True):
    """What `--json` prints."""

    ok: bool
    seed: int
    checks: list[Check]
    rows_never_reached: list[str]


def check(
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=_MAX_SEED, help="The first seed of the random checks.")
    ] = 0,
    as_json: output.AsJson = False,
) -> None:
    """Run the conformance tests, and list the table rows that none of them reached.

    They are a seeded simulation, Hypothesis state machines, scripted races, a small exhaustive search,
    and the transport contract on shm and tcp. The same seed gives the same runs.

    \b
    Examples:
      fsmkv check
      fsmkv check --seed 7 --json
    """
    _require_the_extra()
    # Imported here, so that the other commands neither need the extra nor wait for it to load.
    from fsmkv.testing.conformance import CHECKS, run_check
    from fsmkv.testing.coverage import rows_never_reached

    results = []
    for name in CHECKS:
        results.append(result := run_check(name, seed))
        if not as_json:
            detail = result.detail if result.ok else "\n" + textwrap.indent(result.detail, "    ")
            typer.echo(f"{name:<16}{'ok' if result.ok else 'FAILED':<8}{result.seconds:5.1f} s  {detail}")
    ok = all(result.ok for result in results)
    missed = rows_never_reached((row for result in results for row in result.rows), ALL_TABLES)
    if as_json:
        grades = {True: output.Grade.OK, False: output.Grade.FAILED}
        checks = [Check(it.name, grades[it.ok], it.detail, it.seconds) for it in results]
        output.print_json(Report(ok, seed, checks, missed))
    elif not ok:
        typer.echo(f"A check failed. To run it again: fsmkv check --seed {seed}")
    elif missed:
        typer.echo("\n  ".join(["All checks passed. These table rows were never reached:", *missed]))
    else:
        typer.echo("All checks passed, and every row of every table was reached.")
    output.finish(ok=ok)


def _require_the_extra() -> None:
    if importlib.util.find_spec("hypothesis") is None:
        remedy = "Install the testing extra, fsmkv[testing]. In a clone: pip install '.[testing]'"
        output.fail(f"fsmkv check needs hypothesis. {remedy}", output.ExitStatus.UNUSABLE)
