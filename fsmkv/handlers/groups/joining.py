"""How a group comes together. Each rank makes its `Transceiver` when it likes, and waits for no other."""

from fsmkv.entities import limits
from fsmkv.entities.events import GroupCalled
from fsmkv.entities.messages import Join, JoinRequest, Membership, ProtocolError
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import Group, Link, Member
from fsmkv.errors import Error
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import ballots, losses, seats, tallies
from fsmkv.handlers.links import unlinking
from fsmkv.machines.group import SeatState
from fsmkv.machines.link import UP, LinkTrigger

_REPLACED = Result(Status.PEER_LOST, "the rank enrolled again, on another link")
_GONE = Result(Status.PEER_LOST, "another engine has taken its place")


def on_group_called(turn: EngineContext, call: GroupCalled) -> None:
    group = _group(turn, call.group, call.rank, len(call.addresses))
    if isinstance(group, str):
        raise Error(f"the engine cannot join {group}")
    group.addresses = call.addresses
    for seat in group.seats.values():
        if group.rank and seat.state is SeatState.EMPTY:
            seats.enrol(turn, seat)  # if it cannot, the first call tries again and says why
        elif seat.state is SeatState.SUMMONED and not seat.link and (result := seats.summon(turn, seat)):
            losses.lose(turn, seat, result)


def on_summon(turn: EngineContext, link: Link, summon: JoinRequest) -> None:
    seat = _named_by_a_peer(turn, summon, summon.rank).seats[0]
    if (old := seat.link) and old.state in UP and not old.leads_to_same(link):
        _follow_the_new_rank_0(turn, seat, old, link)
    if seat.state is SeatState.EMPTY:
        seats.enrol(turn, seat, link)


def on_enrol(turn: EngineContext, link: Link, enrol: Join) -> None:
    seat = _named_by_a_peer(turn, enrol, 0).seats[enrol.rank]
    holder = link.seats.get(enrol.group)
    if holder and (holder is not seat or seat.state is SeatState.TAKEN):
        raise ProtocolError("a second enrolment in one group")
    if seat.link and seat.state is SeatState.TAKEN:
        unlinking.close(turn, seat.link, LinkTrigger.FORCE, _REPLACED)
    seats.take(turn, seat, link)
    tallies.on_rank_seated(turn, seat)


def _follow_the_new_rank_0(turn: EngineContext, seat: Member, old: Link, link: Link) -> None:
    """The old one has gone without a word. Calls made since it was last heard may be the new one's."""
    group = seat.group
    unheard = [each for each in group.ballots.values() if ballots.can_vote_again(each, old.heard_at)]
    seats.vacate(turn, seat)
    ballots.on_rank_0_lost(turn, group, seats.loss(seat, _GONE), sparing=unheard)
    unlinking.close(turn, old, LinkTrigger.FORCE, _GONE, is_fault=True)
    seats.enrol(turn, seat, link)
    for ballot in unheard:
        ballots.vote_again(turn, ballot)


def _named_by_a_peer(turn: EngineContext, message: Membership, rank: int) -> Group:
    group = _group(turn, message.group, rank, message.ranks)
    if isinstance(group, str):
        raise ProtocolError(f"a call to {group}")
    return group


def _group(turn: EngineContext, name: str, rank: int, size: int) -> Group | str:
    """The group, or what is wrong with it."""
    groups = turn.core.groups
    if name not in groups and len(groups) >= limits.MAX_GROUPS:
        return f"a group beyond the limit of {limits.MAX_GROUPS:,}"
    group = groups.get(name) or seats.new_group(turn, name, rank, size)
    if (group.rank, group.size) != (rank, size):
        return f"a group as rank {rank} of {size}, in which it is rank {group.rank} of {group.size}"
    return group
