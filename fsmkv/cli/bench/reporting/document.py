"""What `--json` prints and `--from` reads: a few fields that are promised, and the whole report."""

from pathlib import Path
from typing import Any

import msgspec

from fsmkv.cli.bench.reporting.figures import Absence, DeviceReport, Machine, Report
from fsmkv.errors import Error


class Speed(msgspec.Struct, frozen=True):
    """From the call to its outcome, one transfer at a time."""

    workload: str
    contender: str
    bytes: int
    median_seconds: float
    bytes_per_second: float


class Document(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    machine: Machine
    versions: dict[str, str]
    speeds: list[Speed]
    skipped: list[Absence]
    failed: list[Absence]
    details: Any
    """The report, whose shape follows the measurements from one release to the next."""


class _Saved(msgspec.Struct):
    details: Report


def of(report: Report | DeviceReport) -> Document:
    speeds = (
        report.speed if isinstance(report, Report) else [it for it in report.speed if it.timing == "whole"]
    )
    return Document(
        ok=report.ok,
        machine=report.machine,
        versions=report.versions,
        speeds=msgspec.convert(speeds, list[Speed], from_attributes=True),
        skipped=report.skipped if isinstance(report, Report) else [],
        failed=report.failed,
        details=report,
    )


def load(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Saved).details
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Error(
            f"{str(path)!r} cannot be read as this version's --json report of a run on the CPU: {error}"
        ) from None
