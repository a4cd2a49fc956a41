"""Registered memory that moves, or that overlaps: the right bytes or an `Error`, and never a wrong OK."""

import gc
import mmap
import weakref
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import attrs
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from fsmkv import Error, Status
from support.contents import LAYOUT, outcome_of, scramble, tokens
from support.libraries import needs

SHAPE = (4, 8, 2, 4, 16, 16)
ADDRESS = "127.0.0.1:1"
LOST = r"has lost its memory: the tensor registered as layers"


@pytest.fixture
def engine(make_engine):
    return make_engine()


def new_tensor(shape=SHAPE):
    import torch

    return torch.zeros(shape, dtype=torch.bfloat16)


def as_int16(tensor):
    import torch

    return tensor.view(torch.int16)


def by_dlpack(tensor):
    tensor = as_int16(tensor)
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


def put_on_a_queue(tensor):
    import torch.multiprocessing  # noqa: F401 (its pickler is that of its queues)

    ForkingPickler.loads(ForkingPickler.dumps(tensor))


def assert_every_call_raises(engine, cache):
    other = engine.allocate(LAYOUT, 1)
    for call in (
        lambda: engine.offer("k", cache, [0]),
        lambda: engine.offer("k", [other, cache], [[0], [0]]),
        lambda: engine.push(ADDRESS, "k", cache, [0]),
        lambda: engine.pull(ADDRESS, "k", cache, [0]),
        lambda: engine.expect("k", cache, [0]),
        lambda: engine.copy("k", cache, [0], other, [0]),
        lambda: engine.copy("k", other, [0], cache, [0]),
        lambda: cache.layers,
    ):
        with pytest.raises(Error, match=LOST):
            call()
    assert engine.stats()["open"] == 0
    cache.close()


def assert_receives(engine, cache):
    source = scramble(engine.allocate(cache.layout, cache.blocks))
    blocks = range(cache.blocks)
    assert outcome_of(engine.copy("k", source, blocks, cache, blocks)).ok
    assert np.array_equal(tokens(cache, blocks), tokens(source, blocks))


STORAGE_MOVES = {"share_memory_": lambda tensor: tensor.share_memory_(), "a queue": put_on_a_queue}
MOVES = STORAGE_MOVES | {
    "set_": lambda tensor: tensor.set_(tensor.new_ones(tensor.shape)),
    "data": lambda tensor: setattr(tensor, "data", tensor.new_ones(tensor.shape)),
}


@needs("torch")
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("form", ["stacked", "one of several", "dropped views", "under inference mode"])
def test_a_tensor_that_has_moved_is_refused_until_it_is_registered_again(engine, move, form):
    import torch

    with torch.inference_mode(form == "under inference mode"):
        tensor = new_tensor(SHAPE[1:] if form == "one of several" else SHAPE)

        def layers():
            if form == "one of several":
                return [*new_tensor()[:3], tensor]
            return (
                [layer.flatten(-2).unflatten(-1, (16, 16)) for layer in tensor] if "views" in form else tensor
            )

        cache = engine.register(LAYOUT, layers())
        gc.collect()
        assert_receives(engine, cache)
        move(tensor)
        assert_every_call_raises(engine, cache)
        assert_receives(engine, again := engine.register(LAYOUT, layers()))
        seen = tensor.view(torch.uint16).numpy().reshape(-1, *SHAPE[1:])
        assert np.array_equal(seen[-1], again.layers[-1])


@needs("torch")
@pytest.mark.parametrize("change", [lambda t: t.resize_(0), lambda t: t.transpose_(3, 4)], ids=["0", "axes"])
def test_a_tensor_that_has_changed_its_shape_in_place(engine, change):
    cache = engine.register(LAYOUT, layers := [new_tensor(SHAPE[1:]) for _ in range(4)])
    change(layers[2])
    with pytest.raises(Error, match=rf"{LOST}\[2\]"):
        engine.offer("k", cache, [0])


@needs("torch")
@pytest.mark.parametrize("move", STORAGE_MOVES.values(), ids=STORAGE_MOVES)
@pytest.mark.parametrize("form", ["numpy", "dlpack", "another cache's"])
def test_a_tensor_that_came_in_another_form(engine, move, form):
    tensor = new_tensor()
    layers = {
        "numpy": lambda: as_int16(tensor).numpy(),
        "dlpack": lambda: [by_dlpack(layer) for layer in tensor],
        "another cache's": lambda: engine.register(LAYOUT, tensor).layers,
    }[form]()
    assert_receives(engine, cache := engine.register(LAYOUT, layers))
    move(tensor)
    assert_every_call_raises(engine, cache)
    if form != "dlpack":
        with pytest.raises(Error, match=r"layers\[0\] is a view of memory that has been moved"):
            engine.register(LAYOUT, layers)


def borrowed(tensor, form):
    import torch

    array = np.from_dlpack(as_int16(tensor))
    return {
        "np.from_dlpack": lambda: array,
        "torch.from_dlpack": lambda: torch.from_dlpack(tensor),
        "torch.from_numpy": lambda: torch.from_numpy(as_int16(tensor).numpy()),
        "an exporter": lambda: [by_dlpack(layer) for layer in tensor],
        "twice over": lambda: [torch.from_numpy(layer) for layer in array],
    }[form]()


BORROWED = ["np.from_dlpack", "torch.from_dlpack", "torch.from_numpy", "an exporter", "twice over"]


@needs("torch")
@pytest.mark.parametrize("move", STORAGE_MOVES.values(), ids=STORAGE_MOVES)
@pytest.mark.parametrize("form", BORROWED)
def test_a_hidden_owner_that_moves(engine, move, form):
    tensor = new_tensor()
    assert_receives(engine, cache := engine.register(LAYOUT, borrowed(tensor, form)))
    move(tensor)
    assert_every_call_raises(engine, cache)
    assert_receives(engine, engine.register(LAYOUT, borrowed(tensor, form)))


@needs("torch")
@pytest.mark.parametrize("form", BORROWED)
def test_a_hidden_owner_cannot_free_its_memory(engine, form):
    tensor = new_tensor((4, 2100, *SHAPE[2:])).fill_(1)  # so large that free() unmaps it
    cache = engine.register(LAYOUT, borrowed(tensor, form))
    views, expected = cache.layers, np.array(cache.layers)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    tensor.share_memory_()
    del tensor
    assert np.array_equal(views, expected)


@needs("torch")
def test_other_views_of_a_hidden_owner_may_change(engine):
    tensor = new_tensor()
    view = tensor[1]
    cache = engine.register(LAYOUT, borrowed(tensor, "torch.from_dlpack"))
    view.transpose_(0, 1).set_()
    assert_receives(engine, cache)


@needs("torch")
def test_another_borrower_of_a_hidden_owner_may_move(engine):
    import torch

    tensor = new_tensor()
    other = torch.from_dlpack(tensor)
    cache = engine.register(LAYOUT, borrowed(tensor, "torch.from_dlpack"))
    other.share_memory_()
    assert_receives(engine, cache)


@needs("torch")
def test_a_tensor_with_no_memory_owns_none(engine):
    import torch

    everywhere = torch.empty(1 << 48, dtype=torch.uint8, device="meta")
    assert_receives(engine, engine.register(LAYOUT, torch.from_numpy(np.zeros(SHAPE, "u2"))))
    assert everywhere.untyped_storage().resizable()


@needs("torch")
def test_no_owner_is_sought_for_a_tensor_that_has_its_own_memory(engine, monkeypatch):
    monkeypatch.setattr("gc.get_referrers", None)
    tensor = new_tensor()
    for _ in range(2):
        assert_receives(engine, engine.register(LAYOUT, list(tensor)))


def test_a_hidden_mapping_that_is_closed(engine):
    with mmap.mmap(-1, 2 * int(np.prod(SHAPE))) as mapping:
        cache = engine.register(LAYOUT, np.from_dlpack(np.ndarray(SHAPE, "u2", mapping)))
        assert_receives(engine, cache)
    assert_every_call_raises(engine, cache)


@needs("torch")
def test_a_storage_that_has_been_freed_already(engine):
    layers = list(freed := new_tensor())
    freed.untyped_storage().resize_(0)
    with pytest.raises(Error, match=r"layers\[0\]"):
        engine.register(LAYOUT, layers)


def test_an_array_that_is_resized(engine):
    array = np.zeros(SHAPE, "u2")
    cache = engine.register(LAYOUT, [as_strided(layer) for layer in array])
    array.resize((400, *SHAPE[1:]), refcheck=False)
    assert_every_call_raises(engine, cache)
    assert_receives(engine, engine.register(LAYOUT, array[:4]))


def test_a_mapping_that_is_closed(engine):
    with mmap.mmap(-1, 2 * int(np.prod(SHAPE))) as mapping:
        assert_receives(engine, cache := engine.register(LAYOUT, np.ndarray(SHAPE, "u2", mapping)))
    assert_every_call_raises(engine, cache)


@needs("torch")
@pytest.mark.parametrize("call", ["offer", "expect"])
def test_ready_raises_and_ends_its_operation(engine, call):
    cache = engine.register(LAYOUT, tensor := new_tensor())
    operation = getattr(engine, call)("k", cache, [0], ready=False)
    tensor.share_memory_()
    with pytest.raises(Error, match=LOST):
        operation.ready()
    assert outcome_of(operation).status is Status.CANCELLED


@needs("torch")
@pytest.mark.parametrize("form", [lambda t: t, lambda t: as_int16(t).numpy()], ids=["torch", "numpy"])
def test_memory_that_moves_under_open_operations_stays_mapped(prefill, decode, form):
    blocks = range(2100)  # so large that free() unmaps it
    sent, received = (new_tensor((4, len(blocks), *SHAPE[2:])) for _ in range(2))
    source, target = prefill.register(LAYOUT, form(sent.fill_(1))), decode.register(LAYOUT, form(received))
    views = target.layers
    pull = decode.pull(prefill.address, "k", target, blocks)
    received.share_memory_()
    prefill.offer("k", source, blocks)
    sent.share_memory_()
    assert "has lost its memory" in outcome_of(pull).reason
    assert np.array_equal(views, as_int16(sent).numpy().view("u2"))


@needs("torch")
def test_a_tensor_outlives_its_caches_and_no_longer(engine):
    tensor = new_tensor().fill_(3)
    for _ in range(3):
        cache = engine.register(LAYOUT, tensor)
        lender = weakref.ref(cache.layers[0].base.keeps[0])
        cache.close()
    assert (tensor.clone() == 3).all()
    del tensor
    assert lender() is None


def strided(*strides, offset=1 << 19):
    """Layers that are far apart, with these strides in bytes."""
    return [np.ndarray(SHAPE[1:], "u2", np.zeros(1 << 20, "u1"), offset, strides) for _ in range(4)]


def shifted(elements):
    memory, size = np.zeros(2 * np.prod(SHAPE), "u2"), np.prod(SHAPE[1:])
    return [memory[start : start + size].reshape(SHAPE[1:]) for start in range(0, 4 * elements, elements)]


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (strided(256, 16384, 4096, 32, 2), r"layers\[0\] overlaps itself"),
        (strided(-256, 16384, 4096, 32, 2), r"layers\[0\] overlaps itself"),
        (strided(4096, 2048, 512, 32, 1), r"layers\[0\] overlaps itself"),
        (strided(4095, 2048, 512, 32, 2), r"layers\[0\] overlaps itself"),
        (shifted(16383), r"share memory: layers\[0\] and layers\[1\]"),
        ([*(array := np.zeros(SHAPE, "u2"))[:3], array[1, ::-1]], r"layers\[1\] and layers\[3\]"),
    ],
    ids=["windows", "backwards", "half elements", "one byte", "one element", "a layer reversed"],
)
def test_memory_that_overlaps_can_only_be_a_source(engine, layers, words):
    assert_is_only_a_source(engine, layers, words)


@needs("torch")
def test_a_tensor_that_overlaps_can_only_be_a_source(engine):
    layers = [*new_tensor()[:3], new_tensor().as_strided(SHAPE[1:], (2048, 1024, 256, 15, 1))]
    assert_is_only_a_source(engine, layers, r"layers\[3\] over")


def assert_is_only_a_source(engine, layers, words):
    cache, other = scramble(engine.register(LAYOUT, layers)), engine.allocate(LAYOUT, 8)
    with pytest.raises(Error, match=f"cache cannot receive: .*{words}"):
        engine.pull(ADDRESS, "k", cache, [0, 1])
    with pytest.raises(Error, match=f"to_cache cannot receive: .*{words}"):
        engine.copy("k", other, [0], cache, [0])
    assert outcome_of(engine.copy("k", cache, range(8), other, range(8))).ok
    assert np.array_equal(tokens(cache, range(8)), tokens(other, range(8)))


@pytest.mark.parametrize(
    "layers",
    [
        np.moveaxis(np.zeros((8, 2, 4, 16, 16, 4), "u2"), 5, 0),
        np.moveaxis(np.zeros((8, 5, 2, 4, 17, 16), "u2")[::-1, 1:, :, :, :16], 1, 0),
        strided(6, 16384, 4096, 16, 256),
        shifted(16384),
    ],
    ids=["layers innermost", "padded pages", "strides that do not nest", "end to end"],
)
def test_memory_that_only_interleaves_can_receive(engine, layers):
    assert_receives(engine, engine.register(LAYOUT, layers))


@pytest.fixture(params=["the same", "some layers", "shifted blocks", "larger blocks"])
def two_caches(engine, request):
    """Block 3 of the first shares memory with the given block of the second, and with no other."""
    memory = np.zeros((2, 6, 4, 10 * 16, 16), "u2")

    def register(layers, start, block_tokens=16):
        rows = memory[:, layers, :, start : start + 128].reshape(2, 4, 4, -1, block_tokens, 16)
        assert np.shares_memory(rows, memory)
        return engine.register(
            attrs.evolve(LAYOUT, block_tokens=block_tokens), rows.transpose(1, 3, 0, 2, 4, 5)
        )

    *second, block = {
        "the same": (slice(4), 0, 3),
        "some layers": (slice(2, 6), 0, 3),
        "shifted blocks": (slice(4), 16, 2),
        "larger blocks": (slice(4), 0, 32, 1),
    }[request.param]
    return scramble(register(slice(4), 0)), register(*second), block


def test_a_copy_between_caches_that_share_memory(engine, two_caches):
    one, other, shared = two_caches
    with pytest.raises(Error, match=f"to_blocks lists block {shared}, which shares memory with block 3 of"):
        engine.copy("k", one, [7, 3], other, [shared, 0], end=32)
    expected = tokens(one, [3])
    assert outcome_of(engine.copy("k", one, [3], other, [0], end=16)).ok
    assert np.array_equal(tokens(other, [0], end=16), expected)


def test_one_call_cannot_write_the_same_memory_through_two_caches(engine, two_caches):
    *caches, shared = two_caches
    clash = f"blocks lists block {shared}, which shares memory with block 3 of another cache"
    with pytest.raises(Error, match=clash):
        engine.pull(ADDRESS, "k", caches, [[3], [shared]])
    with pytest.raises(Error, match=clash):
        engine.copy("k", [engine.allocate(LAYOUT, 1)] * 2, [[0], [0]], caches, [[3], [shared]], end=16)
    engine.offer("k", caches, [[3], [shared]]).cancel()
    growing = engine.expect("k", caches, [[], [0]], ready=False)
    growing.ready(blocks=[[3], []], layers=0)
    with pytest.raises(Error, match=clash):
        growing.ready(blocks=[[], [shared]])
    growing.ready(blocks=[[4], []])
    assert growing.outcome is None


def test_two_operations_cannot_clash_through_two_caches(engine, two_caches):
    one, other, shared = two_caches
    offer = engine.offer("first", one, [3])
    with pytest.raises(Error, match="'first' is still open: its offer reads"):
        engine.expect("second", other, [shared])
    engine.offer("second", other, [shared])
    engine.expect("third", other, [0])
    assert offer.outcome is None


def test_caches_have_one_identity_just_if_their_tokens_are_the_same_memory(engine):
    cache = engine.allocate(LAYOUT, 8)
    alike = cache.layers, cache.layers[::-1], [view[:, ::-1, ::-1] for view in cache.layers]
    assert {engine.register(LAYOUT, layers)._footprint.identity for layers in alike} == {
        cache._footprint.identity
    }
    unlike = [[view[::-1] for view in cache.layers], [view.swapaxes(3, 4) for view in cache.layers]]
    unlike += [engine.allocate(LAYOUT, 8).layers, cache.layers]
    assert len({engine.register(LAYOUT, layers)._footprint.identity for layers in unlike}) == 4


@needs("torch")
@pytest.mark.parametrize("blocks", [1, 256])
def test_a_target_that_moves_after_the_call_is_not_ok(prefill, decode, blocks):
    tensors = [new_tensor((blocks, *SHAPE[2:])) for _ in range(LAYOUT.layers)]
    pull = decode.pull(prefill.address, "k", decode.register(LAYOUT, tensors), range(blocks))
    put_on_a_queue(tensors[1])
    offer = prefill.offer("k", prefill.allocate(LAYOUT, blocks), range(blocks))
    for operation in pull, offer:
        assert outcome_of(operation).status == "FAILED"
        assert "has lost its memory" in operation.outcome.reason
