"""Registered memory that its owner has taken away. Each case has a process of its own, which must survive."""

import signal
import subprocess
import sys

import pytest

from support.libraries import needs

PRELUDE = """
import ctypes, logging, mmap, os, sys, tempfile
import numpy as np
import fsmkv
from fsmkv import Status, native
from support.contents import blank, scramble, tokens
from support.pairs import ends, succeed
from support.resident import make_unreadable, not_permitted

logging.disable()

def registered(engine, layout):
    with tempfile.TemporaryFile() as file:
        file.truncate(16 * layout.block_bytes)
        memory = mmap.mmap(file.fileno(), 0)
        shape = layout.layers, 16, 2, layout.kv_heads, layout.block_tokens, layout.head_dim
        cache = engine.register(layout, list(np.frombuffer(memory, np.uint16).reshape(shape)))
        return scramble(cache), os.dup(file.fileno())
"""

EVERY_LOSS = """
route, checksum = sys.argv[1], sys.argv[2] == "True"
if route == "ring":
    native.remote_layers = not_permitted
options = {"transport": {"ring": "shm", "copy": "shm"}.get(route, route), "checksum": checksum}
prefill, decode = fsmkv.Engine(**options), fsmkv.Engine(**options)
decode = prefill if route == "copy" else decode

def transfer(key, source, target):
    if route == "copy":
        return [prefill.copy(key, source, range(0, 16, 2), target, range(1, 16, 2))]
    offer = prefill.offer(key, source, range(0, 16, 2))
    return [offer, decode.pull(prefill.address, key, target, range(1, 16, 2))]

for head_dim in 4, 512:
    layout = fsmkv.Layout(2, 1, head_dim, "bfloat16", 16)
    for side in "source", "target":
        for loss in "protected", "truncated":
            key = f"{head_dim} {side} {loss}"
            lost, file = registered(prefill if side == "source" else decode, layout)
            source, target = scramble(prefill.allocate(layout, 16)), blank(decode.allocate(layout, 16))
            make_unreadable(lost, 1) if loss == "protected" else os.ftruncate(file, 0)
            for operation in transfer(key, *((lost, target) if side == "source" else (source, lost))):
                ends(operation, Status.FAILED, naming="registered memory")
            succeed(*transfer(f"after {key}", source, target))
            assert (tokens(source, range(0, 16, 2)) == tokens(target, range(1, 16, 2))).all()
"""


def run(script, *arguments, options=()):
    command = [sys.executable, *options, "-c", f"import sys; sys.path[:] = {sys.path}\n{PRELUDE}{script}"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=100, check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "checksum"),
    [
        *((route, True) for route in ("copy", "shm", "ring", "tcp")),
        ("tcp", False),
        *(pytest.param(route, True, marks=needs(route)) for route in ("ucx", "nixl-direct")),
    ],
)
def test_a_transfer_fails_on_both_sides_and_the_next_one_works(route, checksum):
    ended = run(EVERY_LOSS, route, str(checksum))
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.not_under_sanitizers
@pytest.mark.parametrize("options", [(), ("-X", "faulthandler")], ids=["alone", "with a handler"])
def test_the_programs_own_fault_still_ends_it(options):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
registered(fsmkv.Engine(), fsmkv.Layout(2, 1, 4, "bfloat16", 16))
ctypes.string_at(8)
"""
    ended = run(script, options=options)
    assert ended.returncode == -signal.SIGSEGV
    assert ("Segmentation fault" in ended.stderr) == bool(options)
