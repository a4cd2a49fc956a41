"""Input for a fuzz target, from Hypothesis."""

import random

from hypothesis import strategies as st


def scripts(size):
    """Its own bytes are mostly zeros, which choose the harmless option. They shrink well; noise goes far."""
    return st.binary(max_size=size) | st.integers(0, 1 << 32).map(lambda s: random.Random(s).randbytes(size))
