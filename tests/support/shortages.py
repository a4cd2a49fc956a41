"""Ways for a child process to run short, and the things that a user might be doing when it does."""

import contextlib
import ctypes
import gc
import importlib.machinery
import itertools
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np

import fsmkv
from fsmkv.node import Worker
from fsmkv.node.signals import LayerWords
from support import hosts, resident
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of, scramble, tokens

_PR_SET_DUMPABLE = 4
_IMPORTED_ON_DEMAND = ("encodings.utf_8_sig", "support.nodes", "support.pairs")

_lasting = contextlib.ExitStack()


@contextlib.contextmanager
def _limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def descriptors(left):
    with _limited(resource.RLIMIT_NOFILE, 128), contextlib.ExitStack() as ballast:
        with contextlib.ExitStack() as spare:
            for _ in range(left):
                spare.enter_context(open(os.devnull))
            with contextlib.suppress(OSError):
                while True:
                    ballast.enter_context(open(os.devnull))
        yield


def address_space(mebibytes_left):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return _limited(resource.RLIMIT_AS, used + int(mebibytes_left * (1 << 20)))


@contextlib.contextmanager
def room_for_a_bare_stack(threads_before):
    """After so many Python threads, the next has room for its stack and two pages."""
    make, numbers = threading.Thread.__init__, itertools.count()
    room = resource.getrlimit(resource.RLIMIT_STACK)[0] + 2 * resource.getpagesize()

    def make_and_cap(thread, **options):
        make(thread, **options)
        if next(numbers) == threads_before:
            stack.enter_context(address_space(room / (1 << 20)))

    with contextlib.ExitStack() as stack, mock.patch.object(threading.Thread, "__init__", make_and_cap):
        yield


def threads(left):
    """The limit is on all of a user's threads, and does not bind root."""
    return _limited(resource.RLIMIT_NPROC, resident.holdings().threads + left)


@contextlib.contextmanager
def shared_memory(kibibytes_left):
    """The process must have a folder of its own."""
    with tempfile.TemporaryFile(dir="/dev/shm") as ballast:
        folder = os.statvfs("/dev/shm")
        os.posix_fallocate(ballast.fileno(), 0, folder.f_bavail * folder.f_frsize - (kibibytes_left << 10))
        yield


def suffer(shortage, left):
    _lasting.enter_context(shortage(left))


def relieve():
    _lasting.close()


def have_own_shared_memory(options="size=4m"):
    hosts.contain(hosts.MOUNT)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "/dev/shm"], check=True)


class _NoMoreImports:
    @staticmethod
    def find_spec(name, *_):
        raise ModuleNotFoundError(f"{name} must be imported before become(): add it to _IMPORTED_ON_DEMAND")


def become(user):
    """As after a login, when the user's other processes may read this one's memory.

    The checkout and Python itself may be in folders that only root can read. So nothing is imported from then
    on, wherever they are, and a test that passes in one place passes in all.
    """
    for name in _IMPORTED_ON_DEMAND:
        importlib.import_module(name)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _NoMoreImports)
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1))


def become_a_user_with_no_other_process():
    become(100_000 + os.getpid())


def attempt(activity, shortage, left):
    """What stood in its way, or None. Nothing may stay held, and it must work once the shortage is over."""
    before, stray = resident.holdings(), []
    sys.unraisablehook = threading.excepthook = stray.append
    try:
        # A listener with no descriptor cannot take a call, so the dialer waits out the handshake.
        with mock.patch("fsmkv.runtime.connection.HANDSHAKE_SECONDS", 0.3), shortage(left):
            obstacle = activity()
    except fsmkv.Error as refusal:
        obstacle = str(refusal)
    gc.collect()
    eventually(lambda: resident.holdings() == before)
    assert activity() is None
    assert not stray, repr(stray[0].exc_value)
    return obstacle


def transfer(transport, host):
    options = {"transport": transport}
    with fsmkv.Engine(record=os.devnull, **options) as prefill, fsmkv.Engine(**options) as decode:
        decode.fileno()
        source, target = scramble(prefill.allocate(LAYOUT, 2)), decode.allocate(LAYOUT, 2)
        prefill.offer("key", source, [1, 0])
        outcome = outcome_of(decode.pull(prefill.address.replace("127.0.0.1", host), "key", target, [0, 1]))
        assert "engine stopped" not in outcome.reason, outcome.reason
        assert not outcome.ok or np.array_equal(tokens(target, [0, 1]), tokens(source, [1, 0]))
        return None if outcome.ok else outcome.reason


def take_a_turn(name):
    with Worker(name=name, record=os.devnull, timeout=PATIENCE) as worker, worker.lock(timeout=PATIENCE):
        worker.pool().memory[:] = 1


def signal_layers():
    words = LayerWords(uuid=f"test-{secrets.token_hex(6)}")
    try:
        with words.relay(LAYOUT, record=os.devnull), words.producer() as producer:
            producer.begin_step()
            producer.layer_done(0)
    finally:
        words.unlink()
