"""All that recording and replay need to know of a core."""

import hashlib
import typing
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import Any

import attrs
import msgspec

from fsmkv.entities import records
from fsmkv.entities.effects import Effect
from fsmkv.entities.events import Event
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Core, Settings
from fsmkv.handlers import dispatch
from fsmkv.handlers.context import StepContext
from fsmkv.machines import TABLES, TABLES_BY_NAME
from fsmkv.machines.table import Table
from fsmkv.trace.format import HANDLERS_REVISION, OpenLink, OpenOperation, digest, encode, without_aux


@attrs.define(kw_only=True, eq=False)
class Kind:
    """A kind of core. The defaults suit one whose records form a tree of plain, finite values."""

    name: str
    revision: int  # raised when its handlers come to answer some event differently
    tables: tuple[Table[Any, Any], ...]
    core: Callable[[Any], Any]  # the class: it is made from its settings, and keeps them as `.settings`
    settings: type
    event: type  # the base of its events, which are tagged structs
    effect: type
    step: Callable[[Any, float, Any], StepContext[Any, Any]]
    take: Callable[[Any], Any] = msgspec.to_builtins
    restore: Callable[[Any], Any] = attrs.field()  # raises ValueError
    open_operations: Callable[[Any], tuple[OpenOperation, ...]] = lambda _: ()
    open_links: Callable[[Any], tuple[OpenLink, ...]] = lambda _: ()

    @restore.default
    def _restore_a_tree(self) -> Callable[[Any], Any]:
        def restore(taken: Any) -> Any:
            try:
                return msgspec.convert(taken, self.core, str_keys=True)
            except msgspec.ValidationError as problem:
                raise ValueError(str(problem)) from None

        return restore

    @property
    def version(self) -> str:
        """Equal for two builds whose cores give the same answers. A change to a table shows by itself."""
        rows = sorted((table.name, *row, to) for table in self.tables for row, to in table.rows.items())
        return f"{self.revision}.{hashlib.sha256(encode(rows)).hexdigest()[:8]}"


# An engine's core as plain data, so that a trace can begin in the middle of a run.
#
# Records point at each other, so they are listed once and referred to by their place in that list. The rest
# follows from their own annotations, and a new field needs no change here. A field that has its default is
# left out, as an engine may hold thousands of records.

_RECORDS: dict[str, type] = {
    kind.__name__: kind
    for kind in vars(records).values()
    if isinstance(kind, type) and kind.__module__ == records.__name__ and kind is not Settings
}
_KINDS = frozenset(_RECORDS.values())
_HINTS = {kind: typing.get_type_hints(kind) for kind in _KINDS}


def _defaults(kind: type) -> dict[str, Any]:
    declared = {each.name: each.default for each in attrs.fields(kind) if each.default is not attrs.NOTHING}
    return {name: it.factory() if hasattr(it, "factory") else it for name, it in declared.items()}


_DEFAULTS = {kind: _defaults(kind) for kind in _KINDS}


def take(core: Core) -> list[tuple[str, dict[str, Any]]]:
    found: list[Any] = [core]
    places = {id(core): 0}

    def flatten(value: Any) -> Any:
        kind = type(value)
        if kind in _KINDS:
            if id(value) not in places:
                places[id(value)] = len(found)
                found.append(value)
            return places[id(value)]
        if kind is dict:
            return [(flatten(key), flatten(item)) for key, item in value.items()]
        if kind is set:
            return sorted(value)
        if kind in (list, tuple):
            return [flatten(item) for item in value]
        if kind is bytes:  # a record holds no bytes of its own but aux
            return digest(value)
        if kind is Outcome:
            return without_aux(value)
        return value.name if kind is Table else value

    # `found` grows as it is read.
    return [(type(each).__name__, {name: flatten(it) for name, it in _changes(each)}) for each in found]


def restore(snapshot: Any) -> Core:
    """Raises ValueError if the snapshot is not one of this core's."""
    try:
        found: list[Any] = [object.__new__(_RECORDS[name]) for name, _ in snapshot]
        for record, (_, fields) in zip(found, snapshot, strict=True):
            defaults = _defaults(type(record))
            for name, hint in _HINTS[type(record)].items():
                value = _rebuild(fields[name], hint, found) if name in fields else defaults[name]
                object.__setattr__(record, name, value)  # It may be frozen.
        if not isinstance(found[0], Core):
            raise TypeError("it does not start with a core")
    except (LookupError, TypeError) as problem:
        raise ValueError(repr(problem)) from None
    return found[0]


def open_operations(core: Core) -> tuple[OpenOperation, ...]:
    """What explains a trace must not depend on the shape of this core's records, so it is told apart."""
    return tuple(
        OpenOperation(
            number,
            record.id,
            getattr(record, "kind", "copy"),
            record.key,
            record.state,
            record.began_at,
            getattr(record, "peer", ""),
            isinstance(record, records.Pull) and not record.extents[0].final,
            number in core.group_requests,
        )
        for number, record in core.operations.items()
    )


def open_links(core: Core) -> tuple[OpenLink, ...]:
    return tuple(
        OpenLink(
            link.id,
            link.table.name,
            link.state,
            link.address,
            link.peer,
            {pull: reader.want.key for pull, reader in link.readers.items()},
        )
        for link in core.links.values()
    )


def _changes(record: Any) -> Iterator[tuple[str, Any]]:
    defaults = _DEFAULTS[type(record)]
    for name in _HINTS[type(record)]:
        if (value := getattr(record, name)) != defaults.get(name, attrs.NOTHING):
            yield name, value


def _rebuild(value: Any, hint: Any, found: list[Any]) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if value is None and (hint is float or NoneType in arguments):
        return records.NEVER if hint is float else None  # JSON has no infinity
    if hint in _KINDS or (origin is UnionType and arguments[0] in _KINDS):
        return found[value]
    if origin is dict:
        return {
            _rebuild(key, arguments[0], found): _rebuild(item, arguments[1], found) for key, item in value
        }
    if origin in (list, set):
        return origin(_rebuild(item, arguments[0], found) for item in value)
    if origin is tuple and ... not in arguments:
        return tuple(_rebuild(item, part, found) for item, part in zip(value, arguments, strict=True))
    if origin is Table:
        return TABLES_BY_NAME[value]
    return msgspec.convert(value, hint)


ENGINE = Kind(
    name="engine",
    revision=HANDLERS_REVISION,
    tables=TABLES,
    core=Core,
    settings=Settings,
    event=Event,
    effect=Effect,
    step=dispatch.step,
    take=take,
    restore=restore,
    open_operations=open_operations,
    open_links=open_links,
)
