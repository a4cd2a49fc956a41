"""The Mooncake trace's format: a JSON object a line, with timestamp, input_length and hash_ids."""

import itertools
import json
import math
import re
from collections.abc import Iterable

import msgspec

from fsmkv.cli.workload.fields import fold_name, parse_number, parse_tokens, quote, tidy
from fsmkv.cli.workload.request import SEGMENT_TOKENS, Request, WorkloadError
from fsmkv.cli.workload.text import Line

_OPENING = re.compile(r"""(\[\s*)?\{\s*(["'}]|$)|\[$""")


def looks_like_json(line: Line) -> bool:
    text = line.text.strip()
    # The end of a record counts too, so that one whose start was cut off is reported, not taken for a title.
    return _OPENING.match(text) is not None or (text.endswith("}") and '":' in text)


def read_jsonl(lines: Iterable[Line], limit: int) -> list[Request]:
    """Up to `limit` requests, one from each line."""
    records = (line for line in lines if not line.is_filler)
    return [_request(_fields(line), line.number) for line in itertools.islice(records, limit)]


def _fields(line: Line) -> dict[str, object]:
    text = line.text.strip()
    if text.startswith("[") or text == "{":
        cause = "this is not a JSON object on a line of its own (jq -c '.[]' turns an array into those)"
        raise WorkloadError(cause, line.number)
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise WorkloadError(f"not valid JSON at column {error.colno} ({error.msg})", line.number) from None
    except (ValueError, RecursionError):
        raise WorkloadError("its JSON has too long a number or too deep a nesting", line.number) from None
    if not isinstance(record, dict):
        raise WorkloadError(f"expected a JSON object, but found {quote(record)}", line.number)
    return {fold_name(name): value for name, value in record.items()}


def _request(fields: dict[str, object], line: int) -> Request:
    def required(name: str) -> str:
        value = fields.get(fold_name(name))
        if value is None:
            raise WorkloadError(f"{name} is missing", line)
        return str(value)

    tokens = parse_tokens(required("input_length"), "input_length", line)
    stamp = required("timestamp")
    milliseconds = parse_number(tidy(stamp))
    if milliseconds is None or abs(milliseconds) >= 2**64:
        raise WorkloadError(f"timestamp is {quote(stamp)}, which is not a number of milliseconds", line)
    return Request(float(milliseconds) / 1000, tokens, _hash_ids(fields.get("hashids"), tokens, line))


def _hash_ids(value: object, tokens: int, line: int) -> tuple[int, ...]:
    try:
        ids = msgspec.convert(value, list[int] | None, strict=False) or []
    except msgspec.ValidationError:
        raise WorkloadError(f"hash_ids is {quote(value)}, which is not a list of integers", line) from None
    segments = math.ceil(tokens / SEGMENT_TOKENS)
    if len(ids) > segments:
        cause = f"at one id for {SEGMENT_TOKENS} tokens, an input_length of {tokens} takes {segments}"
        raise WorkloadError(f"hash_ids has {len(ids)} ids, but {cause}", line)
    return tuple(hash_id % 2**64 for hash_id in ids)
