"""Names and numbers, as people and spreadsheets spell them."""

import functools
import re
import unicodedata
from decimal import Decimal

from fsmkv.cli.workload.request import WorkloadError

MAX_PROMPT_TOKENS = 10**15
"""Only a guard on arithmetic: memory is the real limit, and is checked when the run is planned."""

MAX_QUOTED_CHARACTERS = 60

_DECIMAL = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}((?P=mark)\d{3})*", re.ASCII)


def quote(value: object) -> str:
    """A short, printable rendering of something from the file, for a message."""
    text = repr(value)
    return text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + "..."


def tidy(text: str) -> str:
    """The text without padding, and with full-width digits and no-break spaces as their plain forms."""
    return unicodedata.normalize("NFKC", text).strip()


@functools.lru_cache(maxsize=256)
def fold_name(name: str) -> str:
    """One spelling for `ContextTokens`, `context_tokens` and `Context Tokens`."""
    return "".join(filter(str.isalnum, tidy(name).casefold()))


def parse_number(text: str) -> Decimal | None:
    """A number with a decimal point or comma and perhaps an exponent, or `None` for anything else."""
    text = text.replace(",", ".")
    return Decimal(text) if _DECIMAL.fullmatch(text) else None


def parse_tokens(text: str, field: str, line: int, decimal_mark: str = ".") -> int:
    """A prompt's length. `decimal_mark` is the one that the file's dialect suggests."""
    digits = tidy(text)
    if not digits:
        raise WorkloadError(f"{field} is empty", line)
    if grouped := _GROUPED.fullmatch(digits):
        if grouped["mark"] == decimal_mark:
            cause = "could be thousands or a fraction: write plain digits"
            raise WorkloadError(f"{field} is {quote(text)}, which {cause}", line)
        digits = digits.replace(grouped["mark"], "")
    number = parse_number(digits)
    if number is None or number != number.to_integral_value():
        raise WorkloadError(f"{field} is {quote(text)}, which is not a whole number", line)
    if not 1 <= number <= MAX_PROMPT_TOKENS:
        bound = "at least 1 token" if number < 1 else f"at most {MAX_PROMPT_TOKENS:,} tokens"
        raise WorkloadError(f"{field} is {quote(text)}, but a prompt has {bound}", line)
    return int(number)
