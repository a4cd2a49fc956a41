"""The one exception that callers see."""


class Error(Exception):
    """A caller's own mistake, raised before anything starts. Whatever else goes wrong is an outcome."""

    __module__ = "fsmkv"
