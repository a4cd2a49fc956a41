"""`fsmkv doctor ADDRESS`: each way of failing stops at a step of its own."""

import contextlib
import json
import socket
import struct
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

import fsmkv
from fsmkv.cli.main import app
from fsmkv.runtime.handshake import MAGIC, PROTOCOL_VERSION
from support import hosts, libraries
from support.peers import mute_address, vacant_address

STEPS = ["connection", "protocol", "version", "secret", "link"]


def last_step(address, *options, secret=None):
    """Its name, the exit status, and all that it says. The steps before it are ok."""
    result = CliRunner().invoke(app, ["doctor", address, "--json", *options], env={"FSMKV_SECRET": secret})
    *passed, last = json.loads(result.stdout)["checks"]
    assert [(check["name"], check["status"]) for check in passed] == [(s, "ok") for s in STEPS[: len(passed)]]
    assert last["status"] == ("failed" if result.exit_code else "ok")
    assert not secret or secret not in result.output
    return last["name"], result.exit_code, f"{last['detail']} {last['remedy']}"


@contextlib.contextmanager
def answering(words):
    def answer():
        with listener.accept()[0] as connection:
            connection.recv(1024)
            connection.sendall(words)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(("transport", "secret"), [("shm", None), ("tcp", "a-long-and-shared-one")])
def test_a_healthy_engine_is_linked_to_and_left_as_it_was(make_engine, caplog, transport, secret):
    engine = make_engine(transport=transport, secret=secret)
    offer = engine.offer("key", engine.allocate(fsmkv.Layout(1, 1, 8, "int8", 4), 1), [0], keep=True)
    step, status, words = last_step(engine.address, secret=secret)
    assert (step, status, f"would use {transport}" in words) == ("link", 0, True)
    assert (offer.outcome, engine.poll(), caplog.messages) == (None, [], [])


def test_nobody_listens():
    with vacant_address() as address:
        step, status, words = last_step(address)
    assert (step, status, f"Nobody listens at {address}" in words) == ("connection", 1, True)


def test_a_listener_that_says_nothing():
    with mute_address() as address:
        step, status, words = last_step(address, "--timeout", "1")
    assert (step, status, "said nothing for 1 s" in words) == ("protocol", 1, True)


@pytest.mark.parametrize(
    ("answer", "expected", "sign"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "protocol", "another protocol"),
        (b"", "protocol", "it hung up"),
        (MAGIC + struct.pack("<H", PROTOCOL_VERSION + 1), "version", f"version is {PROTOCOL_VERSION + 1}"),
    ],
)
def test_another_server_or_version(answer, expected, sign):
    with answering(answer) as address:
        step, status, words = last_step(address)
    assert (step, status, sign in words) == (expected, 1, True)


@pytest.mark.parametrize(
    ("theirs", "ours", "sign"),
    [
        ("right", "mistaken", "is not the engine's"),
        ("right", None, "is not set"),
        (None, "needless", "unset it"),
    ],
)
def test_a_wrong_secret(make_engine, theirs, ours, sign):
    step, status, words = last_step(make_engine(secret=theirs).address, secret=ours)
    assert (step, status, sign in words) == ("secret", 1, True)


def test_no_transport_in_common(make_engine):
    step, status, words = last_step(make_engine(transport="tcp").address, "--transport", "shm")
    assert (step, status, "transport shm and the peer has tcp" in words) == ("link", 1, True)


@libraries.needs("ucx")
def test_a_library_transport_can_be_chosen(make_engine):
    step, status, words = last_step(make_engine(transport="ucx").address, "--transport", "ucx")
    assert (step, status, "would use ucx" in words) == ("link", 0, True)


@pytest.mark.slow
def test_an_engine_on_another_host_before_and_after_there_is_a_route(two_hosts):
    near, far = two_hosts
    address = f"{far.ipv4}:7000"

    def examine():
        command = near.command("env", f"FSMKV_SECRET={hosts.SECRET}", sys.executable, "-m", "fsmkv", "doctor")
        return subprocess.run([*command, address], capture_output=True, text=True)

    assert "cannot be reached: network is unreachable" in examine().stdout
    hosts.join_by_veth(near, far)
    serve = f"import fsmkv; print(e := fsmkv.Engine(listen={address!r}, secret={hosts.SECRET!r})); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(far.command(sys.executable, "-uc", serve), **pipes) as server:
        server.stdout.readline()
        ran = examine()
        server.communicate(b"\n")
    assert (ran.returncode, "would use tcp" in ran.stdout) == (0, True)
