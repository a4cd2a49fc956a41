"""Stops the engines' time, so that a short timeout cannot run out while a test is still setting its scene."""

import contextlib
import time

_CRAWL = 1e-4  # of the real pace, so that time still has an order


@contextlib.contextmanager
def stopped(*nodes):
    """In these nodes' processes, or else in this one. They must be able to take commands at both ends."""
    runners = [node.run for node in nodes] or [lambda function, *arguments: function(*arguments)]
    for run in runners:
        run(_set_pace, _CRAWL)
    try:
        yield
    finally:
        for run in runners:
            run(_set_pace, 1.0)


def _set_pace(pace):
    """A timer that is woken early sleeps again for what is left, so none needs to be told."""
    real = getattr(time.monotonic, "real", time.monotonic)
    shown, since = time.monotonic(), real()

    def monotonic():
        return shown + (real() - since) * pace

    monotonic.real = real
    time.monotonic = monotonic
