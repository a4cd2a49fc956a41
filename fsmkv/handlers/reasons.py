"""The sentences in which outcomes explain themselves."""

from fsmkv.entities.outcome import Kind, Result, Status
from fsmkv.entities.records import Link

CANCELLED = Result(Status.CANCELLED, "its caller cancelled it")
SHUT_DOWN = Result(Status.CANCELLED, "its engine was closed")
WITHDRAWN = Result(Status.CANCELLED, "its caller withdrew it", spares_offers=True)
GIVEN_BACK = Result(Status.CANCELLED, "another rank of its server gave their turn back", spares_offers=True)
STALE_IDENTITY = Result(Status.PEER_LOST, "another engine now has that address", spares_offers=True)
ONLY_ITS_OWN_USER = (
    "an engine with no secret serves only its own user on its own host: give both engines a secret, "
    "or secret=False"
)


def sentence(kind: Kind, key: str, peer: str, result: Result, peers: int = 1) -> str:
    subject = f"The {kind} of {key!r}"
    if peer:
        subject += f" {'to' if kind in ('offer', 'push') else 'from'} {peer}"
    if peers > 1:
        subject += f" and {peers - 1} more"
    return f"{subject} succeeded." if result.status is Status.OK else f"{subject} failed: {result.cause}."


def after_loss(link: Link, cause: str) -> str:
    """Why a link is not up, with what became of the one that it was to replace."""
    return f"{link.loss}; then {cause}" if link.loss else cause


def without_decline(status: Status) -> Status:
    """For news of a failure to a source, which must not take it for a decline of its own key."""
    return Status.CANCELLED if status is Status.DECLINED else status


def clause(reason: str) -> str:
    """A sentence, to be set in another."""
    return reason[:1].lower() + reason[1:].removesuffix(".")


def printable(text: str) -> str:
    """Other people's words with control characters spelled out, safe for a terminal or a log line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def seconds(duration: float) -> str:
    return f"{duration:.3g} s" if duration < 100 else f"{duration:.0f} s"


def duration(seconds: float) -> str:
    """For a time that was measured."""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"
