"""QEMU's guests, under software emulation. They have no network but the cable between them.

A test commands each process in a guest over a serial port of its own, which no fault on that cable disturbs.
"""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.nursery import Commanded
from support.rdma import inside

MEMORY = "2560M"
PORTS = 12
REPOSITORY = Path(__file__).parents[3]


class Guest:
    def __init__(self, number, image, folder, shares):
        self.address = f"192.0.2.{number}"
        self.console = folder / f"console-{number}"
        self._nurseries = {}
        # The guest runs this very Python, from the same paths.
        needed = {Path(path) for path in (REPOSITORY, sys.base_prefix, *shares)} | {
            Path(sys.prefix).resolve()
        }
        needed -= {Path("/usr")}
        shared = [path for path in sorted(needed) if needed.isdisjoint(path.parents)]
        (plan := folder / f"plan-{number}").mkdir()
        (plan / "shares").write_text("".join(f"share{tag} {path}\n" for tag, path in enumerate(shared)))
        variables = {name: value for name, value in os.environ.items() if name.startswith("FSMKV_TEST_")}
        variables |= {"PYTHONPATH": f"{REPOSITORY}:{REPOSITORY}/tests", "OPENBLAS_NUM_THREADS": "1"}
        exported = shlex.join(map("=".join, variables.items()))
        (plan / "start").write_text(f"export {exported}\nexec {shlex.join(inside.nursery_command(0))}\n")
        image.write_initramfs(initramfs := folder / f"initramfs-{number}")

        options = [
            *("-accel", "tcg", "-cpu", "max", "-m", MEMORY, "-nodefaults", "-no-user-config", "-no-reboot"),
            *("-L", image.root / "usr/share/qemu", "-L", image.root / "usr/share/seabios"),
            *("-kernel", image.kernel, "-initrd", initramfs, "-display", "none"),
            *("-append", f"console=ttyS0 loglevel=4 panic=-1 mitigations=off NUMBER={number}"),
            *("-serial", f"file:{self.console}", "-device", "virtio-serial-pci"),
        ]
        for tag, path in {
            "root": image.root,
            "plan": plan,
            **{f"share{n}": p for n, p in enumerate(shared)},
        }.items():
            options += (
                "-virtfs",
                f"local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap",
            )
        self._ports, theirs = zip(*(socket.socketpair() for _ in range(PORTS)), strict=True)
        for port, end in enumerate(theirs):
            options += "-chardev", f"socket,id=port{port},fd={end.fileno()}"
            options += "-device", f"virtserialport,chardev=port{port},nr={port + 1}"
        self._options, self._image, self._their_ends = options, image, theirs
        self._free_ports = list(range(1, PORTS))
        self._mac = f"52:54:00:00:00:0{number}"

    def boot(self, cable):
        network = "-netdev", f"socket,id=cable,fd={cable.fileno()}"
        card = "-device", f"virtio-net-pci,netdev=cable,mac={self._mac},romfile="
        self._qemu = subprocess.Popen(
            # It ends with the tests, however they end.
            [
                "setpriv",
                "--pdeathsig=KILL",
                *self._image.command("qemu-system-x86_64", *self._options, *network, *card),
            ],
            env=self._image.environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[end.fileno() for end in (cable, *self._their_ends)],
        )
        for end in cable, *self._their_ends:
            end.close()
        self._first = self._nurseries[()] = GuestNursery(self, self._ports[0].dup())

    def await_boot(self):
        try:
            self._first.result()
        except (EOFError, AssertionError):
            raise AssertionError(f"the guest did not boot:\n{self.console.read_text()[:3000]}") from None

    def close(self):
        with self._qemu:
            self._qemu.kill()
        for port in self._ports:
            port.close()

    def run(self, function, *arguments, **options):
        return self._first.run(function, *arguments, **options)

    def nursery(self, transport="tcp", **variables):
        """Its children have these variables, and the library loaded, which takes a guest many seconds."""
        key = () if transport == "tcp" else (transport, *variables.items())
        if key not in self._nurseries:
            port, end = self.take_port()
            self.run(inside.start_nursery, port, transport, variables)
            self._nurseries[key] = GuestNursery(self, end)
            self._nurseries[key].result()
        return self._nurseries[key]

    def take_port(self):
        port = self._free_ports.pop(0)
        with contextlib.suppress(BlockingIOError):
            while self._ports[port].recv(1 << 16, socket.MSG_DONTWAIT):
                pass  # the last words of a process that was killed
        return port, self._ports[port].dup()

    def give_back_port(self, port):
        self._free_ports.append(port)


class GuestNursery(Commanded):
    """What `Child` and `Node` need of a `Nursery`."""

    def __init__(self, guest, end):
        super().__init__(end)
        self._guest = guest
        self._ports = {}  # by pid

    def fork(self):
        port, end = self._guest.take_port()
        pid = self.run(inside.fork_at, port)
        self._ports[pid] = port
        return pid, end

    def send_signal(self, pid, number):
        self.run(os.kill, pid, number)
        if number == signal.SIGKILL:
            self._guest.give_back_port(self._ports.pop(pid))


def on_each(guests, function):
    """At once, since each has one slow processor."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(function, guests))


@contextlib.contextmanager
def two_guests(image, folder, shares):
    with contextlib.ExitStack() as cleanup:
        guests = [Guest(number, image, folder, shares) for number in (1, 2)]
        for guest, cable in zip(guests, socket.socketpair(), strict=True):
            guest.boot(cable)
            cleanup.callback(guest.close)
        for guest in guests:
            guest.await_boot()
        yield guests
