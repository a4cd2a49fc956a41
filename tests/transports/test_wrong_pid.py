"""Some sandboxes give a socket's own process as its peer."""

import subprocess
import sys

SCRIPT = """
import os
import numpy as np
import fsmkv
from fsmkv.transports import unix

unix.credentials = lambda _: (os.getpid(), os.geteuid(), os.getegid())
layout = fsmkv.Layout(1, 8, 128, "bfloat16", 16)
layers = np.zeros((1, 2, 2, 8, 16, 128), np.uint16)  # at one address in both processes
heard, said = os.pipe()
if not (child := os.fork()):
    layers[:, 0] = 42
    with fsmkv.Engine(transport="shm") as prefill:
        offer = prefill.offer("key", prefill.register(layout, layers), [0])
        os.write(said, prefill.address.encode())
        offer.wait(20)
    os._exit(0)
with fsmkv.Engine(transport="shm") as decode:
    pull = decode.pull(os.read(heard, 100).decode(), "key", decode.register(layout, layers), [1])
    print(pull.wait(20).status, *np.unique(layers[:, 1]))
os.waitpid(child, 0)
"""


def test_a_reader_does_not_take_its_own_memory_for_the_sources():
    command = [sys.executable, "-c", SCRIPT]
    assert (
        subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout == "OK 42\n"
    )
