"""How each side of a run is split into ranks, and which part of the model each of them holds."""

import enum
import re

import attrs
import msgspec

import fsmkv

MAX_RANKS_A_SIDE = 64

Mover = fsmkv.Engine | fsmkv.Transceiver
"""What a scheduler makes its transfer calls on."""

_SIZE = re.compile(r"\s*(tp|pp)\s*=\s*([0-9]{1,9})\s*")


class Role(enum.StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class Parallelism(msgspec.Struct, frozen=True):
    tp: int = 1
    pp: int = 1

    @classmethod
    def parse(cls, text: str) -> "Parallelism":
        """Raises `ValueError`."""
        sizes: dict[str, int] = {}
        for part in text.lower().split(","):
            match = _SIZE.fullmatch(part)
            if match is None:
                raise ValueError(f"{text!r:.60} is not of the form tp=N, pp=N or tp=N,pp=N")
            if match[1] in sizes:
                raise ValueError(f"{match[1]} is given twice")
            sizes[match[1]] = int(match[2])
        parsed = cls(**sizes)
        if not 1 <= parsed.ranks <= MAX_RANKS_A_SIDE:
            raise ValueError(f"{parsed} makes {parsed.ranks:,} ranks, and a side has 1 to {MAX_RANKS_A_SIDE}")
        return parsed

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def replicas(self, model: fsmkv.Layout) -> int:
        """How many ranks hold each byte: more than one if there are more ranks than heads."""
        return max(1, self.tp // model.kv_heads)

    def misfit(self, model: fsmkv.Layout) -> str | None:
        """Why the model cannot be split in this way."""
        if model.kv_heads % self.tp and self.tp % model.kv_heads:
            return f"tp must divide the {model.kv_heads} KV heads of {model.model}, or be a multiple of that"
        if self.pp > model.layers:
            return f"pp cannot exceed the {model.layers} layers of {model.model}"
        return None

    def __str__(self) -> str:
        return f"tp={self.tp},pp={self.pp}"


class Place(msgspec.Struct, frozen=True):
    """One rank's. The ranks of a pipeline stage have consecutive numbers."""

    role: Role
    number: int = 0
    side: Parallelism = Parallelism()

    def part_of(self, model: fsmkv.Layout) -> fsmkv.Layout:
        """Stages have consecutive layers, and differ by one layer at most."""
        tp, pp = self.side.tp, self.side.pp
        stage, tp_rank = divmod(self.number, tp)
        layers = range(stage * model.layers // pp, (stage + 1) * model.layers // pp)
        return attrs.evolve(model, tp=tp, tp_rank=tp_rank, pp=pp, pp_rank=stage, own_layers=layers)

    def __str__(self) -> str:
        return f"{self.role}-{self.number}" if self.side.ranks > 1 else str(self.role)
