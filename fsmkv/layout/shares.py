"""Who reads what from whom: a rank's layers and heads, divided among the sources that hold them."""

from msgspec import Struct

from fsmkv.layout.layout import Layout, head_bytes


class Share(Struct, frozen=True):
    """Some heads of some layers, in the model's own numbering."""

    layers: tuple[int, ...]
    head: int
    heads: int

    def __str__(self) -> str:
        heads = f"head {self.head}" if self.heads == 1 else f"heads {self.head} to {self.end - 1}"
        return f"{heads} of layer {self.layers[0]}"

    @property
    def end(self) -> int:
        return self.head + self.heads


def all_of(layout: Layout) -> Share:
    heads = layout.own_heads
    return Share(layout.own_layers, heads[0], len(heads))


def token_bytes(share: Share, layout: Layout) -> int:
    return len(share.layers) * share.heads * head_bytes(layout)


def divide(wanted: list[Share], source: Layout) -> tuple[list[Share], list[Share]]:
    """The parts of `wanted` that the source holds, and the rest."""
    held = all_of(source)
    if wanted == [held]:
        return wanted, []
    found, rest, layers = [], [], set(held.layers)
    for share in wanted:
        head, end = max(share.head, held.head), min(share.end, held.end)
        common = tuple(layer for layer in share.layers if layer in layers) if head < end else ()
        if not common:
            rest.append(share)
            continue
        found.append(Share(common, head, end - head))
        rest += [
            Share(tuple(layer for layer in share.layers if layer not in layers), share.head, share.heads),
            Share(common, share.head, head - share.head),
            Share(common, end, share.end - end),
        ]
    return found, [share for share in rest if share.layers and share.heads]


def is_first_choice(source: Layout, target: Layout, shift: int) -> bool:
    """Of the ranks that hold the same head, the target prefers one, which it can tell with no other in sight.

    Targets that need the same head prefer different ones, and `shift` moves them all along.
    """
    twins = _ranks_a_head(target)
    place = target.pp_rank * twins + target.tp_rank % twins
    return (place + shift - source.tp_rank) % _ranks_a_head(source) == 0


def _ranks_a_head(layout: Layout) -> int:
    return max(1, layout.tp // layout.kv_heads)
