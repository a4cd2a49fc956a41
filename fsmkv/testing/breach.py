"""How every check here fails."""


class BreachError(AssertionError):
    """An engine broke one of fsmkv's promises, or a transport its contract. The caller is never at fault."""

    __module__ = "fsmkv.testing"


class MisuseError(AssertionError):
    """The code under test broke a rule that an engine's callers must keep."""

    __module__ = "fsmkv.testing"


def require(condition: object, breach: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise BreachError(breach)
