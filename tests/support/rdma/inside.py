"""What runs in a guest: its nurseries, its counters, and the faults of its network."""

import ctypes
import gc
import json
import os
import resource
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from fsmkv.transports import library
from fsmkv.transports.nixl.agent import load_nixl
from support import nursery
from support.contents import eventually

PYTHON = str(Path(sys.prefix).resolve() / "bin" / Path(sys.executable).name)
ROCE_PORT = 4791
_COUNTERS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
_RDMA_BAND = "parent 1:3 handle 30:"
_CAPABILITIES_VERSION_3 = 0x20080522

_commands = {}


def nursery_command(port, transport=""):
    script = "import sys, numpy.random, support.resident, support.rdma.inside as i; i.serve(*sys.argv[1:])"
    return [PYTHON, "-c", script, str(port), transport]


def serve(port, transport):
    """Its first words say that it is ready."""
    _load_library(transport)
    descriptor = _open(int(port))
    with Connection(os.dup(descriptor)) as test:
        test.send((None, None))
    nursery.main(descriptor)


def _load_library(transport):
    """Without opening a device, which a child could not inherit."""
    if transport == "ucx":
        library.load(transport, "ucxx")
    elif transport == "nixl":
        with library.default_variables(NIXL_LOG_LEVEL="ERROR", **library.QUIET_UCX):
            nixl = load_nixl()
            nixl.nixl_agent("loader", nixl.nixl_agent_config(backends=[])).get_plugin_params("UCX")


def start_nursery(port, transport, variables):
    subprocess.Popen(nursery_command(port, transport), env=os.environ | variables)


def fork_at(port):
    return nursery.fork_serving(_open(port))


def _open(port):
    return os.open(eventually(lambda: next(Path("/dev").glob(f"vport*p{port + 1}"), None)), os.O_RDWR)


# In a child.


def suit_to_emulation(**variables):
    """Pinning is slow here, so pools are small. And UCX finds the device so slow that it would read into
    buffers of its own, where a card writes straight to the cache.
    """
    library.MAX_SLOTS, library.RESERVED_SLOTS = 3, 0
    small = {f"UCX_{kind}_VERBS_RX_QUEUE_LEN": "256" for kind in ("RC", "UD")}
    small |= {f"UCX_{kind}_VERBS_TX_BUFS_GROW": "64" for kind in ("RC", "UD")}
    os.environ.update(small, UCX_ZCOPY_THRESH="1", **variables)


def limit_locked_memory(nbytes):
    """Root is exempt, by a capability, which this process gives up."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def stop_on_a_bug(engine):
    engine._service.abort(KeyError("a bug"))


def spare(agent):
    """In place of `Agent.destroy`."""
    library.keep_for_ever(agent)
    return True


def count_descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


# Commands.


def begin(words, variables):
    started = subprocess.Popen(
        words, env=os.environ | variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    _commands[started.pid] = started
    return started.pid


def begin_fsmkv(arguments, variables):
    return begin([sys.executable, "-m", "fsmkv", *arguments], variables)


def next_line(pid):
    """A byte at a time, so that `finish` gets all the rest."""
    return b"".join(iter(lambda: os.read(_commands[pid].stdout.fileno(), 1) or b"\n", b"\n")).decode()


def finish(pid, seconds):
    with _commands.pop(pid) as started:
        try:
            out, err = started.communicate(timeout=seconds)
        finally:
            started.kill()
    return subprocess.CompletedProcess(started.args, started.returncode, out, err)


# The network.


def rdma_packets():
    """Those that the device has received."""
    return int((_COUNTERS / "rcvd_pkts").read_text())


def queue_pair_types():
    return {each["type"] for each in json.loads(_run("rdma -j resource show qp"))}


def set_link(state):
    _run(f"ip link set eth0 {state}")
    if state == "up":
        eventually(lambda: "ACTIVE" in (_COUNTERS.parent / "state").read_text())


def lose_every_packet():
    _run("tc qdisc add dev eth0 root netem loss 100%")


def hold_rdma_packets():
    """All that this guest sends by RDMA waits in its queue, as in a slow switch. TCP goes on."""
    _run("tc qdisc add dev eth0 root handle 1: prio priomap" + " 0" * 16)
    _run(f"tc qdisc add dev eth0 {_RDMA_BAND} plug limit {1 << 30}")
    is_roce = f"match ip protocol {socket.IPPROTO_UDP} 0xff match ip dport {ROCE_PORT} 0xffff"
    _run(f"tc filter add dev eth0 parent 1: u32 {is_roce} flowid 1:3")


def held_bytes():
    (plug,) = (
        each for each in json.loads(_run("tc -json -stats qdisc show dev eth0")) if each["kind"] == "plug"
    )
    return plug["backlog"]


def release_rdma_packets(peer):
    """Returns once the peer has had them all, since it has answered a ping that came behind them."""
    _run(f"tc qdisc change dev eth0 {_RDMA_BAND} plug release_indefinite")
    eventually(lambda: not held_bytes())
    eventually(
        lambda: not subprocess.run(["busybox", "ping", "-c1", "-W1", peer], capture_output=True).returncode
    )


def heal():
    subprocess.run(["tc", "qdisc", "delete", "dev", "eth0", "root"], capture_output=True)
    set_link("up")


def _run(line):
    done = subprocess.run(line.split(), capture_output=True, text=True)
    assert done.returncode == 0, f"{line}: {done.stderr}"
    return done.stdout
