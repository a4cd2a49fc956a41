"""Production cores on a virtual clock, joined by queues. `choose` decides everything that can vary.

Memory is one number a token, stamped with its key, layer and position. The world reuses blocks the moment
that an outcome hands them back, so any breach of the promises shows as a wrong stamp or a failed assertion.
"""

import itertools
from collections import deque

import attrs

from fsmkv import Error, Layout, Status
from fsmkv.entities import effects, events, messages
from fsmkv.entities.core import Core, Settings
from fsmkv.handlers.dispatch import step
from fsmkv.layout.extent import Geometry
from fsmkv.layout.numbers import unpack_blocks

LAYERS = 2
LEASE = 2.0


@attrs.define(eq=False)
class End:
    """One end of a connection."""

    node: "Node"
    link: int
    other: "End" = None
    arriving: deque = attrs.Factory(deque)
    open: bool = True


@attrs.define(eq=False)
class Job:
    end: End | None
    reads: list  # cells, each `(cache, view, block, token)`
    writes: list
    tag: int | None = None
    streamed: deque = attrs.Factory(deque)
    moved: int = 0
    failure: str | None = None

    @property
    def length(self):
        return max(len(self.reads), len(self.writes))


class Node:
    """A core, and the driver that the world gives it."""

    def __init__(self, world, address, block_tokens):
        self.world = world
        self.address = address
        self.new_number = itertools.count(2, 2).__next__
        self.core = Core(Settings(lease=LEASE, timeout=8.0, max_links=2))
        self.peer = events.Peer(f"{address}_{next(world.incarnations)}", address, LEASE, "test")
        self.cache = self.new_cache(block_tokens)
        self.memory, self.ends, self.jobs, self.states = {}, {}, {}, {}
        self.dials, self.callbacks, self.outcomes = [], {}, {}
        self.wake_at = float("inf")
        self.stopped = False

    def new_cache(self, block_tokens, dtype="int8"):
        layout = Layout(LAYERS, 1, 1, dtype, block_tokens, kv=1)
        cache = Geometry(self.new_number(), layout, 1 << 20, (0, 1, 2, 3))
        self.world.block_tokens[self.address, cache.id] = block_tokens
        return cache

    def submit(self, event):
        turn = step(self.core, self.world.now, event)
        for taken in turn.steps:
            self._check_step(taken)
        pending = deque(turn.effects)
        later = []
        while pending:
            later += self._perform(pending.popleft()) or []
        for answer in later:
            self.submit(answer)

    def call(self, event, on_outcome):
        self.callbacks[event.operation] = on_outcome
        try:
            self.submit(event)
        except Error:
            del self.callbacks[event.operation]
            return False
        return True

    def _check_step(self, taken):
        self.world.rows.add((taken.machine, taken.source, taken.trigger))
        assert self.world.tables[taken.machine].rows[taken.source, taken.trigger] is taken.destination
        if taken.source.name not in ("ENDED", "FORGOTTEN", "CLOSED"):
            initial = self.world.tables[taken.machine].initial
            assert self.states.get(taken.entity, initial) is taken.source
            self.states[taken.entity] = taken.destination

    def _perform(self, effect):
        match effect:
            case effects.Dial():
                self.dials.append(effect)
            case effects.Tell():
                end = self.ends[effect.link]
                assert end.open
                end.other.arriving.append(messages.encode(effect.message))
            case effects.Disconnect():
                if end := self.ends.get(effect.link):
                    self.world.close(end)
            case effects.Read():
                end = self.ends[effect.link]
                reads = [] if self.world.streams else self.world.cells(end.other.node, effect.sources)
                self.jobs[effect.job] = Job(end, reads, self.world.cells(self, effect.targets))
                return [events.SendNeeded(effect.job)] if self.world.streams else []
            case effects.Send():
                reads = self.world.cells(self, effect.sources)
                self.jobs[effect.job] = Job(self.ends[effect.link], reads, [], effect.tag)
            case effects.CopyLocally():
                reads, writes = self.world.cells(self, effect.sources), self.world.cells(self, effect.targets)
                self.jobs[effect.job] = Job(None, reads, writes)
            case effects.Stop():
                self.jobs[effect.job].failure = "stopped"
            case effects.Wake():
                self.wake_at = effect.at
            case effects.Report():
                assert effect.operation not in self.outcomes, "a second outcome"
                assert effect.outcome.status is not Status.FAILED
                self.outcomes[effect.operation] = effect.outcome
                self.callbacks.pop(effect.operation)(effect.outcome)
            case effects.Stopped():
                self.stopped = True
        return None

    def touches(self, cells):
        """Whether a job that has not been reported could still use any of this node's cells."""
        return any(
            cells & {*job.writes, *(job.reads if job.tag is not None or job.end is None else ())}
            for job in self.jobs.values()
        )


class World:
    def __init__(self, choose, tables, streams):
        self.choose = choose
        self.tables = {table.name: table for table in tables}
        self.streams = streams
        self.now = 0.0
        self.rows = set()
        self.block_tokens = {}
        self.incarnations = itertools.count()
        self.nodes = {name: Node(self, name, size) for name, size in (("a:1", 2), ("b:1", 3), ("c:1", 2))}

    def cells(self, node, walks):
        cells = []
        for walk in walks:
            size = self.block_tokens[node.address, walk.cache]
            blocks = unpack_blocks(walk.blocks).tolist()
            cells += [
                (walk.cache, view, blocks[token // size - walk.start // size], token % size)
                for view in walk.views
                for token in range(walk.start, walk.end)
            ]
        return cells

    def pending(self):
        """Everything that could happen next without a caller or the clock."""
        actions = []
        for node in self.nodes.values():
            actions += [(self.answer_dial, node, dial) for dial in node.dials]
            actions += [(self.deliver, end) for end in node.ends.values() if end.arriving]
            actions += [(self.work, node, number) for number, job in node.jobs.items() if self._can_work(job)]
            if node.wake_at <= self.now:
                actions.append((self.tick, node))
        return actions

    def settle(self):
        while actions := self.pending():
            action, *arguments = actions[0]
            action(*arguments)

    def tick(self, node):
        node.wake_at = float("inf")
        node.submit(events.Tick())

    def answer_dial(self, node, dial):
        node.dials.remove(dial)
        server = self.nodes.get(dial.address)
        if server is None or server.core.shut_down:
            status = Status.DENIED if dial.address == "secret:1" else Status.PEER_LOST
            node.submit(events.DialFailed(dial.link, status, "refused"))
            return
        near, far = End(node, dial.link), End(server, server.new_number())
        near.other, far.other = far, near
        node.ends[near.link], server.ends[far.link] = near, far
        node.submit(events.Connected(near.link, server.peer))
        server.submit(events.Accepted(far.link, node.peer))

    def deliver(self, end):
        """Also after the link has closed, as a driver may have read the message by then."""
        payload = end.arriving.popleft()
        if payload is None:
            end.node.submit(events.LinkBroke(end.link, "closed"))
        else:
            end.node.submit(events.Received(end.link, messages.decode(payload)))

    def close(self, end):
        if end.open:
            end.open = False
            end.other.arriving.append(None)

    def cut(self, end):
        for side in (end, end.other):
            side.arriving = deque([None])

    def restart(self, node):
        for end in node.ends.values():
            self.close(end)
        node.memory.clear()
        self.nodes[node.address] = Node(self, node.address, node.cache.layout.block_tokens)

    def work(self, node, number):
        """Move one cell, or report the job's end."""
        job = node.jobs[number]
        if job.failure or job.moved == job.length or self._is_cut_off(job):
            del node.jobs[number]
            if job.tag is not None and job.failure:
                for _ in range(job.length - job.moved):
                    self._stream(job, "padding")
            failure = job.failure or (None if job.moved == job.length else "broken")
            node.submit(events.JobEnded(number, failure))
            return
        if job.tag is not None:
            self._stream(job, node.memory.get(job.reads[job.moved]))
        elif job.reads:
            source = job.end.other.node if job.end else node
            node.memory[job.writes[job.moved]] = source.memory.get(job.reads[job.moved])
        else:
            node.memory[job.writes[job.moved]] = job.streamed.popleft()
        job.moved += 1

    def would_end_a_job(self, action, node, number=None):
        job = node.jobs[number] if action == self.work else None
        return job is not None and bool(job.failure or (job.tag is not None and job.moved == job.length))

    def _stream(self, send, value):
        if receive := send.end.other.node.jobs.get(send.tag):
            receive.streamed.append(value)

    def _is_cut_off(self, job):
        return self.streams and job.end is not None and not (job.end.open and job.end.other.open)

    def _can_work(self, job):
        return job.failure or job.reads or job.streamed or job.moved == job.length or self._is_cut_off(job)
