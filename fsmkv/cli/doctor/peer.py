"""The way to a running engine, step by step. It stops at the first step that fails, and moves no cache."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator

from fsmkv import Engine, Status
from fsmkv.cli.doctor import apart
from fsmkv.cli.doctor.findings import Finding
from fsmkv.cli.output import Grade
from fsmkv.cli.run.launching.two_hosts import SECRET_VARIABLE
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.runtime import addresses
from fsmkv.runtime.handshake import PROTOCOL_VERSION, Line, RefusedError, VersionError, prove_as_dialer

_NOBODY = (
    "Check that the engine is running, and that this is its .address. By default it listens on loopback "
    "alone, at a new port each time: give it listen=, and in a container publish that port."
)
_NO_ROUTE = "Check the host's name, the route to it, and that firewalls let this port through."
_WRONG_PORT = "Give the engine's .address, and not another of the server's ports, such as its HTTP one."
_UNLIKE_TRANSPORTS = 'Give both engines one transport, or "auto". To try another here, use --transport.'
_NO_LINK = (
    "The peer's log may say more. To check this host's own transports, run fsmkv doctor with no address."
)


async def examine(address: str, transport: str, timeout: float) -> AsyncIterator[Finding]:
    patience = min(timeout, HANDSHAKE_SECONDS)
    try:
        async with asyncio.timeout(patience):
            connection = await addresses.connect(await addresses.resolve(address))
    except (OSError, UnicodeError) as problem:
        yield _unreached(address, problem, patience)
        return
    with connection:
        yield Finding("connection", Grade.OK, f"Something listens at {address}.")
        near, _ = socket.getnameinfo(connection.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
        refusal = await _shake_hands(connection, patience)
    for finding in _read_handshake(refusal, patience):
        yield finding
    if not refusal:
        command = apart.command(timeout, "link", "link", address, transport, near)
        yield await apart.run("link", [command], timeout, _NO_LINK)


def link(name: str, address: str, transport: str, near: str) -> Finding:
    """Runs apart. `near` is this host's end of a connection to the engine."""
    is_local = addresses.is_loopback(near)  # if so, a library need open no other interface
    with Engine(transport=transport, secret=_secret() or (None if is_local else False)) as engine:
        outcome = engine.link(address, timeout=HANDSHAKE_SECONDS).wait()
        chosen = engine.stats()["transports"].values()
        if outcome and not outcome.ok:
            remedy = _UNLIKE_TRANSPORTS if outcome.status is Status.INCOMPATIBLE else ""
            return Finding(name, Grade.FAILED, outcome.reason, remedy)
        if not chosen:
            return Finding(name, Grade.FAILED, "The peer closed the link as soon as it was made.")
        engine.unlink(address).wait()
    return Finding(name, Grade.OK, f"The two linked, and would use {', '.join(chosen)}.")


def _secret() -> bytes:
    return os.fsencode(os.environ.get(SECRET_VARIABLE, ""))


def _unreached(address: str, problem: Exception, patience: float) -> Finding:
    if isinstance(problem, ConnectionRefusedError):
        return Finding("connection", Grade.FAILED, f"Nobody listens at {address}.", _NOBODY)
    number = getattr(problem, "errno", None)
    cause = os.strerror(number).lower() if number else str(problem) or f"no answer came in {patience:g} s"
    return Finding("connection", Grade.FAILED, f"{address} cannot be reached: {cause}.", _NO_ROUTE)


async def _shake_hands(connection: socket.socket, patience: float) -> RefusedError | OSError | None:
    try:
        async with asyncio.timeout(patience):
            await prove_as_dialer(Line(connection), _secret())
    except (RefusedError, OSError) as refusal:
        return refusal
    return None


def _read_handshake(refusal: RefusedError | OSError | None, patience: float) -> Iterator[Finding]:
    is_denied = isinstance(refusal, RefusedError) and refusal.status is Status.DENIED
    if isinstance(refusal, TimeoutError):
        detail = f"It said nothing for {patience:g} s, so it is not an fsmkv engine, or is a paused one."
        yield Finding("protocol", Grade.FAILED, detail, _WRONG_PORT)
        return
    if refusal and not (is_denied or isinstance(refusal, VersionError)):
        sign = "it hung up" if isinstance(refusal, OSError) else "it answered in another protocol"
        yield Finding("protocol", Grade.FAILED, f"It is not an fsmkv engine: {sign}.", _WRONG_PORT)
        return
    yield Finding("protocol", Grade.OK, "It is an fsmkv engine.")
    if isinstance(refusal, VersionError):
        yield Finding("version", Grade.FAILED, f"They differ: {refusal}.", "Install one fsmkv on both hosts.")
        return
    yield Finding("version", Grade.OK, f"Both have protocol version {PROTOCOL_VERSION}.")
    yield _judge_secret(is_denied)


def _judge_secret(is_denied: bool) -> Finding:
    if not is_denied:
        return Finding("secret", Grade.OK, "Both have the same one." if _secret() else "Neither has one.")
    remedy = f"Set {SECRET_VARIABLE} to the engine's secret"
    if not _secret():
        return Finding("secret", Grade.FAILED, f"It has one, and {SECRET_VARIABLE} is not set.", f"{remedy}.")
    remedy += ", or unset it if the engine has none. Look out for a newline at the end of either."
    return Finding("secret", Grade.FAILED, f"The one in {SECRET_VARIABLE} is not the engine's.", remedy)
