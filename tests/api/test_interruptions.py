"""A signal's handler may run, and raise, at any point of any call. So may a finaliser, on any thread."""

import _signal
import asyncio
import contextlib
import dis
import gc
import itertools
import logging
import os
import random
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import fsmkv
from fsmkv import Error, Layout, Status, Transceiver
from support import resident
from support.contents import PATIENCE, eventually, outcome_of, scramble, tokens

LAYOUT = Layout(layers=2, kv_heads=1, head_dim=8, dtype="uint8", block_tokens=4)
CHECKED_AFTER = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
LANDMARKS = ("step", "_perform", "_deliver")  # While handlers are deferred, one point is as good as another.


class Interrupt(BaseException):
    pass


def press():
    raise Interrupt


class Interrupter:
    """Makes a call with a signal at its nth point, and gives its result, or None after an `Interrupt`.

    A point is where Python runs a handler: the start of one of fsmkv's functions, the end of a call, or a
    jump back. It runs none just before a function returns, where any result would be lost.
    """

    def __init__(self, point):
        self.points_left, self._last_opcodes, self._visited = point + 1, {}, set()

    def __call__(self, call, handler=press):
        self._installed = lambda *_: handler()
        before = signal.signal(signal.SIGUSR1, self._installed)
        gc.disable()  # A finaliser would swallow the interrupt.
        try:
            sys.settrace(self._trace)
            return call()
        except Interrupt:
            return None
        finally:
            sys.settrace(None)
            self._last_opcodes.clear()
            gc.enable()
            signal.signal(signal.SIGUSR1, before)

    def _is_deferring(self):
        return _signal.getsignal(signal.SIGUSR1) is not self._installed

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(fsmkv.__path__[0]):
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = not self._is_deferring(), False
        opcode, is_a_point = dis.opname[frame.f_code.co_code[frame.f_lasti]], event == "call"
        if event == "opcode":
            is_a_point = self._last_opcodes.get(frame) in CHECKED_AFTER or "BACKWARD" in opcode
            self._last_opcodes[frame] = opcode
        place = frame.f_code, frame.f_lasti
        if self._is_deferring():
            is_a_point = event == "call" and frame.f_code.co_name in LANDMARKS
        if is_a_point and opcode != "RETURN_VALUE" and place not in self._visited:
            self._visited.add(place)
            self.points_left -= 1
            if not self.points_left:
                sys.settrace(None)
                signal.raise_signal(signal.SIGUSR1)
        return self._trace


def at_every_point(check):
    for point in itertools.count():
        check(interrupter := Interrupter(point))
        if interrupter.points_left:
            break
    assert point >= 4


class Scene:
    """An engine with a peer, and an open operation that must never be disturbed."""

    def __init__(self, make_engine):
        self.engine, self.peer = make_engine(), make_engine()
        self.cache, self.far = self.engine.allocate(LAYOUT, 8), scramble(self.peer.allocate(LAYOUT, 2))
        self.peer.offer("k", self.far, [0, 1], keep=True)
        self.bystander = self.engine.offer("bystander", self.cache, [7], keep=True)
        assert outcome_of(self.engine.link(self.peer.address, timeout=PATIENCE)).ok

    def settle(self, caller):
        """The outcomes of all but the bystander."""
        eventually(lambda: self.engine.stats()["open"] == 1)
        return caller.poll()

    def require_whole(self):
        """Every block is free but the bystander's, and so is the key."""
        with pytest.raises(Error, match="'bystander' is still open"):
            self.engine.pull(self.peer.address, "k", self.cache, [7])
        self.engine.copy("k", self.cache, [4, 5], self.cache, [2, 3])
        self.engine.pull(self.peer.address, "k", self.cache, [0, 1])
        assert [outcome.ok for outcome in self.engine.poll(PATIENCE, at_least=2)] == [True, True]
        assert np.array_equal(tokens(self.cache, [0, 1]), tokens(self.far, [0, 1]))
        assert (self.bystander.outcome, self.engine.stats()["open"]) == (None, 1)

    def ended(self):
        return sum(self.engine.stats()["statuses"].values())


@pytest.fixture
def scene(make_engine, caplog):
    caplog.set_level(logging.ERROR, "fsmkv")
    return Scene(make_engine)


@pytest.fixture(params=["engine", "transceiver"])
def caller(request, scene):
    return scene.engine if request.param == "engine" else Transceiver(scene.engine, [scene.engine.address])


STARTS = {
    "offer": lambda on, scene: on.offer("k", scene.cache, [0, 1], timeout=0.001),
    "push": lambda on, scene: on.push(scene.peer.address, "k", scene.cache, [0, 1], timeout=0.001),
    "pull": lambda on, scene: on.pull(scene.peer.address, "k", scene.cache, [0, 1]),
    "expect": lambda on, scene: on.expect("k", scene.cache, [0, 1], start=1, timeout=0.001),
    "copy": lambda on, scene: on.copy("k", scene.cache, [0, 1], scene.cache, [2, 3]),
    "link": lambda _, scene: scene.engine.link(scene.peer.address, timeout=PATIENCE),
    "unlink": lambda _, scene: scene.engine.unlink([]),
}


@pytest.mark.parametrize(
    ("caller", "name"),
    [*(("engine", name) for name in STARTS), ("transceiver", "offer"), ("transceiver", "pull")],
    indirect=["caller"],
)
def test_a_call_has_happened_and_has_one_outcome_or_holds_nothing(scene, caller, name):
    counts = Counter()

    def check(interrupt):
        before = scene.ended()
        interrupt(lambda: STARTS[name](caller, scene))
        outcomes = scene.settle(caller)
        assert [outcome.kind for outcome in outcomes] == [name] * (scene.ended() - before)
        assert {outcome.status for outcome in outcomes} <= {Status.OK, Status.TIMEOUT}
        counts[len(outcomes)] += 1
        scene.require_whole()

    at_every_point(check)
    assert sorted(counts) == [0, 1]
    assert counts[1] > 1


def test_a_call_that_the_core_refuses_holds_nothing(scene):
    def check(interrupt):
        with contextlib.suppress(Error):
            interrupt(lambda: scene.engine.offer("bystander", scene.cache, [0, 1]))
        assert scene.settle(scene.engine) == []
        scene.require_whole()

    at_every_point(check)


def test_ready_has_added_its_blocks_for_the_core_and_for_later_calls_or_for_neither(scene):
    engine, seen = scene.engine, set()

    def check(interrupt):
        pull = engine.pull(scene.peer.address, "k", scene.cache, [], ready=False)
        interrupt(lambda: pull.ready(blocks=[0, 1], end=4))
        try:
            engine.offer("probe", scene.cache, [1]).cancel()
            is_added = False
        except Error:
            is_added = True
        pull.ready(blocks=[] if is_added else [0, 1])
        assert outcome_of(pull).ok
        seen.add(is_added)
        scene.settle(engine)
        scene.require_whole()

    at_every_point(check)
    assert seen == {False, True}


@pytest.mark.parametrize("name", ["cancel", "refuse", "decline"])
def test_an_ending_can_be_repeated(scene, caller, name):
    keys = map(str, itertools.count())

    def check(interrupt):
        key = next(keys)
        offer = (
            scene.peer.offer(key, scene.far, [0])
            if name == "decline"
            else caller.offer(key, scene.cache, [0])
        )
        calls = {
            "cancel": offer.cancel,
            "refuse": lambda: caller.refuse(key),
            "decline": lambda: caller.decline(scene.peer.address, key),
        }
        interrupt(calls[name])
        calls[name]()
        assert outcome_of(offer).status in (Status.CANCELLED, Status.DECLINED)
        scene.settle(caller)
        scene.require_whole()

    at_every_point(check)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("way", ["poll", "poll some", "poll in vain", "wait", "await"])
def test_no_outcome_is_lost_or_repeated(scene, caller, way):
    def check(interrupt):
        offers = [caller.offer(str(number), scene.cache, [0]) for number in range(3)]
        for offer in offers:
            offer.cancel()
        eventually(lambda: offers[-1].outcome)

        async def awaiting():
            try:
                return interrupt(lambda: next(offers[0].__await__()))
            except StopIteration as end:
                return end.value

        calls = {
            "poll": caller.poll,
            "poll some": lambda: caller.poll(PATIENCE, at_most=2),
            "poll in vain": lambda: caller.poll(0.001, at_least=4),
            "wait": offers[0].wait,
        }
        given = (asyncio.run(awaiting()) if way == "await" else interrupt(calls[way])) or []
        given = [*(given if isinstance(given, list) else [given]), *caller.poll()]
        assert given == [offer.outcome for offer in offers]

    at_every_point(check)


def test_a_failure_that_an_interrupted_poll_did_not_give_is_still_the_late_calls(make_engine):
    engines = [make_engine(), make_engine()]
    first, late = (Transceiver(engine, [each.address for each in engines]) for engine in engines)
    caches = [engine.allocate(LAYOUT, 1) for engine in engines]

    def check(interrupt):
        first.offer("k", caches[0], [0]).cancel()
        eventually(lambda: engines[1].stats()["uncollected"])
        if not (outcomes := interrupt(late.poll)):
            offer = late.offer("k", caches[1], [0])
            outcomes = late.poll(PATIENCE)
            assert outcomes == [offer.outcome]
        assert [outcome.status for outcome in outcomes] == [Status.CANCELLED]
        assert len(first.poll(PATIENCE)) == 1

    at_every_point(check)


@pytest.mark.parametrize("name", ["stats", "state", "outcome", "fileno", "Transceiver"])
def test_a_question_changes_nothing(scene, name):
    calls = {
        "stats": scene.engine.stats,
        "state": lambda: scene.bystander.state,
        "outcome": lambda: scene.bystander.outcome,
        "fileno": scene.engine.fileno,
        "Transceiver": lambda: Transceiver(scene.engine, [scene.engine.address]),
    }

    def check(interrupt):
        interrupt(calls[name])
        scene.require_whole()

    at_every_point(check)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", ["allocate", "register"])
def test_a_cache_that_was_never_returned_leaves_nothing_behind(scene, name):
    memory, engine = np.zeros((1, 1, 2, 1, 4, 8), np.uint8), scene.engine
    layout = Layout(layers=1, kv_heads=1, head_dim=8, dtype="uint8", block_tokens=4)
    calls = {
        "allocate": lambda: engine.allocate(layout, 1),
        "register": lambda: engine.register(layout, memory),
    }
    scene.require_whole()
    target = scene.peer.allocate(LAYOUT, 1)  # Once the peer has pulled, it has mapped all that it will.
    assert outcome_of(scene.peer.pull(engine.address, "bystander", target, [0])).ok
    before, references = resident.holdings(), sys.getrefcount(memory)
    at_every_point(lambda interrupt: interrupt(calls[name]))
    scene.require_whole()

    def grown():
        gc.collect()
        now = resident.holdings()
        return now.segments - before.segments, now.descriptors - before.descriptors

    eventually(lambda: max(grown()) <= 0)
    eventually(lambda: grown() and sys.getrefcount(memory) == references)


def test_a_cache_is_closed_or_still_serves(scene):
    def check(interrupt):
        cache = scene.engine.allocate(LAYOUT, 2)
        interrupt(cache.close)
        scene.engine.stats()
        try:
            assert outcome_of(scene.engine.pull(scene.peer.address, "k", cache, [0, 1])).ok
        except Error as refusal:
            assert str(refusal) == "cache is closed"  # noqa: PT017
        cache.close()

    at_every_point(check)
    scene.require_whole()


@pytest.mark.parametrize("timeout", [0, 0.001])
def test_an_engine_is_closed_or_still_serves(make_engine, timeout):
    def check(interrupt):
        engine = make_engine()
        cache = engine.allocate(LAYOUT, 2)
        offer = engine.offer("k", cache, [0])
        interrupt(lambda: engine.close(timeout))
        if not offer.outcome:
            assert outcome_of(engine.copy("k", cache, [0], cache, [1])).ok
            engine.close()
        assert [outcome.status for outcome in engine.poll()] == [Status.CANCELLED]

    at_every_point(check)


def scheduler_step(engine, cache):
    offer = engine.offer("k", cache, [0])
    offer.cancel()
    engine.poll(0.001)
    offer.wait()


def test_a_handler_can_close_the_engine_at_any_point(make_engine):
    def check(interrupt):
        engine = make_engine()
        cache = engine.allocate(LAYOUT, 1)
        bystander = engine.offer("bystander", cache, [0])
        try:
            interrupt(lambda: scheduler_step(engine, cache), engine.close)
        except Error as refusal:
            assert "closed" in str(refusal)  # noqa: PT017
        engine.close()
        assert (bystander.outcome.status, engine.stats()["open"]) == (Status.CANCELLED, 0)

    at_every_point(check)


def test_a_handler_can_cancel_and_wait_and_peers_are_served_meanwhile(scene):
    engine, target = scene.engine, scene.peer.allocate(LAYOUT, 1)

    def check(interrupt):
        abandoned, seen = engine.offer("abandoned", scene.cache, [1]), []

        def handler():
            abandoned.cancel()
            engine.refuse("other")
            engine.decline(scene.peer.address, "other")
            seen.append(outcome_of(scene.peer.pull(engine.address, "bystander", target, [0])).status)
            seen.append(outcome_of(abandoned).status)

        interrupt(lambda: scheduler_step(engine, scene.cache), handler)
        assert seen in ([], [Status.OK, Status.CANCELLED])

    at_every_point(check)


def test_a_finaliser_amid_a_call_can_end_things_but_not_start_them(scene):
    engine, spare, refusals = scene.engine, scene.engine.allocate(LAYOUT, 1), []
    theirs = scene.peer.offer("declined", scene.far, [0])
    ours = [engine.offer(key, scene.cache, [0]) for key in ("cancelled", "refused")]

    def finaliser():
        ours[0].cancel()
        engine.refuse("refused")
        engine.decline(scene.peer.address, "declined")
        spare.close()
        with pytest.raises(Error, match="cannot be made from a finaliser") as refusal:
            engine.offer("new", scene.cache, [0])
        refusals.append(refusal)
        engine.close(PATIENCE)
        scene.bystander.cancel()

    engine._service.locked(finaliser)
    statuses = [outcome_of(operation).status for operation in (*ours, theirs, scene.bystander)]
    assert (len(refusals), Status.FAILED in statuses, statuses[2]) == (1, False, Status.DECLINED)
    with pytest.raises(Error, match="closed"):
        _ = spare.layers


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_real_signals_amid_a_stream_of_pulls_lose_no_outcome(prefill, decode, number):
    source, target = scramble(prefill.allocate(LAYOUT, 1)), decode.allocate(LAYOUT, 64)
    for block in range(64):
        prefill.offer(str(block), source, [0], keep=True)
    chance, batches, is_armed, interrupts = random.Random(0), [], False, 0

    def handler(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise Interrupt

    with signals_from_another_process(number, handler):
        while interrupts < 500:
            try:
                for block in itertools.cycle(chance.sample(range(64), 64)):
                    is_armed = True  # each time, as Python discards what is raised within a finaliser
                    try:  # noqa: SIM105
                        decode.pull(prefill.address, str(block), target, [block])
                    except Error:  # It is still open.
                        pass
                    batch = decode.poll(chance.choice([0, 0.001]))
                    batches += (batch,)  # with no call, after which the handler could run
            except Interrupt:
                interrupts += 1
    eventually(lambda: decode.stats()["open"] == 0)
    outcomes = [*itertools.chain.from_iterable(batches), *decode.poll()]
    assert {outcome.status for outcome in outcomes} == {Status.OK}
    assert len(set(map(id, outcomes))) == len(outcomes) == sum(decode.stats()["statuses"].values())
    assert outcome_of(decode.copy("all", target, range(32), target, range(32, 64))).ok


_SIGNALLER = """
import os, random, select, sys
while not select.select([sys.stdin], [], [], random.uniform(0, 0.002))[0]:
    os.kill(int(sys.argv[1]), int(sys.argv[2]))
"""


@contextlib.contextmanager
def signals_from_another_process(number, handler):
    before = signal.signal(number, handler)
    command = [sys.executable, "-c", _SIGNALLER, str(os.getpid()), str(int(number))]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE):
            yield
    finally:
        signal.signal(number, signal.SIG_IGN)  # which discards any that is pending
        signal.signal(number, before)
