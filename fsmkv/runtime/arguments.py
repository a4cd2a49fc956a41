"""Checks on what callers pass. Each error names the argument and says what is wrong with it."""

import functools
import re
import socket
from collections.abc import Sized
from numbers import Number
from typing import Any

from fsmkv.entities import limits
from fsmkv.entities.checks import flag as flag
from fsmkv.entities.checks import seconds as seconds
from fsmkv.entities.records import Settings
from fsmkv.errors import Error, shown
from fsmkv.gpu import cuda
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.runtime import addresses
from fsmkv.runtime.handshake import MAX_SECRETS

Terms = tuple[bool, int, float | None, float | None]  # keep, receivers, lease and timeout

_USUAL_TERMS = False, 1, None, None
_IDENTITY = re.compile(rf"([^/]{{1,{limits.MAX_ADDRESS_CHARACTERS}}})/[0-9a-z_-]{{1,64}}")


def key(value: Any) -> str:
    if type(value) is str and value.isascii() and len(value) <= limits.MAX_KEY_BYTES:
        return value
    return text("key", value, limits.MAX_KEY_BYTES)


def text(name: str, value: Any, most_bytes: int) -> str:
    if not isinstance(value, str):
        raise Error(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > most_bytes:
        raise Error(f"{name} has {len(value):,} characters; the limit is {most_bytes:,} bytes")
    try:
        encoded = value.encode()
    except UnicodeEncodeError:
        raise Error(f"{name} must be valid Unicode") from None
    if len(encoded) > most_bytes:
        raise Error(f"{name} has {len(encoded):,} bytes; the limit is {most_bytes:,}")
    return encoded.decode()  # as a plain str, whatever its class was


def aux(value: Any) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise Error(f"aux must be bytes, not {type(value).__name__}")
    if (size := memoryview(value).nbytes) > limits.MAX_AUX_BYTES:
        raise Error(f"aux has {size:,} bytes; the limit is {limits.MAX_AUX_BYTES:,}")
    return bytes(value)


def wait(name: str, value: Any) -> float | None:
    """How long a call may block: 0 for not at all, None for as long as it takes."""
    return None if value is None else seconds(name, value)


def deadline(name: str, value: Any) -> float:
    """How long an operation may take."""
    duration = seconds(name, value)
    if duration == 0:
        raise Error(f"{name} must be more than 0 seconds")
    return duration


def optional_deadline(name: str, value: Any) -> float | None:
    return None if value is None else deadline(name, value)


def address_list(name: str, value: Any) -> tuple[str, ...]:
    listed = as_list(name, value, limits.MAX_BATCH_ADDRESSES, "addresses") if is_listing(value) else [value]
    found: dict[str, str] = {}
    for given in listed:
        identity = _IDENTITY.fullmatch(given) if isinstance(given, str) else None
        addresses.split(name, address := identity[1] if identity else given)
        if found.setdefault(address, str(given)) != given:
            raise Error(f"{name} lists one address in two ways, as {found[address]} and {given}")
    return tuple(found.values())


def terms(keep: Any, receivers: Any, lease: Any, timeout: Any) -> Terms:
    """On which an offer is made."""
    if keep is False and type(receivers) is int and receivers == 1 and lease is timeout is None:
        return _USUAL_TERMS
    keep, receivers = flag("keep", keep), whole("receivers", receivers, 1, limits.MAX_RECEIVERS)
    if keep and (receivers > 1 or lease is not None):
        other = "receivers" if receivers > 1 else "lease"
        raise Error(f"keep=True serves any number of readers until it is cancelled, and so takes no {other}")
    lease = None if lease is None else seconds("lease", lease, limits.MIN_LEASE_SECONDS)
    return keep, receivers, lease, optional_deadline("timeout", timeout)


@functools.lru_cache(maxsize=limits.MAX_LINKS)
def _one_address(name: str, address: str) -> tuple[str, ...]:
    return address_list(name, address)


def some_addresses(name: str, value: Any) -> tuple[str, ...]:
    if type(value) is str:
        return _one_address(name, value)
    listed = address_list(name, value)
    if not listed:
        raise Error(f"{name} lists no address")
    return listed


def settings(lease: Any, timeout: Any, max_links: Any) -> Settings:
    return Settings(
        lease=seconds("lease", lease, limits.MIN_LEASE_SECONDS),
        timeout=deadline("timeout", timeout),
        max_links=whole("max_links", max_links, 1, limits.MAX_BATCH_ADDRESSES),
    )


def secrets(value: Any) -> tuple[bytes, ...]:
    """An empty one is refused, as it is usually an unset variable."""
    if value is None or value is False:
        return ()
    listed = value if isinstance(value, list | tuple) else [value]
    if not (listed and all(isinstance(each, str | bytes) and each for each in listed)):
        raise Error("secret must be a string or bytes and not empty, a list of those, or False for none")
    if len(listed) > MAX_SECRETS:
        raise Error(f"secret lists {len(listed):,} secrets, and the limit is {MAX_SECRETS}")
    return tuple(each.encode(errors="surrogatepass") if isinstance(each, str) else each for each in listed)


def advertised(value: Any) -> tuple[str, int] | None:
    """With no port, or port 0, it stands for the port that the engine listens on."""
    if value is None:
        return None
    has_no_port = addresses.is_short_text(value) and (":" not in value or value.endswith("]"))
    host, port = addresses.split("advertise", f"{value}:0" if has_no_port else value, any_port=True)
    if addresses.is_wildcard(host):
        raise Error(f"advertise={value!r} is a wildcard, which no peer can dial")
    return host, port


def own_address(listener: socket.socket, advertise: tuple[str, int] | None) -> str:
    bound = listener.getsockname()
    # Unlike `bound[0]`, this keeps a link-local address's scope.
    host, port = advertise or (socket.getnameinfo(bound, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0], 0)
    return addresses.join(host, port or bound[1])


def require_layout(value: Any) -> None:
    if not isinstance(value, Layout):
        raise Error(f"layout must be a Layout, not {type(value).__name__}")


def device(value: Any) -> int | None:
    """A GPU's number, or None for host memory. A framework's own device object prints as its name."""
    may_be_vast = isinstance(value, Number | Sized) and not isinstance(value, str)
    name = "" if may_be_vast else str(value)
    if not (named := re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", name)):
        raise Error(f'device must be "cpu", "cuda" or a name such as "cuda:0", not {shown(value)}')
    if named[0] == "cpu":
        return None
    return int(named[1] or cuda.runtime().getDevice())
