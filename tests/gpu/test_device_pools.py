"""The node daemon's pools, on each GPU."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

import fsmkv
from fsmkv.node import EvictedError, Worker
from support import contents, gpus
from support.double import machine

LAYOUT = fsmkv.Layout(layers=2, kv_heads=2, head_dim=64, dtype="float16", block_tokens=16)
READER = """
import sys
from fsmkv.node import Worker

with Worker(int(sys.argv[2]), name=sys.argv[1]) as worker, worker.lock(timeout=60):
    sys.stdout.buffer.write(worker.pool().memory[:4096].get().tobytes())
"""


@pytest.fixture
def name(gpu, monkeypatch):
    monkeypatch.setattr(machine, "IMPORTS_ARE_WRITABLE", True)
    name = f"/fsmkv-test-{secrets.token_hex(6)}"
    yield name
    Path("/dev/shm" + name).unlink(missing_ok=True)


@contextlib.contextmanager
def daemon_on(name):
    command = [sys.executable, "-m", "fsmkv", "daemon", "--name", name, "--pool-size", "4MiB", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        try:
            yield daemon, json.loads(daemon.stdout.readline())["devices"]
        finally:
            daemon.terminate()


@pytest.mark.slow
def test_each_gpu_has_a_pool_that_workers_share_and_engines_can_fill(gpu, name, make_engine):
    engine, count = make_engine(), gpu.cuda.runtime.getDeviceCount()
    source = contents.scramble(engine.allocate(LAYOUT, 4), 0)
    with daemon_on(name) as (daemon, devices), Worker(range(count), name=name) as worker:
        assert [(each["memory"], each["bytes"]) for each in devices] == [("cuda", 4 << 20)] * count
        pool = worker.pool(count - 1)
        assert (pool.memory.data.device_id, pool.handle) == (count - 1, devices[-1]["handle"])
        with worker.lock():
            target = engine.register(LAYOUT, pool.layers(LAYOUT, 4))
            assert engine.copy("restore", source, range(4), target, range(4)).wait().ok
            assert all(
                ours.tobytes() == theirs.tobytes()
                for ours, theirs in zip(gpus.on_host(target).layers, source.layers, strict=True)
            )
        seen = subprocess.check_output([sys.executable, "-c", READER, name, str(count - 1)])
        assert seen == source.layers[0].tobytes()[:4096]
        with worker.lock() as hold:
            assert hold.disturbed == (count - 1,)
        target.close()
    assert (daemon.returncode, os.path.exists("/dev/shm" + name)) == (0, False)


@pytest.mark.slow
def test_a_restarted_daemon_has_new_pools_and_its_old_workers_are_told(name):
    with daemon_on(name) as (killed, _), Worker(name=name) as old:
        killed.kill()
        killed.wait()
        with daemon_on(name), Worker(name=name) as new:
            with pytest.raises(EvictedError, match="replaced the pool"), old.lock():
                pass
            with new.lock():
                assert not new.pool().memory[:4096].get().any()
