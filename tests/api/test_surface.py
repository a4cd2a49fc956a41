"""The public names, arguments, flags and JSON fields are frozen, and each explains itself."""

import importlib
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fsmkv.cli.main import app
from support import surface

LISTING = Path(__file__).parents[2] / "specs/surface.md"
COMMANDS = dict(surface.commands())

# A call deals in memory if it takes one of these arguments, or if it is named below.
MEMORY_ARGUMENTS = {"blocks", "cache", "into", "layer", "operation", "sources", "targets"}
DEAL_IN_MEMORY = """
    Cache Cache.close Cache.layers Engine Engine.close Engine.poll Engine.register FsmkvConnector Hold
    LayerQueue LayerWords OfferedCache OfferedCache.close Operation Operation.cancel Outcome Pool Pool.memory
    PulledCache PulledCache.rebuild SimulatedEngine Transceiver Worker Worker.lock Worker.pool
"""
OWNER = r"\b(caller|daemon|engine|host|kernel|peer|transport|worker)'s"
UNTIL = r"\b(until|while)\b"


def public_names():
    for each in (each for module in surface.MODULES for each in surface.exports(module)):
        yield each.name, each, None
        if each.is_class:
            yield from ((f"{each.name}.{member.name}", member, each) for member in surface.members(each))


def docstring(thing):
    return " ".join(thing.docstring.value.split()) if thing and thing.docstring else ""


def test_the_surface_is_as_listed(request):
    listing = surface.listing()
    if request.config.getoption("--rewrite"):
        LISTING.write_text(listing)
    assert listing == LISTING.read_text(), "Add to the surface with --rewrite. Never take from it."


def test_every_listed_name_can_be_imported():
    for name in surface.MODULES:
        if not name.endswith(("transformers", "vllm")):  # their own tests import them
            module = importlib.import_module(name)
            assert [each.name for each in surface.exports(name) if not hasattr(module, each.name)] == []


def test_every_public_name_has_a_docstring_or_is_a_field_that_its_class_explains():
    def is_explained(thing, owner):
        is_field = thing.is_attribute and "property" not in thing.labels
        is_a_status = owner and owner.name == "Status"  # the API's page has a row for each
        return (
            docstring(thing) or is_a_status or (is_field and re.search(rf"`{thing.name}\b", docstring(owner)))
        )

    assert [name for name, thing, owner in public_names() if not is_explained(thing, owner)] == []


def test_whatever_deals_in_memory_says_who_owns_it_and_until_when():
    found = {
        name: docstring(thing)
        for name, thing, _ in public_names()
        if name in DEAL_IN_MEMORY.split()
        or (thing.is_function and MEMORY_ARGUMENTS & {each.name for each in thing.parameters})
    }
    assert set(DEAL_IN_MEMORY.split()) < set(found)
    assert [
        name for name, text in found.items() if not (re.search(OWNER, text) and re.search(UNTIL, text))
    ] == []


def test_every_command_with_json_has_its_fields_listed():
    with_json = {
        name for name, command in COMMANDS.items() if any("--json" in p.opts for p in command.params)
    }
    assert with_json == {name.partition(" --")[0] for name in surface.JSON} == set(COMMANDS) - {"fsmkv"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_explains_each_option_and_has_examples_that_parse(name):
    assert [each.name for each in COMMANDS[name].params if not each.help] == []
    shown = CliRunner().invoke(app, [*name.split()[1:], "--help"]).stdout
    examples = re.search(r"Examples:\n(.*?)\n\n", shown, re.S)[1].splitlines()
    assert all(name in example for example in examples)
    for example in examples:
        words = shlex.split(example[example.index("fsmkv") :].partition(" > ")[0], comments=True)
        called = max((each for each in COMMANDS if words[: len(each.split())] == each.split()), key=len)
        COMMANDS[called].make_context(called, words[len(called.split()) :])
