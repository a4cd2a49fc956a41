"""Checks on the options with which an engine or a cache is made."""

import re
import socket
from typing import Any

from fsmkv.entities import limits
from fsmkv.entities.core import Settings
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import whole
from fsmkv.runtime.api import arguments
from fsmkv.runtime.control import addresses
from fsmkv.transports import AUTO, choices
from fsmkv.transports.memory import Order


def transports(value: Any) -> tuple[str, ...]:
    if not isinstance(value, str) or value not in choices():
        raise Error(f"transport must be one of {', '.join(choices())}; not {value!r:.60}")
    return AUTO if value == "auto" else (str(value),)


def settings(lease: Any, timeout: Any, max_links: Any) -> Settings:
    return Settings(
        lease=arguments.seconds("lease", lease, limits.MIN_LEASE_SECONDS),
        timeout=arguments.deadline("timeout", timeout),
        max_links=whole("max_links", max_links, 1, limits.MAX_BATCH_ADDRESSES),
    )


def secret(value: Any) -> bytes:
    """No secret is the empty one. An empty string is refused, as it is usually an unset variable."""
    if value is None or value is False:
        return b""
    if not isinstance(value, str | bytes) or not value:
        raise Error("secret must be a string or bytes and not empty, or False for none")
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def advertised(value: Any) -> tuple[str, int] | None:
    """With no port, or port 0, it stands for the port that the engine listens on."""
    if value is None:
        return None
    has_no_port = isinstance(value, str) and (":" not in value or value.endswith("]"))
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
    """A GPU's number, or None for host memory. It also takes a `torch.device`."""
    if not (named := re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(value))):
        raise Error(f'device must be "cpu", "cuda" or a name such as "cuda:0", not {value!r:.60}')
    if named[0] == "cpu":
        return None
    return int(named[1] or cuda.runtime().getDevice())


def order(value: Any) -> Order:
    if not isinstance(value, str) or value not in ("HND", "NHD"):
        raise Error(f'order must be "HND" or "NHD", not {value!r:.60}')
    return "HND" if value == "HND" else "NHD"
