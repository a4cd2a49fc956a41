"""Starts the trace of a daemon, a worker or a relay."""

import secrets
import time
from typing import Any

from fsmkv.trace.kinds import Kind
from fsmkv.trace.record import Recorder, Writer, checked_options
from fsmkv.transports import descriptors


def start_recording(kind: Kind, core: Any, address: str, path: Any, limit: Any) -> Recorder | None:
    """For a new core whose times are `time.monotonic()`. There is no recorder if there is no path."""
    if (options := checked_options(path, limit)) is None:
        return None
    recorder = Recorder(*options, kind)
    descriptors.on_fork(recorder.writer, Writer.close_descriptor)  # else a child would keep the file's lock
    recorder.begin(core, secrets.token_hex(8), address, time.monotonic(), time.time())
    return recorder
