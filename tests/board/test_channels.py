"""What only the board in C has: framing, heartbeats, and the limits that keep a peer's faults to its link."""

import contextlib
import random
import re
import socket
from pathlib import Path

import pytest
from board.rig import HEADER_BYTES, Rig, framed
from board.twins import CACHES, LAYERS, POOLS
from msgspec.structs import replace

from fsmkv.entities import effects, events, limits
from fsmkv.entities import messages as m
from fsmkv.layout import extent, layout
from fsmkv.runtime import connection
from fsmkv.testing import board as twin

CACHE, OFFER, KIB = 2, 4, 1 << 10
WANT = m.Want(1, "key", 0, 1)
PORTION = m.Portion(0, (0, 1, 2), 0, 2, 0, 4, 4, (0, 1, 2, 3))
BLOCK_BYTES = CACHES[CACHE].layout.block_bytes


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda caches=LAYERS, **limits: stack.enter_context(contextlib.closing(Rig(caches, **limits)))


@pytest.fixture
def rig(make_rig):
    return make_rig()


def granted(blocks):
    return (m.GrantedExtent(CACHE, blocks, 0, None, ()),)


def source(blocks=bytes(4), marks=()):
    return (effects.PublishedExtent(CACHE, blocks, 0, None, marks, ends=marks or (len(blocks),)),)


def publish(rig, *, blocks=1, aux=b"", turns=0, final=True):
    """Returns the grant for `WANT`."""
    rig.carry_out(effects.Publish(OFFER, WANT.key, turns, source(bytes(4 * blocks)), final, aux))
    return m.Grant(WANT.pull, granted(bytes(4 * blocks)), final, aux)


def kinds(news):
    return [type(event) for event in news]


def assert_another_link_is_served(rig):
    other = rig.connect(99)
    other.say(WANT)
    assert kinds(other.answers()) == [m.Grant]


# Framing.


def test_messages_may_be_split_at_any_byte(rig):
    grant, peer = publish(rig), rig.connect(1)
    data = framed(WANT, m.Retract(7), m.Confirm(WANT.pull, 5))
    splits = [[data[:cut], data[cut:]] for cut in range(1, len(data))]
    for parts in [*splits, [bytes([byte]) for byte in data]]:
        for part in parts:
            peer.write(part)
        assert peer.answers() == [grant, m.Confirmed(WANT.pull)]
        assert kinds(rig.news()) == [events.Found, events.Received, events.Committed]


def test_a_message_may_be_longer_than_a_read(rig):
    long = m.Grant(1, granted(bytes(4)), True, random.Random(0).randbytes(300 * KIB))
    rig.connect(1).say(m.Notice(), long, m.Notice())
    assert [event.message for event in rig.news()] == [m.Notice(), long, m.Notice()]


def test_a_flipped_bit_anywhere_ends_the_link_and_nothing_after_it_is_heard(rig):
    publish(rig)
    for at in range(len(framed(WANT))):
        spoiled = bytearray(framed(WANT))
        spoiled[at] ^= 1 << at % 8
        peer = rig.connect(1)
        peer.write(framed(m.Notice()) + spoiled + framed(WANT))
        peer.say(WANT)
        before, broke = rig.news()
        assert before == events.Received(1, m.Notice())
        assert broke.is_corrupt
        assert peer.answers() == []
        rig.disconnect(1)
    assert_another_link_is_served(rig)


def test_a_message_over_the_limit_is_refused_at_its_header(make_rig):
    rig = make_rig(max_message_bytes=len(m.encode(WANT)))
    peer = rig.connect(1)
    peer.say(WANT)
    peer.write(framed(m.encode(WANT) + b"\0")[:HEADER_BYTES])
    fitted, broke = rig.news()
    assert fitted == events.Received(1, WANT)
    assert broke.is_violation
    assert "over the limit" in broke.cause


def test_last_words_come_before_the_end_of_the_stream(rig):
    peer = rig.connect(1)
    peer.control.sendall(framed(m.Notice()) + framed(WANT)[:-1])
    peer.hang_up()
    assert kinds(rig.news()) == [events.Received, events.LinkBroke]


def test_long_grants_have_the_right_checksum_whatever_each_reader_knows(rig):
    first, more, last, aux = (random.Random(seed).randbytes(68 * KIB) for seed in range(4))
    rig.carry_out(effects.Publish(OFFER, WANT.key, 0, source(first), False, aux))
    peer = rig.connect(1)
    peer.say(WANT, replace(WANT, pull=2, follows=False))
    rig.carry_out(effects.Extend(OFFER, source(more), False, b""))
    peer.say(replace(WANT, pull=3))
    rig.carry_out(effects.Extend(OFFER, source(last[:4]), False, b""))  # which fits, so the blob stays
    peer.say(replace(WANT, pull=4))
    rig.carry_out(effects.Extend(OFFER, source(last[4:]), True, aux))
    grants = peer.answers()
    for pull in 1, 2, 3, 4:
        own = [grant for grant in grants if grant.pull == pull]
        assert b"".join(grant.sources[0].blocks for grant in own) == first + more + last
        assert own[0].aux == own[-1].aux == aux


def test_a_disconnect_gives_what_is_still_to_be_sent(rig):
    rig.connect(1)
    rig.board.put(1, m.encode(m.Notice()))
    assert rig.disconnect(1) == framed(m.Notice())


# Without the core.


def test_the_thread_answers_and_announces_by_itself(rig):
    grant, peer = publish(rig), rig.connect(1)
    peer.control.sendall(framed(WANT))
    assert kinds(rig.next_news()) == [events.Found]
    assert peer.answers() == [grant]


def test_a_ping_is_always_answered_and_a_beat_only_after_silence(rig):
    peer = rig.connect(1)

    def is_answered(beat):
        peer.say(beat)
        assert rig.news() == [events.Received(1, beat)]
        return peer.answers() == [m.Beat()]

    assert [is_answered(m.Beat()) for _ in range(4)] == [False, True, False, True]
    assert [is_answered(m.Ping()) for _ in range(2)] == [True, True]
    assert not is_answered(m.Beat())
    rig.board.put(1, m.encode(m.Notice()))
    rig.board.flush(1)
    assert peer.answers() == [m.Notice()]
    assert not is_answered(m.Beat())


# Faulty peers.


@pytest.mark.parametrize("message", [m.Notice(), m.Ping(), m.Follow(WANT.pull)], ids=repr)
def test_a_flood_is_read_no_further_until_the_core_has_heard_it(make_rig, message):
    rig = make_rig(max_unheard_bytes=KIB)
    publish(rig)
    peer = rig.connect(1)
    peer.say(WANT)
    peer.say(*[message] * 100)
    peer.say(m.Retract(7))
    assert peer.boards_control.recv(KIB, socket.MSG_PEEK | socket.MSG_DONTWAIT) == framed(m.Retract(7))
    assert_another_link_is_served(rig)
    assert events.Received(1, m.Retract(7)) not in rig.news()
    assert rig.next_news() == [events.Received(1, m.Retract(7))]


def test_a_peer_that_leaves_too_many_answers_unread_is_cut_off(make_rig):
    rig = make_rig(max_backlog_bytes=16 * KIB)
    publish(rig, aux=bytes(900))
    rig.connect(1).say(*(replace(WANT, pull=pull) for pull in range(100)))
    *found, broke = rig.news()
    assert set(kinds(found)) == {events.Found}
    assert len(found) < 100
    assert "unread" in broke.cause
    assert_another_link_is_served(rig)


def test_shared_bytes_may_pile_up_for_a_peer_that_reads(make_rig):
    rig = make_rig(max_backlog_bytes=16 * KIB)
    grant, peer = publish(rig, aux=bytes(1024 * KIB)), rig.connect(1)
    peer.say(WANT)
    rig.carry_out(effects.Unpublish(OFFER))  # The backlog keeps the bytes.
    assert peer.answers() == [grant]
    assert kinds(rig.news()) == [events.Found, events.Unpublished]


def test_a_peer_that_stalls_beneath_shared_bytes_is_cut_off(make_rig):
    rig = make_rig(max_backlog_bytes=16 * KIB, stall_seconds=0.01)
    publish(rig, aux=bytes(8 * 1024 * KIB))
    rig.connect(1).control.sendall(framed(WANT))
    news = rig.next_news()
    found, broke = news if len(news) == 2 else news + rig.next_news()
    assert type(found) is events.Found
    assert "unread" in broke.cause


def test_a_second_peers_decline_does_not_let_the_firsts_want_overtake(rig):
    publish(rig, turns=3)
    first, second = rig.connect(1), rig.connect(2)
    first.say(m.Decline(WANT.key))
    assert_another_link_is_served(rig)
    second.say(m.Decline(WANT.key))
    first.say(WANT)
    assert rig.news()[-1] == events.Received(1, WANT)
    assert first.answers() == []


@pytest.mark.parametrize("absence", ["a decline on its other link", "a forfeit"])
def test_only_an_absent_peers_want_is_left_to_the_core(rig, absence):
    publish(rig, turns=3)
    link, other_link = rig.connect(1, engine=7), rig.connect(2, engine=7)
    if absence == "a forfeit":
        rig.carry_out(effects.Forfeit(OFFER, 0, 1, 0, peer=7))
    else:
        other_link.say(m.Decline(WANT.key))
    link.say(WANT)
    assert rig.news()[-1] == events.Received(1, WANT)
    assert link.answers() == []
    assert_another_link_is_served(rig)


# Sends.

BLOCKS_TO_FILL_A_SOCKET = 1 << 14


def stall_the_stream(rig, peer, *, turns=0):
    """With a send that is longer than the socket's buffer. Later ones wait behind its frame."""
    publish(rig, blocks=BLOCKS_TO_FILL_A_SOCKET, turns=turns)
    peer.boards_data.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * KIB)
    peer.say(WANT, m.Fetch(WANT.pull, 7, (replace(PORTION, end=4 * BLOCKS_TO_FILL_A_SOCKET),)))
    assert kinds(rig.news()) == [events.Found, events.Sending]


def test_a_fetch_beyond_a_readers_share_of_sends_is_left_to_the_core(rig):
    stall_the_stream(rig, peer := rig.connect(1))
    peer.say(*[m.Fetch(WANT.pull, 8, (PORTION,))] * limits.MAX_SENDS_A_READER)
    assert kinds(rig.news()) == [*[events.Sending] * (limits.MAX_SENDS_A_READER - 1), events.Received]


def test_a_peer_that_fetches_for_many_pulls_but_never_reads_is_cut_off(make_rig):
    rig = make_rig(max_backlog_bytes=128 * KIB, max_unheard_bytes=16 * KIB)
    stall_the_stream(rig, peer := rig.connect(1))
    news = []
    for pull in range(2, 50):  # Each send holds a list of 4 KiB.
        peer.say(replace(WANT, pull=pull), m.Fetch(pull, 8, (replace(PORTION, end=4 * KIB),)))
        peer.answers()
        news += rig.news()
    assert type(news[-1]) is events.LinkBroke
    assert "unread" in news[-1].cause
    assert_another_link_is_served(rig)


def test_sends_that_have_been_read_do_not_count_against_a_peer(make_rig):
    rig = make_rig(max_backlog_bytes=4 * KIB, max_unheard_bytes=2 * KIB)
    publish(rig)
    peer = rig.connect(1)
    peer.say(WANT)
    rig.news()
    for _ in range(64):
        peer.say(m.Fetch(WANT.pull, 8, (PORTION,)))
        peer.receive(8, BLOCK_BYTES)
        assert kinds(rig.news()) == [events.Sending]


@pytest.mark.parametrize("ending", ["unpublished", "committed", "board closed"])
def test_a_send_needs_nothing_of_its_offer(rig, ending):
    stall_the_stream(rig, peer := rig.connect(1), turns=1)
    match ending:
        case "unpublished":
            rig.carry_out(effects.Unpublish(OFFER))
        case "committed":
            peer.say(m.Confirm(WANT.pull, 0))
        case _:
            rig.board.close()
    sent = peer.receive(7, BLOCKS_TO_FILL_A_SOCKET * BLOCK_BYTES)
    assert sent == b"".join(view[0].tobytes() * BLOCKS_TO_FILL_A_SOCKET for view in POOLS[CACHE].views)
    assert rig.ended_jobs() == [(twin.FIRST_JOB, 0)]


def test_a_fetch_from_a_cache_that_is_not_in_host_memory_is_left_to_the_core(make_rig):
    publish(rig := make_rig({}))
    rig.connect(1).say(WANT, fetch := m.Fetch(WANT.pull, 8, (PORTION,)))
    assert rig.news()[-1] == events.Received(1, fetch)


# What is written in both languages.


def c_source(name):
    return (Path(__file__).parents[2] / "fsmkv/native" / name).read_text()


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "MAX_RANKS": layout.MAX_RANKS,
        "MAX_LAYERS": layout.MAX_LAYERS,
        "MAX_AXIS": layout.MAX_AXIS,
        "MAX_TOKEN": extent.MAX_TOKEN,
        "MAX_NUMBER": m.Number.__metadata__[0].le,
        "MAX_CACHES": limits.MAX_CACHES_AN_OPERATION,
        "MAX_PORTIONS": limits.MAX_PLANS_A_FETCH,
        "MAX_TURNS": limits.MAX_RECEIVERS,
        "MAX_SENDS": limits.MAX_SENDS_A_READER,
    }.items(),
)
def test_a_limit_in_c_is_the_one_in_python(name, value):
    number, shift = re.search(rf"\b{name} = (\w+?)(?:ull)?(?: << (\d+))?[,; ]", c_source("offers.c")).groups()
    named = {"INT32_MAX": (1 << 31) - 1, "INT64_MAX": (1 << 63) - 1}
    assert int(named.get(number, number)) << int(shift or 0) == value


def test_each_kind_of_notice_has_its_event():
    in_c = re.search(r"enum \{ (.*) \} NoticeKind", c_source("channels.h"))[1].split(", ")
    in_python = [make.__name__.strip("_").upper() for make in connection.EVENT_FOR_A_NOTICE]
    assert in_c == ["MESSAGE", *in_python[1:]]
