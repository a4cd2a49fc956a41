"""One bit flipped on the way to or from a device cache."""

from contextlib import closing

import pytest

from fsmkv import Status
from fsmkv.gpu import router
from fsmkv.transports import staging, ucx
from support import gpus
from support.contents import LAYOUT, eventually
from support.flipping import FlippingRelay
from support.gpus import GPU, has_arrived
from support.libraries import needs
from support.pairs import ends, succeed

BLOCKS = [7, 3, 9]

pytestmark = pytest.mark.usefixtures("gpu")
every_way = pytest.mark.parametrize(("here", "there"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])


@pytest.fixture(autouse=True)
def _have_several_windows(monkeypatch):
    monkeypatch.setattr(router, "SLOT_BYTES", 4099)


def fails_once(prefill, decode, address, here, there):
    source = gpus.scramble(prefill.allocate(LAYOUT, 12, device=here))
    target = decode.allocate(LAYOUT, 12, device=there)
    for operation in prefill.offer("key", source, BLOCKS), decode.pull(address, "key", target, BLOCKS):
        ends(operation, Status.PEER_LOST, naming="checksum")
    eventually(lambda: decode.stats()["links"] == 0)
    succeed(prefill.offer("later", source, BLOCKS), decode.pull(address, "later", gpus.blank(target), BLOCKS))
    assert has_arrived(source, BLOCKS, target, BLOCKS)


@every_way
def test_in_a_frame(make_engine, here, there):
    prefill, decode = make_engine(transport="tcp"), make_engine(transport="tcp")
    with closing(FlippingRelay(prefill.address)) as relay:
        succeed(decode.link(relay.address))
        relay.flip(20_000, towards="dialer")
        fails_once(prefill, decode, relay.address, here, there)


@needs("ucx")
@every_way
def test_in_a_chunk_of_a_cuda_aware_library(make_engine, monkeypatch, here, there):
    send, flips = staging._Sender.send, [1]

    def spoil_once(self, slot, header, release):
        slot.memory[20_000] ^= flips.pop() if flips else 0
        return send(self, slot, header, release)

    monkeypatch.setattr(staging._Sender, "send", spoil_once)
    monkeypatch.setattr(ucx.UcxTransport, "takes_device_memory", lambda _: True)
    # The source has slots on its device, and must not use them for a peer that checks.
    prefill, decode = make_engine(transport="ucx", checksum=False), make_engine(transport="ucx")
    fails_once(prefill, decode, prefill.address, here, there)
