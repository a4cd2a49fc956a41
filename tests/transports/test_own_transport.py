"""An engine that is given a user's transport, and each way in which that can go wrong."""

import errno
import runpy
from functools import partial
from pathlib import Path

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.entities import limits
from fsmkv.transports import Transport, UnreachableError
from support.contents import LAYOUT, blank, eventually, is_blank_outside, outcome_of, scramble, tokens
from support.pairs import ends, succeed

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_transport.py"))
Piecewise, PiecewiseConnection = example["Piecewise"], example["PiecewiseConnection"]

BLOCKS = [3, 1]


def fail(*_):
    raise RuntimeError("the cable is out")


def with_connection(**methods):
    """The example's transport, whose first connection has these methods in place of its own."""
    kinds = [type("Spoiled", (PiecewiseConnection,), methods)]

    async def connect(self, negotiation):
        kind = kinds.pop() if kinds else PiecewiseConnection
        return kind(self.context, negotiation.link, await negotiation.new_socket())

    return type("Spoiled", (Piecewise,), {"connect": connect})


def start(prefill, decode, key="key"):
    source, target = scramble(prefill.allocate(LAYOUT, 4)), blank(decode.allocate(LAYOUT, 4))
    return (
        prefill.offer(key, source, BLOCKS),
        decode.pull(prefill.address, key, target, BLOCKS),
        source,
        target,
    )


def transfer(prefill, decode, key="later"):
    offer, pull, source, target = start(prefill, decode, key)
    succeed(offer, pull)
    assert (tokens(source, BLOCKS) == tokens(target, BLOCKS)).all()
    assert is_blank_outside(target, BLOCKS)


def relink_and_transfer(prefill, decode):
    eventually(lambda: prefill.stats()["links"] == decode.stats()["links"] == 0)
    transfer(prefill, decode)


def test_it_carries_transfers_both_ways_and_is_named_in_the_statistics(make_engine):
    one, other = make_engine(transport=Piecewise), make_engine(transport=Piecewise)
    transfer(one, other, "there")
    transfer(other, one, "back")
    assert set(one.stats()["transports"].values()) == {"piecewise"}


def test_it_hears_of_caches_and_of_the_end_and_adds_statistics(make_engine):
    heard = []

    class Listening(Piecewise):
        def add_cache(self, cache):
            heard.append(("add", len(self.context.layers(cache))))

        def remove_cache(self, cache):
            heard.append(("remove", len(self.context.layers(cache))))

        def statistics(self):
            return {"calls": len(heard)}

        async def close(self):
            heard.append("close")

    engine = make_engine(transport=Listening)
    engine.allocate(LAYOUT, 1).close()
    eventually(lambda: engine.stats()["calls"] == 2)
    engine.close()
    assert heard == [("add", LAYOUT.layers), ("remove", LAYOUT.layers), "close"]


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        (print, "or a subclass of fsmkv.transports.Transport; not <built-in"),
        (Piecewise(None), "or a subclass of fsmkv.transports.Transport; not <"),
        (PiecewiseConnection, "or a subclass of fsmkv.transports.Transport; not <class"),
        (type("Mine", (Transport,), {}), r"Mine\.name must be 1 to 64 of a-z, 0-9 and _, not None"),
        (type("Mine", (Piecewise,), {"name": "My-Own"}), r"Mine\.name must be .* not 'My-Own'"),
        (type("Mine", (Piecewise,), {"name": "tcp"}), "taken by one of fsmkv's own"),
        (type("Mine", (Transport,), {"name": "mine"}), 'transport="mine" cannot start: .*abstract.*connect'),
        (
            type("Mine", (Piecewise,), {"__init__": fail}),
            'transport="piecewise" cannot start: the cable is out',
        ),
    ],
)
def test_what_is_no_working_transport_is_refused(option, complaint):
    with pytest.raises(fsmkv.Error, match=complaint):
        fsmkv.Engine(transport=option)


def test_engines_with_nothing_in_common_say_what_each_has(make_engine):
    link = make_engine(transport=Piecewise).link(make_engine().address, timeout=20)
    ends(link, Status.INCOMPATIBLE, naming="this engine has transport piecewise and the peer has shm/tcp")


async def refuse(*_):
    raise UnreachableError("there is no such fabric")


async def forget_to_return(*_):
    pass


@pytest.mark.parametrize(
    ("connect", "reason"),
    [
        (refuse, "but there is no such fabric"),
        (fail, "the piecewise transport raised RuntimeError('the cable is out')"),
        (forget_to_return, "returned None, which is not a Connection"),
    ],
)
def test_a_failure_to_connect_fails_the_link(make_engine, connect, reason):
    kind = type("Spoiled", (Piecewise,), {"connect": connect})
    link = make_engine(transport=kind).link(make_engine(transport=kind).address, timeout=20)
    ends(link, Status.INCOMPATIBLE, naming=reason)


@pytest.mark.parametrize("method", ["expose", "attach"])
def test_a_call_that_raises_on_every_link_fails_a_waiting_pull_with_the_reason(
    make_engine, monkeypatch, method
):
    monkeypatch.setattr(PiecewiseConnection, method, fail)
    monkeypatch.setattr(limits, "MAX_MOVES", 2)
    prefill, decode = make_engine(transport=Piecewise), make_engine(transport=Piecewise)
    prefill.offer("another", prefill.allocate(LAYOUT, 1), [0])
    pull = decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [0])
    assert "transport raised RuntimeError('the cable is out')" in outcome_of(pull).reason


@pytest.mark.parametrize("method", ["read", "send"])
def test_a_call_that_raises_fails_the_transfer_and_the_engine_goes_on(make_engine, caplog, method):
    spoiled = with_connection(**{method: fail})
    prefill = make_engine(transport=spoiled if method == "send" else Piecewise)
    decode = make_engine(transport=Piecewise if method == "send" else spoiled)
    offer, pull, *_ = start(prefill, decode)
    assert not outcome_of(pull).ok
    assert not outcome_of(offer).ok
    witness = offer if method == "send" else pull
    assert "transport raised RuntimeError('the cable is out')" in witness.outcome.reason
    assert "in fail" in caplog.text  # the traceback
    relink_and_transfer(prefill, decode)


def test_a_read_that_raises_after_it_began_keeps_its_blocks_until_it_has_stopped(make_engine):
    reports = []

    def read(self, job, sources, targets):
        self.context.begin(job, lambda: reports.append(partial(self.context.report, job, errno.ECANCELED)))
        fail()

    prefill, decode = make_engine(transport=Piecewise), make_engine(transport=with_connection(read=read))
    _, pull, *_ = start(prefill, decode)
    eventually(lambda: reports and decode.stats()["links"] == 0)
    assert pull.outcome is None
    reports[0]()
    ends(pull, Status.PEER_LOST, naming="the cable is out")


@pytest.mark.parametrize("broken", ["stop", "close"])
def test_a_job_that_cannot_be_stopped_still_has_an_outcome(make_engine, broken):
    reads = []

    def read(self, job, sources, targets):
        self.context.begin(job, fail if broken == "stop" else lambda: None)
        reads.append(job)
        return False

    def close(self):
        PiecewiseConnection.close(self)
        if broken == "close":
            fail()

    prefill = make_engine(transport=Piecewise)
    decode = make_engine(transport=with_connection(read=read, close=close))
    _, pull, *_ = start(prefill, decode)
    eventually(lambda: reads)
    pull.cancel()
    if broken == "close":
        succeed(decode.unlink(prefill.address, force=True))
    ends(pull, Status.CANCELLED)
    relink_and_transfer(prefill, decode)


@pytest.mark.parametrize(
    ("failure", "status", "reason"),
    [
        (errno.ENETDOWN, Status.PEER_LOST, "network is down"),
        ("no buffer is left", Status.FAILED, "no buffer is left"),
        (KeyError("lost"), Status.FAILED, "KeyError('lost')"),
    ],
)
def test_only_the_first_report_of_a_job_of_its_own_counts(make_engine, failure, status, reason):
    def read(self, job, sources, targets):
        for number, each in (job, failure), (job, 0), (job, errno.EIO), (job + 2, 0), (-1, errno.EIO):
            self.context.report(number, each)
        return False

    prefill, decode = make_engine(transport=Piecewise), make_engine(transport=with_connection(read=read))
    ends(start(prefill, decode)[1], status, naming=reason)
    succeed(decode.unlink(prefill.address, force=True))
    relink_and_transfer(prefill, decode)


def test_a_cache_that_it_cannot_take_is_an_error_and_its_other_hooks_only_log(make_engine, caplog):
    refusals = [fail]
    hooks = {"remove_cache": fail, "statistics": fail, "close": fail}
    kind = type("Spoiled", (Piecewise,), {"add_cache": lambda *_: refusals and refusals.pop()(), **hooks})
    prefill, decode = make_engine(transport=Piecewise), make_engine(transport=kind)
    with pytest.raises(fsmkv.Error, match=r"cannot take this cache: .*the cable is out"):
        decode.allocate(LAYOUT, 1)
    transfer(prefill, decode)
    assert decode.stats()["links"] == 1
    decode.close()
    assert caplog.text.count("The piecewise transport has raised.") >= len(hooks)
