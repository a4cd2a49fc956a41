"""The transport contract's two ends, each in a guest of its own, and what stands for them in the test."""

import asyncio
import contextlib
import socket
import zlib
from types import SimpleNamespace

import numpy as np

from fsmkv.runtime.handshake import Line
from fsmkv.runtime.negotiation import TcpNegotiation
from fsmkv.testing.contract import rig
from fsmkv.transports import by_name, descriptors
from support.contents import PATIENCE

# In the test.


class RemoteSpecimen:
    extent = rig.Specimen.extent

    def __init__(self, child, geometry):
        self._child, self.geometry = child, geometry

    def __getattr__(self, method):
        def call(*arguments):
            answer = self._child.run(_on_cache, self.geometry.id, method, *arguments)
            return self if answer is None else answer

        return call

    def equals(self, other):
        return self.digest() == other.digest()


class RemoteEnd:
    exposed_cache, cache = rig.End.exposed_cache, rig.End.cache
    read, answer, complete = rig.End.read, rig.End.answer, rig.End.complete
    _shared_memory = False

    def __init__(self, child):
        self.child = child
        self.connection = SimpleNamespace(
            **{name: self._remote(f"connection.{name}") for name in ("expose", "attach", "detach")}
        )
        self.copy_engine = SimpleNamespace(jobs=SimpleNamespace(stop=self._remote("copy_engine.jobs.stop")))
        for name in "ask", "send", "end_of", "close_connection":
            setattr(self, name, self._remote(name))

    @property
    def ended(self):
        return self._remote("ended.copy")()

    @property
    def route(self):
        return self._remote("connection.route.__str__")()

    def remove_cache(self, cache):
        self.child.run(_remove_cache, cache.geometry.id)

    def _allocate(self, *arguments, shared):
        return RemoteSpecimen(self.child, self.child.run(_allocate, *arguments))

    def _remote(self, path):
        return lambda *arguments: self.child.run(_on_end, path, *arguments)


@contextlib.contextmanager
def joined(transport, dialer, listener, listener_address):
    """As `rig.joined`, given a child in each guest."""
    ends = RemoteEnd(dialer), RemoteEnd(listener)
    ends[0].peer, ends[1].peer = reversed(ends)

    def on_both(function, *arguments):
        for child in dialer, listener:
            child.begin(function, *arguments)
        for child in dialer, listener:
            child.result()

    on_both(_start, transport)
    try:
        on_both(_connect, listener.run(_listen, listener_address))
        yield ends
    finally:
        on_both(_finish)


# In a guest.

_here = SimpleNamespace()


def _start(transport):
    def beyond_loopback(context):
        context.loopback_only = False
        return by_name(transport)(context)

    _here.end = rig.End(beyond_loopback, shared_memory=False, patience=PATIENCE, checksum=True)
    _here.progress, _here.caches, _here.listener = rig._Progress(_here.end), {}, None


def _listen(host):
    _here.listener = socket.create_server((host, 0))
    _here.listener.setblocking(False)
    return _here.listener.getsockname()


def _connect(address):
    accepting = asyncio.Lock()  # as asyncio forgets all but the last who waits on a socket

    async def new_socket(_place=None):
        if _here.listener:
            async with accepting:
                opened, _ = await asyncio.get_running_loop().sock_accept(_here.listener)
        else:
            opened = socket.create_connection(address)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return descriptors.adopt(opened)

    async def connect():
        with await new_socket() as control, _here.listener or contextlib.nullcontext():
            negotiation = TcpNegotiation(rig.LINK, Line(control), new_socket, dialing=not _here.listener)
            return await _here.end.transport.connect(negotiation)

    _here.end.connection = _here.progress.run(connect())


def _finish():
    end, progress = _here.end, _here.progress
    progress.run(progress.catch_up())
    if hasattr(end, "connection"):
        end.close_connection()
    progress.close()
    end.copy_engine.close()
    vars(_here).clear()
    rig.require(not progress.faults, f"the progress thread raised {progress.faults}")
    end.collect()


def _on_end(path, *arguments):
    found = _here.end
    for name in path.split("."):
        found = getattr(found, name)
    return found(*arguments)


def _allocate(*arguments):
    cache = _here.end._allocate(*arguments, shared=False)
    _here.caches[cache.geometry.id] = cache
    return cache.geometry


def _remove_cache(number):
    _here.end.remove_cache(_here.caches.pop(number))


def _on_cache(number, method, *arguments):
    cache = _here.caches[number]
    if method == "digest":
        return [zlib.crc32(np.ascontiguousarray(layer)) for layer in cache.layers]
    answer = getattr(cache, method)(*arguments)
    return None if answer is cache else answer
