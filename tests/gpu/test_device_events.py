"""`after=`: nothing is read or written before the event, and no call waits for it."""

import itertools
import time

import pytest

from fsmkv import Error, Status
from fsmkv.gpu import cuda, events
from support import gpus
from support.contents import LAYOUT, PATIENCE, eventually
from support.double import library, machine
from support.gpus import GPU, double_only, has_arrived, real_only
from support.pairs import ends, succeed

BLOCKS = [3, 1]
A_WHILE = 0.05

pytestmark = pytest.mark.usefixtures("gpu")


def caches(engine, count):
    return [gpus.blank(engine.allocate(LAYOUT, 4, device=GPU)) for _ in range(count)]


@pytest.mark.parametrize("way", ["offer", "push", "ready", "copy"])
def test_a_source_is_not_read_before_it_is_written(prefill, decode, make_model, way):
    model, (written, source), (target,) = (
        make_model(),
        caches(prefill, 2),
        caches(prefill if way == "copy" else decode, 1),
    )
    gpus.scramble(written)
    resume = model.pause()
    model.copy(written, source)
    after = model.record()
    if way == "copy":
        operations = [prefill.copy("key", source, BLOCKS, target, BLOCKS, after=after)]
    elif way == "push":
        operations = [decode.expect("key", target, BLOCKS)]
        operations.append(prefill.push(decode.address, "key", source, BLOCKS, after=after))
    else:
        operations = [decode.pull(prefill.address, "key", target, BLOCKS)]
        if way == "offer":
            operations.append(prefill.offer("key", source, BLOCKS, after=after))
        else:
            operations.append(prefill.offer("key", source, BLOCKS, ready=False))
            operations[1].ready(after=after)
    del after
    assert operations[0].wait(A_WHILE) is None
    resume()
    succeed(*operations)
    assert has_arrived(written, BLOCKS, target, BLOCKS)


def test_a_destination_is_not_written_while_the_model_still_reads_it(prefill, decode, make_model):
    model, (source,), (target, read) = make_model(), caches(prefill, 1), caches(decode, 2)
    gpus.scramble(source)
    resume = model.pause()
    model.copy(target, read)
    offer = prefill.offer("key", source, BLOCKS)
    pull = decode.pull(prefill.address, "key", target, BLOCKS, after=model.record())
    assert pull.wait(A_WHILE) is None
    resume()
    succeed(offer, pull)
    assert gpus.is_blank_outside(read)
    assert has_arrived(source, BLOCKS, target, BLOCKS)


@pytest.fixture
def copy_after(make_engine):
    engine = make_engine()
    (source,), target, blocks = caches(engine, 1), engine.allocate(LAYOUT, 256, device=GPU), itertools.count()
    return lambda key, event: engine.copy(key, source, [0], target, [next(blocks)], after=event)


def test_an_event_counts_as_it_was_recorded_at_the_call(copy_after, make_model):
    model, event, steps = make_model(), None, []
    for step in range(3):
        resume, event = model.pause(), model.record(event)
        steps.append((resume, copy_after(f"{step}", event)))
    for resume, copy in steps:
        assert copy.wait(A_WHILE) is None
        resume()
        succeed(copy)


def test_a_full_stream_lets_nothing_through_early(copy_after, make_model):
    model, event, steps = make_model(), None, []
    for step in range(events.MAX_RECORDS_A_WATCH_STREAM + 3):
        resume, event = model.pause(), model.record(event)
        steps.append((resume, copy_after(f"{step}", event)))
    for resume, _ in steps[:-1]:
        resume()
    succeed(*(copy for _, copy in steps[: events.MAX_RECORDS_A_WATCH_STREAM]))
    assert steps[-1][1].wait(A_WHILE) is None
    model.resume()
    succeed(*(copy for _, copy in steps))


def test_a_slow_event_delays_no_other_and_hundreds_may_be_pending(copy_after, make_model):
    apart = 3 if gpus.IS_REAL else events.MAX_WATCH_STREAMS - 2  # CUDA has 8 hardware queues for all streams
    slow, quick = make_model(), make_model()
    slow.pause()
    one_for_many = slow.record()
    waiting = [copy_after(f"shared {n}", one_for_many) for n in range(100)]
    waiting += [copy_after(f"own {n}", slow.record()) for n in range(apart)]
    resume = quick.pause()
    copy = copy_after("quick", quick.record())
    resume()
    succeed(copy)
    more = [slow.record() for _ in range(events.MAX_WATCH_STREAMS + 8 - apart)]
    waiting += [copy_after(f"past the limit {n}", more[n % len(more)]) for n in range(100)]
    assert not any(each.outcome for each in waiting)
    slow.resume()
    succeed(*waiting)


def test_an_event_that_has_passed_or_was_never_recorded_holds_nothing_back(gpu, copy_after, make_model):
    passed = make_model().record()
    eventually(lambda: cuda.runtime().eventQuery(passed.ptr) == 0)
    with cuda.on(0):
        succeed(copy_after("passed", passed), copy_after("blank", gpu.cuda.Event()))


def test_cancelling_timing_out_and_closing_wait_for_no_event(make_engine, make_model):
    model, engine = make_model(), make_engine()
    source, target = caches(engine, 2)
    model.pause()
    cancelled, left = (
        engine.copy(key, source, [0], target, [n], after=model.record()) for n, key in enumerate("ab")
    )
    cancelled.cancel()
    ends(cancelled, Status.CANCELLED)
    ends(engine.offer("c", source, [0], after=model.record(), timeout=0.01), Status.TIMEOUT)
    began = time.monotonic()
    engine.close()
    assert time.monotonic() - began < PATIENCE / 2
    ends(left, Status.CANCELLED)
    model.resume()


def test_host_caches_may_wait_for_an_event_too(make_engine, make_model):
    model, engine = make_model(), make_engine()
    cache, resume = engine.allocate(LAYOUT, 2), model.pause()
    copy = engine.copy("key", cache, [0], cache, [1], after=model.record())
    assert copy.wait(A_WHILE) is None
    resume()
    succeed(copy)


@double_only
def test_a_fault_fails_what_waits_for_an_event(copy_after, make_model):
    model = make_model()
    model.pause()
    event = model.record()
    before = [copy_after(key, event) for key in "ab"]
    machine.status = machine.ILLEGAL_ADDRESS
    for copy in *before, copy_after("c", event):
        ends(copy, Status.FAILED, naming="CUDA_ERROR_700")
    machine.status = 0


@double_only
def test_an_event_of_a_graph_that_is_being_captured_fails_its_operation(copy_after, make_model):
    event = make_model().record()
    machine.events[event.ptr].passed = library.CAPTURED
    ends(copy_after("key", event), Status.FAILED, naming="CUDA_ERROR_907")


@real_only
@pytest.mark.parametrize("kind", ["torch.cuda.Event", "torch.Event"])
def test_pytorchs_events(copy_after, make_model, kind):
    torch = gpus.torch_with_cuda()
    model, event = make_model(), torch.cuda.Event() if kind == "torch.cuda.Event" else torch.Event(GPU)
    with pytest.raises(Error, match="has not been recorded"):
        copy_after("early", event)
    stream = torch.cuda.ExternalStream(model.ptr)
    resume = model.pause()
    event.record(stream)
    copy = copy_after("key", event)
    assert copy.wait(A_WHILE) is None
    resume()
    succeed(copy)
