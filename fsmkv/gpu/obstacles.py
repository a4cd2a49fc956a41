"""Why bytes that could go straight to a GPU take a slower way, and what to do about it."""

import enum
import logging

import msgspec

log = logging.getLogger("fsmkv.gpu")


class Cause(enum.StrEnum):
    MEMORY = enum.auto()
    DESCRIPTORS = enum.auto()
    MAPPING = enum.auto()
    PEER_ACCESS = enum.auto()
    PINNING = enum.auto()


_ONE_NAMESPACE = "run both in one PID and IPC namespace (docker run --pid host --ipc host)"
_REMEDIES = {
    Cause.MEMORY: (
        "Give the source's cache memory from Engine.allocate or cudaMalloc, as PyTorch does by default. "
        "Between engines, memory from cuMemCreate will do if it asks for POSIX file descriptors."
    ),
    Cause.DESCRIPTORS: "Raise ulimit -n for both, or turn off expandable_segments at the source.",
    Cause.MAPPING: f"To let the two share the GPU's memory, {_ONE_NAMESPACE}.",
    Cause.PEER_ACCESS: (
        "Choose GPUs that `nvidia-smi topo -p2p r` shows as OK. If two processes have them, let each see "
        f"both GPUs, and {_ONE_NAMESPACE}."
    ),
    Cause.PINNING: "Allocate less host memory, or free some that is pinned.",
}


class Obstacle(msgspec.Struct, frozen=True, array_like=True):
    cause: Cause
    detail: str

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.cause]


class Warnings:
    """One engine's. It gives one for each cause."""

    def __init__(self) -> None:
        self._given: set[Cause] = set()

    def give(self, obstacle: Obstacle) -> None:
        if obstacle.cause not in self._given:
            self._given.add(obstacle.cause)
            text = "A GPU's bytes take a slower way, because %.300s. %s"
            log.warning(text, obstacle.detail, obstacle.remedy, extra={"obstacle": obstacle})
