"""How much memory this process may still take."""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import attrs

SHARED_MEMORY = Path("/dev/shm")


@attrs.frozen
class Room:
    """A number of bytes, and what sets it."""

    size: int
    source: str


@attrs.frozen
class _CgroupFiles:
    mount: str
    limit: str
    usage: str
    reclaimable: str


_CGROUP_V1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_CGROUP_V2 = _CgroupFiles("", "memory.max", "memory.current", "inactive_file")


def free_memory(root: Path = Path("/")) -> Room:
    """The least of what the host has available and what each enclosing cgroup still allows."""
    try:
        available = _read_counters(root / "proc/meminfo")["MemAvailable:"] << 10
    except (OSError, KeyError):
        available = sys.maxsize  # some sandboxes do not say
    rooms = [Room(available, "available on this host"), *_cgroup_rooms(root)]
    return min(rooms, key=lambda room: room.size)


def free_shared_memory() -> Room:
    size = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    return Room(size, f"free in {SHARED_MEMORY}")


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    try:
        memberships = (root / "proc/self/cgroup").read_text()
    except OSError:
        return  # there are no cgroups, or no descriptor is free
    for membership in memberships.splitlines():
        _, controllers, name = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for level in group, *group.parents:
            folder = root / "sys/fs/cgroup" / files.mount / level
            # A container cannot see the levels above its own, and one with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                limit, usage = (int((folder / file).read_text()) for file in (files.limit, files.usage))
                reclaimable = _read_counters(folder / "memory.stat").get(files.reclaimable, 0)
                yield Room(max(0, limit - usage + reclaimable), "left under this cgroup's limit")


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
