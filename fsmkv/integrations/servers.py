"""What vLLM's and SGLang's adapters share: the release check, options, and whose word makes them dial.

A ticket goes from one server to another through a router. Any client can write one, and it names addresses.
"""

import hmac
import inspect
import ipaddress
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

import fsmkv

# On these a peer may map or read a registered cache itself, which would keep memory that the server frees.
SHARING_TRANSPORTS = "auto", "shm", "nixl-direct"
ENGINE_OPTIONS = tuple(inspect.signature(fsmkv.Engine).parameters)
LOAD_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # in seconds
# A pipeline stage cannot count the model's layers of a kind, and peers need only agree on a bound.
LAYER_NUMBERS = 1024
LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_SECRET_VARIABLE = "FSMKV_SECRET"
_OLD_SECRET_VARIABLE = "FSMKV_OLD_SECRET"
_MOST_SIGNATURES = 8  # an engine's most secrets; with no limit, one ticket could try many guesses

Secret = str | bytes | Sequence[str | bytes] | Literal[False] | None


def check_release(server: str, version: str, oldest: str, newest_tested: str, logger: logging.Logger) -> None:
    """Refuse an older release, and warn of one that has not been tested, since any may change the interface.

    A version counts to as many places as `newest_tested` has.
    """
    tested = Version(newest_tested).release
    release = _release(version)[: len(tested)]
    if release and release < Version(oldest).release:
        raise fsmkv.Error(f"fsmkv needs {server} {oldest} or newer, and this is {server} {version}")
    if not release or release > tested:
        logger.warning(
            "fsmkv has been tested with %s %s, and this is %s %s", server, newest_tested, server, version
        )


def _release(version: str) -> tuple[int, ...]:
    """Empty if unknown: a build from a clone without tags is `0.0.0.dev` or `0.1.dev`, whatever its age."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return ()
    is_untagged = parsed.is_devrelease and (parsed.major, parsed.minor) <= (0, 1)
    return () if is_untagged else (parsed.major, parsed.minor, parsed.micro)


def require_known(where: str, given: Iterable[str], own: Iterable[str]) -> None:
    """The names of a server's options must be the `Engine`'s, or the adapter's `own`."""
    known = [*ENGINE_OPTIONS, *own]
    if unknown := [name for name in given if name not in known]:
        raise fsmkv.Error(f"{where} has {unknown[0]!r}, but fsmkv takes {', '.join(known)}")


def secret_of(options: Mapping[str, Any]) -> Secret:
    new, old = os.environ.get(_SECRET_VARIABLE), os.environ.get(_OLD_SECRET_VARIABLE)
    chosen: Secret = options.get("secret", [new, old] if new and old else new)
    return chosen


def options_for_rank(given: Mapping[str, Any], rank: int, own_host: Callable[[], str]) -> dict[str, Any]:
    """The `Engine`'s among a server's options. Each rank takes the next port, and has a trace of its own."""
    options = {name: value for name, value in given.items() if name in ENGINE_OPTIONS}
    options["secret"] = secret_of(given)
    if host_of(str(options.get("listen"))) in LOOPBACK_FOR_WILDCARD and not options.get("advertise"):
        options["advertise"] = bracketed(own_host())
    for name in ("listen", "advertise"):
        host, colon, port = str(options.get(name)).rpartition(":")
        if colon and port.isdecimal() and int(port):
            options[name] = f"{host}:{int(port) + rank}"
    if isinstance(options.get("record"), str):
        path = Path(options["record"])
        options["record"] = path.with_stem(f"{path.stem}-{rank}")
    return options


def bracketed(host: str) -> str:
    """A host as it stands before a port."""
    return f"[{host}]" if ":" in host and not host.startswith("[") else host


def address_of(source: str) -> str:
    """The part of an identity that is dialled."""
    return source.partition("/")[0]


def host_of(source: str) -> str:
    return address_of(source).rpartition(":")[0].removeprefix("[").removesuffix("]")


class Signer:
    """Signs a ticket's values and not their text, which a router is free to rewrite.

    The handshake keys the same HMAC with the same secret, so `purpose` must begin none of its messages.
    """

    def __init__(self, secret: Secret, purpose: str) -> None:
        self._secret, self._purpose = secret, purpose

    def sign(self, values: object) -> str:
        """Once with each secret, so that a server which has any of them can check it."""
        return ".".join(self._signatures(values))

    def require_trusted(self, sources: Iterable[str], values: object, signature: str) -> None:
        """Raise unless `sources`, which are among the signed `values`, may be dialled."""
        if self._secret:
            if not signature:
                raise fsmkv.Error("its ticket is not signed: give both servers the same secret")
            given = signature.encode(errors="replace").split(b".")[:_MOST_SIGNATURES]
            pairs = itertools.product(given, map(str.encode, self._signatures(values)))
            if not any(itertools.starmap(hmac.compare_digest, pairs)):
                raise fsmkv.Error("its ticket has been altered, or was signed with another secret")
        elif self._secret is None and (beyond := [each for each in sources if not is_loopback(each)]):
            raise fsmkv.Error(
                f"its ticket names {beyond[0]!r:.80}, which is not a loopback address, and there is no "
                'secret: give both servers one in FSMKV_SECRET, or set "secret": false to trust the network'
            )

    def _signatures(self, values: object) -> Iterator[str]:
        text = f"{self._purpose}\0{json.dumps(values)}".encode()
        for secret in [self._secret] if isinstance(self._secret, str | bytes) else self._secret or ():
            key = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
            yield hmac.digest(key, text, "sha256").hex()


def is_loopback(source: str) -> bool:
    """No name is looked up, since its owner could give another answer to the dial."""
    host = host_of(source)
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    # Older releases of ipaddress do not look inside ::ffff:127.0.0.1.
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
