"""Blocks that lie side by side reach the kernel as one piece. A mapping or a ring needs no list of pieces."""

import contextlib
import ctypes
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import support
from fsmkv import Layout
from support.marks import pull_only
from support.nursery import Nursery
from support.pairs import succeed

PIECES = 15_000
PAGED = Layout(layers=1, kv_heads=1, head_dim=32, dtype="bfloat16", block_tokens=16)  # 2 KiB a block


@pytest.fixture(scope="module")
def nursery(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "piece_counter.so"
    source = Path(support.__file__).with_name("piece_counter.c")
    subprocess.run(
        [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", source, "-o", library], check=True
    )
    with contextlib.closing(Nursery(LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {library}")) as started:
        yield started


def pieces_listed():
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "pieces_listed").value


@pull_only
@pytest.mark.parametrize("route", ["shm-registered", "tcp"])
def test_adjacent_blocks_are_merged_and_scattered_ones_are_not(pair):
    source, target = pair.prefill.source(2 * PIECES, PAGED), pair.decode.target(PIECES, PAGED)

    def pieces_to_move(blocks):
        before = pair.prefill.run(pieces_listed) + pair.decode.run(pieces_listed)
        succeed(
            pair.send("pieces", blocks, cache=source), pair.receive("pieces", range(PIECES), cache=target)
        )
        assert target.digest() == source.digest(blocks)
        return pair.prefill.run(pieces_listed) + pair.decode.run(pieces_listed) - before

    assert pieces_to_move(range(0, 2 * PIECES, 2)) >= PIECES
    assert pieces_to_move(range(PIECES)) < PIECES / 5
