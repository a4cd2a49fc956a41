"""What travels with a request: where its cache is offered, and the shapes to make room for."""

from typing import Annotated

import msgspec

from fsmkv import Error

Size = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]


class Contents(msgspec.Struct, frozen=True, array_like=True):
    """One layer holds the last `held` of the `seen` tokens. Fewer than all, behind a sliding window."""

    seen: Size
    held: Size
    batch: Size
    heads: Size
    key_dim: Size
    value_dim: Size
    dtype: str


class Ticket(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str
    key: str
    layers: list[Contents | None]  # None for one that holds nothing, such as one that shares another's


def write(ticket: Ticket) -> str:
    return msgspec.json.encode(ticket).decode()


def read(text: str) -> Ticket:
    try:
        return msgspec.json.decode(text, type=Ticket)
    except (ValueError, TypeError, RecursionError) as problem:
        raise Error(f"ticket must be the text that offer_cache gave: {problem}") from None
