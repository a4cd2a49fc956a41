"""The clock of the tests' engines. Stopped, it lets no short timeout run out while a test sets its scene."""

import contextlib
import math
import time

import fsmkv
from fsmkv.transports import staging

_CRAWL = 1e-4  # of the real pace, so that time still has an order
_SPIN_SECONDS = staging.SPIN_SECONDS


class _Clock:
    def __init__(self):
        self.reset()

    def __call__(self):
        shown, since, pace = self.setting
        return shown + (time.monotonic() - since) * pace

    def reset(self):
        self.setting = 0.0, 0.0, 1.0


_clock = _Clock()


def install():
    """For the engines that this process makes from now on. It agrees again with other processes' clocks."""
    _clock.reset()
    fsmkv.Engine._clock = _clock


def now():
    return _clock()


def shift(seconds):
    shown, since, pace = _clock.setting
    _clock.setting = shown + seconds, since, pace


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
    _clock.setting = _clock(), time.monotonic(), pace
    # A slow library is polled by a timer, which would now never come.
    staging.SPIN_SECONDS = _SPIN_SECONDS if pace == 1 else math.inf
