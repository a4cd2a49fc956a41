"""A network of a trial's own, a link with a delay inside it, and the trials that cross that link."""

import ctypes
import fcntl
import functools
import json
import os
import shutil
import socket
import struct
import subprocess
import threading
from collections.abc import Generator
from multiprocessing.connection import Connection

import attrs

from benchmarks.scattered import compile_c
from fsmkv.cli.bench.contenders import Contender, Launcher, UnavailableError
from fsmkv.cli.bench.trials import Speed, SpeedTrial, summarise_speed
from fsmkv.cli.bench.workloads import A, TrialError, Workload

NEAR, FAR = "192.0.2.1", "192.0.2.2"
ROUND_TRIP_SECONDS = 0.01
_DELAY = attrs.evolve(A, name="delay")

# The first needs privilege. The second needs a kernel that lets any user make a user namespace.
_LAUNCHERS = (("unshare", "--net"), ("unshare", "--map-root-user", "--net"))
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_IFREQ = struct.Struct("16s24s")

_DEVICE = b"long"
_MTU = 9000
_QUEUED_PACKETS = 30_000  # So that none is dropped while the mirror waits for a core.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADERS = 0x5001
_CHECKSUMS_AND_SEGMENTATION = 0x3  # Left undone by the kernel, as for a network card.
_SIOCSIFADDR, _SIOCSIFDSTADDR, _SIOCSIFMTU, _SIOCSIFTXQLEN = 0x8916, 0x8918, 0x8922, 0x8943


class Namespace(Launcher):
    """A network with nothing but loopback in it, for a trial that must not touch the host's."""

    def command(self) -> tuple[str, ...]:
        return _unshare()

    def prepare(self) -> None:
        _bring_up(b"lo")


@functools.cache
def _unshare() -> tuple[str, ...]:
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


def _bring_up(device: bytes) -> None:
    """In a new namespace even loopback starts out down."""
    _configure(device, _SIOCSIFFLAGS, struct.pack("H", _IFF_UP))


def _configure(device: bytes, request: int, value: bytes) -> None:
    """Make one of the requests of netdevice(7). Call this only inside the new namespace."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, request, _IFREQ.pack(device, value))


def _start_delayed_link() -> None:
    """Make a link with a delay, which lasts as long as this process, in the namespace that the trial shares.

    Both of its processes have the address `NEAR`, and each sees the other at `FAR`. So every packet goes out
    through a TUN device, whose far end, `c/mirror.c`, holds it and sends it back. Unlike `tc netem`, which
    many kernels lack, that is the same link on every machine.
    """
    mirror = compile_c("mirror.c").mirror
    try:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", _DEVICE, _TUN_WITH_OFFLOAD_HEADERS))
    except OSError as error:
        raise UnavailableError(f"needs a TUN device to delay the link ({error})") from None
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTATION)
    for request, address in (_SIOCSIFADDR, NEAR), (_SIOCSIFDSTADDR, FAR):
        _configure(_DEVICE, request, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(address)))
    for request, number in (_SIOCSIFMTU, _MTU), (_SIOCSIFTXQLEN, _QUEUED_PACKETS):
        _configure(_DEVICE, request, struct.pack("i", number))
    _bring_up(_DEVICE)

    def run() -> None:
        error = mirror(device, ctypes.c_int64(round(ROUND_TRIP_SECONDS / 2 * 1e9)))
        raise OSError(error, f"the delayed link broke: {os.strerror(error)}")

    threading.Thread(target=run, daemon=True).start()


@attrs.frozen
class DelayTrial(SpeedTrial):
    """Workload A over a link with a delay. Each trial has a link of its own."""

    workload: Workload = _DELAY

    def prefill(self, decode: Connection) -> None:
        _start_delayed_link()
        super().prefill(decode)


@attrs.frozen
class IperfTrial:
    """A round yields the seconds that the workload's bytes would take at the rate of a full stream."""

    contender: Contender
    workload: Workload = _DELAY
    warm_up_seconds: int = 1
    pool_bytes: int = 0

    def prefill(self, decode: Connection) -> None:
        command = [_iperf3(), "--server", "--one-off", "--forceflush", "--bind", NEAR]
        _start_delayed_link()
        while decode.recv():
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                if not any("listening" in line for line in server.stdout or ()):
                    raise TrialError("iperf3's server did not start")
                decode.send("listening")
                server.communicate()

    def decode(self, prefill: Connection) -> Generator[list[float], None, None]:
        streams = self.contender.name.partition("-")[2]
        options = f"--parallel {streams} --zerocopy --length 1M --omit {self.warm_up_seconds} --time 1"
        command = [_iperf3(), "--client", FAR, "--json", *options.split()]
        while True:
            prefill.send("listen")
            prefill.recv()
            report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
            if "error" in report:
                raise TrialError(f"iperf3 failed: {report['error']}")
            yield [8 * self.workload.nbytes / report["end"]["sum_received"]["bits_per_second"]]

    def summarise(self, samples: list[list[float]]) -> Speed:
        return summarise_speed(self.contender, self.workload, samples)


def _iperf3() -> str:
    if path := shutil.which("iperf3"):
        return path
    raise UnavailableError("not installed; on Debian, get it with: apt-get install iperf3")
