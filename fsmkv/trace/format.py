"""The lines of a trace. `specs/trace.md` describes them."""

import base64
import hashlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import msgspec

from fsmkv.entities import effects, events
from fsmkv.entities.messages import Grant

FORMAT_VERSION = 2

# Raise this when handlers come to answer some event differently. A change to a table is noticed by itself.
HANDLERS_REVISION = 8

FINAL_STATES = frozenset({"ended", "forgotten", "closed"})

_HASH_DIGITS = 16
_DIGEST = re.compile(rb'\{(?:\s*(?:"length"\s*:\s*(\d+)|"sha256"\s*:\s*"([0-9a-f]+)")\s*,?){2}\}')

Step = tuple[str, int, str, str, str]  # machine, entity, source, trigger, destination


class OpenOperation(msgspec.Struct, frozen=True):
    operation: int
    entity: int  # the number under which its steps appear
    kind: str
    key: str
    state: str
    began_at: float
    peer: str = ""
    lacks_ready: bool = False  # a pull whose own last ready() has not come
    is_for_a_group: bool = False


class OpenLink(msgspec.Struct, frozen=True):
    link: int
    machine: str
    state: str
    address: str
    peer: events.Peer | None = None
    readers: dict[int, str] = {}  # the key of each of the peer's pulls


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """The first line of a run in a file. One that continues another file also says how things stood."""

    fsmkv_trace: int = FORMAT_VERSION
    kind: str = "engine"
    core: str
    incarnation: str
    address: str
    settings: Any  # of its kind
    time: float  # on its process's clock
    wall_time: float  # the same moment in seconds since 1970, for display only
    first: int = 0  # the number of its first event
    operations: tuple[OpenOperation, ...] = ()
    links: tuple[OpenLink, ...] = ()
    snapshot: Any = None


class Entry(NamedTuple):
    """An event and what it caused, whether recorded, replayed or simulated. An `aux` is only a digest."""

    number: int
    time: float
    event: Any
    steps: Sequence[Step]
    effects: Sequence[Any]


class Digest(msgspec.Struct, frozen=True):
    length: int
    sha256: str


encode = msgspec.json.Encoder().encode


def closed(kind: str) -> str:
    """How a trace ends that shows all that its core went on to do."""
    return f"the {kind} was closed"


def header_line(header: Header) -> bytes:
    return encode(header) + b"\n"


def entry_line(entry: Entry) -> bytes:
    number, time, event, steps, caused = entry
    caused = [_redacted(effect) for effect in caused]
    return (
        encode({"n": number, "t": time, "event": _redacted(event), "steps": steps, "effects": caused}) + b"\n"
    )


def last_line(number: int, ending: str) -> bytes:
    return encode({"n": number, "end": ending}) + b"\n"


def digest(aux: bytes) -> Digest | bytes:
    return Digest(len(aux), hashlib.sha256(aux).hexdigest()[:_HASH_DIGITS]) if aux else b""


def without_aux(outcome: Any) -> Any:
    return attrs.evolve(outcome, aux=digest(outcome.aux))


def with_aux_placeholders(line: bytes) -> bytes:
    """The core never looks inside `aux`, so on replay the bytes `length:hash` can travel in its place."""
    return _DIGEST.sub(lambda found: b'"%s"' % base64.b64encode(b"%s:%s" % found.groups(b"")), line)


def _redacted(item: Any) -> Any:
    kind = type(item)
    if kind is events.Received or kind is effects.SendMessage:
        if type(item.message) is Grant and item.message.aux:
            return msgspec.structs.replace(item, message=_redacted(item.message))
    elif kind is effects.Report or kind is effects.Announce:
        if item.outcome.aux:
            return msgspec.structs.replace(item, outcome=without_aux(item.outcome))
    elif getattr(item, "aux", None):
        return msgspec.structs.replace(item, aux=digest(item.aux))
    return item


def from_version_1(said: msgspec.Raw) -> msgspec.Raw:
    """An event, or a list of effects. A `Decline` had a status, a cause and an age, which outcomes repeat."""
    if b'"Decline"' not in bytes(said):
        return said
    decoded = msgspec.json.decode(said)
    for item in decoded if isinstance(decoded, list) else [decoded]:
        match item:
            case {"message": ["Decline", key, *_]}:
                item["message"] = ["Decline", key]
    return msgspec.Raw(msgspec.json.encode(decoded))
