"""All that recording and replay need to know of a core."""

import hashlib
from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from fsmkv.entities.core import Core, Settings
from fsmkv.entities.effects import Effect
from fsmkv.entities.events import Event
from fsmkv.handlers import dispatch
from fsmkv.handlers.stepping import BaseTurn
from fsmkv.machines import TABLES
from fsmkv.machines.table import Table
from fsmkv.trace.format import HANDLERS_REVISION, OpenLink, OpenOperation, encode
from fsmkv.trace.recording import snapshot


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
    step: Callable[[Any, float, Any], BaseTurn[Any, Any]]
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


ENGINE = Kind(
    name="engine",
    revision=HANDLERS_REVISION,
    tables=TABLES,
    core=Core,
    settings=Settings,
    event=Event,
    effect=Effect,
    step=dispatch.step,
    take=snapshot.take,
    restore=snapshot.restore,
    open_operations=snapshot.open_operations,
    open_links=snapshot.open_links,
)
