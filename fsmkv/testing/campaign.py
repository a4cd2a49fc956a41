"""`python -m fsmkv.testing.campaign` runs seed after seed on all cores. Its exit status is 1 on a breach."""

import argparse
import gc
import itertools
import logging
import multiprocessing
import os
import sys
import time
import traceback

from fsmkv.testing.coverage import Coverage, rows_never_reached
from fsmkv.testing.runs import run_seed

SEEDS_A_CORE = 32  # queued at a time
REPORTS = 20
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def main() -> int:
    parser = argparse.ArgumentParser(description="Simulate transfers under faults, and check every step.")
    parser.add_argument("--transfers", type=int, default=1_000_000, help="stop after at least so many")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    began_at = time.monotonic()
    try:
        coverage = simulate(options.transfers, options.seed)
    except Exception as failure:
        print(*traceback.format_exception_only(failure), sep="", file=sys.stderr)
        return 1
    print(f"No breach in {coverage}, in {time.monotonic() - began_at:.0f} s.")
    print("Among them:", "; ".join(f"{count:,} {trait}" for trait, count in sorted(coverage.traits.items())))
    print("Rows never reached:", "; ".join(rows_never_reached(coverage.rows)) or "none")
    return 0


def simulate(transfers: int, first_seed: int) -> Coverage:
    """Results are taken in the order of their seeds, so the number of cores does not change the answer."""
    cores, total, reports = len(os.sched_getaffinity(0)), Coverage(), 0
    seeds = itertools.count(first_seed)
    with multiprocessing.Pool(cores, _prepare_worker) as pool:
        while total.transfers < transfers:
            for coverage in pool.imap(run_seed, list(itertools.islice(seeds, cores * SEEDS_A_CORE))):
                total.add(coverage)
                if total.transfers >= transfers:
                    break
                if total.transfers * REPORTS // transfers > reports:
                    reports = total.transfers * REPORTS // transfers
                    print(total, flush=True)
    return total


def _prepare_worker() -> None:
    """A run keeps its whole history, which the garbage collector would go through again and again."""
    logging.disable(logging.WARNING)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 1, 1)


if __name__ == "__main__":
    sys.exit(main())
