"""The board in C and its twin in Python, given the same steps. They must give the same answers and news.

`play` has peers say only what `messages` can encode. `play_roughly` is the fuzz target, and spoils that too.
"""

import contextlib
import itertools
from collections import Counter

import msgspec
from board.rig import Rig, framed, unframed
from fuzz.choices import Choices
from fuzz.heap_pools import HeapPool
from fuzz.spoiling import spoil, spoil_bytes
from msgspec.structs import replace

from fsmkv import Error, Layout, Status
from fsmkv.entities import effects, events, messages
from fsmkv.layout.dealing import MAX_SPACING, Spacing
from fsmkv.layout.extent import MAX_TOKEN, Extent, Geometry, Progress
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.plan import segments
from fsmkv.testing.board import Board, Channel
from fsmkv.transports.framing import CorruptionError

MAX_STEPS = 100
PEERS = 0, 1, 2
LINKS = (1, 2, (1 << 40) + 1)
KEYS = ("a", "b", "é" * 40)
PULLS = (0, 1, 2, 3, 127, 128, 1 << 32, (1 << 63) - 1)
AUXES = (b"", b"aux", bytes(range(250)) * 4)  # the last is long enough to be shared, and not copied
CACHES = {
    2: Geometry(2, Layout(3, 2, 2, "float16", 4), 16, (0, 1, 2, 3)),
    300: Geometry(300, Layout(1, 1, 3, "uint8", 1, kv=1), 12, (0, 1, 2, 3)),
    4: Geometry(
        4, Layout(2, 1, 2, "uint8", 8, tokens_per_row=2, cp=3, cp_rank=1, interleave=4), 12, (0, 1, 2, 3)
    ),
    6: Geometry(6, Layout.state(2, 2, (3, 2), "uint8"), 6, (0, 1, 2, 3)),
}
POOLS = {
    c.id: HeapPool(view_shape(c.layout, c.blocks), view_dtype(c.layout).itemsize, c.layout.layers, noisy=True)
    for c in CACHES.values()
}
LAYERS = {cache: pool.native for cache, pool in POOLS.items()}


def play(data, *, is_rough=False):
    """Returns how often each kind of answer and of news came."""
    choices = Choices(data)
    max_readers = choices.pick((1000, 1000, 1000, 4))
    with contextlib.closing(Rig(LAYERS, max_readers=max_readers)) as rig:
        twins = Twins(rig, Board(max_readers=max_readers), choices, is_rough)
        twins.publish()
        for _ in range(MAX_STEPS):
            if choices:
                choices.pick(STEPS)(twins)
        return twins.seen


def play_roughly(data):
    play(data, is_rough=True)


class Twins:
    def __init__(self, rig, twin, choices, is_rough):
        self.seen = Counter()
        self._rig, self._twin, self._choices, self._is_rough = rig, twin, choices, is_rough
        self._declared = {}  # each offer's extents, as the core has them

    # The core's steps.

    def publish(self):
        choices, taken = self._choices, {offer.key for offer in self._twin.offers.values()}
        if keys := [key for key in KEYS if key not in taken]:
            number, final = 2 * len(self._declared) + 2, not choices.one_in(2)
            caches = choices.sample(CACHES.values(), choices.pick((1, 1, 2)))
            extents = self._declared[number] = [self._extent(cache, final) for cache in caches]
            sources, turns = tuple(_news(each, b"") for each in extents), choices.pick((1, 0, 2, 3))
            self.decide(effects.Publish(number, choices.pick(keys), turns, sources, final, self._aux()))

    def extend(self):
        choices = self._choices
        if numbers := [number for number, extents in self._declared.items() if not extents[0].final]:
            number, final = choices.pick(numbers[-3:]), choices.one_in(3)
            with contextlib.suppress(Error):  # which the core would raise to its caller
                before = self._declared[number]
                after = [each.advanced(self._progress(each), final) for each in before]
                for each in after if final else ():
                    each.require_room_for(each.stop)
                self._declared[number] = after
                sources = tuple(_news(new, old.blocks) for old, new in zip(before, after, strict=True))
                self.decide(effects.Extend(number, sources, final, self._aux()))

    def serve(self):
        self.decide(effects.Serve(self._link(), not self._choices.one_in(2), self._choices.pick(PEERS[1:])))

    def admit(self):
        self.decide(effects.Admit(self._choices.pick(LINKS), self._want()))

    def dismiss(self):
        self.decide(effects.Dismiss(*self._reader()[:2]))

    def close_turn(self):
        offer = self._twin.offers.get(number := self._offer())
        if turns := len(offer.turns) if offer else 1:
            self.decide(effects.CloseTurn(number, self._choices.below(turns), self._choices.one_in(2)))

    def forfeit(self):
        want = self._want()
        self.decide(
            effects.Forfeit(self._offer(), want.rank, want.ranks, want.receiver, self._choices.pick(PEERS))
        )

    def unpublish(self):
        self.decide(effects.Unpublish(self._offer()))

    def disconnect(self):
        self._disconnect(self._link())

    # The peers' steps.

    def want(self):
        self.say(self._link(), self._want())

    def follow(self):
        link, pull, _ = self._reader()
        self.say(link, messages.Follow(pull))

    def fetch(self):
        link, pull, extents = self._reader()
        portions = tuple(self._portion(extents) for _ in range(self._choices.pick((1, 1, 1, 2, 3))))
        self.say(link, messages.Fetch(pull, self._choices.pick(PULLS), portions))

    def confirm(self):
        link, pull, _ = self._reader()
        self.say(link, messages.Confirm(pull, self._choices.pick(PULLS)))

    def say_another(self):
        (link, pull, _), key = self._reader(), self._choices.pick(KEYS)
        others = (
            *(messages.Beat(), messages.Ping(), messages.Decline(key), messages.Decline(key, 1)),
            *(messages.Retract(pull), messages.GiveBack(pull), messages.Confirmed(pull)),
            *(messages.PullFailed(pull, Status.FAILED, "why"), messages.Invite(key)),
        )
        self.say(link, self._choices.pick(others))

    # Taking a step on both, and comparing.

    def decide(self, effect):
        self._rig.carry_out(effect)
        self._compare(self._rig.news(), self._twin.carry_out(effect, CACHES))

    def say(self, link, message):
        self._connect(link)
        choices, payload = self._choices, messages.encode(message)
        if choices.one_in(4 if self._is_rough else 12):
            payload = self._spoiled(payload)
        if self._is_rough and choices.one_in(24):
            self._garble(link, choices.blob() if choices.one_in(4) else spoil_bytes(choices, framed(payload)))
        else:
            self._hear(link, payload)

    def _hear(self, link, payload):
        data = framed(payload)
        cut = self._choices.below(len(data)) if self._choices.one_in(4) else 0
        for part in filter(None, (data[:cut], data[cut:])):
            self._rig.peers[link].write(part)
        news, answers = self._rig.news(), []
        try:
            message = messages.decode(payload)
        except messages.ProtocolError as violation:
            is_usual = False
            self._twin.inbox.append(events.LinkBroke(link, str(violation), is_violation=True))
        else:
            # C need not know every way to write a message, as the core answers whatever it leaves.
            is_usual = payload == messages.encode(message)
            if is_usual or news != [events.Received(link, message)]:
                answers = self._twin.hear(link, message)
            else:
                self._twin.inbox += news
        self._compare(news, answers)
        if not is_usual and b"Decline" in payload:  # C may have noted it or not. After these, both have.
            for key in KEYS:
                self._hear(link, messages.encode(messages.Decline(key)))

    def _garble(self, link, data):
        """Bytes that begin with no whole message end their link, and do nothing else."""
        if _begins_with_a_message(data):
            return
        peer = self._rig.peers[link]
        peer.write(data)
        peer.hang_up()
        (broke,) = self._rig.news()
        assert (type(broke), broke.link) == (events.LinkBroke, link)
        self._compare([], [])
        self._disconnect(link)

    def _compare(self, news, answers):
        expected, self._twin.inbox = self._twin.inbox, []
        assert news == expected
        for send in (each for each in answers if type(each) is effects.Send):
            offered = b"".join(self._offered_bytes(send.operation, plan) for plan in send.sources)
            assert self._rig.peers[send.link].receive(send.tag, len(offered)) == offered
            assert self._rig.ended_jobs() == [(send.job, 0)]
        said = [each for each in answers if type(each) is effects.SendMessage]
        for link, peer in self._rig.peers.items():
            heard = [message for message in peer.answers() if message != messages.Beat()]
            assert heard == [each.message for each in said if each.link == link]
            assert not peer.has_data(), "bytes were sent that the twin would not send"
        self.seen.update(type(each) for each in (*news, *(each.message for each in said)))

    def _offered_bytes(self, offer, plan):
        """From what the core has declared, so that a mistake which the twins share is still seen."""
        (extent,) = (each for each in self._declared[offer] if each.cache.id == plan.cache)
        layout, size = extent.cache.layout, extent.cache.block_rows
        first_listed = 0 if layout.shape else extent.start // (layout.block_tokens * layout.cp)
        for view in () if layout.shape else plan.views:
            first, last = (_first_token(layout, row) for row in (plan.start, plan.end - 1))
            assert extent.start < first + layout.tokens_per_row
            assert last + (1 if extent.final else layout.tokens_per_row) <= extent.usable()[view]
        listed = bytes(extent.blocks)[4 * (plan.start // size - first_listed) :]
        assert extent.begun
        assert listed.startswith(plan.blocks)
        heads, views = slice(plan.head, plan.head + plan.heads), POOLS[plan.cache].views
        cuts = itertools.product(plan.views, segments(plan, size))
        return b"".join(
            views[view][block, :, heads, rows].transpose(plan.axes).tobytes() for view, (block, rows) in cuts
        )

    def _connect(self, link):
        if link not in self._rig.peers:
            # Only a link that was never up is dialled again, so none returns to readers of its own.
            for reader in [reader for reader in self._twin.readers if reader.link == link]:
                self._rig.carry_out(dismissal := effects.Dismiss(link, reader.want.pull))
                self._twin.carry_out(dismissal, {})
            can_send, peer = (
                not self._choices.one_in(8),
                0 if self._choices.one_in(8) else self._choices.pick(PEERS[1:]),
            )
            self._rig.connect(link, can_send=can_send, engine=peer)
            self._twin.channels[link] = Channel(can_send, peer)

    def _disconnect(self, link):
        assert self._rig.disconnect(link) == b""
        del self._twin.channels[link]

    # Choosing. Most choices fit what is on the board, or else nearly every message would be left to the core.

    def _link(self):
        self._connect(link := self._choices.pick(LINKS))
        return link

    def _offer(self):
        is_live = self._twin.offers and not self._choices.one_in(8)
        return self._choices.pick(list(self._twin.offers if is_live else self._declared))

    def _reader(self):
        choices = self._choices
        if not self._twin.readers or choices.one_in(12):
            return choices.pick(LINKS), choices.pick(PULLS), self._declared[self._offer()]
        reader = choices.pick(self._twin.readers)
        link = choices.pick(LINKS) if choices.one_in(12) else reader.link
        return link, reader.want.pull, self._declared[reader.offer]

    def _want(self):
        choices, offer = self._choices, self._twin.offers.get(self._offer())
        ranks = choices.pick((1, 1, 2, 2, 2, 3, 9, 1 << 16))
        rank, follows = ranks - 1 - choices.below(min(ranks, 3)), not choices.one_in(2)
        moves, receiver = int(choices.one_in(12)), choices.pick((0, 0, 0, 1, (1 << 63) - 1))
        key = offer.key if offer else choices.pick(KEYS)
        return messages.Want(choices.pick(PULLS), key, rank, ranks, follows, moves, receiver)

    def _portion(self, extents):
        """It often lies on a bound, and sometimes one past it."""
        choices = self._choices
        extent = extents[position := choices.below(len(extents))]
        _, first, ends = extent.readable()
        written, all_heads = ends * (len(extent.cache.views) // len(ends)), extent.cache.share.heads
        views = tuple(choices.sample(range(len(written)), choices.between(1, len(written))))
        limit, head = min(written[view] for view in views), choices.below(all_heads)
        start = max(first, limit - choices.between(1, 12))
        end = limit if choices.one_in(2) else start + 1 + choices.below(max(1, limit - start))
        grain, axes = choices.between(1, 5), tuple(choices.sample(range(4), 4))
        portion = messages.Portion(
            position, views, head, all_heads - head, start, end, grain, axes, self._spacing()
        )
        oversteps = (
            *({"end": limit + 1}, {"start": first - 1}, {"end": start}, {"end": max(written)}),
            *({"head": head + 1}, {"views": ()}, {"views": (len(written),)}, {"views": views * 2}),
            *({"position": len(extents)}, {"grain": 0}, {"heads": 0}, {"axes": (0, 1, 2, 2)}),
        )
        return replace(portion, **choices.pick(oversteps)) if choices.one_in(4) else portion

    def _spacing(self):
        choices = self._choices
        if not choices.one_in(3):
            return None
        run, stride, other_stride = (choices.between(1, 3) for _ in range(3))
        steps = [(run - 1) * each + choices.between(1, 4) for each in (stride, other_stride)]
        spacing = Spacing(run, stride, steps[0], choices.below(9), other_stride, steps[1])
        wild = {choices.pick(Spacing._fields): choices.pick((0, 1, -1, MAX_SPACING, MAX_SPACING + 1))}
        return spacing._replace(**wild) if choices.one_in(4) else spacing

    def _extent(self, cache, final):
        choices = self._choices
        start = choices.below(8) + choices.pick((0, 0, 0, 1 << 32, MAX_TOKEN - (1 << 20)))
        name = choices.pick(("", "attention", "é" * 128))
        if cache.layout.shape:
            return Extent(
                cache, choices.below(cache.blocks).to_bytes(4, "little"), start, start + 3, final, (), name
            )
        extent = Extent(cache, self._blocks(cache), start, None, final, (), name)
        return replace(extent, end=self._token_in(extent)) if choices.one_in(2) else extent

    def _progress(self, extent):
        choices = self._choices
        blocks = self._blocks(extent.cache) if choices.one_in(2) else b""
        grown = replace(extent, blocks=bytes(extent.blocks) + blocks)
        end = None if choices.one_in(2) else self._token_in(grown)
        start = choices.below(8) if not extent.begun and extent.end is None and choices.one_in(8) else None
        return Progress(blocks, start, choices.pick((None, 1, 2)), end)

    def _token_in(self, extent):
        if extent.cache.layout.shape:
            return extent.start + self._choices.below(6)
        return max(extent.start, extent.capacity - self._choices.below(6))

    def _blocks(self, cache):
        if cache.layout.shape:
            return b""
        ids = self._choices.sample(range(cache.blocks), self._choices.pick((3, 1, 2, 5, 0)))
        return b"".join(each.to_bytes(4, "little") for each in ids) * self._choices.pick((*[1] * 7, 100))

    def _aux(self):
        return self._choices.pick(AUXES)

    def _spoiled(self, payload):
        if self._is_rough and self._choices.one_in(2):
            return spoil_bytes(self._choices, payload)
        tag, *fields = msgspec.msgpack.decode(payload)
        changed = spoil(self._choices, fields)
        try:
            return messages.encode([tag, *changed] if isinstance(changed, list) else [tag, changed])
        except OverflowError:  # MessagePack has no such integer
            return payload


def _news(extent, known):
    return effects.PublishedExtent.of(extent, len(known))


def _first_token(layout, row):
    turns, in_turn = divmod(row * layout.tokens_per_row, layout.interleave)
    return (turns * layout.cp + layout.cp_rank) * layout.interleave + in_turn


def _begins_with_a_message(data):
    for size in range(len(data) + 1):
        try:
            if unframed(data[:size])[0]:
                return True
        except CorruptionError:
            break
    return False


STEPS = (
    *(Twins.want, Twins.want, Twins.fetch, Twins.fetch, Twins.confirm, Twins.extend) * 3,
    *(Twins.publish, Twins.follow, Twins.say_another, Twins.admit) * 2,
    *(Twins.serve, Twins.dismiss, Twins.close_turn, Twins.forfeit, Twins.unpublish, Twins.disconnect),
)
