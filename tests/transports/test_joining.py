"""A link's data connections pair up by their places, in whatever order they arrive."""

import asyncio
import socket

import pytest

from fsmkv.runtime.negotiation import MAX_LANES, Joined
from fsmkv.transports import UnreachableError


def test_connections_that_overtake_each_other_keep_their_places():
    async def join(first, second, spare):
        joined = Joined()
        assert [joined.put(*each) for each in [(1, second), (0, first), (2, spare)]] == [True] * 3
        assert [await joined.take(0), await joined.take(1)] == [first, second]
        assert not any(joined.put(place, first) for place in (-1, 0, 2, MAX_LANES))
        with pytest.raises(UnreachableError, match="only 8 data connections"):
            await joined.take(MAX_LANES)
        joined.close()

    with socket.socket() as first, socket.socket() as second, socket.socket() as spare:
        asyncio.run(join(first, second, spare))
        assert [each.fileno() < 0 for each in (first, second, spare)] == [False, False, True]
