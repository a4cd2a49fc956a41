"""How a pull finds its source: from its caller, or from the invitation that a push sends."""

from fsmkv.entities import limits
from fsmkv.entities.events import DeclineCalled, PullCalled
from fsmkv.entities.messages import Decline, Invite, Revoke
from fsmkv.entities.outcome import Status, Verdict
from fsmkv.entities.records import Invitation, Link
from fsmkv.errors import Error
from fsmkv.handlers import pulls, routes
from fsmkv.handlers.turn import Turn
from fsmkv.machines.pull import PullState, PullTrigger


def on_pull_called(turn: Turn, call: PullCalled) -> None:
    pull = pulls.open_pull(turn, call)
    if call.source is not None:
        pulls.ask_address(turn, pull, call.source)
    elif invitation := turn.core.invitations.get(call.key):
        pulls.ask(turn, pull, invitation.link)
        drop(turn, invitation)
    else:
        turn.advance(pull, PullTrigger.EXPECT)
    pulls.require_room(turn, pull)


def on_decline_called(turn: Turn, call: DeclineCalled) -> None:
    link = routes.reach(turn, call.source)
    if isinstance(link, Verdict):
        raise Error(f"source {call.source} cannot be told: {link.cause}")
    turn.tell(link, Decline(call.key, Status.DECLINED, "its caller declined it"))


def on_invite(turn: Turn, link: Link, invite: Invite) -> None:
    core = turn.core
    if earlier := core.invitations.get(invite.key):
        drop(turn, earlier)
    pull = core.pulls.get(invite.key)
    if pull and pull.state is PullState.EXPECTING:
        pulls.ask(turn, pull, link)
    elif core.closing and not pull:
        turn_down(turn, link, invite.key)
    elif len(core.invitations) >= limits.MAX_INVITATIONS:
        cause = f"{limits.MAX_INVITATIONS:,} pushes already wait to be expected"
        turn.tell(link, Decline(invite.key, Status.LIMIT, cause))
    else:
        core.invitations[invite.key] = link.invitations[invite.key] = Invitation(
            core.new_number(), invite.key, link
        )


def on_revoke(turn: Turn, link: Link, revoke: Revoke) -> None:
    invitation = link.invitations.get(revoke.key)
    if invitation is None:
        return
    if revoke.failed and len(turn.core.invitations) <= limits.MAX_REMEMBERED_KEYS:
        # A late expect will still ask the source, and so learn at once why the push failed.
        invitation.revoked = True
        turn.core.timers.set(invitation, turn.now + limits.MEMORY_OF_A_FAILURE_SECONDS)
        turn.release(link)
    else:
        drop(turn, invitation)


def turn_down(turn: Turn, link: Link, key: str) -> None:
    turn.tell(link, Decline(key, Status.PEER_LOST, "the engine is closing"))


def drop(turn: Turn, invitation: Invitation) -> None:
    del turn.core.invitations[invitation.key], invitation.link.invitations[invitation.key]
    turn.core.timers.clear(invitation)
    turn.release(invitation.link)
