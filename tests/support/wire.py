"""A poor network between two hosts: a process that carries IP packets from one's TUN device to the other's.

It does the job of `tc netem`, which many kernels lack. The hosts' own TCP recovers from what it does.
"""

import fcntl
import heapq
import itertools
import math
import os
import random
import select
import struct
import threading
import time

import pytest

import fsmkv
from fsmkv import Status
from support import clock, hosts
from support.contents import eventually
from support.nursery import Child
from support.pairs import ends

LAYOUT = fsmkv.Layout(layers=4, kv_heads=4, head_dim=64, dtype="bfloat16", block_tokens=16)
BLOCKS = list(range(32))  # 2 MiB
PART_WAY = 600_000

_TUN = "/dev/net/tun"
_TUNSETIFF = 0x400454CA
_IFF_TUN_WITHOUT_HEADER = 0x1001
_MTU = 9000


class Wire(Child):
    def __init__(self, nursery, one, other):
        if not os.access(_TUN, os.R_OK | os.W_OK):
            pytest.skip(f"this user cannot open {_TUN}")
        super().__init__(nursery)
        self._ends = [one, other]
        self.run(_start, one.pid, other.pid)
        for host in self._ends:
            host.ip(f"link set dev {hosts.DEVICE} mtu {_MTU}")
            host.bring_up()

    def degrade(self, *, loss=0.0, delay=0.0, jitter=0.0):
        """Each way. Jitter also reorders."""
        self.run(_set, loss=loss, delay=delay, jitter=jitter)

    def cut(self, *, after_bytes=0, only_from=None):
        """Drop packets without a word to either host."""
        muted = {self._ends.index(only_from)} if only_from else {0, 1}
        self.run(_set, allowance=after_bytes, muted=muted, dropped=0)

    def heal(self):
        self.run(_set, allowance=math.inf)

    def await_drops(self):
        eventually(lambda: self.dropped)

    @property
    def dropped(self):
        return self.run(_get, "dropped")

    def has_carried(self, data):
        return self.run(_has_carried, data)


def cut_mid_copy(pair, wire, only_from=None, **options):
    sending, receiving = pair.matched("cut", BLOCKS, BLOCKS, **options)
    wire.cut(after_bytes=PART_WAY, only_from=only_from)
    receiving.ready()
    wire.await_drops()
    return sending, receiving


def assert_receiver_stops_alone(pair, wire):
    """At its deadline, in a partition. Nothing lands when the partition heals."""
    with clock.stopped(pair.decode):
        sending, receiving = cut_mid_copy(pair, wire, timeout=1.0)
    ends(receiving, Status.TIMEOUT)
    pair.target.blank()
    wire.heal()
    ends(sending, Status.TIMEOUT, Status.CANCELLED, Status.PEER_LOST)
    pair.assert_works()
    assert pair.target.is_blank_outside()


class _Relay:
    def __init__(self, devices):
        self.loss = self.delay = self.jitter = 0.0
        self.allowance, self.muted, self.dropped = math.inf, set(), 0
        self.carried = []
        self._devices = devices
        self._random = random.Random(0)
        self._serials = itertools.count()
        self._under_way = []

    def run(self):
        while True:
            wait = max(0, self._under_way[0][0] - time.monotonic()) if self._under_way else None
            for device in select.select(self._devices, [], [], wait)[0]:
                self._take(self._devices.index(device), os.read(device, _MTU))
            while self._under_way and self._under_way[0][0] <= time.monotonic():
                _, _, end, packet = heapq.heappop(self._under_way)
                try:
                    os.write(self._devices[end], packet)
                except OSError:
                    continue  # That device is not up yet.
                self.carried.append(packet)

    def _take(self, end, packet):
        self.allowance -= len(packet)
        if (self.allowance < 0 and end in self.muted) or self._random.random() < self.loss:
            self.dropped += 1
            return
        due = time.monotonic() + self.delay + self._random.random() * self.jitter
        heapq.heappush(self._under_way, (due, next(self._serials), 1 - end, packet))


_relay = None


def _start(*pids):
    global _relay
    _relay = _Relay([_new_device(pid) for pid in pids])
    threading.Thread(target=_relay.run, daemon=True).start()


def _new_device(pid):
    hosts.enter(pid)
    device = os.open(_TUN, os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", hosts.DEVICE.encode(), _IFF_TUN_WITHOUT_HEADER))
    return device


def _set(**values):
    vars(_relay).update(values)


def _get(name):
    return getattr(_relay, name)


def _has_carried(data):
    return any(data in packet for packet in list(_relay.carried))
