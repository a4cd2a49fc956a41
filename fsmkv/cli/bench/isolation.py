"""A network namespace with nothing but loopback in it, for a peer that listens on every interface."""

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
_IFREQ = struct.Struct("16sH22x")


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
    raise UnavailableError(f"binds every interface, and no network namespace can be made for it ({cause})")


def bring_up_loopback() -> None:
    """Call this inside the new namespace, where loopback starts out down."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _IFF_UP))
