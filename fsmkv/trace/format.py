"""The lines of a trace. `specs/trace.md` describes them."""

import base64
import hashlib
import itertools
import re
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import msgspec
from msgspec.structs import replace

from fsmkv.entities import effects, events
from fsmkv.entities.messages import Fetch, Grant
from fsmkv.layout.layout import MAX_LAYERS
from fsmkv.layout.plan import CopyPlan

FORMAT_VERSION = 2

# Raise this when handlers come to answer some event differently. A change to a table is noticed by itself.
HANDLERS_REVISION = 12

FINAL_STATES = frozenset({"ended", "forgotten", "closed"})

MAX_LOOK_BACK = 256  # events, from a short line to the one that it is like
MAX_REPEATED_BYTES = 64 << 10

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
    is_watched: bool = False  # for stalls, so that a lack of `Stalled` events means that there were none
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


class Line(msgspec.Struct, frozen=True):
    """An event, or the last line. Its parts stay as text until they are needed."""

    n: int = -1
    t: float = 0.0
    event: msgspec.Raw = msgspec.Raw()
    steps: msgspec.Raw = msgspec.Raw()
    effects: msgspec.Raw = msgspec.Raw()
    end: str | None = None
    like: int = 0  # how many events back is the line that a short one repeats
    but: tuple[int, ...] = ()  # the place and the value of each integer in which it differs


class Digest(msgspec.Struct, frozen=True):
    length: int
    sha256: str


encode = msgspec.json.Encoder().encode


def closed(kind: str) -> str:
    """How a trace ends that shows all that its core went on to do."""
    return f"the {kind} was closed"


def header_line(header: Header) -> bytes:
    return encode(header) + b"\n"


def last_line(number: int, ending: str) -> bytes:
    return encode({"n": number, "end": ending}) + b"\n"


# Of an `aux`, a trace has only a digest.


def digest(aux: bytes) -> Digest | bytes:
    return Digest(len(aux), hashlib.sha256(aux).hexdigest()[:_HASH_DIGITS]) if aux else b""


def without_aux(outcome: Any) -> Any:
    return attrs.evolve(outcome, aux=digest(outcome.aux))


def with_aux_placeholders(line: bytes) -> bytes:
    """The core never looks inside `aux`, so on replay the bytes `length:hash` can travel in its place."""
    if b'"sha256"' not in line:
        return line
    return _DIGEST.sub(lambda found: _as_json(b"%s:%s" % found.groups(b"")), line)


def _as_json(placeholder: bytes) -> bytes:
    return b'"%s"' % base64.b64encode(placeholder)


def _redacted(item: Any) -> Any:
    kind = type(item)
    if kind is events.Received or kind is effects.SendMessage:
        if type(item.message) is Grant and item.message.aux:
            return replace(item, message=_redacted(item.message))
    elif kind is effects.Report or kind is effects.Announce:
        if item.outcome.aux:
            return replace(item, outcome=without_aux(item.outcome))
    elif getattr(item, "aux", None):
        return replace(item, aux=digest(item.aux))
    return item


# No line but a call's grows with a request's blocks or layers. A job's blocks follow from the call and the
# grants, so a checksum will do for them. Lists with an item for each layer are runs or ranges.

_SHORT_LIST = 4
_ABRIDGED = re.compile(rb'\{\s*"(crc32|range|runs)"\s*:([][\d,\s]+)\}')


def abridged(item: Any) -> Any:
    """An event or an effect, as a line has it."""
    kind = type(item)
    if kind is events.Received or kind is effects.SendMessage:
        message = item.message
        if type(message) is Grant and not message.final:
            sources: Any = [replace(each, marks=_runs(each.marks)) for each in message.sources]
            return replace(item, message=replace(message, sources=sources))
        if type(message) is Fetch:
            portions: Any = [replace(each, views=_range(each.views)) for each in message.portions]
            return replace(item, message=replace(message, portions=portions))
    elif kind is effects.Read or kind is effects.CopyLocally:
        return replace(item, sources=_plans(item.sources), targets=_plans(item.targets))
    elif kind is effects.Send:
        return replace(item, sources=_plans(item.sources))
    elif kind is effects.Extend:
        sources = [replace(each, marks=_runs(each.marks), ends=_runs(each.ends)) for each in item.sources]
        return replace(item, sources=sources)
    return item


def _plans(plans: Sequence[CopyPlan]) -> list[CopyPlan]:
    return [
        replace(each, views=_range(each.views), blocks={"crc32": zlib.crc32(each.blocks)}) for each in plans
    ]


def _runs(values: tuple[int, ...]) -> Any:
    if len(values) <= _SHORT_LIST:
        return values
    return {"runs": [(value, len(list(run))) for value, run in itertools.groupby(values)]}


def _range(values: tuple[int, ...]) -> Any:
    if len(values) <= _SHORT_LIST or values != tuple(range(values[0], values[0] + len(values))):
        return values
    return {"range": (values[0], values[-1] + 1)}


def unabridged(text: bytes) -> bytes:
    """A checksum stands in for its blocks. Raises `msgspec.DecodeError`."""
    return _ABRIDGED.sub(_spelt_out, text)


def _spelt_out(found: re.Match[bytes]) -> bytes:
    if found[1] == b"crc32":
        return _as_json(found[2].strip())
    values: Any
    if found[1] == b"range":
        values = range(*msgspec.json.decode(found[2], type=tuple[int, int]))
    else:
        runs = msgspec.json.decode(found[2], type=list[tuple[int, int]])
        values = (value for value, count in runs for _ in range(count))
    if len(listed := list(itertools.islice(values, MAX_LAYERS + 1))) > MAX_LAYERS:
        raise msgspec.DecodeError(f"a list for more than {MAX_LAYERS:,} layers")
    return encode(listed)


# A transfer that goes layer by layer says the same for each, but for a few integers. So a *short line* names
# an earlier one, and lists those. Other transfers' lines stay whole, for whoever reads or searches them.

# It may match within a string, and so takes no leading zero. A pattern that begins with a digit is faster.
_INTEGER = re.compile(rb"(\d(?<=[\[,:]\d)(?:(?<!0)\d{1,17})?)(?=[,\]}])")
_AFTER_A_LAYER = {events.SendNeeded, events.Sending, events.JobEnded, events.FencePassed}

_encode_sorted = msgspec.json.Encoder(order="sorted").encode  # as another writer may have moved the fields
_decode_line = msgspec.json.Decoder(Line).decode
_decode_parts = msgspec.json.Decoder(tuple[msgspec.Raw, msgspec.Raw, msgspec.Raw]).decode


class LineEncoder:
    """For the entries that follow one header, in order."""

    def __init__(self) -> None:
        self._models: OrderedDict[bytes, tuple[int, list[bytes]]] = OrderedDict()  # by all but the integers
        self._layered_until = 0

    def encode(self, entry: Entry) -> bytes:
        number, time, event, steps, caused = entry
        said, caused = abridged(_redacted(event)), [abridged(_redacted(effect)) for effect in caused]
        short = self._may_repeat(number, event) and self._shortened(number, (said, steps, caused))
        fields = short or {"event": said, "steps": steps, "effects": caused}
        return encode({"n": number, "t": time, **fields}) + b"\n"

    def _may_repeat(self, number: int, event: Any) -> bool:
        message = event.message if type(event) is events.Received else None
        if type(event) is events.ReadyCalled or (type(message) is Grant and not message.final):
            self._layered_until = number + MAX_LOOK_BACK
            return True
        return number < self._layered_until and (type(event) in _AFTER_A_LAYER or type(message) is Fetch)

    def _shortened(self, number: int, parts: object) -> dict[str, Any] | None:
        if len(text := _encode_sorted(parts)) > MAX_REPEATED_BYTES:
            return None
        pieces = _INTEGER.split(text)
        shape, integers = b"\n".join(pieces[::2]), pieces[1::2]
        model = self._models.pop(shape, None)
        self._models[shape] = number, integers
        if len(self._models) > MAX_LOOK_BACK:
            self._models.popitem(last=False)
        if model is None or number - model[0] > MAX_LOOK_BACK:
            return None
        changes = ((place, int(new)) for place, new in enumerate(integers) if new != model[1][place])
        return {"like": number - model[0], "but": list(itertools.chain.from_iterable(changes))}


class LineDecoder:
    """For the lines that follow one header, in order. Raises `msgspec.DecodeError`.

    It gives each line whole, with an event that can be decoded. The effects stay abridged, to be compared so.
    """

    def __init__(self) -> None:
        self._models: dict[int, Line] = {}  # by their numbers, round and round

    def decode(self, text: bytes) -> Line:
        line = _decode_line(text)
        if line.like:
            line = self._whole(line)
        if len(text) <= 2 * MAX_REPEATED_BYTES:  # Another JSON writer may have added spaces.
            self._models[line.n % MAX_LOOK_BACK] = line
        event, caused = (with_aux_placeholders(bytes(part)) for part in (line.event, line.effects))
        return Line(line.n, line.t, msgspec.Raw(unabridged(event)), line.steps, msgspec.Raw(caused), line.end)

    def _whole(self, line: Line) -> Line:
        number = line.n - line.like
        model = self._models.get(number % MAX_LOOK_BACK)
        if model is None or model.n != number:
            raise msgspec.DecodeError(f"it is like event {number}, but lines are missing")
        parts = [msgspec.json.decode(part) for part in (model.event, model.steps, model.effects)]
        pieces = _INTEGER.split(_encode_sorted(parts))
        places, values = line.but[::2], line.but[1::2]
        if len(places) != len(values) or not all(0 <= place < len(pieces) // 2 for place in places):
            raise msgspec.DecodeError(f"its changes do not fit event {number}")
        for place, value in zip(places, values, strict=True):
            pieces[2 * place + 1] = b"%d" % value
        return Line(line.n, line.t, *_decode_parts(b"".join(pieces)))


# Version 1 had other names for some of an engine's types, fields and messages.

_RENAMED_SINCE_1 = {
    "Tell": "SendMessage",
    "GatePassed": "FencePassed",
    "gate": "fence",
    "ballot": "request",
    "Withdraw": "PullFailed",
    "Enrol": "Join",
    "Summon": "JoinRequest",
    "Veto": "Abort",
}


def from_version_1(said: msgspec.Raw) -> msgspec.Raw:
    """An engine's event, or its list of effects. Raises `msgspec.DecodeError`."""
    decoded = msgspec.json.decode(said)
    return msgspec.Raw(encode(list(map(_from_1, decoded)) if isinstance(decoded, list) else _from_1(decoded)))


def _from_1(item: Any) -> Any:
    match item:
        case {"message": ["Decline", key, *_]}:  # It had a status, a cause and an age, which outcomes repeat.
            item["message"] = ["Decline", key]
        case {"message": [str(tag), *fields]}:
            item["message"] = [_RENAMED_SINCE_1.get(tag, tag), *fields]
    if not (isinstance(item, dict) and isinstance(kind := item.get("type"), str)):
        return item
    renamed = {_RENAMED_SINCE_1.get(name, name): value for name, value in item.items()}
    return renamed | {"type": _RENAMED_SINCE_1.get(kind, kind)}
