"""From a file's bytes to numbered lines, whatever saved it."""

import io
import json
import re
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from fsmkv.cli.workload.request import WorkloadError

MAX_LINE_CHARACTERS = 1 << 20

_FILLER = re.compile(r"\s*($|#+(\s|$|[a-z])|//|```)")
_NOT_TEXT = {
    b"\x1f\x8b": "it is compressed with gzip: unpack it first",
    b"PK\x03\x04": "it is a workbook or a zip archive: save the table as CSV",
    b"PAR1": "it is a Parquet file: save the table as CSV",
}


class Line(NamedTuple):
    number: int
    text: str

    @property
    def is_filler(self) -> bool:
        """Whether it is blank, a comment or a Markdown fence. A spreadsheet's `#REF!` is none of these."""
        return _FILLER.match(self.text) is not None


def read_lines(path: Path) -> Generator[Line, None, None]:
    """The lines of a file in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends."""
    with path.open("rb") as file:
        opening = file.peek(4)[:4]
        for signature, cause in _NOT_TEXT.items():
            if opening.startswith(signature):
                raise WorkloadError(cause)
        # Whatever we need is ASCII, so a title or remark in a legacy code page can be left garbled.
        with io.TextIOWrapper(file, json.detect_encoding(opening), errors="replace") as decoded:
            for number, text in enumerate(iter(lambda: decoded.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if "\0\0" in text:
                    raise WorkloadError("it holds NUL bytes, so this is not a text file", number)
                if len(text) > MAX_LINE_CHARACTERS:
                    raise WorkloadError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters", number)
                # Files that were joined keep a BOM at each seam, and DOS ends one with Ctrl-Z.
                yield Line(number, text.lstrip("\ufeff").rstrip("\x1a"))
