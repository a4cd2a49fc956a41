"""The models that a run can serve, and how a side's ranks divide one."""

import math
import re
from collections.abc import Sequence

import attrs
import msgspec

from fsmkv import Layout

MAX_RANKS_A_SIDE = 64

_SIZE = re.compile(r"\s*(tp|pp|cp|interleave|receivers)\s*=\s*([0-9]{1,9})\s*")


@attrs.frozen
class Model:
    """Its caches by name, and how deep in the model each of their layers lies.

    The caches of tokens have one block size, and so share their block numbers.
    """

    caches: dict[str, Layout]
    depths: dict[str, Sequence[int]]

    @classmethod
    def dense(cls, layout: Layout) -> "Model":
        return cls({"attention": layout}, {"attention": range(layout.layers)})

    @property
    def layers(self) -> int:
        return 1 + max(map(max, self.depths.values()))

    @property
    def block_tokens(self) -> int:
        return self.caches["attention"].block_tokens

    @property
    def block_bytes(self) -> int:
        return sum(each.block_bytes for each in self.caches.values() if not each.shape)

    @property
    def token_bytes(self) -> int:
        return self.block_bytes // self.block_tokens

    @property
    def state_bytes(self) -> int:
        """Of one request."""
        return sum(each.block_bytes for each in self.caches.values() if each.shape)


def _hybrid(layers: int, attention: Layout, **others: Layout) -> Model:
    """Every fourth layer is attention, and the rest are recurrent."""
    caches = {"attention": attention, **others}
    recurrent = [depth for depth in range(layers) if depth % 4 < 3]
    return Model(
        caches, {name: recurrent if each.shape else range(3, layers, 4) for name, each in caches.items()}
    )


PRESETS = {
    # 512 bytes a token, so that a whole trace takes a minute. Larger blocks keep its pieces realistic.
    "tiny": Model.dense(Layout(4, kv_heads=8, head_dim=4, dtype="float16", block_tokens=64)),
    # Twelve heads can be split in ways that do not divide each other.
    "gpt2": Model.dense(Layout(12, kv_heads=12, head_dim=64, dtype="float16", block_tokens=16)),
    "llama3-8b": Model.dense(Layout(32, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16)),
    "llama3-70b": Model.dense(Layout(80, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16)),
    # MLA: a token has one vector a layer, of 512 latent and 64 rotary elements.
    "deepseek-v3": Model.dense(Layout(61, 1, head_dim=576, dtype="bfloat16", block_tokens=64, kv=1)),
    # As small as `tiny`, with every kind of cache.
    "hybrid": _hybrid(
        8,
        Layout(2, kv_heads=8, head_dim=4, dtype="float16", block_tokens=64),
        compressed=Layout(2, 1, head_dim=16, dtype="float16", block_tokens=64, kv=1, tokens_per_row=4),
        recurrent=Layout.state(6, heads=8, shape=(8, 8), dtype="float32"),
        conv=Layout.state(6, heads=2, shape=(3, 16), dtype="float16"),
    ),
    # A gated delta net, whose conv state has a section for each of Q, K and V.
    "qwen3-next": _hybrid(
        48,
        Layout(12, kv_heads=2, head_dim=256, dtype="bfloat16", block_tokens=16),
        recurrent=Layout.state(36, heads=32, shape=(128, 128), dtype="bfloat16"),
        conv_q=Layout.state(36, heads=16, shape=(3, 128), dtype="bfloat16"),
        conv_k=Layout.state(36, heads=16, shape=(3, 128), dtype="bfloat16"),
        conv_v=Layout.state(36, heads=32, shape=(3, 128), dtype="bfloat16"),
    ),
}


class Parallelism(msgspec.Struct, frozen=True, omit_defaults=True):
    tp: int
    pp: int
    cp: int = 1
    interleave: int = 1
    receivers: int = 1
    """Whole servers, each of which gets every request."""

    @classmethod
    def parse(cls, text: str) -> "Parallelism":
        """Raises `ValueError`."""
        sizes: dict[str, int] = {}
        for part in text.lower().split(","):
            match = _SIZE.fullmatch(part)
            if match is None:
                raise ValueError(
                    f"{text!r:.60} is not of the form tp=N,pp=N,cp=N,interleave=N,receivers=N, or part of it"
                )
            if match[1] in sizes:
                raise ValueError(f"{match[1]} is given twice")
            sizes[match[1]] = int(match[2])
        parsed = cls(**{"tp": 1, "pp": 1} | sizes)
        if not 1 <= parsed.ranks <= MAX_RANKS_A_SIDE:
            raise ValueError(f"{parsed} makes {parsed.ranks:,} ranks, and a side has 1 to {MAX_RANKS_A_SIDE}")
        return parsed

    @property
    def ranks(self) -> int:
        return self.ranks_a_server * self.receivers

    @property
    def ranks_a_server(self) -> int:
        return self.tp * self.pp * self.cp

    def replicas(self, model: Model) -> int:
        """How many ranks hold each byte of attention. A server has several if its ranks outnumber heads."""
        return max(1, self.tp // model.caches["attention"].kv_heads) * self.receivers

    def misfit(self, model: Model, name: str) -> str | None:
        """Why the model cannot be split in this way."""
        for heads, kind in (
            (each.kv_heads, "state" if each.shape else "KV") for each in model.caches.values()
        ):
            if heads % self.tp and self.tp % heads:
                return f"tp must divide the {heads} {kind} heads of {name}, or be a multiple of that"
        if self.pp > model.layers:
            return f"pp cannot exceed the {model.layers} layers of {name}"
        if not self.interleave or model.block_tokens % self.interleave:
            return f"interleave must divide the {model.block_tokens} tokens in a block of {name}"
        return None

    def part_of(self, model: Model, rank: int) -> Model:
        """The ranks of a stage are consecutive. So are its layers, and stages differ by one layer at most."""
        stage, in_stage = divmod(rank % self.ranks_a_server, self.tp * self.cp)
        tp_rank, cp_rank = divmod(in_stage, self.cp)
        own = range(stage * model.layers // self.pp, (stage + 1) * model.layers // self.pp)
        part = Model({}, {})
        for name, whole in model.caches.items():
            if layers := {layer: depth for layer, depth in enumerate(model.depths[name]) if depth in own}:
                part.depths[name] = list(layers.values())
                part.caches[name] = attrs.evolve(
                    whole,
                    tp=self.tp,
                    tp_rank=tp_rank,
                    pp=self.pp,
                    pp_rank=stage,
                    cp=self.cp,
                    cp_rank=cp_rank,
                    interleave=1 if whole.shape else math.lcm(self.interleave, whole.tokens_per_row),
                    own_layers=list(layers),
                )
        return part

    def __str__(self) -> str:
        sizes = msgspec.structs.asdict(self).items()
        return ",".join(f"{name}={size}" for name, size in sizes if size != 1 or name in ("tp", "pp"))


ONE_RANK = Parallelism(tp=1, pp=1)
