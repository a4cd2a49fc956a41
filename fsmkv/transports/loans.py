"""Device caches on `shm`: the descriptors that go with an exposure, and the reader's wait for its mappings.

The first descriptor is the *receipt*, the writing end of a pipe. A reader closes it once it has unmapped the
cache, for CUDA forbids freeing the memory any sooner. If the cache has pieces, a socket follows, in which
their descriptors are waiting.
"""

import contextlib
import errno
import io
import os
import resource
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from fsmkv.gpu import background, cuda
from fsmkv.gpu.memory import DeviceLayers
from fsmkv.gpu.obstacles import Cause, Obstacle
from fsmkv.gpu.router import DeviceRouter
from fsmkv.gpu.sharing import Export, Files, Import, Shareable, cannot_be_shared
from fsmkv.transports import descriptors, unix

MAX_SECONDS_FOR_RECEIPTS = 5
ATTACHMENTS = 2

_DESCRIPTORS_A_MESSAGE = 250  # Linux takes 253


class Loan:
    """The source's side. Making it may be slow."""

    def __init__(self, shareable: Shareable) -> None:
        self._shareable, self._export = shareable, shareable.export
        self._returns, self._receipt, self._pieces = _new_files(), _new_files(), _new_files()
        try:
            _require_descriptors(self._export.pieces)
            with descriptors.no_fork:
                reading, writing = os.pipe()
                self._returns.listed.append(reading)
                self._receipt.listed.append(writing)
                if not self._export.obstacle:
                    self._pieces.listed += shareable.descriptors()
        except cuda.CudaError as problem:
            self._export = self._export.hindered_by(Cause.MEMORY, cannot_be_shared(problem))
        except OSError as problem:
            self._export = _short_of_descriptors(self._export, "source", problem)
        if self._export.obstacle:
            self._pieces.close()

    def lend(self, send: Callable[[Export, list[int]], object]) -> bool:
        """Tell one peer, and attach the descriptors. False if it was told of an obstacle instead."""
        exported = self._export
        if not exported.obstacle:
            try:
                with ExitStack() as until_sent:
                    send(exported, self._attachments(until_sent))
                return True
            except OSError as problem:  # `ulimit -n` also bounds the descriptors that are on their way
                exported = _short_of_descriptors(exported, "source", problem)
        send(exported, [])
        return False

    def end(self) -> None:
        """It keeps the memory until the receipts are in, but does not wait for them."""
        self._pieces.close()
        self._receipt.close()
        if self._returns.listed and not self._await_receipts(0):
            background.start(partial(self._await_receipts, MAX_SECONDS_FOR_RECEIPTS), "release")

    def _attachments(self, until_sent: ExitStack) -> list[int]:
        attached = self._receipt.listed.copy()
        if pieces := self._pieces.listed:
            ours, theirs = map(until_sent.enter_context, descriptors.socket_pair())
            for at in range(0, len(pieces), _DESCRIPTORS_A_MESSAGE):
                unix.send(ours, b"p", pieces[at : at + _DESCRIPTORS_A_MESSAGE])
            attached.append(theirs.fileno())
        return attached

    def _await_receipts(self, seconds: float) -> bool:
        hang_up = select.poll()
        hang_up.register(self._returns.listed[0], select.POLLHUP)
        return bool(hang_up.poll(seconds * 1000))


class Borrowed:
    """The reader's side. It maps the cache for each device in the background, and then calls `on_mapped`."""

    def __init__(self, gpu: DeviceRouter, imported: Import, on_mapped: Callable[[], object]) -> None:
        self._gpu, self._import, self._on_mapped = gpu, imported, on_mapped
        self._by_device: dict[int, DeviceLayers | Obstacle | None] = {}
        for device in list(gpu.launcher.devices):
            self.on(device)

    def on(self, device: int) -> DeviceLayers | Obstacle | None:
        """None while it is being mapped."""
        if device not in self._by_device:
            self._by_device[device] = None
            background.run(partial(self._map, device), "map")
        return self._by_device[device]

    def _map(self, device: int) -> None:
        self._by_device[device] = self._import.map(device)
        self._gpu.call_soon(self._on_mapped)


def receive(exported: Export, attached: list[io.FileIO]) -> tuple[Export, Files, Files]:
    """The export, the descriptors of its pieces, and the receipt. The attachments stay the caller's."""
    pieces, receipt = _new_files(), _new_files()
    if exported.obstacle:
        return exported, pieces, receipt
    try:
        unix.require_all(attached, 1 + bool(exported.pieces))
        _require_descriptors(exported.pieces)
        with descriptors.no_fork:
            receipt.listed.append(os.dup(attached[0].fileno()))
            if exported.pieces:
                _receive_pieces(attached[1], pieces, exported.pieces)
    except OSError as problem:
        pieces.close()
        exported = _short_of_descriptors(exported, "receiver", problem)
    return exported, pieces, receipt


def _new_files() -> Files:
    return descriptors.on_fork(Files(), lambda files: files.close())


def _receive_pieces(attached: io.FileIO, pieces: Files, count: int) -> None:
    with descriptors.adopt(socket.fromfd(attached.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)) as sender:
        with contextlib.suppress(BlockingIOError):
            while len(pieces.listed) < count and (numbers := unix.receive(sender, _DESCRIPTORS_A_MESSAGE)[1]):
                pieces.listed += numbers
        unix.require_all(pieces.listed, count)


def _require_descriptors(count: int) -> None:
    """Half of the limit is left to the server."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count and (needed := 2 * (count + len(os.listdir("/proc/self/fd")))) > limit:
        raise OSError(errno.EMFILE, f"{count:,} pieces need a limit of {needed:,}, not {limit:,}")


def _short_of_descriptors(exported: Export, who: str, problem: OSError) -> Export:
    return exported.hindered_by(Cause.DESCRIPTORS, f"the {who} is short of descriptors ({problem.strerror})")
