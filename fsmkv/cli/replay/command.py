"""The options and exit status of `fsmkv replay`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from fsmkv.cli import output
from fsmkv.cli.replay import document, report, screen, story
from fsmkv.cli.replay.exports import Exports
from fsmkv.cli.replay.near_keys import NearKeys
from fsmkv.errors import Error
from fsmkv.trace import Replay, Story
from fsmkv.trace import replay as replay_traces


def replay(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACE...", help="Trace files, or folders that hold them.")
    ],
    key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Tell the story of the request with this key.")
    ] = None,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Replay recorded traces through the core, check them, and explain what they show.

    A divergence, missing lines or a broken invariant gives exit status 1; a transfer that failed does not.

    \b
    Examples:
      fsmkv replay traces/
      fsmkv replay prefill.jsonl decode.jsonl --key request-17
      fsmkv replay traces/ --html night.html --perfetto night.json
    """
    with output.refusing_unusable_input(OSError):
        result = _replay_and_export(traces, key, perfetto, html)

    if as_json:
        output.print_json(document.of(result, key))
    else:
        screen.show(report.lines(result) if key is None else story.lines(result, key))
    output.finish(ok=result.ok)


def _replay_and_export(
    traces: list[Path], key: str | None, perfetto: Path | None, html: Path | None
) -> Replay:
    near_keys = None if key is None else NearKeys(key)
    with contextlib.closing(Exports(perfetto, html, key)) as exports:

        def on_story(each: Story) -> None:
            exports.add(each)
            if near_keys:
                near_keys.add(each.key)

        result = replay_traces(traces, key=key, on_story=on_story)
        # A fault matters more, and the key may lie beyond it.
        if near_keys and not result.stories and result.ok:
            raise Error(_unknown_key(near_keys, result))
        exports.write(result)
    return result


def _unknown_key(near_keys: NearKeys, result: Replay) -> str:
    message = f"no trace mentions the key {near_keys.wanted!r}."
    if rotated := [process.name for process in result.processes if process.dropped]:
        message += f" Older events of {', '.join(rotated)} were dropped to keep within the size limit."
    if suggestions := near_keys.best():
        message += f" Did you mean {' or '.join(map(repr, suggestions))}?"
    return message
