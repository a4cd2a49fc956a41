"""The sentences in which outcomes explain themselves."""

from fsmkv.entities.outcome import Kind, Status, Verdict

CANCELLED = Verdict(Status.CANCELLED, "its caller cancelled it")
SHUT_DOWN = Verdict(Status.CANCELLED, "its engine was closed")


def sentence(kind: Kind, key: str, peer: str, verdict: Verdict) -> str:
    subject = f"The {kind} of {key!r}"
    if peer:
        subject += f" {'to' if kind in ('offer', 'push') else 'from'} {peer}"
    return f"{subject} succeeded." if verdict.status is Status.OK else f"{subject} failed: {verdict.cause}."


def quoted(cause: str) -> str:
    """A peer's words, made safe for a terminal or a log line."""
    if cause.isprintable():
        return cause
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in cause)


def seconds(duration: float) -> str:
    return f"{duration:.3g} s" if duration < 100 else f"{duration:.0f} s"
