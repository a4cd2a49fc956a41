"""Addresses are `"host:port"`, with an IPv6 host in brackets."""

import functools
import ipaddress
import re
from typing import Any

from fsmkv.entities.limits import MAX_ADDRESS_CHARACTERS
from fsmkv.errors import Error

_ADDRESS = re.compile(r"(?:\[([0-9A-Za-z:.%_-]+)\]|([0-9A-Za-z._-]+)):([0-9]{1,5})")
_MAX_PORT = 65535


def split(name: str, address: Any, *, any_port: bool = False) -> tuple[str, int]:
    is_text = isinstance(address, str) and len(address) <= MAX_ADDRESS_CHARACTERS
    match = _ADDRESS.fullmatch(address) if is_text else None
    if match is None:
        raise Error(f'{name} must be an address of the form "host:port", not {address!r:.80}')
    port = int(match[3])
    if port > _MAX_PORT or (port == 0 and not any_port):
        raise Error(f"{name} has port {port}, which must be from 1 to {_MAX_PORT}")
    return match[1] or match[2], port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def numeric(endpoint: Any) -> str:
    """One spelling for each socket address."""
    host, port, *_ = endpoint
    return join(str(as_ip(host)), port)


@functools.lru_cache(maxsize=1024)
def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def is_loopback(host: str) -> bool:
    ip = as_ip(host)
    return ip.is_loopback if ip else host == "localhost"


def is_wildcard(host: str) -> bool:
    ip = as_ip(host)
    return ip is not None and ip.is_unspecified
