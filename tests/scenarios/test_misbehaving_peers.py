"""A peer that has passed the handshake breaks the protocol. It loses its link, and nobody else suffers."""

import os
import pickle
import re
import socket

import attrs
import msgspec
import numpy as np
import pytest

from fsmkv import Status
from fsmkv.entities import limits
from fsmkv.entities import messages as m
from fsmkv.layout.extent import Geometry
from support import resident
from support.contents import LAYOUT
from support.frames import delimiter, frame
from support.pairs import RECEIVED, SENT, Pair, ends, succeed
from support.scripted import framed, header

AXES = (0, 1, 2, 3)
CACHE = Geometry(2, LAYOUT, 16, AXES)
ALL_OF_IT = m.Portion(0, (0, 1, 2, 3), 0, 4, 0, 48, 16, AXES)
PAYLOAD_BYTES = 3 * LAYOUT.block_bytes


def packed(*blocks):
    return np.array(blocks, "<u4").tobytes()


def granted(pull, *, final=True, **changes):
    source = m.GrantedExtent(CACHE.id, packed(0, 1, 2), 0, None, ())
    return m.Grant(pull, (msgspec.structs.replace(source, **changes),), final, b"")


def fetched(**changes):
    return m.Fetch(1, 77, (msgspec.structs.replace(ALL_OF_IT, **changes),))


def described(**changes):
    """Past the constructor's checks, as another implementation might."""
    return ["Describe", msgspec.structs.asdict(CACHE) | {"layout": attrs.asdict(LAYOUT) | changes}]


@pytest.fixture
def busy(new_node):
    """A pair with a transfer that is open throughout the test, and must then succeed."""
    pair = Pair(new_node(), new_node())
    target = pair.decode.target()
    sending, receiving = pair.send("bystander"), pair.receive("bystander", cache=target, ready=False)
    receiving.await_state("MATCHED")
    yield pair
    for node in (pair.prefill, pair.decode):
        node.await_links(1)
    receiving.ready()
    succeed(sending, receiving)
    assert target.digest(RECEIVED) == pair.source.digest(SENT)
    pair.assert_works()


def assert_expelled(peer, node, case):
    """The peer is cut off, and the operator is told who it was and what it did."""
    peer.control.last_words()
    peer.close()
    node.await_logged(f"A link has ended: {peer.address}")
    assert re.search(f"{peer.address}: .*the peer sent .", node.logged()), case


@pytest.mark.parametrize(
    "data",
    [framed(m.Forget(5)), framed(b"\xc1"), header(limits.MAX_MESSAGE_BYTES + 1)],
    ids=["illegal", "undecodable", "oversize"],
)
def test_a_peer_that_is_cut_off_is_told_why(new_node, scripted_peer, data):
    peer = scripted_peer(new_node())
    peer.control.write(data)
    assert "the peer sent" in peer.hear(m.Goodbye).cause


def test_a_message_that_is_malformed_or_over_a_limit_costs_its_sender_the_link(busy, scripted_peer):
    cases = {
        "too long": header(limits.MAX_MESSAGE_BYTES + 1),
        "the longest length": header(0xFFFFFFFF),
        "empty": framed(b""),
        "an HTTP request": framed(b"GET / HTTP/1.1\r\n\r\n"),
        "cut short inside its frame": framed(m.encode(m.Want(1, "bystander", 0, 1))[:-3]),
        "with bytes left over": framed(m.encode(m.Beat()) + b"\0"),
        "nested without end": framed(b"\x92\xa4Beat" + b"\x91" * 100_000),
        "a count that nothing follows": framed(b"\x94\xa5Fetch\x01\x01\xdd\xff\xff\xff\xff"),
        "of an unknown kind": framed(["Teleport", 1]),
        "with a field missing": framed(["Want", 1]),
        "with a negative number": framed(m.Want(-1, "key", 0, 1)),
        "with too long a key": framed(m.Invite("k" * (limits.MAX_KEY_BYTES + 1))),
        "with a key that is not text": framed(b"\x92\xa6Invite\xa2\xff\xfe"),
        "with too much aux": framed(msgspec.structs.replace(granted(1), aux=bytes(limits.MAX_AUX_BYTES + 1))),
        "a rank beyond its group": framed(m.Want(1, "bystander", 2, 2)),
        "no ranks": framed(m.Want(1, "bystander", 0, 0)),
        "heads that its ranks cannot share": framed(described(tp=3)),
        "a layer beyond the model": framed(described(own_layers=[0, 1, 2, 9])),
        "blocks of no tokens": framed(described(block_tokens=0)),
        "an unknown dtype": framed(described(dtype="object")),
        "an axis twice": framed(m.Describe(msgspec.structs.replace(CACHE, axes=(0, 0, 1, 2)))),
        "a failure that is OK": framed(m.Reject("bystander", Status.OK, "")),
    }
    for case, data in cases.items():
        peer = scripted_peer(busy.prefill)
        peer.control.write(data)
        assert_expelled(peer, busy.prefill, case)


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_only_bytes(busy, scripted_peer, tmp_path):
    sprung = tmp_path / "sprung"
    payload = pickle.dumps(Tripwire(str(sprung)))
    for data in (payload, msgspec.msgpack.Ext(1, payload)):
        peer = scripted_peer(busy.prefill)
        peer.say(data)
        assert_expelled(peer, busy.prefill, "a pickle")
    assert not sprung.exists()


def test_a_message_out_of_turn_costs_its_sender_the_link(busy, scripted_peer):
    cases = {
        "a welcome from the dialer": [m.Welcome()],
        "a refusal from the dialer": [m.TurnAway(Status.LIMIT, "")],
        "one number for two pulls": [m.Want(1, "a", 0, 1), m.Want(1, "b", 0, 1)],
        "a fetch before any grant": [m.Want(1, "a", 0, 1), fetched()],
        "a confirmation before any grant": [m.Want(1, "a", 0, 1), m.Confirm(1, 0)],
        "one cache described twice": [m.Describe(CACHE), m.Describe(CACHE)],
        "an unknown cache forgotten": [m.Forget(5)],
        "too many caches": [
            m.Describe(msgspec.structs.replace(CACHE, id=n)) for n in range(limits.MAX_OPEN_CACHES + 1)
        ],
    }
    for case, said in cases.items():
        peer = scripted_peer(busy.prefill)
        peer.say(*said)
        assert_expelled(peer, busy.prefill, case)


def test_a_frame_that_is_never_finished_holds_up_nothing_and_ends_with_its_connection(busy, scripted_peer):
    peer = scripted_peer(busy.prefill)
    receiving = busy.prefill.pull(peer.address, "truncated", busy.prefill.target(), RECEIVED)
    memory = busy.prefill.run(resident.resident_bytes)
    peer.control.write(header(limits.MAX_MESSAGE_BYTES) + b"only the start")
    busy.assert_works()
    assert busy.prefill.run(resident.resident_bytes) - memory < limits.MAX_MESSAGE_BYTES / 2
    peer.control.socket.shutdown(socket.SHUT_WR)
    ends(receiving, Status.PEER_LOST, naming=peer.address)


def test_one_peer_cannot_end_or_confirm_anothers_pull_by_its_number(busy, scripted_peer):
    source, receiver = scripted_peer(busy.decode), scripted_peer(busy.prefill)
    for number in range(40):
        source.say(m.Confirmed(number), m.Ended(number, Status.FAILED, ""), granted(number))
        receiver.say(
            m.Confirm(number, 0), m.PullFailed(number, Status.FAILED, ""), m.Fetch(number, 1, (ALL_OF_IT,))
        )
    for peer, node in ((source, busy.decode), (receiver, busy.prefill)):
        node.refuse("last")
        peer.say(m.Want(99, "last", 0, 1))
        assert peer.hear(m.Ended | m.Confirmed).pull == 99
        assert node.stats()["open"] == 1
        peer.close()


def test_a_reader_gets_no_byte_outside_what_is_offered_and_written(busy, scripted_peer):
    cases = {
        "past the end": fetched(views=(0,), start=8, end=41),
        "before the start": fetched(views=(0,), start=7, end=40),
        "backwards": fetched(views=(0,), start=40, end=8),
        "far past the blocks": fetched(views=(0,), start=8, end=1 << 48),
        "a layer not yet written": fetched(views=(0, 2), start=8, end=40),
        "a layer beyond the model": fetched(views=(9,), start=8, end=40),
        "no layers": fetched(views=(), start=8, end=40),
        "a head too many": fetched(views=(0,), head=1, start=8, end=40),
        "a second cache": fetched(position=1, views=(0,), start=8, end=40),
        "an axis twice": fetched(views=(0,), start=8, end=40, axes=(0, 1, 1, 3)),
        "a confirmation while it is being written": m.Confirm(1, 0),
    }
    for case, request in cases.items():
        sending = busy.send(case, start=8, ready=False)
        sending.ready(layers=2, end=40)
        peer = scripted_peer(busy.prefill)
        peer.say(m.Want(1, case, 0, 1), request)
        assert [lane.last_words() for lane in peer.lanes] == [b"", b""], case
        assert_expelled(peer, busy.prefill, case)
        ends(sending, Status.PEER_LOST, naming="the peer sent")


def test_a_reader_that_fetches_without_reading_is_cut_off(busy, scripted_peer):
    source = busy.prefill.target(512)
    sending, peer = busy.send("greedy", range(512), cache=source), scripted_peer(busy.prefill)
    peer.say(m.Want(1, "greedy", 0, 1), *[fetched(end=512 * 16)] * (limits.MAX_SENDS_A_READER + 1))
    ends(sending, Status.PEER_LOST, naming="fetches at once")
    source.close()


def test_a_reader_that_confirms_without_reading_cannot_keep_the_blocks(busy, scripted_peer):
    source = busy.prefill.target(512)
    sending, peer = busy.send("hasty", range(512), cache=source), scripted_peer(busy.prefill)
    peer.say(m.Want(1, "hasty", 0, 1), fetched(end=512 * 16), m.Confirm(1, 0))
    ends(sending, Status.OK, Status.PEER_LOST)
    source.close()
    peer.close()


def test_a_source_whose_grant_does_not_add_up_writes_nothing(busy, scripted_peer):
    cases = {
        "a cache never described": lambda pull: [granted(pull, cache=99)],
        "a block past the pool": lambda pull: [granted(pull, blocks=packed(0, 1, 16))],
        "the highest block": lambda pull: [granted(pull, blocks=packed(0xFFFFFFFF))],
        "part of a block id": lambda pull: [granted(pull, blocks=b"\0\0\0")],
        "an end past its blocks": lambda pull: [granted(pull, end=49)],
        "an end before its start": lambda pull: [granted(pull, start=8, end=4)],
        "marks past its blocks": lambda pull: [granted(pull, final=False, marks=(49,) * 4)],
        "too few marks": lambda pull: [granted(pull, final=False, marks=(16,))],
        "a grant after the last": lambda pull: [granted(pull), granted(pull)],
        "a cache that is forgotten": lambda pull: [m.Forget(CACHE.id), granted(pull)],
        "success with no grant": lambda pull: [m.Confirmed(pull)],
        "success before the copy": lambda pull: [granted(pull), m.Confirmed(pull)],
        "an ending that is OK": lambda pull: [m.Ended(pull, Status.OK, "")],
    }
    for case, answer in cases.items():
        peer = scripted_peer(busy.decode)
        receiving = busy.decode.pull(peer.address, case, busy.target, RECEIVED)
        peer.say(m.Describe(CACHE), *answer(peer.hear(m.Want).pull))
        ends(receiving, Status.PEER_LOST, naming=["the peer sent", peer.address])
        assert_expelled(peer, busy.decode, case)
    assert busy.target.is_blank_outside()


def await_fetch(pair, peer, key):
    receiving = pair.decode.pull(peer.address, key, pair.target, RECEIVED)
    peer.say(m.Describe(CACHE), granted(peer.hear(m.Want).pull))
    return receiving, peer.hear(m.Fetch)


def test_a_data_frame_that_reaches_outside_its_request_writes_nothing(busy, scripted_peer):
    cases = {
        "a byte too long": (0, PAYLOAD_BYTES + 1),
        "a byte too late": (1, PAYLOAD_BYTES),
        "wrapping round": ((1 << 64) - 8, 16),
        "of no length": (0, 0),
        "of the longest length": (0, (1 << 64) - 1),
    }
    for case, (offset, length) in cases.items():
        peer = scripted_peer(busy.decode)
        receiving, fetch = await_fetch(busy, peer, case)
        peer.lanes[0].write(delimiter(fetch.tag, offset, length) + bytes(min(length, 1 << 16)))
        ends(receiving, Status.PEER_LOST)
        peer.close()
        busy.decode.await_links(1)
    assert busy.target.is_blank_outside()


def test_data_frames_that_nobody_asked_this_peer_for_are_discarded(busy, scripted_peer):
    asked, meddler = scripted_peer(busy.decode), scripted_peer(busy.decode)
    receiving, fetch = await_fetch(busy, asked, "asked for")
    for tag in range(fetch.tag + 10):
        meddler.lanes[0].write(frame(tag, 0, bytes(PAYLOAD_BYTES)))
    meddler.lanes[0].write(delimiter(0, 0, 0))  # illegal, so that its loss shows that all was read
    meddler.control.last_words()
    assert receiving.state == "COPYING"
    assert busy.target.is_blank_outside()
    asked.close()
    ends(receiving, Status.PEER_LOST)


def test_a_peers_words_cannot_forge_a_log_line_or_drive_a_terminal(busy, scripted_peer):
    peer = scripted_peer(busy.decode)
    receiving = busy.decode.pull(peer.address, "rude", busy.target, RECEIVED)
    peer.say(m.Ended(peer.hear(m.Want).pull, Status.FAILED, "one\nCRITICAL two\x1b[2J"))
    assert ends(receiving, Status.FAILED, naming="CRITICAL two").reason.isprintable()
    peer.close()


def test_a_topology_that_is_legal_but_not_the_offers_has_no_place_in_a_taken_turn(busy, scripted_peer):
    peer = scripted_peer(busy.prefill)
    peer.say(m.Want(1, "bystander", 5, 8), m.Want(2, "not on offer", 5, 8, waits=False))
    assert peer.hear(m.Ended | m.Grant).pull == 2
    assert busy.prefill.stats()["links"] == 2
    peer.close()
