"""What the fuzz targets have found, each cut down to its cause."""

import contextlib
import subprocess
import sys

import pytest
from fuzzed_process import FuzzedProcess, Mover
from msgspec.structs import replace

from fsmkv import Layout, Status
from fsmkv.entities import events, messages
from fsmkv.layout.extent import Extent, Geometry, Progress

PULL = 4
OURS = Geometry(6, Layout(2, 2, 2, "float16", 4), 8, (0, 1, 2, 3))
THEIRS = replace(OURS, id=8)
LAST_BLOCK = (OURS.blocks - 1).to_bytes(4, "little")


@pytest.fixture
def end():
    with contextlib.closing(Mover()) as mover:
        yield FuzzedProcess("receiver", mover, [OURS]).accept_a_puppet("source")


def hear(end, *heard):
    for message in heard:
        end.hear(end.parsed(messages.encode(message)))


def grant(blocks, *, final):
    return messages.Grant(PULL, (messages.GrantedExtent(THEIRS.id, blocks, 0, None, ()),), final, b"")


@pytest.mark.parametrize("granted_again", [False, True])
def test_a_granted_cache_cannot_be_swapped_for_a_smaller_one(end, granted_again):
    receiver = end.process
    target = Extent(OURS, LAST_BLOCK, 0, None, final=False)
    receiver.submit(events.PullCalled(PULL, "key", (target,), ("source:1",)))
    hear(end, messages.Describe(THEIRS), grant(LAST_BLOCK, final=not granted_again))
    hear(end, messages.Forget(THEIRS.id), messages.Describe(replace(THEIRS, blocks=1)))
    if granted_again:
        hear(end, grant(b"", final=True))
    receiver.submit(events.ReadyCalled(PULL, (Progress(),), final=True))
    assert receiver.outcomes[PULL].status is Status.PEER_LOST
    assert not end.is_open


def test_a_buffer_that_gives_no_strides_does_not_crash_the_process():
    """A ctypes array leaves them out even when asked."""
    program = """
import contextlib, ctypes
from fsmkv import native
with contextlib.suppress(ValueError):
    native.HostLayers([(ctypes.c_uint16 * 2 * 2 * 2 * 2 * 2)()])
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
