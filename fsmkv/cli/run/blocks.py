"""A rank's caches, and the pool that hands out their blocks."""

import bisect
import itertools
import random
from collections import OrderedDict
from collections.abc import Sequence

import attrs

import fsmkv
from fsmkv.cli.run.plan import Place, Plan
from fsmkv.workload.contents import Contents, Prompt


@attrs.frozen
class Allocation:
    """One prompt's blocks, in order. The first `hits` hold its prefix, or will once earlier requests do."""

    blocks: list[int]
    hits: int
    slot: int = 0  # of its state


class BlockPool:
    """Hands out a fixed set of blocks. A released block keeps its name until it is handed out again.

    If allocations are released in the order they were made, the hits depend on the prompts and the pool's
    size alone, never on how many allocations happened to be open at once.
    """

    def __init__(self, size: int, seed: str, slots: int = 0) -> None:
        # Shuffled, as a server's are after a while, so that no transfer is one long run of memory.
        self._unused = OrderedDict.fromkeys(random.Random(seed).sample(range(size), size))
        self._users = [0] * size
        self._unused_slots = list(range(slots)) if slots else None
        self._name_of: dict[int, int] = {}
        self._block_named: dict[int, int] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._unused)

    def allocate(self, count: int, names: Sequence[int] = ()) -> Allocation | None:
        """Take `count` blocks, sharing any that bear the leading `names`. `None` if too few are unused."""
        shared = [self._block_named[it] for it in itertools.takewhile(self._block_named.__contains__, names)]
        revived = [block for block in shared if not self._users[block]]
        if count - len(shared) > len(self._unused) - len(revived) or self._unused_slots == []:
            return None
        for block in revived:
            del self._unused[block]
        fresh = [self._unused.popitem(last=False)[0] for _ in range(count - len(shared))]
        self.forget(fresh)
        for block, name in zip(fresh, names[len(shared) :], strict=False):
            if self._block_named.setdefault(name, block) == block:
                self._name_of[block] = name
        allocation = Allocation(
            shared + fresh, len(shared), self._unused_slots.pop() if self._unused_slots else 0
        )
        for block in allocation.blocks:
            self._users[block] += 1
        return allocation

    def release(self, allocation: Allocation) -> None:
        if self._unused_slots is not None:
            self._unused_slots.append(allocation.slot)
        # Last block first, so that a prompt's tail is evicted before the head that others may share.
        for block in reversed(allocation.blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self._unused[block] = None

    def forget(self, blocks: Sequence[int]) -> None:
        """Take these blocks' names away, as they do not hold what the names promise."""
        for block in blocks:
            if block in self._name_of:
                del self._block_named[self._name_of.pop(block)]

    def lost_prefix(self, allocation: Allocation) -> bool:
        """Whether a block that the allocation counted as a hit has since been forgotten."""
        return not all(block in self._name_of for block in allocation.blocks[: allocation.hits])


class Caches:
    """All of a rank's, by name, and the pool of their blocks and slots."""

    def __init__(self, engine: fsmkv.Engine, plan: Plan, place: Place, device: str = "cpu") -> None:
        model, blocks = plan.options.preset, -(-plan.pool_blocks // place.side.cp)
        part = place.part_of(model)
        self.block_tokens = model.block_tokens * place.side.cp
        self.depths = sorted({depth for depths in part.depths.values() for depth in depths})
        self.pool = BlockPool(blocks, f"{place.role} {plan.options.seed}", plan.slots)
        self.named = {
            name: engine.allocate(layout, plan.slots if layout.shape else blocks, device=device)
            for name, layout in part.caches.items()
        }
        self._depths = part.depths
        self._contents = {name: Contents(cache) for name, cache in self.named.items()}
        for contents in self._contents.values():
            contents.wipe()

    def blocks(self, allocation: Allocation, first: int = 0) -> dict[str, list[int]]:
        tail = allocation.blocks[first:]
        return {name: [allocation.slot] if cache.layout.shape else tail for name, cache in self.named.items()}

    def layers_above(self, depth: int) -> dict[str, int]:
        return {name: bisect.bisect_left(depths, depth) for name, depths in self._depths.items()}

    def write(self, prompt: Prompt, allocation: Allocation, depths: range, tokens: range) -> object:
        """On a GPU, it returns an event that follows the writes."""
        first, last, written = self.layers_above(depths.start), self.layers_above(depths.stop), None
        for name, blocks in self.blocks(allocation).items():
            written = self._contents[name].write(prompt, blocks, range(first[name], last[name]), tokens)
        return written

    def find_wrong_bytes(self, prompt: Prompt, allocation: Allocation, start: int) -> str | None:
        for name, blocks in self.blocks(allocation).items():
            if wrong := self._contents[name].find_wrong_bytes(prompt, blocks, start):
                return wrong if name == "attention" else f"{wrong} of the cache {name!r}"
        return None

    def nbytes(self, tokens: range) -> int:
        return sum(contents.nbytes(tokens) for contents in self._contents.values())
