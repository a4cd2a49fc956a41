"""A link with a delay, inside the network namespace that a trial's two processes share.

Both have the address `NEAR`, and each sees the other at `FAR`. So every packet goes out through a TUN device,
whose far end, `c/mirror.c`, holds it and turns it round. Unlike `tc netem`, which many kernels lack, that is
the same link on every machine.
"""

import ctypes
import fcntl
import os
import socket
import struct
import threading

from fsmkv.cli.bench import compiled
from fsmkv.cli.bench.errors import UnavailableError
from fsmkv.cli.bench.running import isolation

NEAR, FAR = "192.0.2.1", "192.0.2.2"
ROUND_TRIP_SECONDS = 0.01

_DEVICE = b"long"
_MTU = 9000
_QUEUED_PACKETS = 30_000  # So that none is dropped while the mirror waits for a core.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADERS = 0x5001
_CHECKSUMS_AND_SEGMENTATION = 0x3  # Left undone by the kernel, as for a network card.
_SIOCSIFADDR, _SIOCSIFDSTADDR, _SIOCSIFMTU, _SIOCSIFTXQLEN = 0x8916, 0x8918, 0x8922, 0x8943


def start() -> None:
    """The link lasts as long as the calling process."""
    mirror = compiled.load("mirror.c").mirror
    try:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", _DEVICE, _TUN_WITH_OFFLOAD_HEADERS))
    except OSError as error:
        raise UnavailableError(f"needs a TUN device to delay the link ({error})") from None
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTATION)
    for request, address in (_SIOCSIFADDR, NEAR), (_SIOCSIFDSTADDR, FAR):
        isolation.configure(_DEVICE, request, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(address)))
    for request, number in (_SIOCSIFMTU, _MTU), (_SIOCSIFTXQLEN, _QUEUED_PACKETS):
        isolation.configure(_DEVICE, request, struct.pack("i", number))
    isolation.bring_up(_DEVICE)

    def run() -> None:
        error = mirror(device, ctypes.c_int64(round(ROUND_TRIP_SECONDS / 2 * 1e9)))
        raise OSError(error, f"the delayed link broke: {os.strerror(error)}")

    threading.Thread(target=run, daemon=True).start()
