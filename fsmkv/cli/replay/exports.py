"""The files that `--perfetto` and `--html` name."""

import errno
import os
from pathlib import Path

from fsmkv.errors import Error
from fsmkv.trace import Replay
from fsmkv.trace.export import PageExport, PerfettoExport
from fsmkv.trace.reader import has_header
from fsmkv.trace.record import create_private
from fsmkv.trace.story import Story


class Exports:
    """Refuses an unusable file before a long replay, but touches none until there is something to write."""

    def __init__(self, perfetto: Path | None, html: Path | None, key: str | None) -> None:
        for path in filter(None, (perfetto, html)):
            _require_writable(path)
        if perfetto and html and os.path.realpath(perfetto) == os.path.realpath(html):
            raise Error(f"--perfetto and --html both name {str(html)!r}")
        self._exports: dict[Path, PerfettoExport | PageExport] = {}
        if perfetto:
            self._exports[perfetto] = PerfettoExport()
        if html:
            self._exports[html] = PageExport(key)

    def add(self, story: Story) -> None:
        for export in self._exports.values():
            export.add(story)

    def write(self, result: Replay) -> None:
        for path, export in self._exports.items():
            try:
                with create_private(path) as file:
                    export.write(result, file)
            except OSError as problem:
                raise _unwritable(path, problem.strerror) from None

    def close(self) -> None:
        for export in self._exports.values():
            if isinstance(export, PerfettoExport):
                export.close()


def _require_writable(path: Path) -> None:
    if path.is_dir():
        raise _unwritable(path, "it is a folder")
    if not path.parent.is_dir():
        raise _unwritable(path, "its folder does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise _unwritable(path, os.strerror(errno.EACCES))
    # Any trace, given or not: in `--html a.jsonl b.jsonl` the page's name was forgotten.
    if has_header(path):
        raise _unwritable(path, "it is a trace, which would be lost")


def _unwritable(path: Path, cause: str | None) -> Error:
    return Error(f"{str(path)!r} cannot be written: {cause}")
