"""A machine as a Mermaid diagram, drawn by `transitions`.

Rows between the same two states share an arrow. Rows that lead back to their source are listed inside it.
"""

import textwrap
from collections.abc import Iterable
from typing import Any

from transitions import State
from transitions.extensions.diagrams import GraphMachine

from fsmkv.machines.table import Table

_LABEL_WIDTH = 26
_STYLING = ("classDef ", "Class ")  # Graphviz's colours, which mean nothing to Mermaid


class _LabelledState(State):
    def __init__(self, name: str, label: str) -> None:
        super().__init__(name)
        self.label = label


class _Drawing(GraphMachine):
    machine_attributes = {"direction": "TB"}  # noqa: RUF012


def draw(table: Table[Any, Any]) -> str:
    triggers: dict[tuple[str, str], list[str]] = {}
    for (source, trigger), destination in table.rows.items():
        triggers.setdefault((source.name, destination.name), []).append(trigger.name)
    # The two ends of a link share their states, and neither uses them all.
    states = [name for name in table.machine.states if any(name in ends for ends in triggers)]
    machine = _Drawing(
        states=[_LabelledState(name, _box(name, triggers.get((name, name), []))) for name in states],
        initial=table.initial.name,
        transitions=[
            {"trigger": names[0], "source": source, "dest": destination, "label": _listed(names)}
            for (source, destination), names in triggers.items()
            if source != destination
        ],
        auto_transitions=False,
        graph_engine="mermaid",
        title=f"title: {table.name}",
    )
    drawing = str(machine.get_combined_graph().draw(None))
    lines = [line for line in drawing.splitlines() if line.strip() and not line.strip().startswith(_STYLING)]
    return "\n".join(lines) + "\n"


def _box(state: str, stays_on: list[str]) -> str:
    return f"<b>{state}</b><br>stays on<br>{_listed(stays_on)}" if stays_on else f"<b>{state}</b>"


def _listed(triggers: Iterable[str]) -> str:
    return "<br>".join(textwrap.wrap(", ".join(sorted(triggers)), _LABEL_WIDTH))
