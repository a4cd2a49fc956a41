"""Who may use what the two ends share. Whoever can write a signal can have unwritten blocks sent."""

import os
from typing import Any

from fsmkv.errors import Error
from fsmkv.layout.numbers import whole

PRIVATE = 0o600
LARGEST_INT32 = 2**31 - 1


def checked_mode(mode: Any) -> int:
    bits = whole("mode", mode, 0, LARGEST_INT32)
    if bits & ~0o666 or bits & PRIVATE != PRIVATE:
        raise Error(f"mode must be read and write permissions that include 0o600, not {bits:#o}")
    return bits


def require_own(what: str, owner: int, mode: int) -> None:
    """Names are easy to guess, so another user may have been there first."""
    if mode == PRIVATE and owner != os.geteuid():
        raise Error(f"{what} belongs to user {owner}; to share signals between users, pass mode=0o666")
