"""fsmkv against the peers of the same run, and the goals for that."""

from collections.abc import Iterator

from fsmkv.cli.bench.contenders import FSMKV_RECORDED, FSMKV_SHM, family_of
from fsmkv.cli.bench.figures import Ratio, Speed

# By workload, contender and the peer's family.
GOALS = {
    ("A", "fsmkv-shm", "memcpy"): 0.7,
    ("B", "fsmkv-shm", "memcpy"): 0.7,
    ("A", "fsmkv-shm", "nixl"): 1.0,
    ("B", "fsmkv-shm", "nixl"): 1.0,
    ("A", "fsmkv-tcp", "nixl"): 1.0,
    ("B", "fsmkv-tcp", "nixl"): 1.0,
    ("B", "fsmkv-recorded", "fsmkv"): 0.953,  # Under 5% more time.
    ("B", "fsmkv-ucx", "ucxx"): 0.9,
    ("D", "fsmkv-ucx", "ucxx"): 0.9,
    ("B", "fsmkv-nixl", "nixl"): 1.0,
    ("D", "fsmkv-nixl", "nixl"): 1.0,
    ("B", "fsmkv-mpi", "mpi"): 0.9,
    ("D", "fsmkv-mpi", "mpi"): 0.9,
}


def compare(speeds: list[Speed]) -> Iterator[Ratio]:
    """Set each of fsmkv's figures against the best of each family that it took turns with."""
    for own in speeds:
        if family_of(own.contender) != "fsmkv":
            continue
        for family, peer in _best_peers(own, speeds).items():
            ratio = peer.median_seconds / own.median_seconds
            goal = GOALS.get((own.workload, own.contender, family))
            yield Ratio(
                workload=own.workload,
                contender=own.contender,
                against=peer.contender,
                ratio=ratio,
                goal=goal,
                met=None if goal is None else ratio >= goal,
            )


def _best_peers(own: Speed, speeds: list[Speed]) -> dict[str, Speed]:
    best: dict[str, Speed] = {}
    for peer in speeds:
        family = family_of(peer.contender)
        if _is_peer(own, peer) and (peer.workload, peer.medium) == (own.workload, own.medium):
            best[family] = min(best.get(family, peer), peer, key=lambda speed: speed.median_seconds)
    return best


def _is_peer(own: Speed, other: Speed) -> bool:
    """What matters of recording is its cost, so it is set against the same engine without it."""
    if own.contender == FSMKV_RECORDED.name:
        return other.contender == FSMKV_SHM.name
    return family_of(other.contender) != "fsmkv"
