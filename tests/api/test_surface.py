"""The public names, arguments, flags and JSON fields are frozen, and each explains itself."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from support import surface

LISTING = Path(__file__).parents[2] / "specs/surface.md"
COMMANDS = dict(surface.commands())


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


def test_a_program_finds_just_the_names_that_are_listed():
    for name in surface.MODULES:
        if name.endswith(("transformers", "vllm")):  # their own tests import them
            continue
        for each in surface.exports(name):
            found = getattr(importlib.import_module(name), each.name)
            ours = [base for base in getattr(found, "__mro__", ()) if base.__module__.startswith("fsmkv.")]
            members = {it for base in ours for it in vars(base) if not it.startswith(("_", "test_"))}
            assert members <= set(each.all_members if each.is_class else ()), each.name


def test_every_public_name_has_a_docstring_or_is_a_field_that_its_class_explains():
    def is_explained(thing, owner):
        is_field = thing.is_attribute and "property" not in thing.labels
        return docstring(thing) or (is_field and re.search(rf"`{thing.name}\b", docstring(owner)))

    assert [name for name, thing, owner in public_names() if not is_explained(thing, owner)] == []


def test_every_command_with_json_has_its_fields_listed():
    with_json = {
        name for name, command in COMMANDS.items() if any("--json" in p.opts for p in command.params)
    }
    assert with_json == set(surface.JSON) == set(COMMANDS) - {"fsmkv"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_explains_each_option_and_has_examples_that_parse(name):
    assert [each.name for each in COMMANDS[name].params if not each.help] == []
    assert not re.search(r"\w\.\.\.$", surface.help_of(name).partition("Commands:")[2], re.M), (
        "it is cut short"
    )
    examples = surface.examples(name)
    assert examples
    assert all(name in example for example in examples)
    for example in examples:
        words = shlex.split(example[example.index("fsmkv") :].partition(" > ")[0], comments=True)
        called = max((each for each in COMMANDS if words[: len(each.split())] == each.split()), key=len)
        COMMANDS[called].make_context(called, words[len(called.split()) :])
