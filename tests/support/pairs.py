"""A prefill node and a decode node, and the situations into which scenarios put them."""

import itertools
import os

import fsmkv
from fsmkv import Status
from support import resident
from support.contents import outcome_of

LARGE_BLOCKS = 128
SENT, RECEIVED = [7, 3, 9], [0, 5, 2]

_serials = itertools.count(1000)


def ends(operation, *statuses, naming=()):
    """The outcome, which must have one of the statuses, and a reason with the key and these words."""
    outcome = outcome_of(operation)
    assert outcome.status in statuses, f"{outcome.status}: {outcome.reason}"
    assert outcome.kind in ("link", "unlink") or outcome.key in outcome.reason, outcome.reason
    for words in [naming] if isinstance(naming, str) else naming:
        assert words in outcome.reason, outcome.reason
    return outcome


def succeed(*operations):
    return [ends(operation, Status.OK) for operation in operations]


class Pair:
    """`way` is "pull" or "push". The side that dials uses `via`, if it is given, to reach the other."""

    def __init__(self, prefill, decode, way="pull", *, via=None):
        self.prefill, self.decode, self.way = prefill, decode, way
        self.listener, self.dialer = (prefill, decode) if way == "pull" else (decode, prefill)
        self.dialled = via or self.listener.address
        self.source, self.target = prefill.source(seed=next(_serials)), decode.target()

    def send(self, key, blocks=SENT, *, cache=None, **options):
        if self.way == "pull":
            return self.prefill.offer(key, cache or self.source, blocks, **options)
        return self.prefill.push(self.dialled, key, cache or self.source, blocks, **options)

    def receive(self, key, blocks=RECEIVED, *, cache=None, **options):
        if self.way == "pull":
            return self.decode.pull(self.dialled, key, cache or self.target, blocks, **options)
        return self.decode.expect(key, cache or self.target, blocks, **options)

    def link(self):
        succeed(self.dialer.link(self.dialled, timeout=60))

    def matched(self, key, sent=SENT, received=RECEIVED, *, timeout=None, sending_timeout=None, keep=False):
        """A transfer that waits only for the receiver's `ready()`, with which `timeout` starts."""
        self.link()
        receiving = self.receive(key, received, ready=False, timeout=timeout)
        sending = self.send(key, sent, timeout=sending_timeout, keep=keep)
        receiving.await_state("MATCHED")
        return sending, receiving

    def has_arrived(self, sent=SENT, received=RECEIVED, start=0, end=None):
        return self.target.digest(received, start, end) == self.source.digest(sent, start, end)

    def assert_works(self, key=None):
        """Moves new contents through new caches, so that nothing left from before can pass for them."""
        serial = next(_serials)
        key, source, target = key or f"after-{serial}", self.prefill.source(seed=serial), self.decode.target()
        succeed(self.send(key, cache=source), self.receive(key, cache=target))
        assert target.digest(RECEIVED) == source.digest(SENT)
        assert target.is_blank_outside(RECEIVED)
        source.close()
        target.close()

    def use_large_caches(self):
        """16 MiB that lie in different orders on the two sides, in pieces so small that a copy is slow."""
        is_by_the_kernel = self.prefill.route in ("shm-registered", "nixl-direct")
        head_dim = 32 if is_by_the_kernel else 1  # there each piece costs far more
        layout = fsmkv.Layout(4, 256 // head_dim, head_dim, "bfloat16", block_tokens=32)
        self.source = self.prefill.source(LARGE_BLOCKS, layout)
        self.target = self.decode.target(LARGE_BLOCKS, layout, order="NHD")

    def large_transfer(self, key, **options):
        self.use_large_caches()
        return self.matched(key, range(LARGE_BLOCKS), range(LARGE_BLOCKS), **options)

    def paused_mid_copy(self, key, **options):
        """A large transfer whose receiver is paused with its target partly written."""
        sending, receiving = self.large_transfer(key, **options)
        self._share_a_processor()
        self.decode.begin(
            resident.apply, resident.catch_mid_copy, receiving, self.target, resident.pause_self
        )
        self.decode.await_pause()
        return sending, receiving

    def resume_decode(self):
        self.decode.resume()
        self.decode.result()

    def interrupted_mid_copy(self, key, interruption, **options):
        """A large transfer, part-way through which the receiver calls `interruption(operation, cache)`."""
        sending, receiving = self.large_transfer(key, **options)
        self._share_a_processor()
        self.decode.apply(resident.catch_mid_copy, receiving, self.target, interruption)
        return sending, receiving

    def _share_a_processor(self):
        """Whatever the load, the copy then cannot get far before the thread that watches it has a turn."""
        processors = sorted(os.sched_getaffinity(0))
        chosen = {processors[self.decode.pid % len(processors)]}
        self.prefill.run(resident.run_on, chosen)
        self.decode.run(resident.run_on, chosen)
