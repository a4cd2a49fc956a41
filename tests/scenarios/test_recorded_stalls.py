"""A slow caller, a held GIL and a stopped process each tell their own story.

A busy host may stall any process as well, so these ask only what became of the pause that they make.
"""

import ctypes
import time

import pytest

from fsmkv.trace import replay
from fsmkv.trace.causes import Causes
from support.contents import eventually
from support.pairs import Pair, succeed

PAUSE_SECONDS = 1.0
MOST_OF_IT = 0.7 * PAUSE_SECONDS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize(("route", "way"), [("tcp", "pull")])]


@pytest.fixture
def pair(new_node, way, tmp_path):
    return Pair(*(new_node(record=tmp_path / f"{name}.jsonl") for name in ("prefill", "decode")), way)


def hold_the_gil():
    ctypes.PyDLL(None).usleep(int(PAUSE_SECONDS * 1e6))


def freeze(node, meanwhile=tuple):
    node.pause()
    meanwhile()
    time.sleep(PAUSE_SECONDS)
    node.resume()


def told(folder):
    """The replay, the causes of its one request, and the seconds of each process's stalls by their kind."""

    def once_written():
        result = replay(folder, key="k")
        return result if [story.status for story in result.stories] == ["OK", "OK"] else None

    result = eventually(once_written)
    assert result.ok

    def seconds(name, kind):
        (process,) = (each for each in result.processes if each.name == name)
        return sum(stall.seconds for stall in process.stalls if stall.kind == kind)

    return result, "\n".join(Causes(result.processes).of(result.stories)), seconds


PAUSES = {
    None: lambda node: node.run(time.sleep, PAUSE_SECONDS),
    "python": lambda node: node.run(hold_the_gil),
    "frozen": freeze,
}
WORDS = {
    None: "prefill ran normally",
    "python": "The Python of prefill was stalled",
    "frozen": "prefill was frozen",
}


@pytest.mark.parametrize("kind", PAUSES)
def test_a_late_ready_is_put_down_to_its_cause(pair, tmp_path, kind):
    sent, received = pair.send("k", ready=False), pair.receive("k")
    received.await_state("MATCHED")
    time.sleep(0.6)  # after which only an open operation keeps the watch going
    PAUSES[kind](pair.prefill)
    sent.ready()
    succeed(sent, received)
    result, causes, seconds = told(tmp_path)
    assert "for prefill's ready()" in causes
    assert [each for each in ("python", "frozen") if seconds("prefill", each) > MOST_OF_IT] == [kind] * bool(
        kind
    )
    is_disturbed = kind is None and any(process.stalls for process in result.processes)
    assert WORDS[kind] in causes or is_disturbed
    assert kind is None or WORDS[None] not in causes


def test_a_frozen_receiver_does_not_blame_its_source(pair, tmp_path):
    sent, received = pair.send("k", ready=False), pair.receive("k")
    received.await_state("MATCHED")
    freeze(pair.decode, sent.ready)
    succeed(sent, received)
    result, causes, seconds = told(tmp_path)
    (pull,) = (story for story in result.stories if story.kind == "pull")
    assert "decode was frozen" in causes
    assert seconds("decode", "frozen") > MOST_OF_IT
    assert sum(wait.seconds for wait in pull.waits) < pull.seconds - MOST_OF_IT
