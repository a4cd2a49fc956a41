"""An interpreter exits in the midst of its transfers, and its peer lives on."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from fsmkv import Layout, Status
from support.contents import PATIENCE, outcome_of

pytestmark = pytest.mark.slow

LAYOUT = Layout(layers=4, kv_heads=8, head_dim=128, dtype="uint8", block_tokens=64)
BLOCKS = 8

# It never closes its engine. Some threads of its own go on calling it while the interpreter is torn down.
LEAVER = f"""
import os, signal, sys, threading, fsmkv
from fsmkv import Layout
transport, peer, ending = sys.argv[1:]
engine = fsmkv.Engine(transport=transport)
source, target = (engine.allocate({LAYOUT!r}, {BLOCKS}) for _ in range(2))
for layer in source.layers:
    layer[:] = 7
engine.offer("served", source, range({BLOCKS}), keep=True)
engine.offer("unwritten", source, [0], ready=False)
queued = engine.pull(peer, "queued", target, [], ready=False)
is_busy = threading.Event()

def pull_for_ever():
    try:
        while engine.pull(peer, "kept", target, range({BLOCKS})).wait().ok:
            is_busy.set()
    except fsmkv.Error:
        pass

for work in pull_for_ever, queued.wait, lambda: engine.poll(None, at_least=1000):
    threading.Thread(target=work, daemon=True).start()
is_busy.wait()
print(engine.address, flush=True)
sys.stdin.readline()
exec(ending)
"""

ORDERLY = {Status.CANCELLED}
ABRUPT = {Status.PEER_LOST}


@pytest.mark.parametrize(
    ("ending", "code", "last_line", "statuses"),
    [
        ("pass", 0, "", ORDERLY),
        ("raise KeyError('oops')", 1, "KeyError: 'oops'", ORDERLY),
        ("signal.default_int_handler(signal.SIGINT, None)", -signal.SIGINT, "KeyboardInterrupt", ORDERLY),
        ("os._exit(3)", 3, "", ABRUPT),
    ],
    ids=["returns", "raises", "is interrupted", "skips its exit handlers"],
)
def test_it_leaves_with_its_own_status_and_its_peer_gets_every_outcome(
    make_engine, transport, ending, code, last_line, statuses
):
    engine = make_engine(transport=transport)
    source, target = engine.allocate(LAYOUT, BLOCKS), engine.allocate(LAYOUT, BLOCKS)
    kept, queued = engine.offer("kept", source, range(BLOCKS), keep=True), engine.offer("queued", source, [0])
    command = [sys.executable, "-c", LEAVER, transport, engine.address, ending]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as leaver:
        try:
            address = leaver.stdout.readline().strip()
            waiting = engine.pull(address, "unwritten", engine.allocate(LAYOUT, 1), [0])
            assert outcome_of(engine.pull(address, "served", engine.allocate(LAYOUT, 8), range(8))).ok
            last = engine.pull(address, "served", target, range(BLOCKS))
            _, complaints = leaver.communicate("\n", timeout=2 * PATIENCE)
        finally:
            leaver.kill()
    assert (leaver.returncode, complaints.strip().rpartition("\n")[2]) == (code, last_line), complaints
    assert complaints.count("Traceback") == bool(last_line), complaints
    assert {outcome_of(waiting).status, outcome_of(queued).status} == statuses
    assert not outcome_of(last).ok or np.all(np.array(target.layers) == 7)
    assert (kept.outcome, engine.stats()["open"]) == (None, 1)
