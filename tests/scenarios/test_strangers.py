"""Whoever has not proved the secret gets nothing, costs little, and disturbs no transfer."""

import ast
import errno
import os
import resource
import socket
import sys
from pathlib import Path

import pytest

import fsmkv
from fsmkv import Error, Status
from fsmkv.entities import messages
from fsmkv.runtime.handshake import MAGIC, MAX_GREETING_BYTES, DataHello, Hello
from fsmkv.transports import descriptors
from support import clock, resident
from support.contents import PATIENCE, eventually
from support.marks import built_in_only, pull_only, tcp_only
from support.pairs import Pair, ends, succeed
from support.scripted import ScriptedPeer, Wire, framed, header, preamble

SECRET = b"correct horse battery staple"


@pytest.fixture
def guarded(new_node):
    """A pair with a secret, and a transfer that is open throughout the test and must then succeed."""
    pair = Pair(new_node(secret=SECRET), new_node(secret=SECRET))
    pair.prefill.patch("fsmkv.runtime.negotiation.SECONDS_BETWEEN_WARNINGS", 0)
    sending, receiving = pair.matched("bystander")
    yield pair
    assert pair.prefill.stats()["links"] == 1
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()
    Pair(pair.prefill, new_node(secret=SECRET)).assert_works()


def test_other_protocols_are_turned_away_with_a_reason_and_no_answer(guarded):
    for stray in [
        b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",  # how TLS opens
        framed(messages.Want(1, "bystander", 0, 1)),
        b"\xff" * (1 << 20),
    ]:
        with Wire.to(guarded.prefill.address) as wire:
            wire.write(stray)
            assert wire.last_words() == b""
            guarded.prefill.await_logged(f":{wire.socket.getsockname()[1]} was refused: it does not speak")


def test_a_handshake_cut_off_at_any_byte_costs_nothing(guarded):
    before = guarded.prefill.holdings()
    opening = preamble() + framed(os.urandom(32))[:-1]
    for length in range(len(opening)):
        with Wire.to(guarded.prefill.address) as wire:
            wire.write(opening[:length])
            wire.socket.shutdown(socket.SHUT_WR)
            assert len(wire.last_words()) <= len(preamble())
    eventually(lambda: guarded.prefill.holdings() == before)


def test_a_bad_greeting_after_the_proof_is_turned_away(guarded):
    hello = {"type": "Hello", "incarnation": "a1", "address": "127.0.0.1:1", "lease": 1.0, "transports": []}
    for greeting in [
        header(MAX_GREETING_BYTES + 1),
        header(0xFFFFFFFF),
        framed(b""),
        framed(b"\xc1"),
        framed(b"\x91" * 4000),
        framed(messages.Want(1, "bystander", 0, 1)),
        framed(DataHello(b"no such ticket")),
        framed(hello | {"address": "no port"}),
        framed(hello | {"lease": 0.0}),
        framed(hello | {"lease": float("nan")}),
        framed(hello | {"transports": ["carrier_pigeon"]}),
    ]:
        with Wire.to(guarded.prefill.address) as wire:
            assert wire.prove(SECRET)
            wire.write(greeting)
            assert messages.encode("Welcome") not in wire.last_words(), greeting


def test_another_protocol_version_is_told_this_one_and_nothing_more(guarded):
    with Wire.to(guarded.prefill.address) as wire:
        wire.write(preamble(version=999))
        assert wire.read(len(MAGIC) + 2) == preamble()[: len(MAGIC) + 2]
        assert len(wire.last_words()) <= len(framed(bytes(32)))
    guarded.prefill.await_logged("protocol version is 999")


@pytest.mark.parametrize("secret", [b"wrong", SECRET + b" ", None], ids=["wrong", "nearly", "missing"])
def test_a_peer_without_the_secret_is_denied_and_leaves_the_offers_alone(guarded, new_node, secret):
    sending = guarded.send("coveted", [1])
    outsider = Pair(guarded.prefill, new_node(secret=secret))
    outsider.decode.decline(guarded.prefill.address, "coveted")
    ends(outsider.receive("coveted"), Status.DENIED, naming=["secret", guarded.prefill.address])
    assert outsider.target.is_blank_outside()

    receiving = guarded.decode.expect("forged", guarded.target, [1])
    ends(outsider.decode.push(guarded.decode.address, "forged", outsider.target, [1]), Status.DENIED)
    assert receiving.state == "EXPECTING"
    receiving.cancel()
    succeed(guarded.receive("coveted", [1]), sending)
    assert guarded.has_arrived([1], [1])


def test_an_engine_with_a_secret_does_not_trust_one_without(new_node, way):
    secrets = (None, SECRET) if way == "pull" else (SECRET, None)
    pair = Pair(*(new_node(secret=secret) for secret in secrets), way)
    ends(pair.receive("key") if way == "pull" else pair.send("key"), Status.DENIED)
    assert pair.listener.stats()["links"] == 0


def test_a_listener_that_admits_without_knowing_the_secret_is_not_trusted(new_node):
    decode = new_node(secret=SECRET)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        receiving = decode.pull(f"127.0.0.1:{listener.getsockname()[1]}", "key", decode.target(), [0])
        with Wire(listener.accept()[0]) as wire:
            wire.write(wire.read(len(preamble())))
            wire.write(framed(wire.read_frame()))  # the dialer's own proof, reflected
            assert wire.last_words() == b""
    ends(receiving, Status.DENIED)


def test_the_secret_is_never_sent_or_logged_and_a_recorded_proof_is_worthless(guarded, new_node, new_proxy):
    proxy = new_proxy(guarded.prefill)
    overheard = Pair(guarded.prefill, new_node(secret=SECRET), via=proxy.address)
    overheard.assert_works()
    overheard.decode.close()
    assert SECRET not in proxy.control_traffic + proxy.data_traffic
    size = len(preamble())
    with Wire.to(guarded.prefill.address) as wire:
        wire.write(proxy.control_traffic[:size])
        wire.read(size)
        wire.write(proxy.control_traffic[2 * size : 2 * size + len(framed(bytes(32)))])
        assert wire.last_words() == framed(b"")
    guarded.prefill.await_links(1)
    assert SECRET.decode() not in guarded.prefill.logged()


@tcp_only
def test_a_data_connection_needs_the_secret_and_a_ticket_that_is_still_good(guarded, reserved_address):
    with ScriptedPeer(guarded.prefill, reserved_address, SECRET).greet() as peer:
        for secret in (b"", b"wrong"):
            with Wire.to(guarded.prefill.address) as lane:
                assert not lane.prove(secret)
                lane.write(framed(DataHello(peer.ticket)))
                assert lane.last_words() == b""
        with Wire.to(guarded.prefill.address) as lane:
            lane.write(framed(DataHello(peer.ticket)))
            assert lane.last_words() == b""
        peer.join()
        one_too_many = peer.proved_connection()
        one_too_many.write(framed(DataHello(peer.ticket)))
        assert one_too_many.last_words() == b""
        assert guarded.prefill.stats()["links"] == 2
    guarded.prefill.await_links(1)


@pytest.mark.parametrize("route", ["shm"])
def test_a_local_process_that_finds_the_shm_socket_gets_nothing_without_the_token(guarded, reserved_address):
    with ScriptedPeer(guarded.prefill, reserved_address, SECRET).greet() as peer:
        invitation = peer.control.read_frame()
        intruder = peer.enter_context(Wire(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)))
        intruder.socket.connect(b"\0fsmkv-" + invitation[:16].hex().encode())
        lanes = [peer.enter_context(end) for end in socket.socketpair()]
        socket.send_fds(intruder.socket, [bytes(16)], [lane.fileno() for lane in lanes])
        peer.hand_over_unix_sockets(invitation)
        peer.hear(messages.Welcome)
        assert intruder.last_words() == b""
    guarded.prefill.await_links(1)


def test_a_connection_that_stalls_at_any_stage_is_closed_in_bounded_time(guarded, reserved_address, cleanup):
    before = guarded.prefill.holdings()
    guarded.prefill.patch("fsmkv.runtime.negotiation.HANDSHAKE_SECONDS", 1.0)
    with clock.stopped(guarded.prefill):
        stalled = [cleanup.enter_context(Wire.to(guarded.prefill.address)) for _ in range(4)]
        stalled[1].write(MAGIC[:3])
        stalled[2].write(preamble())
        assert stalled[3].prove(SECRET)
        stalled[3].write(framed(Hello("a1", reserved_address, 1.0, (guarded.prefill.route,))))
    for wire in stalled:
        assert messages.encode("Welcome") not in wire.last_words()
    eventually(lambda: guarded.prefill.holdings() == before)
    guarded.prefill.patch("fsmkv.runtime.negotiation.HANDSHAKE_SECONDS", PATIENCE)


def test_a_crowd_of_stalled_connections_is_bounded_and_locks_no_peer_out(guarded, new_node, cleanup):
    guarded.prefill.patch("fsmkv.runtime.negotiation.HANDSHAKE_SECONDS", 600)
    guarded.prefill.patch("fsmkv.runtime.negotiation.MAX_UNPROVED_CONNECTIONS", 100)
    before, memory = guarded.prefill.holdings(), guarded.prefill.run(resident.resident_bytes)
    crowd = [cleanup.enter_context(Wire.to(guarded.prefill.address)) for _ in range(500)]
    assert crowd[399].last_words() == b""
    eventually(lambda: guarded.prefill.holdings().descriptors <= before.descriptors + 100)
    assert guarded.prefill.run(resident.resident_bytes) - memory < 16 << 20
    newcomer = Pair(guarded.prefill, new_node(secret=SECRET))
    newcomer.assert_works()
    newcomer.decode.close()
    guarded.prefill.await_links(1)


def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def test_a_crowd_of_stalled_connections_cannot_take_all_of_the_processs_descriptors(
    new_process, new_node, cleanup
):
    prefill = new_process()
    prefill.run(limit_descriptors, 256)
    prefill.patch("fsmkv.runtime.negotiation.HANDSHAKE_SECONDS", 600)
    pair = Pair(prefill.start(), new_node())
    crowd = [cleanup.enter_context(Wire.to(prefill.address)) for _ in range(300)]
    assert crowd[0].last_words() == b""
    pair.assert_works()


def lack_buffers_for_one_connection():
    accept = descriptors.accept

    def fail(_):
        descriptors.accept = accept
        raise OSError(errno.ENOBUFS, os.strerror(errno.ENOBUFS))

    descriptors.accept = fail


def test_a_stalled_connection_makes_room_when_the_kernel_is_short_of_memory(new_process, new_node, cleanup):
    prefill = new_process()
    prefill.patch("fsmkv.runtime.negotiation.HANDSHAKE_SECONDS", 600)
    pair = Pair(prefill.start(), new_node())
    stalled = cleanup.enter_context(Wire.to(prefill.address))
    Pair(prefill, new_node()).assert_works()  # which was accepted after the stalled one
    prefill.run(lack_buffers_for_one_connection)
    pair.assert_works()
    assert stalled.last_words() == b""


@pull_only
def test_strangers_cannot_flood_the_log(pair):
    pair.prefill.patch("fsmkv.runtime.negotiation.SECONDS_BETWEEN_WARNINGS", 600)
    for _ in range(200):
        with Wire.to(pair.prefill.address) as wire:
            wire.write(b"GET / HTTP/1.1\r\n\r\n")
            wire.last_words()
    assert pair.prefill.logged().count("refused") == 1


def listening_addresses():
    """Of this process's TCP sockets, as the kernel spells them."""
    ours = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours]


@built_in_only
def test_an_engine_listens_on_loopback_alone_by_default(new_process, new_node, route):
    node = new_process()
    node.address = node.run(resident.start)
    Pair(node, new_node()).assert_works()
    host, port = node.address.split(":")
    loopback = int.from_bytes(socket.inet_aton("127.0.0.1"), sys.byteorder)
    assert host == "127.0.0.1"
    assert node.run(listening_addresses) == [f"{loopback:08X}:{int(port):04X}"]


def refuse_to_bind(*_):
    raise AssertionError("it went as far as to bind")


def test_any_other_address_is_refused_without_a_decision_on_the_secret(transport, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", refuse_to_bind)
    for listen in ("0.0.0.0:0", "[::]:0"):
        with pytest.raises(Error, match="secret"):
            fsmkv.Engine(listen=listen, advertise="127.0.0.1", transport=transport)


def test_nothing_that_handles_a_peers_bytes_can_unpickle_or_evaluate_them():
    package = Path(fsmkv.__file__).parent
    names = set()
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] in ("cli", "testing"):  # the engine cannot import these
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names |= {getattr(node, "module", None), *(alias.name for alias in node.names)}
            elif isinstance(node, ast.Name):
                names.add(node.id)
    assert "msgspec" in names
    assert not names & {"pickle", "marshal", "shelve", "multiprocessing", "eval", "exec"}
