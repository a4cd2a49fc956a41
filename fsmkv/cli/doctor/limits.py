"""The host's limits, which a small trial would not run into."""

import resource

from fsmkv.cli.doctor.findings import Finding
from fsmkv.cli.output import Grade
from fsmkv.entities.limits import MAX_LINKS
from fsmkv.transports import room

AMPLE_SHARED_BYTES = 1 << 30
DESCRIPTORS_A_LINK = 4
AMPLE_DESCRIPTORS = 2 * DESCRIPTORS_A_LINK * MAX_LINKS  # half are left to the server

MORE_MEMORY = (
    "Make room for the caches that you allocate: stop other work, or raise the limit with docker run "
    "--memory, or with resources.limits.memory in Kubernetes."
)
MORE_DESCRIPTORS = (
    f"Raise the limit: ulimit -n {AMPLE_DESCRIPTORS}, docker run --ulimit nofile={AMPLE_DESCRIPTORS}, "
    "or LimitNOFILE under systemd."
)


def shared_memory(name: str) -> Finding:
    free = room.free_memory()
    detail = f"{free.size >> 20:,} MiB of memory is {free.source}."
    if free.size >= AMPLE_SHARED_BYTES:
        return Finding(name, Grade.OK, detail)
    return Finding(name, Grade.WARNING, f"Only {detail}", MORE_MEMORY)


def descriptors(name: str) -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit >= AMPLE_DESCRIPTORS:
        return Finding(name, Grade.OK, f"A process may open {limit:,}.")
    detail = f"A process may open only {limit:,}, and each link takes up to {DESCRIPTORS_A_LINK}."
    return Finding(name, Grade.WARNING, detail, MORE_DESCRIPTORS)


LIMITS = {"shm-space": shared_memory, "descriptors": descriptors}
