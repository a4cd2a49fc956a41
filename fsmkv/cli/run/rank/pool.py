"""A block allocator with a prefix cache, of the kind that inference servers use."""

import itertools
import random
from collections import OrderedDict
from collections.abc import Sequence

import attrs


@attrs.frozen
class Claim:
    """One prompt's blocks, in order. The first `hits` hold its prefix, or will once earlier claims do."""

    blocks: list[int]
    hits: int


class BlockPool:
    """Hands out a fixed set of blocks. A released block keeps its name until it is handed out again.

    If claims are released in the order they were made, the hits depend on the prompts and the pool's size
    alone, never on how many claims happened to be open at once.
    """

    def __init__(self, size: int, seed: str) -> None:
        # Shuffled, as a server's are after a while, so that no transfer is one long run of memory.
        self._unused = OrderedDict.fromkeys(random.Random(seed).sample(range(size), size))
        self._users = [0] * size
        self._name_of: dict[int, int] = {}
        self._block_named: dict[int, int] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._unused)

    def claim(self, count: int, names: Sequence[int] = ()) -> Claim | None:
        """Take `count` blocks, sharing any that bear the leading `names`. `None` if too few are unused."""
        shared = [self._block_named[it] for it in itertools.takewhile(self._block_named.__contains__, names)]
        revived = [block for block in shared if not self._users[block]]
        if count - len(shared) > len(self._unused) - len(revived):
            return None
        for block in revived:
            del self._unused[block]
        fresh = [self._unused.popitem(last=False)[0] for _ in range(count - len(shared))]
        self.forget(fresh)
        for block, name in zip(fresh, names[len(shared) :], strict=False):
            if self._block_named.setdefault(name, block) == block:
                self._name_of[block] = name
        claim = Claim(shared + fresh, len(shared))
        for block in claim.blocks:
            self._users[block] += 1
        return claim

    def release(self, claim: Claim) -> None:
        # Last block first, so that a prompt's tail is evicted before the head that others may share.
        for block in reversed(claim.blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self._unused[block] = None

    def forget(self, blocks: Sequence[int]) -> None:
        """Take these blocks' names away, as they do not hold what the names promise."""
        for block in blocks:
            if block in self._name_of:
                del self._block_named[self._name_of.pop(block)]

    def lost_prefix(self, claim: Claim) -> bool:
        """Whether a block that the claim counted as a hit has since been forgotten."""
        return not all(block in self._name_of for block in claim.blocks[: claim.hits])
