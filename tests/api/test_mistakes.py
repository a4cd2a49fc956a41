"""A caller's mistake raises `Error` before anything starts, and says which argument and why."""

from fractions import Fraction

import attrs
import numpy as np
import pytest

from fsmkv import Engine, Error, Layout
from support.contents import LAYOUT, outcome_of
from support.libraries import needs

ADDRESS = "127.0.0.1:1"
SHAPE = (4, 8, 2, 4, 16, 16)


@pytest.fixture
def engine(make_engine):
    engine = make_engine()
    yield engine
    assert (engine.stats()["open"], engine.poll()) == (0, [])


@pytest.mark.parametrize("call", ["offer", "push", "pull", "expect"])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"blocks": [0, -1]}, "blocks lists block -1, which is negative"),
        ({"blocks": [8]}, "blocks lists block 8, out of range for a cache of 8"),
        ({"blocks": [2**70]}, "blocks lists block .* out of range"),
        ({"blocks": np.array([2**32], np.uint64)}, "blocks lists block .* out of range"),
        ({"blocks": [3, 1, 3]}, "blocks lists block 3 twice"),
        ({"blocks": [0.0]}, "each of blocks must be an integer"),
        ({"blocks": [True]}, "each of blocks must be an integer"),
        ({"blocks": np.zeros(1)}, "blocks must be a flat sequence of integers"),
        ({"blocks": np.zeros((1, 1), int)}, "blocks must be a flat sequence of integers"),
        ({"blocks": [[0]]}, "each of blocks must be an integer"),
        ({"blocks": {0, 1}}, "blocks must be a sequence"),
        ({"blocks": np.array(3)}, "blocks must be a sequence"),
        ({"blocks": 3}, "blocks must be a sequence"),
        ({"key": 7}, "key must be a string"),
        ({"key": "é" * 3000}, "key has 6,000 bytes; the limit is 4,096"),
        ({"key": "\ud800"}, "key must be valid Unicode"),
        ({"cache": None}, "cache must be a Cache"),
        ({"cache": []}, "cache must list from 1"),
        ({"start": -1}, "start must be from 0"),
        ({"start": 1.5}, "start must be an integer"),
        ({"start": None}, "start must be an integer"),
        ({"start": 9, "end": 8}, "end=8 is before start=9"),
        ({"timeout": -1}, "timeout must be at least 0"),
        ({"timeout": float("nan")}, "timeout must be at least 0"),
        ({"timeout": "3"}, "timeout must be a number"),
        ({"ready": "no"}, "ready must be True or False"),
        ({"after": object()}, "after must be a CuPy or PyTorch event"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_transfers(engine, call, mistake, words):
    arguments = {"key": "k", "cache": engine.allocate(LAYOUT, 8), "blocks": [0]} | mistake
    with pytest.raises(Error, match=words):
        getattr(engine, call)(*([ADDRESS] if call in ("push", "pull") else []), **arguments)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"end": 17}, "end=17 is past the blocks"),
        ({"aux": "text"}, "aux must be bytes"),
        ({"aux": bytes((8 << 20) + 1)}, "aux has 8,388,609 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_offers(engine, mistake, words):
    with pytest.raises(Error, match=words):
        engine.offer("k", engine.allocate(LAYOUT, 8), [0], **mistake)


def test_lists_that_go_with_several_caches(engine):
    caches = [engine.allocate(LAYOUT, 8)] * 2
    with pytest.raises(Error, match="blocks must hold a list of blocks for each cache"):
        engine.offer("k", caches, [0, 1])
    with pytest.raises(Error, match="start has 3 entries, but there are 2 caches"):
        engine.offer("k", caches, [[0], [1]], start=[0, 0, 0])
    with pytest.raises(Error, match="blocks lists block 0 twice"):
        engine.expect("k", caches, [[0], [0]])


@pytest.mark.parametrize(
    "address", ["host", "host:", ":1", "host:0", "host:65536", "a b:1", "::1:5", 5, None, [], np.array(1)]
)
def test_addresses(engine, address):
    with pytest.raises(Error, match="source"):
        engine.pull(address, "k", engine.allocate(LAYOUT, 1), [0])


def test_a_key_that_is_still_open(engine):
    cache = engine.allocate(LAYOUT, 1)
    for start in (lambda: engine.offer("k", cache, [0]), lambda: engine.expect("k", cache, [0])):
        operation = start()
        with pytest.raises(Error, match="key 'k' is still open"):
            start()
        assert operation.outcome is None
        operation.cancel()
        outcome_of(operation)
    cache.close()


def test_a_cache_of_another_engine(engine, make_engine):
    with pytest.raises(Error, match="cache belongs to another engine"):
        engine.offer("k", make_engine().allocate(LAYOUT, 1), [0])


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (np.zeros(SHAPE, "u2")[:3], "layers has 3 tensors, but this rank has 4"),
        (np.zeros(SHAPE, "u2")[..., :8], r"layers\[0\] has shape \(8, 2, 4, 16, 8\)"),
        ([*np.zeros(SHAPE, "u2")[:3], np.zeros(SHAPE, "u2")[0, :7]], r"layers\[3\] has shape \(7,"),
        (np.zeros(SHAPE, "u2")[:, :0], "layers must have from 1"),
        (np.zeros(SHAPE, "f2"), "dtype float16, but the layout's is bfloat16"),
        (np.zeros(SHAPE, "u4"), "dtype uint32"),
        (np.zeros(SHAPE, ">u2"), "dtype >u2"),
        ([[1]] * 4, "must be a NumPy, CuPy"),
        (None, "layers must be a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_registered_layers(engine, layers, words):
    with pytest.raises(Error, match=words):
        engine.register(LAYOUT, layers)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (np.frombuffer(bytes(2 * np.prod(SHAPE)), "u2").reshape(SHAPE), "read-only"),
        ([np.zeros(SHAPE[1:], "u2")] * 4, "layers share memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_memory_that_can_only_be_a_source(engine, layers, words):
    assert_is_only_a_source(engine, layers, words)


@needs("torch")
def test_pytorch_tensors(engine):
    import torch

    with pytest.raises(Error, match="dtype float16"):
        engine.register(LAYOUT, torch.zeros(SHAPE, dtype=torch.float16))
    with pytest.raises(Error, match="in host memory"):
        engine.register(LAYOUT, torch.zeros(SHAPE, dtype=torch.bfloat16, device="meta"))
    expanded = torch.zeros(4, 1, *SHAPE[2:], dtype=torch.bfloat16).expand(SHAPE)
    assert_is_only_a_source(engine, expanded, "stride of 0")


def assert_is_only_a_source(engine, layers, words):
    cache = engine.register(LAYOUT, layers)
    with pytest.raises(Error, match=f"cache cannot receive: .*{words}"):
        engine.expect("k", cache, [0])
    assert outcome_of(engine.copy("k", cache, [0], engine.allocate(LAYOUT, 1), [0])).ok


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"blocks": 0}, "blocks must be from 1"),
        ({"blocks": 2**30}, "needs 16,777,216.0 MiB, and only"),
        ({"order": "DNH"}, "order must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": Fraction(10**5000)}, "device must be"),
        ({"layout": "llama"}, "layout must be a Layout"),
    ],
)
def test_allocations(engine, arguments, words):
    with pytest.raises(Error, match=words):
        engine.allocate(**{"layout": LAYOUT, "blocks": 1} | arguments)


def test_any_frameworks_device_object_is_no_mistake(engine):
    class Device:
        def __str__(self):
            return "cpu"

    assert engine.allocate(LAYOUT, 1, device=Device()).device == "cpu"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"listen": "0.0.0.0:0", "advertise": "host"}, "needs a secret"),
        ({"listen": "0.0.0.0:0", "secret": "s"}, "advertise must give"),
        ({"listen": "127.0.0.1"}, "listen must be an address"),
        ({"advertise": "0.0.0.0:1"}, "wildcard"),
        ({"transport": "rdma"}, "transport must be one of auto, shm, tcp, ucx, nixl, nixl-direct, mpi"),
        ({"lease": 0}, "lease must be at least"),
        ({"timeout": 0}, "timeout must be more than 0"),
        ({"secret": ""}, "secret must be"),
        ({"secret": True}, "secret must be"),
        ({"max_links": 0}, "max_links must be from 1"),
    ],
)
def test_engines(options, words):
    with pytest.raises(Error, match=words):
        Engine(**options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layers": 0}, "layers must be from 1"),
        ({"head_dim": 1.0}, "head_dim must be an integer"),
        ({"block_tokens": True}, "block_tokens must be an integer"),
        ({"dtype": "bf17"}, "dtype must be one of"),
        ({"kv": 3}, "kv must be from 1 to 2"),
        ({"tp": 3}, "tp=3 must divide kv_heads=4"),
        ({"tp": 2, "tp_rank": 2}, "tp_rank must be from 0 to 1"),
        ({"pp": 3, "own_layers": None}, "own_layers is needed"),
        ({"own_layers": [0, 0]}, "none twice"),
        ({"own_layers": [4]}, "each of own_layers must be from 0 to 3"),
        ({"model": None}, "model must be text"),
    ],
)
def test_layouts(change, words):
    with pytest.raises(Error, match=words):
        attrs.evolve(LAYOUT, **change)


def test_a_layout_knows_its_share_of_the_model():
    layout = Layout(np.int64(6), 2, 8, "fp8", 4, tp=8, tp_rank=5, pp=3, pp_rank=2)
    assert (layout.own_layers, layout.own_heads) == ((4, 5), range(1, 2))
    assert (layout.token_bytes, layout.block_bytes) == (32, 128)
