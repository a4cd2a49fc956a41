"""One request's lifecycle on one rank, which is the same for a sender and a receiver."""

import contextlib
import enum
from collections.abc import Iterator
from typing import NamedTuple

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.utils import ABORT_REASON_REQUEST

import fsmkv
from fsmkv.integrations.sglang.manager import Manager


class State(enum.Enum):
    PAIRING = enum.auto()  # prefill awaits decode's claim, or decode looks for prefill's ranks
    PAIRED = enum.auto()
    MOVING = enum.auto()  # the engine has pages
    DRAINING = enum.auto()  # it has been told to stop, and a copy may still be using them
    DONE = enum.auto()
    FAILED = enum.auto()


class Event(enum.Enum):
    PAIR = enum.auto()
    GIVE_PAGES = enum.auto()
    STOP = enum.auto()
    SUCCEED = enum.auto()
    FAIL = enum.auto()


_NEXT = {
    (State.PAIRING, Event.PAIR): State.PAIRED,
    (State.PAIRING, Event.GIVE_PAGES): State.MOVING,  # Only a pipeline's first stage is polled.
    (State.PAIRING, Event.STOP): State.FAILED,
    (State.PAIRING, Event.FAIL): State.FAILED,
    (State.PAIRED, Event.GIVE_PAGES): State.MOVING,
    (State.PAIRED, Event.STOP): State.FAILED,
    (State.PAIRED, Event.FAIL): State.FAILED,
    (State.MOVING, Event.GIVE_PAGES): State.MOVING,
    (State.MOVING, Event.STOP): State.DRAINING,
    (State.MOVING, Event.SUCCEED): State.DONE,
    (State.MOVING, Event.FAIL): State.FAILED,
    (State.DRAINING, Event.STOP): State.DRAINING,
    (State.DRAINING, Event.SUCCEED): State.FAILED,
    (State.DRAINING, Event.FAIL): State.FAILED,
    (State.DONE, Event.STOP): State.FAILED,
    (State.FAILED, Event.STOP): State.FAILED,
}
# The scheduler frees the pages of a request that has failed, so one that drains has not.
_POLLS = {
    State.PAIRING: KVPoll.Bootstrapping,
    State.PAIRED: KVPoll.WaitingForInput,
    State.MOVING: KVPoll.Transferring,
    State.DRAINING: KVPoll.Transferring,
    State.DONE: KVPoll.Success,
    State.FAILED: KVPoll.Failed,
}
_ENDED = (State.DONE, State.FAILED)
TAKES_PAGES = (State.PAIRING, State.PAIRED, State.MOVING)


class Cause(NamedTuple):
    reason: str
    is_an_abort: bool = False


ABORTED = Cause(ABORT_REASON_REQUEST, is_an_abort=True)
_ANOTHER_RANK = Cause("the transfer failed on another rank, whose log has the reason")
_CLEARED = Cause("the scheduler dropped the request", is_an_abort=True)


def cause_of(outcome: fsmkv.Outcome) -> Cause:
    was_asked_for = outcome.status in (fsmkv.Status.CANCELLED, fsmkv.Status.DECLINED)
    return Cause(f"fsmkv {outcome.status}: {outcome.reason}", was_asked_for)


def pages_key(room: int, group: int) -> str:
    return f"room/{room}/{group}"


def claim_key(room: int, group: int) -> str:
    return f"claim/{room}/{group}"


class Transfer:
    """Only the scheduler's thread calls it. A fault raises nowhere but in `failure_exception`."""

    def __init__(self, manager: Manager, room: int) -> None:
        self.kv_mgr, self.bootstrap_room = manager, room
        self._state = State.PAIRING
        self._cause: Cause | None = None
        self._pages: fsmkv.Operation | None = None  # the offer or the pull
        self._claim: fsmkv.Operation | None = None

    def poll(self) -> int:
        """How the request stands, as a `KVPoll`. After Success or Failed its pages are free."""
        if self._state not in _ENDED:
            with self._failing_on_errors():
                self._look()
        status: int = _POLLS[self._state]
        return status

    def abort(self) -> None:
        """Stop, and tell the other side. `poll` gives Failed once no copy runs."""
        self._stop(ABORTED)

    def clear(self) -> None:
        """The scheduler may reuse the pages when this returns.

        If it has not waited for Failed, this waits for the engine to stop its own copy, which needs no peer.
        """
        if self._state not in _ENDED:
            self._stop(_CLEARED)
        if self._state is State.DRAINING and self._pages:
            self._pages.wait()
            self.poll()

    def _failure(self) -> Exception:
        """The scheduler asks this of every rank when any has failed."""
        self.poll()
        self._stop(_ANOTHER_RANK)
        cause = self._cause or _ANOTHER_RANK
        error: Exception = KVTransferError(self.bootstrap_room, cause.reason, cause is _ANOTHER_RANK)
        return error

    def _look(self) -> None:
        """Take in what has happened since the last poll."""
        if not (self._pages and (outcome := self._pages.outcome)):
            return
        if outcome.ok and self._state is State.MOVING:
            self._arrive(outcome)
        if not outcome.ok:
            self._cause = self._cause or cause_of(outcome)
        self._advance(Event.SUCCEED if outcome.ok else Event.FAIL)

    def _arrive(self, outcome: fsmkv.Outcome) -> None:
        """What a side has left to do after a success. It may still raise `Error`."""

    def _stop(self, cause: Cause) -> None:
        self._cause = self._cause or cause
        if self._state not in _ENDED:
            self._tell_the_peer()
        self._advance(Event.STOP)

    def _tell_the_peer(self) -> None:
        if self._pages:
            self._pages.cancel()

    def _advance(self, event: Event) -> None:
        before, self._state = self._state, _NEXT[self._state, event]
        if self._state in _ENDED and before not in _ENDED:
            if self._claim:
                self._claim.cancel()
            self.kv_mgr.request_ended(self._pages)

    @contextlib.contextmanager
    def _failing_on_errors(self) -> Iterator[None]:
        """An exception would end the scheduler, and every other request with it."""
        try:
            yield
        except fsmkv.Error as problem:
            self._stop(Cause(f"fsmkv: {problem}"))
