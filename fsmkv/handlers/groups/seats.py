"""A group's records, and the one link on which each rank talks with rank 0.

A rank chooses that link, and a seat is given up only when its link closes. So the two ends always come to
agree that it is lost, and what is said on it arrives in order or not at all.
"""

from fsmkv.entities import limits
from fsmkv.entities.messages import GroupMessage, Join, JoinRequest, Membership, ProtocolError
from fsmkv.entities.outcome import ROLES, Result, Status, TransferKind, topic  # noqa: F401
from fsmkv.entities.records import Group, Link, Member
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import heartbeats, routes
from fsmkv.machines.group import SeatState, SeatTrigger


def receives(kind: TransferKind) -> bool:
    return ROLES[kind] == "receive"


def new_group(turn: EngineContext, name: str, rank: int, size: int) -> Group:
    group = turn.core.groups[name] = Group(name, rank, size)
    group.seats = {each: Member(turn.core.new_number(), group, each) for each in range(1 if rank else size)}
    return group


def require_room(turn: EngineContext, open_requests: int) -> None:
    """For a request that another rank brings up."""
    if open_requests + len(turn.core.unclaimed) >= limits.MAX_GROUP_REQUESTS:
        raise ProtocolError(f"a request beyond the {limits.MAX_GROUP_REQUESTS:,} undecided or uncollected")


def post(turn: EngineContext, seat: Member, motion: GroupMessage) -> None:
    if seat.rank == seat.group.rank:
        turn.to_itself.append((seat, motion))
    elif seat.link and seat.state is SeatState.TAKEN:
        turn.tell(seat.link, motion)  # type: ignore[arg-type]


def sender(link: Link, motion: GroupMessage, *, is_for_rank_0: bool) -> Member:
    seat = link.seats.get(motion.group)
    if seat is None or seat.state is not SeatState.TAKEN or is_for_rank_0 != (seat.group.rank == 0):
        raise ProtocolError(f"a {type(motion).__name__} from outside its place in the group")
    return seat


def enrol(turn: EngineContext, seat: Member, link: Link | None = None) -> Result | None:
    """Take rank 0 for one's leader, or say why it cannot be reached."""
    group = seat.group
    reached = link or _reach(turn, seat)
    if isinstance(reached, Result):
        return reached
    take(turn, seat, reached)
    turn.tell(reached, Join(group.name, group.rank, group.size))
    return None


def summon(turn: EngineContext, seat: Member) -> Result | None:
    """Until rank 0 has its `Transceiver` it knows no addresses, and can only wait."""
    group = seat.group
    if group.addresses:
        link = _reach(turn, seat)
        if isinstance(link, Result):
            return link
        seat.link, link.seats[group.name] = link, seat
        turn.tell(link, JoinRequest(group.name, seat.rank, group.size))
    if seat.state is SeatState.EMPTY:
        turn.advance(seat, SeatTrigger.SUMMON)
        turn.core.timers.set(seat, turn.now + heartbeats.longest_silence(turn))
    return None


def take(turn: EngineContext, seat: Member, link: Link) -> None:
    turn.advance(seat, SeatTrigger.ENROL)
    _leave_the_link(turn, seat)
    seat.link, link.seats[seat.group.name] = link, seat


def vacate(turn: EngineContext, seat: Member) -> None:
    turn.advance(seat, SeatTrigger.LOST)
    _leave_the_link(turn, seat)


def release_links(turn: EngineContext, group: Group) -> None:
    """An unlink waits for the group's requests, as it does for transfers."""
    if not (group.ballots or group.tallies):
        for seat in group.seats.values():
            if seat.link:
                turn.release(seat.link)


def loss(seat: Member, result: Result) -> Result:
    """The same status on either side, so that a rank that was only cut off agrees with the rest."""
    address = seat.group.addresses[seat.rank] if seat.group.addresses else seat.link and seat.link.address
    where = f" ({address})" if address else ""
    return Result(Status.PEER_LOST, f"rank {seat.rank} of its group{where} was lost: {result.cause}")


def _reach(turn: EngineContext, seat: Member) -> Link | Result:
    link = routes.reach(turn, seat.group.addresses[seat.rank])
    if isinstance(link, Link) and seat.group.name in link.seats:
        return Result(Status.INVALID, "another rank of the group is at its address")
    return link


def _leave_the_link(turn: EngineContext, seat: Member) -> None:
    turn.core.timers.clear(seat)
    if link := seat.link:
        del link.seats[seat.group.name]
        for number, (_, message) in list(link.unsent.items()):
            if isinstance(message, Membership | GroupMessage) and message.group == seat.group.name:
                del link.unsent[number]
        turn.release(link)
        seat.link = None
