"""Checks on flags and times, for every public call. Those on whole numbers are in `layout`."""

import numbers
from typing import Any

from fsmkv.entities import limits
from fsmkv.errors import Error, shown
from fsmkv.layout.numbers import is_listing


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if not is_listing(value) and value in (True, False):
        return bool(value)
    raise Error(f"{name} must be True or False, not {shown(value)}")


def seconds(name: str, value: Any, least: float = 0.0) -> float:
    """Any longer time than `MAX_SECONDS`, infinity included, is taken as that."""
    if type(value) not in (float, int) and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise Error(f"{name} must be a number of seconds, not {shown(value)}")
    if not least <= value:
        raise Error(f"{name} must be at least {least:g} seconds, not {shown(value)}")
    return limits.MAX_SECONDS if value >= limits.MAX_SECONDS else float(value)
