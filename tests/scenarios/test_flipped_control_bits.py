"""A relay changes one bit of what is said on a control connection, from its first byte to its last."""

import contextlib

import numpy as np
import pytest

from fsmkv import Status
from support.contents import LAYOUT, blank, is_blank_outside, outcome_of, scramble, tokens
from support.proxy import Proxy

AUX = b"the first token"


class Flipper(Proxy):
    """It counts the bytes of both directions together."""

    def __init__(self, destination, place):
        self._place = place
        super().__init__(destination)

    def alter(self, chunk, is_control):
        offset = self._place - len(self.control_traffic)
        if not (is_control and 0 <= offset < len(chunk)):
            return chunk
        return chunk[:offset] + bytes([chunk[offset] ^ 1 << offset % 8]) + chunk[offset + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["tcp"])
def test_it_never_gives_a_wrong_result_or_a_hang(make_engine, route):
    prefill, decode = make_engine(transport=route, lease=600), make_engine(transport=route, lease=600)
    source, target = scramble(prefill.allocate(LAYOUT, 4)), decode.allocate(LAYOUT, 4)
    caught = 0
    for place in range(0, 1 << 20, 11):
        with contextlib.closing(Flipper(prefill.address, place)) as relay:
            blank(target)
            offer = prefill.offer(f"k{place}", source, [3, 1], end=20, aux=AUX)
            outcome = outcome_of(decode.pull(relay.address, f"k{place}", target, [0, 2]))
            if outcome.ok or "the copy broke" not in outcome.reason:  # or else the source is about to say why
                offer.cancel()
            reasons = outcome.reason + outcome_of(offer).reason
            outcome_of(decode.unlink(relay.address, force=True))
        if outcome.ok:
            assert (outcome.aux, outcome.end) == (AUX, 20)
            assert np.array_equal(tokens(target, [0, 2], 0, 20), tokens(source, [3, 1], 0, 20))
        elif outcome.status is Status.INCOMPATIBLE:
            assert len(relay.control_traffic) < 200, "only a magic word or a version goes unchecked"
        else:
            assert (outcome.status, "checksum" in reasons) == (Status.PEER_LOST, True), reasons
            caught += 1
        assert is_blank_outside(target, [0, 2], 0, 20)
        if len(relay.control_traffic) < place:
            break
    assert caught > 25
