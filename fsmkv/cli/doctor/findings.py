"""What a check has found."""

import msgspec

from fsmkv.cli.output import Grade


class Finding(msgspec.Struct, frozen=True):
    name: str
    status: Grade
    detail: str
    remedy: str = ""
