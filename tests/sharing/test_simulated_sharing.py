"""`fsmkv check` runs the simulation whole. This shows that it notices what it is there to notice."""

import pytest

from fsmkv.handlers import daemon
from fsmkv.node import locks
from fsmkv.testing import BreachError
from fsmkv.testing.daemon import simulate_daemon


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "complaint"),
    [
        (locks, "take_back", lambda *_, **__: None, "wedged"),
        (daemon, "on_locks_seen", lambda *_: None, "wedged"),
        (daemon, "deadline", lambda _: None, "wedged"),
        (locks.FairLocks, "_take_one", lambda *_: True, "both hold"),
        (locks.FairLocks, "is_holding", lambda _: False, "nobody had touched"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_bug_is_found(monkeypatch, owner, name, stand_in, complaint):
    monkeypatch.setattr(owner, name, stand_in)
    with pytest.raises(BreachError, match=complaint):
        simulate_daemon(seed=0)
