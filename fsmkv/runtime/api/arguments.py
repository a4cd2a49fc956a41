"""Checks on what callers pass. Each error names the argument and says what is wrong with it."""

import functools
from typing import Any

from fsmkv.entities import limits
from fsmkv.entities.checks import flag as flag
from fsmkv.entities.checks import seconds as seconds
from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing
from fsmkv.runtime.control import addresses


def key(value: Any) -> str:
    if type(value) is str and value.isascii() and len(value) <= limits.MAX_KEY_BYTES:
        return value
    if not isinstance(value, str):
        raise Error(f"key must be a string, not {type(value).__name__}")
    try:
        encoded = value.encode()
    except UnicodeEncodeError:
        raise Error("key must be valid Unicode") from None
    if len(encoded) > limits.MAX_KEY_BYTES:
        raise Error(f"key has {len(encoded):,} bytes; the limit is {limits.MAX_KEY_BYTES:,}")
    return encoded.decode()  # as a plain str, whatever its class was


def aux(value: Any) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise Error(f"aux must be bytes, not {type(value).__name__}")
    if (size := memoryview(value).nbytes) > limits.MAX_AUX_BYTES:
        raise Error(f"aux has {size:,} bytes; the limit is {limits.MAX_AUX_BYTES:,}")
    return bytes(value)


def wait(name: str, value: Any) -> float | None:
    """How long a call may block: 0 for not at all, None for as long as it takes."""
    return None if value is None else seconds(name, value)


def deadline(name: str, value: Any) -> float:
    """How long an operation may take."""
    duration = seconds(name, value)
    if duration == 0:
        raise Error(f"{name} must be more than 0 seconds")
    return duration


def optional_deadline(name: str, value: Any) -> float | None:
    return None if value is None else deadline(name, value)


def address_list(name: str, value: Any) -> tuple[str, ...]:
    listed = as_list(name, value, limits.MAX_BATCH_ADDRESSES, "addresses") if is_listing(value) else [value]
    for address in listed:
        addresses.split(name, address)
    return tuple(dict.fromkeys(map(str, listed)))


@functools.lru_cache(maxsize=limits.MAX_LINKS)
def _one_address(name: str, address: str) -> tuple[str, ...]:
    return address_list(name, address)


def some_addresses(name: str, value: Any) -> tuple[str, ...]:
    if type(value) is str:
        return _one_address(name, value)
    listed = address_list(name, value)
    if not listed:
        raise Error(f"{name} lists no address")
    return listed
