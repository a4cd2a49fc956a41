"""This host's RDMA devices, and what most often keeps an engine from them."""

import os
import re
import resource
from pathlib import Path

DEVICES = Path("/sys/class/infiniband")
DEVICE_FILES = Path("/dev/infiniband")
PROCESS = Path("/proc/self")

LIBRARY_BYTES = 1 << 30  # more than its buffers and the staging pool take
MORE_LOCKED_MEMORY = "ulimit -l unlimited, docker run --ulimit memlock=-1, or LimitMEMLOCK under systemd"

_CAP_IPC_LOCK = 14
_EVERY_USER = ["0", "0", str(2**32 - 1)]
_SET_UPS = {
    "tcp": 'Give both engines transport="nixl"',
    "nixl": "NIXL's wheel cannot load this host's drivers: install rdma-core, and start the process with "
    "LD_PRELOAD=libibverbs.so.1",
    "ucx": "The UCX on PyPI has no verbs: install one that has, such as conda-forge's, put it on "
    "LD_LIBRARY_PATH, and set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true",
}


def active_ports() -> list[str]:
    """As UCX names them, such as `mlx5_0:1`."""
    states = sorted(DEVICES.glob("*/ports/*/state"))
    return [f"{state.parents[2].name}:{state.parent.name}" for state in states if "ACTIVE" in _read(state)]


def has_soft_roce() -> bool:
    return any(_read(description).strip() == "rxe" for description in DEVICES.glob("*/node_desc"))


def why_unused(transport: str) -> str | None:
    """For a transport that has taken TCP. None if this host has nothing better, or nothing is known of it."""
    if transport not in _SET_UPS or not (ports := active_ports()):
        return None
    return f"This host has RDMA on {', '.join(ports)}. {remedy(transport)}"


def why_hidden() -> str | None:
    if any(DEVICE_FILES.glob("uverbs*")):
        return None
    return f"This process cannot see {DEVICE_FILES}: in a container, add --device {DEVICE_FILES}"


def remedy(transport: str) -> str:
    if obstacle := why_hidden():
        return obstacle
    chosen = [f"{name}={os.environ[name]}" for name in ("UCX_TLS", "UCX_NET_DEVICES") if name in os.environ]
    if chosen and transport != "tcp":
        return f"Check that {' and '.join(chosen)} allow it. If so: {_SET_UPS[transport]}"
    return _SET_UPS[transport]


def locking_limit() -> int | None:
    """How many bytes this process may pin, if there is a limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY or _is_exempt() else limit


def _is_exempt() -> bool:
    """Pods with RDMA often have `CAP_IPC_LOCK` in place of a high limit. In a user namespace it is void."""
    effective = re.search(r"^CapEff:\s*(\w+)", _read(PROCESS / "status"), re.M)
    has_it = bool(effective and int(effective[1], 16) >> _CAP_IPC_LOCK & 1)
    return has_it and _read(PROCESS / "uid_map").split() == _EVERY_USER


def why_pinning_may_fail(pinned: float = LIBRARY_BYTES) -> str | None:
    if (limit := locking_limit()) is None or limit >= pinned or not active_ports():
        return None
    return f"RDMA pins memory, and ulimit -l allows only {limit >> 10:,} KiB. Raise it: {MORE_LOCKED_MEMORY}"


def with_likely_cause(problem: object, pinned: float = LIBRARY_BYTES) -> str:
    """A library that may not pin so many bytes says only that its back end has failed."""
    return f"{problem} ({cause})" if (cause := why_pinning_may_fail(pinned)) else str(problem)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:  # the device has just gone
        return ""
