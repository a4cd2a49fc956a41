"""A network namespace with nothing but loopback in it, for a trial that must not touch the host's network."""

import fcntl
import functools
import socket
import struct
import subprocess

from fsmkv.cli.bench.errors import UnavailableError

# The first needs privilege. The second needs a kernel that lets any user make a user namespace.
_LAUNCHERS = (("unshare", "--net"), ("unshare", "--map-root-user", "--net"))
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_IFREQ = struct.Struct("16s24s")


@functools.cache
def launcher() -> tuple[str, ...]:
    """The words to put before a command so that it runs in a new namespace."""
    for words in _LAUNCHERS:
        try:
            attempt = subprocess.run([*words, "true"], capture_output=True, text=True)
        except FileNotFoundError:
            cause = "util-linux's unshare is not installed"
            break
        if attempt.returncode == 0:
            return words
        cause = attempt.stderr.strip()
    raise UnavailableError(f"needs a network of its own, and no network namespace can be made ({cause})")


def bring_up(device: bytes) -> None:
    """In a new namespace even loopback starts out down."""
    configure(device, _SIOCSIFFLAGS, struct.pack("H", _IFF_UP))


def configure(device: bytes, request: int, value: bytes) -> None:
    """Make one of the requests of netdevice(7). Call this only inside the new namespace."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, request, _IFREQ.pack(device, value))
