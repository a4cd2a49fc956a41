"""The ticket, which describes all of a cache but its tensors' contents.

A client may have altered it. So until the source has agreed to its digest, it is trusted only to make empty
tensors, up to a limit.
"""

import hashlib
import math
from typing import Annotated, Any, TypeAlias

import msgspec
import torch

from fsmkv import Error

MAX_TICKET_CHARACTERS = 1048576
MAX_TICKET_LAYERS = 1024
MAX_TENSOR_AXES = 8
MAX_STATE_DEPTH = 4

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Axes = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_TENSOR_AXES)]
_Name = Annotated[str, msgspec.Meta(max_length=100)]

_DTYPES = {
    name: getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    )
}


class _Compact(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    pass


class Tensor(_Compact, frozen=True, tag="tensor"):
    dtype: _Name
    shape: _Axes
    order: _Axes  # of the axes in memory, outermost first. A kernel may round differently in another.


class _Dict(_Compact, frozen=True, tag="dict"):
    items: "list[tuple[int | str, Value]]"  # JSON's own keys cannot be numbers


class _List(_Compact, frozen=True, tag="list"):
    items: "list[Value]"


class _Dtype(_Compact, frozen=True, tag="dtype"):
    name: _Name


class _Device(_Compact, frozen=True, tag="device"):
    """Whichever the model is on."""


Value: TypeAlias = bool | int | Tensor | _Dict | _List | _Dtype | _Device | None
State: TypeAlias = dict[_Name, Value]


class Tokens(_Compact, frozen=True):
    """The keys and values of the last of the `seen` tokens. Fewer than all, behind a sliding window."""

    seen: _Count
    keys: Tensor
    values: Tensor


class Layer(_Compact, frozen=True):
    kind: _Name
    attends: bool  # whether it is of a kind that has `tokens`, even if it has none yet
    tokens: Tokens | None
    state: State
    tokens_per_row: dict[str, int]  # of each compressed state, or 0 if that is not known
    like: _Count | None  # if the model added this layer to those of its configuration, one that it resembles


class Cache(_Compact, frozen=True):
    kind: _Name
    state: State
    layers: Annotated[list[Layer], msgspec.Meta(max_length=MAX_TICKET_LAYERS)]


class Ticket(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str  # an engine's identity
    key: str
    nonce: str  # so that a ticket with another request's key does not get that request's cache
    caches: Annotated[list[Cache], msgspec.Meta(min_length=1)]  # the cache, and any within it
    modules: list[Value]  # the state that the model keeps outside it

    @staticmethod
    def read(text: str) -> "Ticket":
        try:
            if len(text) > MAX_TICKET_CHARACTERS:
                raise ValueError(f"it has over {MAX_TICKET_CHARACTERS:,} characters")
            return msgspec.json.decode(text, type=Ticket)
        except (ValueError, TypeError, RecursionError) as problem:
            raise Error(f"ticket must be the text that offer_cache gave: {problem}") from None

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def digest(self) -> str:
        """Of all but the source and the key, which the engine checks."""
        described = msgspec.json.encode([self.nonce, self.caches, self.modules])
        return hashlib.sha256(described).hexdigest()[:32]


class Packer:
    """Describes values for a ticket, and collects their tensors, each with its axes in memory order."""

    def __init__(self, device: Any) -> None:
        self.tensors: list[Any] = []
        self._device = device

    def pack(self, what: str, value: Any, *, copy: bool = False) -> Value:
        match value:
            case None | bool() | int():
                return value
            case torch.Tensor():
                return self.tensor(what, value.detach().to(self._device, copy=copy))
            case torch.dtype():
                return _Dtype(dtype_name(value))
            case torch.device():
                return _Device()
            case dict() if all(isinstance(key, int | str) for key in value):
                return _Dict([(key, self.pack(what, item, copy=copy)) for key, item in value.items()])
            case list() | tuple():
                return _List([self.pack(what, item, copy=copy) for item in value])
        raise Error(f"{what} holds a {type(value).__name__}, which fsmkv cannot move")

    def tensor(self, what: str, tensor: Any) -> Tensor:
        if type(tensor) is not torch.Tensor or dtype_name(tensor.dtype) not in _DTYPES:
            raise Error(f"{what} holds a {type(tensor).__name__} of {tensor.dtype}, which fsmkv cannot move")
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        self.tensors.append(tensor.detach().permute(order))
        return Tensor(dtype_name(tensor.dtype), tuple(tensor.shape), tuple(order))


class Unpacker:
    """Makes the values that a ticket describes, and collects their tensors just as its `Packer` did."""

    def __init__(self, device: Any, max_bytes: int) -> None:
        self.tensors: list[Any] = []
        self.device = device
        self._max_bytes, self._bytes = max_bytes, 0

    def unpack(self, value: Value, depth: int = 0) -> Any:
        if depth > MAX_STATE_DEPTH:
            raise Error(f"the ticket's state is nested more than {MAX_STATE_DEPTH} deep")
        match value:
            case Tensor():
                return self.tensor(value)
            case _Dtype(name):
                return _dtype(name)
            case _Device():
                return self.device
            case _Dict(pairs):
                return {key: self.unpack(item, depth + 1) for key, item in pairs}
            case _List(items):
                return [self.unpack(item, depth + 1) for item in items]
        return value

    def tensor(self, described: Tensor, existing: Any = None) -> Any:
        if sorted(described.order) != list(range(len(described.shape))):
            raise Error(f"the ticket's order of axes, {described.order}, does not suit {described.shape}")
        tensor = self._empty(described) if existing is None else existing
        self.tensors.append(tensor.permute(described.order))
        return tensor

    def _empty(self, described: Tensor) -> Any:
        dtype = _dtype(described.dtype)
        self._bytes += math.prod(described.shape) * dtype.itemsize
        if self._bytes > self._max_bytes:
            raise Error(f"the ticket's cache is larger than max_bytes, which is {self._max_bytes:,}")
        try:
            return torch.empty_permuted(described.shape, described.order, dtype=dtype, device=self.device)
        except RuntimeError as problem:
            raise Error(f"PyTorch cannot make the ticket's {described}: {problem}") from problem


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> Any:
    if name not in _DTYPES:
        raise Error(f"the ticket's dtype, {name!r}, is not one of PyTorch's that a cache can have")
    return _DTYPES[name]
