"""`python -m fsmkv.testing.search` runs the full search. Its exit status is 1 on a violation."""

import sys

from fsmkv.testing.search import FULL, explore


def main() -> int:
    total = 0
    for configuration in FULL:
        exploration = explore(configuration)
        print(exploration, flush=True)
        if not exploration.ok:
            return 1
        total += exploration.states
    print(f"{total:,} states in all")
    return 0


if __name__ == "__main__":
    sys.exit(main())
