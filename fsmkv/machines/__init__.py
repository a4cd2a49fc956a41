"""The state machines, a file for each noun: their states, their triggers and their transition tables."""

from typing import Any

from fsmkv.machines.copy import COPY
from fsmkv.machines.daemon import DEVICE_LOCK, LIVENESS, MAILBOX
from fsmkv.machines.group import GROUP_REQUEST, MEMBER, TALLY
from fsmkv.machines.link import CLIENT_LINK, LINK_REQUEST, SERVER_LINK
from fsmkv.machines.offer import KEY, OFFER, READER, TURN
from fsmkv.machines.pull import INVITATION, PULL, PULL_SOURCE
from fsmkv.machines.shutdown import SHUTDOWN
from fsmkv.machines.signals import LAYER_SIGNAL
from fsmkv.machines.table import Table

# An engine's.
TABLES: tuple[Table[Any, Any], ...] = (
    *(LINK_REQUEST, CLIENT_LINK, SERVER_LINK),
    *(OFFER, TURN, READER, KEY),
    *(PULL, PULL_SOURCE, INVITATION),
    COPY,
    *(GROUP_REQUEST, TALLY, MEMBER),
    SHUTDOWN,
)
TABLES_BY_NAME = {table.name: table for table in TABLES}

# Those of one host's shared-memory protocols, which have cores of their own.
NODE_TABLES: tuple[Table[Any, Any], ...] = (MAILBOX, DEVICE_LOCK, LIVENESS, LAYER_SIGNAL)

ALL_TABLES = TABLES + NODE_TABLES
