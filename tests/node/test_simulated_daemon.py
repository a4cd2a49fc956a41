"""`fsmkv check` runs the simulation whole. This shows that it notices what it is there to notice."""

import pytest

from fsmkv.handlers import daemon
from fsmkv.node import locks
from fsmkv.testing import BreachError
from fsmkv.testing.daemon import simulate_daemon


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (locks, "take_back", lambda *_, **__: None, "wedged"),
        (daemon, "_on_locks_seen", lambda *_: None, "wedged"),
        (daemon, "_mailbox_deadline", lambda _: None, "wedged"),
        (locks.TicketedLocks, "_take_one", lambda *_: True, "both hold"),
        (locks.TicketedLocks, "is_holding", lambda _: False, "nobody had touched"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_bug_is_found(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(BreachError, match=complaint):
        simulate_daemon(seed=0)
