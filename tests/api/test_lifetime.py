"""Closing caches and engines, forking, and what an engine costs its process."""

import gc
import mmap
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

import fsmkv
from fsmkv import Error, Status
from fsmkv.handlers import dispatch
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of, scramble, tokens
from support.resident import progress_held_up


def run_script(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("/memfd:fsmkv-cache")


def test_a_cache_cannot_be_closed_while_in_use_or_used_once_closed(prefill):
    cache = scramble(prefill.allocate(LAYOUT, 1))
    view, saved = cache.layers[0], cache.layers[0].copy()
    offer = prefill.offer("k", cache, [0])
    with pytest.raises(Error, match="in use by 1 operation"):
        cache.close()
    offer.cancel()
    outcome_of(offer)
    cache.close()
    cache.close()
    with pytest.raises(Error, match="cache is closed"):
        prefill.offer("k", cache, [0])
    assert np.array_equal(view, saved), "a view outlives its cache"


def test_closing_a_cache_unmaps_it_in_the_peer(make_engine):
    prefill, decode = make_engine(transport="shm"), make_engine(transport="shm")
    target = decode.allocate(LAYOUT, 1)
    before = mapped_segments()
    for seed in range(20):
        source = scramble(prefill.allocate(LAYOUT, 1), seed)
        offer = prefill.offer("k", source, [0])
        assert outcome_of(decode.pull(prefill.address, "k", target, [0])).ok
        assert np.array_equal(tokens(source, [0]), tokens(target, [0]))
        outcome_of(offer)
        source.close()
    eventually(lambda: mapped_segments() <= before)


def test_close_cancels_what_is_open_on_both_sides(prefill, decode):
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)
    prefill.offer("k", source, [0], ready=False)
    pull = decode.pull(prefill.address, "k", target, [0])
    eventually(lambda: pull.state == "MATCHED")
    prefill.close()
    assert [outcome.status for outcome in prefill.poll(PATIENCE, at_least=2)] == [Status.CANCELLED]
    assert "its engine was closed" in outcome_of(pull).reason
    assert (prefill.stats()["open"], prefill.stats()["links"]) == (0, 0)
    for call in (
        lambda: prefill.offer("k", source, [0]),
        lambda: prefill.allocate(LAYOUT, 1),
        lambda: prefill.refuse("k"),
    ):
        with pytest.raises(Error, match="the engine is closed"):
            call()
    source.close()


def test_a_drain_lets_open_work_finish_and_then_returns(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 1)), decode.allocate(LAYOUT, 1)
    offer = prefill.offer("k", source, [0])
    closer = threading.Thread(target=prefill.close, args=(100,))
    closer.start()
    assert offer.wait(0.1) is None
    assert outcome_of(decode.pull(prefill.address, "k", target, [0])).ok
    closer.join(PATIENCE)
    assert not closer.is_alive()
    assert offer.outcome.ok


def test_close_wakes_a_thread_that_polls(prefill):
    poller = threading.Thread(target=prefill.poll, args=(None,))
    poller.start()
    prefill.close()
    poller.join(PATIENCE)
    assert not poller.is_alive()


def test_a_bug_in_the_core_fails_every_operation_and_says_so(monkeypatch, caplog):
    with fsmkv.Engine() as engine:
        cache = engine.allocate(LAYOUT, 1)
        offer = engine.offer("k", cache, [0])
        assert offer.state != "ENDED"
        monkeypatch.setattr(dispatch, "_ON_EVENT", {})
        with pytest.raises(KeyError):
            engine.refuse("other")
        assert outcome_of(offer).status is Status.FAILED
        with pytest.raises(Error, match="the engine stopped after KeyError"):
            engine.offer("k", cache, [0])
    assert "The engine has stopped" in caplog.text


def end(engine, status):
    if status is Status.FAILED:
        engine._service.abort(KeyError("a bug"))
    engine.close()


@pytest.mark.parametrize("call_is_first", [False, True])
@pytest.mark.parametrize("status", [Status.CANCELLED, Status.FAILED], ids=["close", "bug"])
def test_a_call_that_has_returned_has_an_outcome_though_the_engine_ends_at_once(status, call_is_first):
    with fsmkv.Engine() as engine:
        cache = engine.allocate(LAYOUT, 1)
        with progress_held_up(engine) as later:
            if not call_is_first:
                later(end, engine, status)
            offer = engine.offer("k", cache, [0])
            later(end, engine, status)
        assert outcome_of(offer).status is status
    assert (engine.poll(), engine.stats()["open"]) == ([], 0)


def test_an_allocation_that_close_overtakes_leaves_no_segment(monkeypatch):
    before = mapped_segments()
    with fsmkv.Engine() as engine:
        add_cache = engine._service.add_cache
        monkeypatch.setattr(engine._service, "add_cache", lambda *given: engine.close() or add_cache(*given))
        with pytest.raises(Error, match="the engine is closed"):
            engine.allocate(LAYOUT, 1)
    gc.collect()
    assert mapped_segments() <= before


def test_closed_engines_leave_no_descriptor_thread_or_segment(transport):
    script = """
        import gc, os, socket, sys, time, fsmkv
        def census():
            gc.collect()
            segments = open("/proc/self/maps").read().count("/memfd:fsmkv-")
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), segments
        def serve():
            layout = fsmkv.Layout(2, 2, 8, "float16", 4)
            with fsmkv.Engine(transport=sys.argv[1]) as p, fsmkv.Engine(transport=sys.argv[1]) as d:
                d.fileno()
                p.offer("k", p.allocate(layout, 1), [0])
                assert d.pull(p.address, "k", d.allocate(layout, 1), [0]).wait(20).ok
                d.pull(p.address, "open", d.allocate(layout, 1), [0])
                d.link(f"127.0.0.1:{mute.getsockname()[1]}")
        mute = socket.create_server(("127.0.0.1", 0))
        before = census()
        for _ in range(20):
            serve()
        deadline = time.monotonic() + 20  # a joined thread stays listed for a moment
        while census() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        print(census() == before)
    """
    assert run_script(script, transport) == "True\n"


def test_an_interpreter_can_exit_with_transfers_open(transport):
    script = """
        import sys, fsmkv
        layout = fsmkv.Layout(4, 8, 128, "float16", 64)
        p, d = fsmkv.Engine(transport=sys.argv[1]), fsmkv.Engine(transport=sys.argv[1])
        d.link(p.address, timeout=60).wait()
        p.offer("k", p.allocate(layout, 128), range(128))
        d.pull(p.address, "k", d.allocate(layout, 128), range(128))
        print("leaving")
    """
    assert run_script(script, transport) == "leaving\n"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_childs_calls_raise_and_the_parent_goes_on(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 1)), decode.allocate(LAYOUT, 1)
    offer = prefill.offer("k", source, [0])
    assert outcome_of(decode.link(prefill.address, timeout=PATIENCE)).ok
    calls = [prefill.poll, prefill.stats, prefill.fileno, offer.wait, offer.cancel, source.close]
    calls += [lambda: prefill.offer("other", source, [0]), lambda: prefill.allocate(LAYOUT, 1)]
    if (child := os.fork()) == 0:
        status = 1
        try:
            for call in calls:
                with pytest.raises(Error, match="after a fork"):
                    call()
            prefill.close()
            with fsmkv.Engine() as fresh:
                status = 0 if outcome_of(fresh.link(prefill.address, timeout=PATIENCE)).ok else 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert outcome_of(decode.pull(prefill.address, "k", target, [0])).ok
    assert np.array_equal(tokens(source, [0]), tokens(target, [0]))


@pytest.mark.slow
def test_a_forked_child_does_not_hide_its_parents_death(decode, transport):
    script = """
        import os, sys, fsmkv
        engine = fsmkv.Engine(transport=sys.argv[1])
        engine.link(sys.argv[2], timeout=60).wait()
        if os.fork() == 0:
            print(engine.address, flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script), transport, decode.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        pull = decode.pull(parent.stdout.readline().strip(), "k", decode.allocate(LAYOUT, 1), [0])
        parent.kill()
        assert "process has ended" in outcome_of(pull).reason


def test_a_forked_child_has_none_of_a_peers_memory_and_keeps_its_own_views():
    script = """
        import os, sys, warnings, fsmkv
        def shared():
            lines = [line.split() for line in open("/proc/self/maps") if "fsmkv-" in line]
            return [line[1] for line in lines if line[1].endswith("s")]
        warnings.simplefilter("ignore", DeprecationWarning)
        layout = fsmkv.Layout(2, 2, 8, "uint8", 4)
        with fsmkv.Engine() as p, fsmkv.Engine() as d:
            target = d.allocate(layout, 1)
            p.offer("k", source := p.allocate(layout, 1), [0])
            assert d.pull(p.address, "k", target, [0]).wait(20).ok
            assert "r--s" in shared()
            if os.fork() == 0:
                print(shared())
                target.layers[0][...] = 7
                sys.exit()
            print(os.wait()[1], target.layers[0].min())
    """
    assert run_script(script) == "['rw-s', 'rw-s']\n0 7\n"


def test_a_forked_child_does_not_unmap_what_has_taken_the_place_of_a_peers_memory():
    script = """
        import ctypes, mmap, os, numpy as np
        from fsmkv import native
        peers = np.frombuffer(native.Mapping(-1, 4096, False), "u1")
        if os.fork() == 0:
            place, fixed = peers.ctypes.data, 0x10 | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            ctypes.CDLL(None).mmap(*map(ctypes.c_long, (place, 4096, mmap.PROT_READ, fixed, -1, 0)))
            del peers
            os._exit(ctypes.c_char.from_address(place).value[0])
        print(os.wait()[1])
    """
    assert run_script("import warnings; warnings.simplefilter('ignore')" + textwrap.dedent(script)) == "0\n"


def test_a_peer_can_neither_write_a_segment_nor_resize_it(make_engine):
    engine = make_engine(transport="shm")
    _cache = engine.allocate(LAYOUT, 1)
    (memory,) = engine._service._copy_engine.memory.caches.values()
    with pytest.raises(PermissionError):
        mmap.mmap(memory.segment.fileno(), 0)
    with open(f"/proc/self/fd/{memory.segment.fileno()}", "r+b") as reopened:
        for size in 0, 2 * LAYOUT.block_bytes:
            with pytest.raises(PermissionError):
                reopened.truncate(size)


@pytest.mark.slow
@pytest.mark.parametrize("records", [False, True])
def test_an_idle_engine_does_not_wake(transport, records, tmp_path):
    script = """
        import glob, sys, time, fsmkv
        def wakes():
            statuses = [open(path).read() for path in glob.glob("/proc/self/task/*/status")]
            return sum(int(s.split("voluntary_ctxt_switches:")[1].split()[0]) for s in statuses[1:])
        layout = fsmkv.Layout(2, 2, 8, "float16", 4)
        p, d = (fsmkv.Engine(transport=sys.argv[1], lease=1000, record=it or None) for it in sys.argv[2:])
        p.offer("kept", p.allocate(layout, 1), [0], keep=True)
        p.offer("k", p.allocate(layout, 1), [0])
        d.pull(p.address, "k", d.allocate(layout, 1), [0]).wait()
        for _ in range(20):  # its threads may take a while to be run, and so to come to rest
            before = wakes()
            time.sleep(1)
            if not (woken := wakes() - before):
                break
        print(woken)
    """
    paths = [str(tmp_path / name) if records else "" for name in "pd"]
    assert run_script(script, transport, *paths) == "0\n"


@pytest.mark.slow
@pytest.mark.not_under_sanitizers
@pytest.mark.parametrize("memory", ["allocated", "registered"])
def test_a_gibibyte_in_small_pieces_takes_under_100_mib_beyond_the_caches(transport, memory):
    script = """
        import sys, threading, time, numpy as np, fsmkv
        def private_mib():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) / 1024
        layout, count = fsmkv.Layout(16, 8, 128, "float16", 16), 1024
        p, d = fsmkv.Engine(transport=sys.argv[1]), fsmkv.Engine(transport=sys.argv[1])
        if sys.argv[2] == "allocated":
            source = p.allocate(layout, count)
        else:
            source = p.register(layout, np.ones((16, count, 2, 8, 16, 128), "f2"))
        target = d.allocate(layout, count, order="NHD")
        caches_mib = 1024 * ((sys.argv[1] == "tcp") + (sys.argv[1] == "tcp" or sys.argv[2] == "registered"))
        p.offer("k", source, range(count))
        pull, peak = d.pull(p.address, "k", target, range(count)), 0
        while pull.wait(0.005) is None:
            peak = max(peak, private_mib())
        print(pull.outcome.nbytes, peak - caches_mib)
    """
    nbytes, both_engines_mib = run_script(script, transport, memory).split()
    assert int(nbytes) == 1 << 30
    assert 0 < float(both_engines_mib) < 100


def test_a_dropped_cache_is_closed_once_its_operations_have_ended(prefill, decode):
    memories, target = prefill._service._copy_engine.memory.caches, decode.allocate(LAYOUT, 1)
    for _ in range(20):
        prefill.allocate(LAYOUT, 1)
    source = scramble(prefill.allocate(LAYOUT, 1))
    expected, views, offer = tokens(source, [0]), source.layers, prefill.offer("k", source, [0])
    del source
    eventually(lambda: len(memories) == 1)
    assert outcome_of(decode.pull(prefill.address, "k", target, [0])).ok
    assert outcome_of(offer).ok
    eventually(lambda: not memories)
    assert (tokens(target, [0]) == expected).all()
    assert (views[0][0] == expected[0]).all()
