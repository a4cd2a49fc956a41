"""The atomics that every shared word goes through."""

import mmap
import os
import threading

import pytest

from fsmkv.native import HeartbeatMonitor, HeartbeatSender, Words


@pytest.fixture
def words():
    return Words(mmap.mmap(-1, 64))


def test_words_keep_their_extremes_and_leave_their_neighbours_alone(words):
    words.store32(4, -(2**31))
    words.store64(8, 2**64 - 1)
    assert [words.load32(0), words.load32(4), words.load64(8), words.load32(16)] == [
        0,
        -(2**31),
        2**64 - 1,
        0,
    ]
    assert not words.compare_and_swap32(4, 0, 1)
    assert words.compare_and_swap32(4, -(2**31), -1)
    assert words.load64(0) == 0xFFFF_FFFF_0000_0000


@pytest.mark.parametrize(
    ("method", "arguments", "problem"),
    [
        ("load32", (64,), "outside"),
        ("load64", (60,), "outside"),
        ("store64", (-8, 0), "outside"),
        ("load64", (4,), "not aligned"),
        ("select64", (0, 8, 9, 1), "outside"),
        ("wake", (2,), "not aligned"),
        ("wait", (64, 0, 0.0), "outside"),
        ("wait", (0, 0, float("nan")), "not a number"),
        ("store32", (0, 2**31), "does not fit"),
        ("compare_and_swap64", (0, 0, -1), "negative"),
        ("store32", (0,), "expected 2"),
    ],
)
def test_a_bad_access_is_refused(words, method, arguments, problem):
    with pytest.raises((ValueError, OverflowError, TypeError), match=problem):
        getattr(words, method)(*arguments)
    assert words.load64(0) == 0


def test_read_only_memory_can_only_be_read():
    words = Words(mmap.mmap(-1, 8, access=mmap.ACCESS_READ))
    assert words.load64(0) == 0
    with pytest.raises(ValueError, match="read-only"):
        words.compare_and_swap32(0, 0, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_lose_no_increment(words):
    child = os.fork()
    for _ in range(100_000):
        while not words.compare_and_swap64(0, count := words.load64(0), count + 1):
            pass
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    assert words.load64(0) == 200_000


def test_a_wait_ends_on_a_wake_a_timeout_or_another_value(words):
    assert words.wait(0, 1, 60.0)
    assert not words.wait(0, 0, 0.001)
    woken = []
    sleeper = threading.Thread(target=lambda: woken.append(words.wait(0, 0, 60.0)))
    sleeper.start()
    while not words.wake(0):
        pass
    sleeper.join()
    assert woken == [True]


def test_a_heartbeat_sender_and_a_monitor_check_every_offset_and_time(words):
    for mistake in (
        lambda: HeartbeatSender(words, 64, 0, 0, 0.001),
        lambda: HeartbeatSender(words, 0, 4, 0, 0.001),
        lambda: HeartbeatSender(words, 0, 8, 0, float("nan")),
        lambda: HeartbeatMonitor(words, 0, 8, 16, (24, 64), 0.001, 0.02),
        lambda: HeartbeatMonitor(words, 0, 8, 16, (24,) * 129, 0.001, 0.02),
        lambda: HeartbeatMonitor(words, 0, 8, 16, (), 0.001, 0.02).wait(-1, 0, 0),
    ):
        with pytest.raises(ValueError, match=r"outside|aligned|duration|too many"):
            mistake()


def test_a_monitor_reports_a_word_that_stops_and_one_that_resumes(words):
    monitor = HeartbeatMonitor(words, 0, 8, 16, (24,), 0.001, 0.005)
    assert (monitor.wait(60, 0, 0), monitor.unchanged(), monitor.wait(0, 0, 0)) == (True, b"\1", False)
    words.store64(24, 1)
    assert (monitor.wait(60, 0, 0), monitor.unchanged()) == (True, b"\0")
