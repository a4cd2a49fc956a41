"""What a check has found."""

from enum import StrEnum

import msgspec


class Grade(StrEnum):
    OK = "ok"
    WARNING = "warning"  # it works, more slowly or only up to a point
    ABSENT = "absent"  # it is optional, and not here
    FAILED = "failed"


class Finding(msgspec.Struct, frozen=True):
    name: str
    status: Grade
    detail: str
    remedy: str = ""
