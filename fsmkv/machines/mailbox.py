"""The node's request mailbox, as its daemon sees it. The states are the word's values, 0 to 3.

The daemon samples the word, so it may miss a worker's steps, and a worker that was too slow may store into
it at any time. That is why nearly every state can follow every other.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import Table


class MailboxState(StrEnum):
    IDLE = auto()
    PREPARING = auto()  # a worker is writing its request. The word does not say which
    REQUESTED = auto()
    ANSWERED = auto()


class MailboxTrigger(StrEnum):
    CLAIM = auto()
    SUBMIT = auto()
    ANSWER = auto()
    REFUSE = auto()
    TAKE = auto()
    WITHDRAW = auto()
    INHERIT = auto()  # the answer is an earlier daemon's
    ABANDON = auto()  # the worker that it answers is gone
    EXPIRE = auto()


S, T = MailboxState, MailboxTrigger

MAILBOX = Table(
    "mailbox",
    S.IDLE,
    [
        (T.CLAIM, [S.IDLE, S.ANSWERED], S.PREPARING),
        (T.SUBMIT, [S.IDLE, S.PREPARING, S.ANSWERED], S.REQUESTED),
        (T.ANSWER, [S.REQUESTED], S.ANSWERED),
        (T.REFUSE, [S.REQUESTED], S.ANSWERED),
        (T.TAKE, [S.ANSWERED], S.IDLE),
        (T.WITHDRAW, [S.PREPARING], S.IDLE),
        (T.INHERIT, [S.IDLE, S.PREPARING], S.ANSWERED),
        (T.ABANDON, [S.ANSWERED], S.IDLE),
        (T.EXPIRE, [S.PREPARING, S.ANSWERED], S.IDLE),
    ],
)
