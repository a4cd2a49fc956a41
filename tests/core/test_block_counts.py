"""The C table behind the check for clashing calls, against a dictionary."""

import struct
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from fsmkv.native import BlockCounts

BLOCKS = [*range(60), 2**32 - 1]


def packed(blocks):
    return struct.pack(f"<{len(blocks)}I", *blocks)


@given(st.lists(st.lists(st.sampled_from(BLOCKS), max_size=30) | st.integers(0, 9), max_size=40))
def test_it_agrees_with_a_dictionary_as_lists_come_and_go(steps):
    counts, expected, added = BlockCounts(), Counter(), []
    for step in steps:
        if isinstance(step, list):
            added.append(step)
            counts.add(packed(step), 1)
            expected += Counter(step)
        elif added:
            counts.add(packed(undone := added.pop(step % len(added))), -1)
            expected -= Counter(undone)
        assert counts.among(packed(BLOCKS)) == sorted(expected)
        assert [counts[block] for block in BLOCKS] == [expected[block] for block in BLOCKS]
