"""What each end of a link knows of the other's caches."""

from fsmkv.entities import limits
from fsmkv.entities.effects import Attach, Detach, Expose
from fsmkv.entities.events import CacheClosed
from fsmkv.entities.messages import Describe, Forget, Grant, GrantedExtent, ProtocolError
from fsmkv.entities.records import Link
from fsmkv.handlers.context import EngineContext
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.numbers import BLOCK_ID_BYTES, MAX_LISTED_BLOCKS, highest_block
from fsmkv.machines.pull import PullState


def describe(turn: EngineContext, link: Link, cache: Geometry) -> None:
    if cache.id not in link.described:
        link.described.add(cache.id)
        turn.emit(Expose(link.id, cache.id))
        turn.tell(link, Describe(cache))


def on_cache_closed(turn: EngineContext, event: CacheClosed) -> None:
    for link in turn.core.links.values():
        if event.cache in link.described:
            link.described.remove(event.cache)
            turn.tell(link, Forget(event.cache))


def on_describe(turn: EngineContext, link: Link, message: Describe) -> None:
    if message.cache.id in link.caches:
        raise ProtocolError(f"a second description of cache {message.cache.id}")
    if len(link.caches) >= limits.MAX_OPEN_CACHES:
        raise ProtocolError(f"more than {limits.MAX_OPEN_CACHES:,} caches")
    link.caches[message.cache.id] = message.cache
    turn.emit(Attach(link.id, message.cache))


def on_forget(turn: EngineContext, link: Link, message: Forget) -> None:
    reading = (feed for feed in link.feeds.values() if feed.pull.state is not PullState.DRAINING)
    if any(source.cache.id == message.cache for feed in reading for source in feed.extents):
        raise ProtocolError(f"the end of cache {message.cache}, which a pull still reads")
    if link.caches.pop(message.cache, None) is None:
        raise ProtocolError(f"the end of cache {message.cache}, which it never described")
    turn.emit(Detach(link.id, message.cache))


def granted_extents(link: Link, before: tuple[Extent, ...], grant: Grant) -> tuple[Extent, ...]:
    """The source's extents after a grant. No block or range from a peer is used without passing here."""
    if before and (before[0].final or [e.cache.id for e in before] != [s.cache for s in grant.sources]):
        raise ProtocolError("a grant that contradicts an earlier one")
    after: list[Extent] = []
    listed = 0
    for position, source in enumerate(grant.sources):
        extent = _granted_extent(link, before[position].blocks if before else b"", source, grant.final)
        if position and extent.begun != after[0].begun:
            raise ProtocolError("marks for only some of an offer's caches")
        listed += len(extent.blocks)
        after.append(extent)
    if listed > MAX_LISTED_BLOCKS * BLOCK_ID_BYTES:
        raise ProtocolError(f"more than {MAX_LISTED_BLOCKS:,} blocks")
    return tuple(after)


def _granted_extent(link: Link, known_blocks: bytes, source: GrantedExtent, final: bool) -> Extent:
    cache = link.caches.get(source.cache)
    if cache is None:
        raise ProtocolError(f"a grant from cache {source.cache}, which it never described")
    if len(source.blocks) % BLOCK_ID_BYTES:
        raise ProtocolError("a list of blocks that ends part-way through one")
    if highest_block(source.blocks) >= cache.blocks:
        raise ProtocolError(f"a block outside its cache of {cache.blocks:,}")
    extent = Extent(cache, known_blocks + source.blocks, source.start, source.end, final, source.marks)
    if not final and len(source.marks) not in (0, len(cache.layout.own_layers)):
        raise ProtocolError("marks that do not match its layers")
    usable = extent.usable()
    if min(usable) < extent.start or max(usable) > extent.capacity:
        raise ProtocolError("a range outside the blocks that it lists")
    return extent
