"""How an operation ended, and what a pull learns before that."""

from enum import StrEnum
from typing import Literal

import attrs

from fsmkv.entities.limits import MAX_REASON_CHARACTERS

TransferKind = Literal["offer", "push", "pull", "expect", "copy"]
Kind = Literal[TransferKind, "link", "unlink"]

ROLES = {"offer": "send", "push": "send", "pull": "receive", "expect": "receive", "copy": "copy"}


def topic(kind: TransferKind, key: str) -> str:
    """What names a request within a group. Sending, receiving and copying each have their own keys."""
    return f"{ROLES[kind]} {key}"


class Status(StrEnum):
    """How an operation ended. Each is equal to its name, and the outcome's `reason` has the particulars."""

    OK = "OK"
    """It succeeded."""
    CANCELLED = "CANCELLED"
    """By this caller, the other side's, or a closing engine; or withdrawn."""
    DECLINED = "DECLINED"
    """By `decline` or `refuse`."""
    EXPIRED = "EXPIRED"
    """The offer's lease ran out, or another reader has taken it."""
    TIMEOUT = "TIMEOUT"
    """Its timeout passed."""
    PEER_LOST = "PEER_LOST"
    """The peer is unreachable, dead, silent or unlinked, or broke the protocol, or a checksum failed."""
    INCOMPATIBLE = "INCOMPATIBLE"
    """The layouts, protocol versions or transports differ."""
    INVALID = "INVALID"
    """The two sides' ranges, blocks or slices do not fit."""
    DENIED = "DENIED"
    """The secrets differ, or there is none and the users do."""
    LIMIT = "LIMIT"
    """One of the named limits was reached."""
    FAILED = "FAILED"
    """A fault in this process, such as a CUDA error."""
    NOT_FOUND = "NOT_FOUND"
    """The key was not on offer, and the pull had `wait=False`."""


def _short_enough_to_send(cause: str) -> str:
    return cause[:MAX_REASON_CHARACTERS]


@attrs.frozen
class Result:
    """A status and its cause: a clause, to be set in a sentence that names the key and the peer."""

    status: Status
    cause: str = attrs.field(converter=_short_enough_to_send)
    reader: str = ""  # the address of the reader that brought it on an offer, if one did
    spares_offers: bool = False  # what ends so lets others go on: a pull its offers, and an offer its readers


SUCCESS = Result(Status.OK, "")


@attrs.frozen
class Offered:
    """What a pull has learnt of its offer: the sender's `aux`, and in `ranges` each cache's start and end."""

    ranges: tuple[tuple[int, int | None], ...]
    aux: bytes = attrs.field(repr=False)

    @property
    def start(self) -> int:
        """The first token on offer; with several caches, of the first."""
        return self.ranges[0][0]

    @property
    def end(self) -> int | None:
        """One past the last, or None while the source is still writing and has not said."""
        return self.ranges[0][1]


@attrs.frozen(kw_only=True, slots=False)  # A frozen class with slots takes four times as long to make.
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
