"""One file a machine: its states, its triggers and its transition table."""

from typing import Any

from fsmkv.machines.copy import COPY
from fsmkv.machines.daemon import DEVICE_LOCK, LIVENESS, MAILBOX
from fsmkv.machines.group import BALLOT, SEAT, TALLY
from fsmkv.machines.link import CLIENT_LINK, SERVER_LINK
from fsmkv.machines.link_request import LINK_REQUEST
from fsmkv.machines.offer import OFFER
from fsmkv.machines.pull import PULL
from fsmkv.machines.signals import LAYER_SIGNAL
from fsmkv.machines.table import Table

# An engine's.
TABLES: tuple[Table[Any, Any], ...] = (
    LINK_REQUEST,
    CLIENT_LINK,
    SERVER_LINK,
    OFFER,
    PULL,
    COPY,
    BALLOT,
    TALLY,
    SEAT,
)
TABLES_BY_NAME = {table.name: table for table in TABLES}

# Those of one host's shared-memory protocols, which have cores of their own.
NODE_TABLES: tuple[Table[Any, Any], ...] = (MAILBOX, DEVICE_LOCK, LIVENESS, LAYER_SIGNAL)

ALL_TABLES = TABLES + NODE_TABLES
