"""Addresses at which no engine answers, and a transfer between two that do."""

import contextlib
import itertools
import socket

import numpy as np

from support.contents import LAYOUT, blank, eventually, outcome_of, scramble, tokens

_seeds = itertools.count()


@contextlib.contextmanager
def vacant_address():
    """Connections are refused. The port is held, so that only an engine told to listen there can get it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextlib.contextmanager
def mute_address():
    """Connections are taken, and never answered."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def require_ok(*operations):
    outcomes = [outcome_of(operation) for operation in operations]
    assert [outcome.reason for outcome in outcomes if not outcome.ok] == []
    return outcomes


def links(*engines):
    return [engine.stats()["links"] for engine in engines]


class Transfer:
    """New contents, which the receiver is granted and does not copy until `finish`."""

    def __init__(self, sender, receiver, address=None):
        seed = next(_seeds)
        key = f"transfer-{seed}"
        self._source = scramble(sender.allocate(LAYOUT, 2), seed)
        self._target = blank(receiver.allocate(LAYOUT, 2))
        self.offer = sender.offer(key, self._source, [1, 0])
        self.pull = receiver.pull(address or sender.address, key, self._target, [0, 1], ready=False)
        eventually(lambda: self.pull.state in ("MATCHED", "ENDED"))
        assert self.pull.outcome is None, self.pull.outcome.reason

    def finish(self):
        self.pull.ready()
        require_ok(self.pull, self.offer)
        assert np.array_equal(tokens(self._target, [0, 1]), tokens(self._source, [1, 0]))

    def statuses(self):
        return [outcome_of(self.offer).status, outcome_of(self.pull).status]
