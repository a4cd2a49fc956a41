"""A group's records, and the one link on which each rank talks with rank 0.

A rank chooses that link, and a seat is given up only when its link closes. So the two ends always come to
agree that it is lost, and what is said on it arrives in order or not at all.
"""

from fsmkv.entities import limits
from fsmkv.entities.messages import Enrol, Motion, ProtocolError, Seating, Summon
from fsmkv.entities.outcome import Status, TransferKind, Verdict
from fsmkv.entities.records import Group, Link, Seat
from fsmkv.handlers.links import heartbeats, routes
from fsmkv.handlers.turn import Turn
from fsmkv.machines.group import SeatState, SeatTrigger

_ROLES = {"offer": "send", "push": "send", "pull": "receive", "expect": "receive", "copy": "copy"}


def topic(kind: TransferKind, key: str) -> str:
    """Sending, receiving and copying each have their own keys."""
    return f"{_ROLES[kind]} {key}"


def receives(kind: TransferKind) -> bool:
    return _ROLES[kind] == "receive"


def new_group(turn: Turn, name: str, rank: int, size: int) -> Group:
    group = turn.core.groups[name] = Group(name, rank, size)
    group.seats = {each: Seat(turn.core.new_number(), group, each) for each in range(1 if rank else size)}
    return group


def require_room(turn: Turn, open_requests: int) -> None:
    """For a request that another rank brings up."""
    if open_requests + len(turn.core.unclaimed) >= limits.MAX_GROUP_REQUESTS:
        raise ProtocolError(f"a request beyond the {limits.MAX_GROUP_REQUESTS:,} undecided or uncollected")


def post(turn: Turn, seat: Seat, motion: Motion) -> None:
    if seat.rank == seat.group.rank:
        turn.to_itself.append((seat, motion))
    elif seat.link and seat.state is SeatState.TAKEN:
        turn.tell(seat.link, motion)  # type: ignore[arg-type]


def sender(link: Link, motion: Motion, *, is_for_rank_0: bool) -> Seat:
    seat = link.seats.get(motion.group)
    if seat is None or seat.state is not SeatState.TAKEN or is_for_rank_0 != (seat.group.rank == 0):
        raise ProtocolError(f"a {type(motion).__name__} from outside its place in the group")
    return seat


def enrol(turn: Turn, seat: Seat, link: Link | None = None) -> Verdict | None:
    """Take rank 0 for one's leader, or say why it cannot be reached."""
    group = seat.group
    reached = link or _reach(turn, seat)
    if isinstance(reached, Verdict):
        return reached
    take(turn, seat, reached)
    turn.tell(reached, Enrol(group.name, group.rank, group.size))
    return None


def summon(turn: Turn, seat: Seat) -> Verdict | None:
    """Until rank 0 has its `Transceiver` it knows no addresses, and can only wait."""
    group = seat.group
    if group.addresses:
        link = _reach(turn, seat)
        if isinstance(link, Verdict):
            return link
        seat.link, link.seats[group.name] = link, seat
        turn.tell(link, Summon(group.name, seat.rank, group.size))
    if seat.state is SeatState.EMPTY:
        turn.advance(seat, SeatTrigger.SUMMON)
        turn.core.timers.set(seat, turn.now + heartbeats.longest_silence(turn))
    return None


def take(turn: Turn, seat: Seat, link: Link) -> None:
    turn.advance(seat, SeatTrigger.ENROL)
    _leave_the_link(turn, seat)
    seat.link, link.seats[seat.group.name] = link, seat


def vacate(turn: Turn, seat: Seat) -> None:
    turn.advance(seat, SeatTrigger.LOST)
    _leave_the_link(turn, seat)


def release_links(turn: Turn, group: Group) -> None:
    """An unlink waits for the group's requests, as it does for transfers."""
    if not (group.ballots or group.tallies):
        for seat in group.seats.values():
            if seat.link:
                turn.release(seat.link)


def loss(seat: Seat, verdict: Verdict) -> Verdict:
    """The same status on either side, so that a rank that was only cut off agrees with the rest."""
    address = seat.group.addresses[seat.rank] if seat.group.addresses else seat.link and seat.link.address
    where = f" ({address})" if address else ""
    return Verdict(Status.PEER_LOST, f"rank {seat.rank} of its group{where} was lost: {verdict.cause}")


def _reach(turn: Turn, seat: Seat) -> Link | Verdict:
    link = routes.reach(turn, seat.group.addresses[seat.rank])
    if isinstance(link, Link) and seat.group.name in link.seats:
        return Verdict(Status.INVALID, "another rank of the group is at its address")
    return link


def _leave_the_link(turn: Turn, seat: Seat) -> None:
    turn.core.timers.clear(seat)
    if link := seat.link:
        del link.seats[seat.group.name]
        for number, (_, message) in list(link.unsent.items()):
            if isinstance(message, Seating | Motion) and message.group == seat.group.name:
                del link.unsent[number]
        turn.release(link)
        seat.link = None
