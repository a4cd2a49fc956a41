"""Hosts for tests: each is a network and a mount namespace, which lasts as long as a process that holds it.

They have no route to anything but each other, and all have this machine's host name.
"""

import ctypes
import functools
import os
import shutil
import signal
import subprocess
import uuid

import pytest

from support.contents import eventually

MOUNT, IPC, PID = 0x20000, 0x8000000, 0x20000000  # CLONE_NEW*
DEVICE = "eth0"
SECRET = "known to both hosts"

_FILES_IN_ETC = {
    "hosts": "127.0.0.1 localhost\n",
    "host.conf": "multi on\n",
    "nsswitch.conf": "hosts: files dns\n",
    "resolv.conf": "nameserver 127.0.0.1\n",  # There is none there, unless a test starts one.
}
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def _obstacle():
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "mount") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    trial = ["unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"]
    done = subprocess.run(trial, capture_output=True, text=True)
    return f"this user cannot make namespaces ({done.stderr.strip()})" if done.returncode else None


def require_namespaces():
    if obstacle := _obstacle():
        pytest.skip(obstacle)


class Host:
    def __init__(self, number, folder):
        require_namespaces()
        self.ipv4, self.ipv6 = f"192.0.2.{number}", f"2001:db8::{number}"
        self._folder = folder / f"host-{number}"
        self._folder.mkdir()
        for name, text in _FILES_IN_ETC.items():
            (self._folder / name).write_text(text)
        binds = "".join(f"mount --bind {name} /etc/{name}; " for name in _FILES_IN_ETC)
        script = f"{binds}ip link set lo up; echo up; exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", script],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid

    def close(self):
        with self._holder:
            self._holder.kill()

    def command(self, *words):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", *map(str, words)]

    def ip(self, *lines):
        subprocess.run(self.command("ip", "-batch", "-"), input="\n".join(lines), text=True, check=True)

    def bring_up(self):
        self.ip(
            f"address add {self.ipv4}/24 dev {DEVICE}",
            f"address add {self.ipv6}/64 dev {DEVICE} nodad",
            f"link set dev {DEVICE} up",
        )

    def take_own_boot_id(self):
        """By which UCX tells whether memory is shared."""
        (path := self._folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        subprocess.run(self.command("mount", "--bind", path, "/proc/sys/kernel/random/boot_id"), check=True)

    def know_names(self, addresses_of):
        lines = [f"{ip} {name}\n" for name, ips in addresses_of.items() for ip in ips]
        (self._folder / "hosts").write_text(_FILES_IN_ETC["hosts"] + "".join(lines))


def join_by_veth(one, other):
    one.ip(f"link add name {DEVICE} type veth peer name {DEVICE} netns {other.pid}")
    one.bring_up()
    other.bring_up()
    for host in one, other:  # UCX ignores a device until the kernel has noted its carrier
        show = host.command("ip", "link", "show", DEVICE)
        eventually(lambda show=show: b"state UP" in subprocess.check_output(show))


def enter(pid):
    """Move the calling process, which must have one thread, to the host that `pid` holds."""
    for kind in "net", "mnt":
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            _check(_libc.setns(namespace.fileno(), 0))


def contain(kinds):
    """Give the calling process namespaces of its own. With `PID` it carries on as a child in the new one."""
    _check(_libc.unshare(kinds & ~PID))
    if kinds & MOUNT:
        subprocess.run("mount --make-rprivate / && mount -t tmpfs tmpfs /dev/shm", shell=True, check=True)
    if kinds & PID:
        _check(_libc.unshare(PID))
        if child := os.fork():
            os.waitpid(child, 0)
            os._exit(0)
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
