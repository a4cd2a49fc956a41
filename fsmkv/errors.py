"""The one exception that callers see, and how its message quotes what they passed."""

import reprlib

_SHOWN_CHARACTERS = 80
_SHOWN_BITS = 128


class Error(Exception):
    """A caller's own mistake, raised before anything starts. Whatever else goes wrong is an outcome."""

    __module__ = "fsmkv"


def shown(value: object) -> str:
    """A short `repr`, which does not copy a value that is vast."""
    return _Shortener().repr(value)[:_SHOWN_CHARACTERS]


class _Shortener(reprlib.Repr):
    repr_bytes = repr_bytearray = reprlib.Repr.repr_str

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _SHOWN_CHARACTERS

    def repr_int(self, x: int, level: int) -> str:
        if x.bit_length() > _SHOWN_BITS:
            return f"a number of {x.bit_length():,} bits"
        return f"{x:,}" if level == self.maxlevel else str(x)  # In a list, commas mean something else.
