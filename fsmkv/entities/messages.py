"""What engines say to each other on a link's control connection. `specs/wire.md` gives the rules.

A `pull` field is the receiver's number for one attempt, so nothing late can touch a later attempt.
A message's name is its tag on the wire and in traces.
The annotations are the size checks: `decode` refuses whatever breaks them.
"""

from collections.abc import Callable
from typing import Annotated, Any, get_args

import attrs
import msgspec
from msgspec import Meta

from fsmkv.entities import limits
from fsmkv.entities.outcome import Status, TransferKind
from fsmkv.errors import Error
from fsmkv.layout.dealing import Spacing
from fsmkv.layout.extent import MAX_TOKEN, Axes, Geometry
from fsmkv.layout.layout import MAX_AXIS, MAX_LAYERS, MAX_RANKS
from fsmkv.layout.numbers import BLOCK_ID_BYTES, MAX_LISTED_BLOCKS

Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Token = Annotated[int, Meta(ge=0, le=MAX_TOKEN)]
Size = Annotated[int, Meta(ge=1, le=MAX_AXIS)]
KeyName = Annotated[str, Meta(max_length=limits.MAX_KEY_BYTES)]
Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
GroupName = Annotated[str, Meta(pattern="^[0-9a-f]{1,64}$")]
Cause = Annotated[str, Meta(max_length=limits.MAX_REASON_CHARACTERS)]


class ProtocolError(Exception):
    """A peer sent something that the protocol does not allow. It costs that peer its link."""


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Welcome(Message, frozen=True):
    """The server admits the link."""


class TurnAway(Message, frozen=True):
    status: Status
    cause: Cause


class Beat(Message, frozen=True):
    """Says that the sender lives, and so renews the leases that its pulls hold."""


class Ping(Message, frozen=True):
    """A beat that asks for one in return."""


BEATS = (Beat, Ping)


class Notice(Message, frozen=True):
    """The sender will start no more transfers on this link."""


class Goodbye(Message, frozen=True):
    cause: Cause
    is_fault: bool = False  # the link has failed, and the sender would take another


class Describe(Message, frozen=True):
    """Precedes the first grant from a cache."""

    cache: Geometry


class Forget(Message, frozen=True):
    cache: Number


class Invite(Message, frozen=True):
    """A push: the sender, which is one of so many ranks, asks to be pulled from."""

    key: KeyName
    rank: Number = 0
    ranks: Ranks = 1
    moves: Number = 0  # how often the push has left another link


class Revoke(Message, frozen=True):
    """The push has ended."""

    key: KeyName
    failed: bool


class Decline(Message, frozen=True):
    """The sender's caller has chosen not to pull this key, whether or not it is on offer yet."""

    key: KeyName
    receiver: Number = 0


class Reject(Message, frozen=True):
    """The sender cannot take the push of this key."""

    key: KeyName
    status: Status
    cause: Cause


class Abandon(Message, frozen=True):
    """That rank's pull failed before it could ask on this link."""

    key: KeyName
    rank: Number
    status: Status
    cause: Cause
    ago: Annotated[float, Meta(ge=0)] = 0.0  # seconds since the failure, which must not touch a later offer
    ranks: Ranks = MAX_RANKS
    receiver: Number = 0
    spares_offers: bool = False


class GroupFailed(Message, frozen=True):
    """The sender has had its share of this key, but the rest of its group will not come for theirs."""

    key: KeyName
    status: Status
    cause: Cause
    spares_offers: bool = False


class Want(Message, frozen=True):
    pull: Number
    key: KeyName
    rank: Number
    ranks: Ranks
    follows: bool = True  # else it gets only the first grant and the last
    moves: Number = 0  # how often the pull has left another link, where the source may still have it
    receiver: Number = 0  # names the server, if it is a group
    waits: bool = True  # for a key that is not on offer


class Retract(Message, frozen=True):
    """The pull has been granted nothing, and will ask again on another link."""

    pull: Number


class GiveBack(Message, frozen=True):
    """The pull has ended, and leaves its server's turn to another."""

    pull: Number


class Queued(Message, frozen=True):
    """A server's first rank says, every so often, that this pull still waits for a turn."""

    pull: Number


class Follow(Message, frozen=True):
    """The receiver will read from this source, and wants every grant."""

    pull: Number


class GrantedExtent(msgspec.Struct, frozen=True, array_like=True):
    """How one cache of an offer stands. `blocks` holds only those that the reader has not been sent."""

    cache: Number
    blocks: Annotated[bytes, Meta(max_length=MAX_LISTED_BLOCKS * BLOCK_ID_BYTES)]
    start: Token
    end: Token | None
    marks: Annotated[tuple[Token, ...], Meta(max_length=MAX_LAYERS)]
    name: Annotated[str, Meta(max_length=limits.MAX_CACHE_NAME_BYTES)] = ""  # in the first grant only


class Grant(Message, frozen=True):
    """Matches a pull to its offer, and follows again each time that more is written.

    Only the first and the last carry `aux`.
    """

    pull: Number
    sources: Annotated[
        tuple[GrantedExtent, ...], Meta(min_length=1, max_length=limits.MAX_CACHES_AN_OPERATION)
    ]
    final: bool
    aux: Annotated[bytes, Meta(max_length=limits.MAX_AUX_BYTES)]


class Portion(msgspec.Struct, frozen=True, array_like=True):
    """The source's `CopyPlan` for one cache of an offer, less the blocks, which the source fills in."""

    position: Number
    views: Annotated[tuple[Number, ...], Meta(max_length=MAX_LAYERS)]
    head: Number
    heads: Size
    start: Token
    end: Token
    grain: Size
    axes: Axes
    spacing: Spacing | None = None


class Fetch(Message, frozen=True):
    """The receiver cannot read the source's memory, and asks for frames that carry `tag`."""

    pull: Number
    tag: Number
    portions: Annotated[tuple[Portion, ...], Meta(min_length=1, max_length=limits.MAX_PLANS_A_FETCH)]


class Confirm(Message, frozen=True):
    """The copy is complete. Did the offer stand throughout?"""

    pull: Number
    nbytes: Number


class Confirmed(Message, frozen=True):
    pull: Number


class Ended(Message, frozen=True):
    """The source will serve this pull no further."""

    pull: Number
    status: Status
    cause: Cause
    spares_offers: bool = False


class PullFailed(Message, frozen=True):
    """The pull has failed at the receiver."""

    pull: Number
    status: Status
    cause: Cause
    was_granted: bool = True  # else it may be older than the offer that it has met


class Membership(Message, frozen=True):
    """Between rank 0 of a group of `ranks` and its rank `rank`."""

    group: GroupName
    rank: Annotated[int, Meta(ge=1)]
    ranks: Annotated[int, Meta(ge=2, le=limits.MAX_GROUP_RANKS)]


class JoinRequest(Membership, frozen=True):
    """Rank 0 asks the rank to join."""


class Join(Membership, frozen=True):
    """The rank will vote on this link, and on no other while it lasts."""


class GroupMessage(Message, frozen=True):
    """About one request of a group."""

    group: GroupName
    kind: TransferKind
    key: KeyName
    status: Status
    cause: Cause
    spares_offers: bool = False


class Vote(GroupMessage, frozen=True):
    """The rank uses its blocks no more, and this is how its part ended."""


class Abort(GroupMessage, frozen=True):
    """The rank's call has been cancelled or has run out of time since it voted, or it will make none."""


class Halt(GroupMessage, frozen=True):
    """The request has failed: stop, and vote."""


class Decision(GroupMessage, frozen=True):
    """Every rank has voted or been lost."""


AnyMessage = (
    (Welcome | TurnAway | Beat | Ping | Notice | Goodbye)
    | (Describe | Forget | Invite | Revoke | Decline | Reject | Abandon | GroupFailed)
    | (Want | Retract | GiveBack | Queued | Follow | Grant | Fetch | Confirm | Confirmed | Ended | PullFailed)
    | (JoinRequest | Join | Vote | Abort | Halt | Decision)
)
Failure = TurnAway | Reject | Abandon | GroupFailed | Ended | PullFailed | Abort | Halt

encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(AnyMessage).decode


def decode(payload: bytes | bytearray | memoryview) -> AnyMessage:
    """One message, with every check made that needs no state."""
    try:
        message: AnyMessage = _decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as problem:
        raise ProtocolError(f"a message that cannot be decoded ({problem!s:.200})") from None
    if check := _CHECKS.get(type(message)):
        check(message)
    return message


def _check_rank(message: Want | Invite | Abandon | Membership) -> None:
    if message.rank >= message.ranks:
        raise ProtocolError(f"rank {message.rank} of only {message.ranks}")


def _check_failure(message: Failure) -> None:
    if message.status is Status.OK:
        raise ProtocolError("a failure whose status is OK")


def _check_abandon(abandon: Abandon) -> None:
    _check_rank(abandon)
    _check_failure(abandon)


def _check_portions(fetch: Fetch) -> None:
    for portion in fetch.portions:
        _check_axes(portion.axes)


def _check_geometry(message: Describe) -> None:
    cache = message.cache
    try:
        attrs.evolve(cache.layout)  # decoding bypasses the constructor, and so its checks
    except Error as problem:
        raise ProtocolError(f"an impossible layout ({problem})") from None
    if cache.id < 0 or not 1 <= cache.blocks <= MAX_AXIS:
        raise ProtocolError(f"a cache numbered {cache.id} with {cache.blocks} blocks")
    _check_axes(cache.axes)


def _check_axes(axes: Axes) -> None:
    if sorted(axes) != [0, 1, 2, 3]:
        raise ProtocolError(f"{axes} as an order of axes")


_CHECKS: dict[type[Message], Callable[[Any], None]] = {
    Describe: _check_geometry,
    Fetch: _check_portions,
    **dict.fromkeys((Want, Invite, JoinRequest, Join), _check_rank),
    **dict.fromkeys(get_args(Failure), _check_failure),
    Abandon: _check_abandon,
}
