"""Which of a request's blocks hold which tokens, in each of vLLM's cache groups."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from vllm.utils.math_utils import cdiv, round_down
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from fsmkv.integrations.vllm.orders import Span

_NULL_BLOCK = 0

STATE_MANAGERS = (managers.MambaManager, managers.CircularBufferManager)


class _Group(NamedTuple):
    number: int
    manager: managers.SingleTypeKVCacheManager

    @property
    def block_tokens(self) -> int:
        """Under context parallelism, those of all the ranks together."""
        return int(self.manager.block_size)

    @property
    def is_state(self) -> bool:
        return isinstance(self.manager, STATE_MANAGERS)

    @property
    def keeps_all(self) -> bool:
        return isinstance(self.manager, managers.FullAttentionManager)

    def first_needed(self, tokens: int) -> int:
        """The first token that is still read once so many have been computed."""
        return 0 if self.is_state else int(self.manager.get_num_skipped_tokens(tokens))

    def blocks_for(self, tokens: int) -> int:
        """While a prompt is computed, a window also has the tokens of the steps that are under way."""
        blocks = 1 if self.is_state else int(cdiv(tokens, self.block_tokens))
        return min(blocks, self.manager.max_admission_blocks_per_request or blocks)

    def span(self, table: Sequence[int], start: int, end: int) -> Span:
        if self.is_state:
            # With a prefix cache, recurrent state moves along its table. A drafter's slots lie beyond it.
            is_ring = isinstance(self.manager, managers.CircularBufferManager)
            place = 0 if is_ring else max(0, end - 1) // self.block_tokens
            return Span(0, end, list(table[place : place + 1]))
        return Span(start, end, list(table[start // self.block_tokens : cdiv(end, self.block_tokens)]))


class Tables:
    """Lists of starts and of spans have an entry for each group that is transferred."""

    def __init__(self, caches: KVCacheConfig, manager: KVCacheManager) -> None:
        self._manager = manager
        of_groups = manager.coordinator.single_type_managers
        self._groups = [_Group(number, of_groups[number]) for number in caches.transfer_group_ids]
        specs = [spec for group in caches.transfer_groups for spec in group.kv_cache_specs.values()]
        self.has_state = any(group.is_state for group in self._groups)
        # A window, a state or a half-filled row is of use only at the very token where it was left.
        self.serves_any_prefix = all(group.keeps_all for group in self._groups) and all(
            spec.tokens_per_state == 1 for spec in specs
        )

    def starts(self, tokens: int) -> list[int]:
        """Where an offer of so many tokens begins."""
        return [round_down(group.first_needed(tokens), group.block_tokens) for group in self._groups]

    def spans(self, tables: Sequence[list[int]], starts: list[int], end: int) -> list[Span]:
        return [
            group.span(tables[group.number], start, end)
            for group, start in zip(self._groups, starts, strict=True)
        ]

    def is_whole(self, spans: list[Span]) -> bool:
        """vLLM leaves the null block in the place of one that it has freed."""
        return not any(_NULL_BLOCK in span.blocks for span in spans if span.end)

    def settled(self, request: str, starts: list[int], computed: int) -> list[Span]:
        """The blocks from `starts` on that a running request will neither write again nor free."""
        tables, spans = self._manager.get_block_ids(request), []
        for group, start in zip(self._groups, starts, strict=True):
            end = round_down(computed, group.block_tokens) if group.keeps_all else start
            spans.append(
                group.span(tables[group.number], start, end) if end > start else Span(start, start, [])
            )
        return spans

    def to_load(self, request: str, blocks: KVCacheBlocks, offered: Sequence[int], end: int) -> list[Span]:
        """The blocks that were allocated for a load. `offered` is where the offer begins."""
        spans = []
        for group, first_offered in zip(
            self._groups, itertools.chain(offered, itertools.repeat(0)), strict=False
        ):
            table = blocks.blocks[group.number]
            listed = table[: cdiv(end, group.block_tokens)]
            # A block that has a hash is a prefix hit, and other requests may be reading it.
            empty = itertools.takewhile(lambda each: not (each.is_null or each.block_hash), reversed(listed))
            first = len(listed) - len(list(empty))
            start = max(first * group.block_tokens, min(first_offered, group.first_needed(end)))
            if start % group.block_tokens:
                # The source has smaller blocks, and its window has left the head of this one behind.
                group.manager.num_cached_block[request] = cdiv(start, group.block_tokens)
            spans.append(group.span([block.block_id for block in table], min(start, end), end))
        return spans

    def discard(self, request: Request) -> None:
        """Undo a load, as vLLM does when it is to recompute one."""
        request.num_computed_tokens = 0
        self._manager.free(request)

    def nothing(self, end: int) -> list[Span]:
        return [Span(end, end, []) for _ in self._groups]

    def free_percent(self, tokens: int) -> float:
        """The share of the cache that would be free beside a new request of so many tokens."""
        needed = sum(group.blocks_for(tokens) for group in self._groups)
        pool = self._manager.block_pool
        return float(100 * (pool.get_num_free_blocks() - needed) / pool.num_gpu_blocks)
