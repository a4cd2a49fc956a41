import ctypes
import logging
import os
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from fsmkv.node.signals import LayerQueue
from support.signals import CProducer, fresh_words


def compile_c(name, folder, *flags):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run([*compiler, "-O2", *flags, source, "-o", folder / name, "-lrt", "-pthread"], check=True)
    return folder / name


@pytest.fixture(autouse=True)
def no_relay_stops_on_a_bug(caplog):
    yield
    assert [each.exc_text for each in caplog.get_records("call") if each.levelno >= logging.CRITICAL] == []


words = pytest.fixture(fresh_words, name="words")


@pytest.fixture
def queue(tmp_path):
    sysv_ipc = pytest.importorskip("sysv_ipc", reason="the queue needs the sysv extra")
    queue = LayerQueue(rank=3, path=tmp_path)
    queue.producer().close()
    sysv_ipc.MessageQueue(queue.key).max_size = 16384  # Linux's default, which holds two messages
    yield queue
    queue.unlink()


@pytest.fixture(scope="session")
def c_program(tmp_path_factory):
    return compile_c("producer", tmp_path_factory.mktemp("producer"))


@pytest.fixture
def start_c_producer(c_program):
    def start(*commands):
        producer = CProducer(c_program)
        stack.callback(lambda: producer.process.returncode is None and producer.kill())
        producer.do(*commands)
        return producer

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    return str(compile_c("driver", tmp_path_factory.mktemp("driver"), "-shared", "-fPIC"))


@pytest.fixture
def advance_stream(driver_library, monkeypatch):
    """Runs so many of a stream's callbacks on a foreign thread, while this one keeps the GIL."""
    monkeypatch.setattr("fsmkv.node.signals.producer.CUDA_DRIVER", driver_library)
    advance = ctypes.PyDLL(driver_library).advance
    yield advance
    advance(-1)
