"""Reads a request trace, telling the two formats apart by content."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fsmkv.cli.workload.fields import quote
from fsmkv.cli.workload.jsonl import looks_like_json, read_jsonl
from fsmkv.cli.workload.request import MAX_REQUESTS, Request, WorkloadError
from fsmkv.cli.workload.table import TIME, TOKENS, find_header, read_table
from fsmkv.cli.workload.text import Line, read_lines

MAX_TITLE_LINES = 100


def read_workload(path: Path, limit: int | None = None) -> list[Request]:
    """The file's requests, or its first `limit`, in order of arrival. Raises `WorkloadError`."""
    try:
        with contextlib.closing(read_lines(path)) as lines:
            requests = _read_either_format(lines, limit or MAX_REQUESTS + 1)
    except OSError as error:
        raise WorkloadError(error.strerror or str(error)) from None
    if len(requests) > MAX_REQUESTS:
        raise WorkloadError(f"it has more than {MAX_REQUESTS:,} requests: take fewer with --requests")
    requests.sort(key=lambda request: request.arrival)
    origin = requests[0].arrival
    return [msgspec.structs.replace(request, arrival=request.arrival - origin) for request in requests]


def _read_either_format(lines: Iterator[Line], limit: int) -> list[Request]:
    titles = []
    for line in itertools.islice((line for line in lines if line.text.strip()), MAX_TITLE_LINES + 1):
        if looks_like_json(line) and not line.is_filler:
            return read_jsonl(itertools.chain([line], lines), limit)
        header = find_header(line)
        if header and not header.missing:
            return read_table(header, lines, limit)
        titles.append(line)
    raise _unrecognised(titles)


def _unrecognised(lines: list[Line]) -> WorkloadError:
    if not lines:
        return WorkloadError("the file is empty")
    if headers := list(filter(None, map(find_header, lines))):
        header = max(headers, key=lambda header: len(header.columns))
        return WorkloadError(f"the header has no {' or '.join(header.missing)} column", header.line)
    expected = f"a header with {TIME} and {TOKENS}, or a JSON object with timestamp and input_length"
    return WorkloadError(f"expected {expected}, but found {quote(lines[0].text.strip())}", lines[0].number)
