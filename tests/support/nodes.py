"""An engine in a process of its own, which a test can command, pause and kill."""

import functools

from support import contents, resident
from support.contents import LAYOUT, eventually
from support.nursery import Child

# Far beyond any test's patience, so a prompt outcome cannot be a lease or a timeout that ran out.
FOREVER = 600.0

_ENGINE_CALLS = ("offer", "push", "pull", "expect", "decline", "refuse", "link", "unlink", "stats", "close")


class Node(Child):
    """It has the engine's methods. `route` is a transport, or one of shm's two ways with registered memory.

    On "shm-registered" a peer reads with `process_vm_readv`, however small the pieces. On "shm-unreadable" it
    is not allowed to, and the source packs them into a ring. "nixl-direct" too reads the smallest in place.
    """

    def __init__(self, nursery, route):
        super().__init__(nursery)
        self.route = route
        self.address = None
        self.expects_a_fault = False
        if route == "shm-registered":
            self.patch("fsmkv.transports.shm.ShmConnection._is_worth_packing", resident.never)
        if route == "nixl-direct":
            self.patch("fsmkv.transports.nixl.connection.NixlConnection._is_worth_reading", resident.always)
        if route == "shm-unreadable":
            self.patch("fsmkv.native.remote_layers", resident.not_permitted)

    def start(self, **options):
        transport = "shm" if self.route.startswith("shm") else self.route
        defaults = {"transport": transport, "lease": FOREVER, "timeout": FOREVER}
        self.address = self.run(resident.start, **defaults | options)
        return self

    def __getattr__(self, name):
        if name not in _ENGINE_CALLS:
            raise AttributeError(name)
        return functools.partial(self.apply, resident.call_engine, name)

    def apply(self, function, *arguments, **options):
        """As `run`, for a function that takes or returns caches and operations."""
        return self._adopt(self.run(resident.apply, function, *arguments, **options))

    def with_engine(self, function, *arguments, **options):
        return self.apply(resident.with_engine, function, *arguments, **options)

    def patch(self, name, value):
        self.run(resident.patch, name, value)

    def source(self, blocks=16, layout=LAYOUT, *, seed=1):
        registered = self.route.startswith("shm-")
        return self.apply(resident.new_cache, layout, blocks, registered=registered, seed=seed)

    def target(self, blocks=16, layout=LAYOUT, *, order="HND"):
        return self.apply(resident.new_cache, layout, blocks, registered=False, order=order)

    def poll(self, timeout=0):
        return self.run(resident.collect, timeout)

    def outcomes_of(self, operations):
        outcomes = self.apply(resident.wait_for_all, operations)
        assert None not in outcomes, f"{outcomes.count(None)} operations are still open"
        return outcomes

    def holdings(self):
        return self.run(resident.holdings)

    def records(self):
        return self.with_engine(resident.live_records)

    def logged(self):
        return "\n".join(self.run(resident.logged))

    def await_logged(self, words):
        eventually(lambda: words in self.logged())

    def await_links(self, count):
        eventually(lambda: self.stats()["links"] == count)

    def audit(self):
        self.resume()
        self.run(resident.audit, expects_a_fault=self.expects_a_fault)

    def _adopt(self, value):
        if isinstance(value, list):
            return [self._adopt(item) for item in value]
        if isinstance(value, resident.Reference):
            return (RemoteCache if value.is_cache else RemoteOperation)(self, value)
        return value


class Remote:
    def __init__(self, node, reference):
        self.node = node
        self._reference = reference

    def __reduce__(self):
        return resident.Reference, (self._reference.number, self._reference.is_cache)

    def _call(self, name, **options):
        return self.node.apply(_call_method, self, name, **options)


class RemoteCache(Remote):
    def digest(self, blocks=None, start=0, end=None):
        """Equal for equal tokens, whatever the block size and physical order."""
        return self.node.apply(resident.digest, self, blocks, start, end)

    def is_blank_outside(self, blocks=(), start=0, end=None):
        return self.node.apply(contents.is_blank_outside, self, blocks, start, end)

    def scramble(self, seed):
        self.node.apply(resident.overwrite, self, seed)

    def blank(self):
        self.node.apply(resident.overwrite, self, None)

    def close(self):
        self._call("close")


class RemoteOperation(Remote):
    @property
    def state(self):
        return self.node.apply(getattr, self, "state")

    @property
    def outcome(self):
        return self.node.apply(getattr, self, "outcome")

    def cancel(self):
        self._call("cancel")

    def ready(self, **declared):
        self._call("ready", **declared)

    def wait(self, timeout):
        return self.node.apply(resident.wait, self, timeout)

    def await_state(self, *states):
        eventually(lambda: self.state in (*states, "ENDED"))
        assert self.state in states, self.outcome


def _call_method(owner, name, **options):
    return getattr(owner, name)(**options)
