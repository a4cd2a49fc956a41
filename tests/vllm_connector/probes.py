"""A vLLM plugin with the recurrent kernels, and switches with which a test interferes in running servers.

A switch is on while a file of its name is in the folder `PROBES`.
"""

import os
import time
from pathlib import Path

import recurrent_kernels

LEAVE_STATE_OUT, PAUSE_AFTER_A_CHUNK, A_CHUNK_HAS_MOVED = "leave state out", "pause", "moved"


def install():
    recurrent_kernels.install()
    from fsmkv.integrations.vllm import transfers

    folder = Path(os.environ["PROBES"])
    hold, look_up, extend = transfers.Receiver.hold, transfers.Receiver.look_up, transfers.Sender.extend

    def hold_without_state(receiver, order):
        every = vars(receiver).setdefault("every_part", receiver._parts)
        is_on = (folder / LEAVE_STATE_OUT).exists()
        receiver._parts = {name: part for name, part in every.items() if part.page_tokens or not is_on}
        hold(receiver, order)

    def look_up_and_tell(receiver):
        look_up(receiver)
        if (folder / PAUSE_AFTER_A_CHUNK).exists() and any(each.nbytes for each in receiver.operations):
            (folder / A_CHUNK_HAS_MOVED).touch()

    def extend_and_pause(sender, *arguments):
        extend(sender, *arguments)
        while (folder / PAUSE_AFTER_A_CHUNK).exists():
            time.sleep(0.05)

    transfers.Receiver.hold, transfers.Receiver.look_up = hold_without_state, look_up_and_tell
    transfers.Sender.extend = extend_and_pause
