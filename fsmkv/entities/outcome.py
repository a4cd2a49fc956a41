"""How an operation ended."""

from enum import StrEnum
from typing import Literal

import attrs

from fsmkv.entities.limits import MAX_REASON_CHARACTERS

TransferKind = Literal["offer", "push", "pull", "expect", "copy"]
Kind = Literal[TransferKind, "link", "unlink"]


class Status(StrEnum):
    """How an operation ended. Each is equal to its name, and `docs/troubleshooting.md` has the causes."""

    OK = "OK"
    CANCELLED = "CANCELLED"  # by this caller, the other side's, or a closing engine
    DECLINED = "DECLINED"  # by decline() or refuse()
    EXPIRED = "EXPIRED"  # the offer's lease ran out, or another reader has taken it
    TIMEOUT = "TIMEOUT"
    PEER_LOST = "PEER_LOST"  # unreachable, dead, silent or unlinked
    INCOMPATIBLE = "INCOMPATIBLE"  # in layout, protocol version or transport
    INVALID = "INVALID"  # the two sides' ranges or blocks do not fit
    DENIED = "DENIED"  # the secrets differ
    LIMIT = "LIMIT"
    FAILED = "FAILED"  # a fault on this host


def _short_enough_to_send(cause: str) -> str:
    return cause[:MAX_REASON_CHARACTERS]


@attrs.frozen
class Verdict:
    """A status and its cause: a clause, to be set in a sentence that names the key and the peer."""

    status: Status
    cause: str = attrs.field(converter=_short_enough_to_send)
    reader: str = ""  # the address of the reader that brought it on an offer, if one did


SUCCESS = Verdict(Status.OK, "")


@attrs.frozen(kw_only=True)
class Outcome:
    """The one result of an operation. Its blocks were the engine's until now, and are the caller's again.

    `kind` names the call that was made for `key`, and `reason` gives the `status` as a sentence. `peer` is
    the address that failed, or else the first; for `link` and `unlink`, `peers` has each address's status.
    `ranges` has each cache's start and end, `nbytes` is their payload, and `aux` is the sender's. `waiting`,
    `copying` and `confirming` are the seconds in each phase.
    """

    key: str
    kind: Kind
    status: Status
    reason: str
    peer: str = ""
    peers: dict[str, Status] = attrs.field(factory=dict, hash=False)  # for link and unlink
    aux: bytes = attrs.field(default=b"", repr=False)
    ranges: tuple[tuple[int, int], ...] = ()  # start and end, for each cache
    nbytes: int = 0
    waiting: float = 0.0
    copying: float = 0.0
    confirming: float = 0.0

    @property
    def ok(self) -> bool:
        """Whether the status is `OK`. For a receiver, only this says that the bytes are right."""
        return self.status is Status.OK

    @property
    def start(self) -> int:
        """The first token moved; with several caches, of the first."""
        return self.ranges[0][0] if self.ranges else 0

    @property
    def end(self) -> int:
        """One past the last token moved; with several caches, of the first."""
        return self.ranges[0][1] if self.ranges else 0

    @property
    def seconds(self) -> float:
        """From the call to the outcome: waiting, copying and confirming together."""
        return self.waiting + self.copying + self.confirming
