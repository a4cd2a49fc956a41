"""How an expect finds its sources: each rank's push sends an invitation, before the expect or after."""

from fsmkv.entities import limits
from fsmkv.entities.events import PullCalled
from fsmkv.entities.messages import Decline, Invite, Revoke
from fsmkv.entities.outcome import Status
from fsmkv.entities.records import Invitation, Link, Pull
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.receiving import pulls
from fsmkv.machines.pull import PullState, PullTrigger


def on_expect_called(turn: EngineContext, call: PullCalled) -> None:
    pull = pulls.open_pull(turn, call)
    if invitations := turn.core.invitations.get(call.key):
        for invitation in list(invitations.values()):
            pull.sources = invitation.ranks
            pulls.ask(turn, pull, invitation.rank, invitation.link)
            drop(turn, invitation)
    else:
        turn.advance(pull, PullTrigger.EXPECT)
    pulls.require_room(turn, pull)


def on_invite(turn: EngineContext, link: Link, invite: Invite) -> None:
    core = turn.core
    if _has_moved_on(turn, link, invite):
        return
    _drop_those_superseded(turn, link, invite)
    pull = core.pulls.get(invite.key)
    if pull and _has_a_place_for(pull, link, invite):
        pull.sources = invite.ranks
        pulls.ask(turn, pull, invite.rank, link)
    elif core.closing and not pull:
        turn_down(turn, link, invite.key)
    elif core.invited >= limits.MAX_INVITATIONS:
        cause = f"{limits.MAX_INVITATIONS:,} pushes already wait to be expected"
        turn.tell(link, Decline(invite.key, Status.LIMIT, cause))
    else:
        invitation = Invitation(core.new_number(), invite.key, link, invite.rank, invite.ranks, invite.moves)
        core.invitations.setdefault(invite.key, {})[invite.rank] = link.invitations[invite.key] = invitation
        core.invited += 1


def on_revoke(turn: EngineContext, link: Link, revoke: Revoke) -> None:
    invitation = link.invitations.get(revoke.key)
    if invitation is None:
        return
    if revoke.failed and not invitation.is_moot and turn.core.invited <= limits.MAX_REMEMBERED_KEYS:
        # A late expect will still ask the source, and so learn at once why the push failed.
        invitation.revoked = True
        turn.core.timers.set(invitation, turn.now + limits.MEMORY_OF_A_FAILURE_SECONDS)
        turn.release(link)
    else:
        drop(turn, invitation)


def give_up(turn: EngineContext, key: str) -> None:
    """No expect will come for the pushes so far, so the memory of their failure could only spoil a retry."""
    for invitation in list(turn.core.invitations.get(key, {}).values()):
        invitation.is_moot = True
        if invitation.revoked:
            drop(turn, invitation)


def turn_down(turn: EngineContext, link: Link, key: str) -> None:
    turn.tell(link, Decline(key, Status.PEER_LOST, "the engine is closing"))


def drop(turn: EngineContext, invitation: Invitation) -> None:
    siblings = turn.core.invitations[invitation.key]
    del siblings[invitation.rank], invitation.link.invitations[invitation.key]
    if not siblings:
        del turn.core.invitations[invitation.key]
    turn.core.invited -= 1
    turn.core.timers.clear(invitation)
    turn.release(invitation.link)


def _has_moved_on(turn: EngineContext, link: Link, invite: Invite) -> bool:
    """Whether it was held up on a link that its push has since left for another."""
    held = turn.core.invitations.get(invite.key, {}).get(invite.rank)
    return bool(held and held.moves > invite.moves and not held.revoked and held.link.leads_to_same(link))


def _drop_those_superseded(turn: EngineContext, link: Link, invite: Invite) -> None:
    """What is held for a key is from one server, and one invitation from each of its ranks."""
    for earlier in list(turn.core.invitations.get(invite.key, {}).values()):
        if earlier.link is link or earlier.rank == invite.rank or earlier.ranks != invite.ranks:
            drop(turn, earlier)


def _has_a_place_for(pull: Pull, link: Link, invite: Invite) -> bool:
    if pull.kind != "expect" or pull.state in (PullState.CONFIRMING, PullState.DRAINING):
        return False
    return pull.sources in (0, invite.ranks) and invite.rank not in pull.feeds and pull.id not in link.feeds
