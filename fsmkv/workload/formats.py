"""The public formats of request traces. They differ only in names and units, so one table describes them."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import attrs
import msgspec

from fsmkv.workload import cells
from fsmkv.workload.cells import Cell, quote, tidy
from fsmkv.workload.requests import HASH_TOKENS, Request, WorkloadError

Note = Callable[[str], object]

HASH_IDS, SESSION, DELAY = "hash_ids", "session_id", "delay"
OTHER_HASH_TOKENS = (256, 128, 64, 32, 16)  # that load generators choose
_TEXTS = "text_input", "messages", "payload"  # which they may give in place of a length


@attrs.frozen
class Format:
    """The names of its fields. Any of them may come as a table or as JSON lines."""

    tokens: str
    output: str
    time: str
    unit: float | None  # of a time, in seconds; or None if it varies
    sign: str = ""  # a field that tells it from a later format with the same names
    needs_times: bool = True
    hash_tokens: int | None = None  # for each of `HASH_IDS`, if it has those
    has_sessions: bool = False  # whose later turns give a `DELAY` in place of a time
    logs_failures: bool = False  # as prompts of no tokens

    @property
    def required(self) -> list[str]:
        return [name for name in (self.time * self.needs_times, self.tokens, self.sign) if name]

    @property
    def fields(self) -> list[str]:
        optional = [HASH_IDS] * bool(self.hash_tokens) + [SESSION, DELAY] * self.has_sessions
        return [name for name in (self.time, self.tokens, self.output, self.sign, *optional) if name]


FORMATS = {
    "Azure": Format("ContextTokens", "GeneratedTokens", "TIMESTAMP", unit=None),
    "BurstGPT": Format("Request tokens", "Response tokens", "Timestamp", unit=1, logs_failures=True),
    "Vidur": Format("num_prefill_tokens", "num_decode_tokens", "arrived_at", unit=1, needs_times=False),
    "Qwen-Bailian": Format("input_length", "output_length", "timestamp", 1, sign="chat_id", hash_tokens=16),
    "Mooncake": Format(
        "input_length",
        "output_length",
        "timestamp",
        unit=1e-3,
        needs_times=False,
        hash_tokens=HASH_TOKENS,
        has_sessions=True,
    ),
}


class Record(NamedTuple):
    """A row or a JSON object, by folded names."""

    line: int
    fields: dict[str, object]

    def cell(self, name: str) -> Cell | None:
        value = self.fields.get(fold(name))
        return None if value is None else Cell(self.line, name, tidy(str(value)))

    def filled_cell(self, name: str) -> Cell | None:
        cell = self.cell(name)
        return cell if cell and cell.text else None


class _Row(NamedTuple):
    line: int
    tokens: int
    time: Cell | None
    hash_ids: tuple[int, ...]
    session: Cell | None
    delay: Cell | None


@functools.lru_cache(maxsize=256)
def fold(name: str) -> str:
    """One spelling for `ContextTokens`, `context_tokens` and `Context Tokens`."""
    return "".join(filter(str.isalnum, tidy(name).casefold()))


def format_with(names: Collection[str]) -> Format | None:
    """The first of which these folded names are enough."""
    return next((each for each in FORMATS.values() if all(fold(it) in names for it in each.required)), None)


def requests_of(
    records: Iterable[Record], form: Format, decimal_mark: str, limit: int, needs_times: bool, note: Note
) -> list[Request]:
    """The first so many, in the file's order."""
    rows, failures = [], 0
    for record in records:
        if (row := _row(record, form, decimal_mark)).tokens:
            rows.append(row)
        else:
            failures += 1
        if len(rows) == limit:
            break
    if failures:
        note(f"Rows with a prompt of no tokens were left out: {failures:,}.")
    if rows and not any(row.time or row.delay for row in rows):
        if needs_times:
            raise WorkloadError(f"it has no {form.time}, so there are no times for --speed to follow")
        note(f"It has no {form.time}, so all are taken to arrive at once.")
    size = _hash_tokens(rows, form.hash_tokens or HASH_TOKENS)
    arrivals = _arrivals(rows, form, decimal_mark)
    return [Request(at, row.tokens, row.hash_ids, size) for at, row in zip(arrivals, rows, strict=True)]


def _row(record: Record, form: Format, decimal_mark: str) -> _Row:
    if (length := record.cell(form.tokens)) is None:
        text = next((name for name in _TEXTS if fold(name) in record.fields), None)
        remedy = f": fsmkv has no tokenizer, so give the length of its {text}" if text else ""
        raise WorkloadError(f"{form.tokens} is missing{remedy}", record.line)
    if not (tokens := cells.read_tokens(length, decimal_mark)) and not form.logs_failures:
        raise length.error(cells.TOO_SHORT)
    hash_ids = _hash_ids(record) if form.hash_tokens else ()
    if form.has_sessions:
        time, session, delay = map(record.filled_cell, (form.time, SESSION, DELAY))
        return _Row(record.line, tokens, time, hash_ids, session, delay)
    return _Row(record.line, tokens, record.cell(form.time), hash_ids, None, None)


def _arrivals(rows: Sequence[_Row], form: Format, decimal_mark: str) -> list[float]:
    """A turn with no time of its own comes its delay after the last one of its session."""
    stamps, delays = [row.time for row in rows if row.time], [row.delay for row in rows if row.delay]
    times = iter(cells.read_times(stamps, form.unit, decimal_mark) if stamps else ())
    waits = iter(cells.read_numbers(delays, decimal_mark))
    arrivals = []
    latest: dict[str, float] = {}  # by session
    for row in rows:
        session, wait = row.session.text if row.session else "", next(waits) if row.delay else 0.0
        if row.delay and wait < 0:
            raise row.delay.error("which is negative")
        if not (row.time or session in latest) and (stamps or form.needs_times):
            raise WorkloadError(f"{form.time} is missing", row.line)
        arrivals.append(next(times) if row.time else latest.get(session, 0.0) + wait * (form.unit or 1))
        if session:
            latest[session] = arrivals[-1]
    return arrivals


def _hash_ids(record: Record) -> tuple[int, ...]:
    value = record.fields.get(fold(HASH_IDS))
    try:
        listed = msgspec.json.decode(value.strip() or "[]") if isinstance(value, str) else value
        ids = msgspec.convert(listed, list[int] | None, strict=False) or []
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        cause = f"{HASH_IDS} is {quote(value)}, which is not a list of integers"
        raise WorkloadError(cause, record.line) from None
    return tuple(hash_id % 2**64 for hash_id in ids)


def _hash_tokens(rows: Sequence[_Row], usual: int) -> int:
    """No file says how many tokens an id stands for. If there are too many ids, one size must explain all."""
    hashed = [row for row in rows if row.hash_ids]
    misfit = next((row for row in hashed if len(row.hash_ids) > _segments(row.tokens, usual)), None)
    if misfit is None:
        return usual
    for size in itertools.dropwhile(usual.__le__, OTHER_HASH_TOKENS):
        if all(row.tokens // size <= len(row.hash_ids) <= _segments(row.tokens, size) for row in hashed):
            return size
    takes = f"an input_length of {misfit.tokens} takes {_segments(misfit.tokens, usual)}"
    cause = f"at one id for {usual} tokens, {takes}, and no other size suits every request"
    raise WorkloadError(f"{HASH_IDS} has {len(misfit.hash_ids)} ids, but {cause}", misfit.line)


def _segments(tokens: int, size: int) -> int:
    return -(-tokens // size)
