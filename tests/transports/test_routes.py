"""`stats()["routes"]` follows the way that the bytes take."""

import numpy as np
import pytest

import fsmkv
from support.contents import outcome_of


def pull(prefill, decode, source):
    prefill.offer("key", source, [0])
    assert outcome_of(decode.pull(prefill.address, "key", decode.allocate(source.layout, 1), [0])).ok
    return decode.stats()["routes"]


def test_each_read_on_shm_says_how_it_went(make_engine):
    prefill, decode = make_engine(), make_engine()
    layout = fsmkv.Layout(1, 8, 128, "uint16", 16)
    whole = np.zeros((1, 2, 8, 16, 128), np.uint16)
    sliced = np.zeros((1, 2, 8, 16, 256), np.uint16)[..., :128]
    for source, route in [
        (prefill.allocate(layout, 1), "shm: mapped"),
        (prefill.register(layout, [whole]), "shm: process_vm_readv"),
        (prefill.register(layout, [sliced]), "shm: sent by the source"),
    ]:
        assert pull(prefill, decode, source) == {prefill.address: route}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_link_has_its_fabric_before_any_read_and_no_route_once_it_has_gone(prefill, decode, transport):
    assert outcome_of(decode.link(prefill.address)).ok
    assert decode.stats()["routes"] == {prefill.address: transport}
    assert outcome_of(decode.unlink(prefill.address)).ok
    assert decode.stats()["routes"] == {}
