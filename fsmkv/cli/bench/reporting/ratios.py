"""fsmkv against the peers of the same run, and the goals for that."""

from collections.abc import Iterable, Iterator

import numpy as np

from fsmkv.cli.bench.contenders import FSMKV_RECORDED, FSMKV_SHM, family_of
from fsmkv.cli.bench.reporting.figures import Ratio, Speed, Spread

# By contender and kind of peer, then by workload.
MAIN_GOALS = {
    ("fsmkv-shm", "memcpy"): {"A": 1.0, "B": 1.0, "D": 1.0},
    ("fsmkv-shm", "ucx"): {"A": 1.0, "B": 1.0, "D": 1.0},
    ("fsmkv-shm", "nixl"): {"A": 2.0, "B": 5.0, "D": 20.0, "C": 1.0},
    ("fsmkv-shm", "nixl-packed"): {"A": 1.0, "B": 1.0, "D": 1.0, "C": 1.0},
    ("fsmkv-registered", "ucx"): {"A": 0.9, "B": 0.9, "D": 0.9},
    ("fsmkv-registered", "nixl"): {"A": 1.5, "B": 1.5, "D": 1.5},
    ("fsmkv-registered", "nixl-packed"): {"A": 1.0, "B": 1.0, "D": 1.0},
    ("fsmkv-tcp", "sockets"): {"A": 0.9, "B": 0.9, "D": 0.9},
    ("fsmkv-tcp", "nixl"): {"A": 1.5, "B": 1.5, "D": 1.5, "C": 1.0},
    ("fsmkv-tcp", "nixl-packed"): {"A": 1.0, "B": 1.0, "D": 1.0, "C": 1.0},
    ("fsmkv-tcp", "mooncake"): {"A": 4.0, "B": 4.0, "D": 4.0, "C": 2.0},
}
GOALS = MAIN_GOALS | {
    ("fsmkv-tcp", "iperf3"): {"delay": 0.8},
    ("fsmkv-recorded", "fsmkv"): {"B": 0.953},  # Under 5% more time.
    ("fsmkv-ucx", "ucxx"): {"B": 0.9, "D": 0.9},
    ("fsmkv-nixl", "nixl"): {"B": 1.0, "D": 1.0},
    ("fsmkv-mpi", "mpi"): {"B": 0.9, "D": 0.9},
}
TITLES = {
    "fsmkv-shm": "shm, allocated",
    "fsmkv-registered": "shm, registered",
    "fsmkv-tcp": "tcp",
    "memcpy": "memcpy",
    "ucx": "UCX from C",
    "nixl": "NIXL",
    "nixl-packed": "NIXL, packed",
    "sockets": "a C socket loop",
    "mooncake": "Mooncake",
}


def kind_of(peer: str) -> str:
    """Of the peers of one kind, the best counts. Packing by hand makes NIXL a peer of another kind."""
    return "nixl-packed" if peer.startswith("nixl-packed") else family_of(peer)


def spread_of(by_round: Iterable[float]) -> Spread:
    low, high = np.percentile(list(by_round), [10, 90]).tolist()
    return low, high


def compare(speeds: list[Speed]) -> Iterator[Ratio]:
    """Set each of fsmkv's figures against the best peer of each kind that it took turns with."""
    for own in speeds:
        if family_of(own.contender) != "fsmkv":
            continue
        for kind, peer in _best_peers(own, speeds).items():
            ratio = peer.median_seconds / own.median_seconds
            goal = GOALS.get((own.contender, kind), {}).get(own.workload)
            yield Ratio(
                workload=own.workload,
                contender=own.contender,
                against=peer.contender,
                ratio=ratio,
                spread=spread_of(np.divide(peer.round_seconds, own.round_seconds)),
                goal=goal,
                met=None if goal is None else ratio >= goal,
            )


def _best_peers(own: Speed, speeds: list[Speed]) -> dict[str, Speed]:
    best: dict[str, Speed] = {}
    for peer in speeds:
        kind = kind_of(peer.contender)
        if _is_peer(own, peer) and (peer.workload, peer.medium) == (own.workload, own.medium):
            best[kind] = min(best.get(kind, peer), peer, key=lambda speed: speed.median_seconds)
    return best


def _is_peer(own: Speed, other: Speed) -> bool:
    """What matters of recording is its cost, so it is set against the same engine without it."""
    if own.contender == FSMKV_RECORDED.name:
        return other.contender == FSMKV_SHM.name
    return family_of(other.contender) != "fsmkv"
