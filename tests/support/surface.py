"""Everything that users may rely on, read off the code. `specs/surface.md` is its listing.

Python names are read without importing them, since the integrations need their libraries.
"""

import functools
import pkgutil
import re
import tempfile
import textwrap
from pathlib import Path

import attrs
import griffe
import typer
from msgspec import inspect as types
from typer.testing import CliRunner

import fsmkv
from fsmkv.cli import SECRET_VARIABLE, check, diagram, doctor, replay
from fsmkv.cli.bench import report as bench
from fsmkv.cli.main import app
from fsmkv.cli.run import messages
from fsmkv.integrations.prometheus import Collector
from fsmkv.node.daemon import NodeStatus
from fsmkv.node.segment import NAME_VARIABLE
from fsmkv.testing import Faults

MODULES = [
    "fsmkv",
    "fsmkv.node",
    "fsmkv.node.signals",
    "fsmkv.testing",
    "fsmkv.testing.contract",
    "fsmkv.testing.schedulers",
    "fsmkv.trace",
    "fsmkv.transports",
    "fsmkv.integrations.prometheus",
    "fsmkv.integrations.transformers",
    "fsmkv.integrations.vllm",
]
JSON = {
    "fsmkv run": messages.Summary,
    "fsmkv replay": replay.Document,
    "fsmkv check": check.Report,
    "fsmkv diagram": diagram.Report,
    "fsmkv bench": bench.Document,
    "fsmkv doctor": doctor.Report,
    "fsmkv daemon": NodeStatus,
    "fsmkv daemon status": NodeStatus,
}
_FOR_VLLM = "FsmkvConnector"  # It makes the connector, and names its methods.
_PROTOCOLS = {"__enter__": "with", "__await__": "await"}
_INTRODUCTION = """\
# The public surface

Programs may rely on all that is listed here, and on nothing else in the package. The [API](../docs/api.md),
the docstrings and each `--help` give the meanings. A class with no arguments shown is never made by its user.

Times are seconds and sizes are bytes, in arguments, flags and JSON alike. A count of bytes is `nbytes` in
Python and `bytes` in JSON. Every command exits with 0 if all is well, 1 for a failed transfer or check, and 2
for unusable input. A later release may add names, fields and values, and may reword what is meant for people.

A test holds this page against the code. `pytest tests/api/test_surface.py --rewrite` writes it again."""
_JSON_NOTE = """\
What `--json` prints: one object, in ASCII. `?` marks a field that may be absent. A number that is not finite
is `null`. The benchmark's workloads and contenders follow its peers, and their names are not promised."""
_ELSEWHERE = """\
- The [trace format](trace.md) and the [wire protocol](wire.md), each by its version.
- The [node daemon's segment](segment.md) and the [layer signals](signals.md), byte for byte.
- The [vLLM connector's](../docs/integrations.md#vllm) settings and metrics. Its methods are vLLM's.
- The [SGLang backend's](../docs/sglang.md) name, settings and metrics. Its classes are for SGLang to make."""
_ENVIRONMENT = {
    "FSMKV_OLD_SECRET": "a second secret for vLLM and SGLang, while the first is being changed",
    SECRET_VARIABLE: "the secret of `fsmkv run --side`, `fsmkv doctor ADDRESS`, vLLM and SGLang",
    "FSMKV_OPTIONS": "the options of the SGLang backend, as JSON",
    NAME_VARIABLE: "the node daemon's segment",
}


@functools.cache
def _package():
    return griffe.load("fsmkv", search_paths=[Path(fsmkv.__file__).parents[1]], allow_inspection=False)


def exports(module):
    found = _package()[module.removeprefix("fsmkv.")] if "." in module else _package()
    return [_target(found[name]) for name in found.exports]


def members(kind):
    """Inherited ones too, unless the base is listed itself."""
    names = set() if kind.name == _FOR_VLLM else set(kind.all_members) - _from_bases(kind)
    return [_target(kind.all_members[name]) for name in sorted(names) if not name.startswith(("_", "test_"))]


def commands(command=None, name="fsmkv"):
    command = command or typer.main.get_command(app)
    yield name, command
    for word, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{name} {word}")


def help_of(name):
    return CliRunner().invoke(app, [*name.split()[1:], "--help"]).stdout


def examples(name):
    return [line.strip() for line in re.search(r"Examples:\n(.*?)\n\n", help_of(name), re.S)[1].splitlines()]


def listing():
    sections = [_INTRODUCTION, "## Python"]
    sections += [_section(module, _python(module)) for module in MODULES]
    sections += ["## Commands", *(_section(name, _flags(command)) for name, command in commands())]
    sections += ["## JSON", _JSON_NOTE]
    for kind in dict.fromkeys(JSON.values()):
        names = ", ".join(name for name in JSON if JSON[name] is kind)
        sections.append(_section(names, _fields(types.type_info(kind))))
    sections += ["## Statistics", *_statistics()]
    sections += ["## Environment", "\n".join(f"- `{name}`: {use}." for name, use in _ENVIRONMENT.items())]
    sections += ["## Specified elsewhere", _ELSEWHERE]
    return "\n\n".join(sections) + "\n"


def _section(title, lines):
    wrapped = (textwrap.fill(line, 116, subsequent_indent=" " * 8, break_on_hyphens=False) for line in lines)
    return "\n".join([f"### {title}", "", "```text", *wrapped, "```"])


def _target(member):
    return member.final_target if member.is_alias else member


def _listed_bases(kind):
    return [base for base in kind.resolved_bases if base.name in fsmkv.__all__]


def _from_bases(kind):
    return {name for base in _listed_bases(kind) for name in base.all_members}


def _python(module):
    for each in exports(module):
        if not each.is_class:
            yield _spelled(each)
            continue
        bases = [
            str(base) for base in each.bases if str(base).endswith(("Error", "Exception", "Enum", "Engine"))
        ]
        uses = [word for method, word in _PROTOCOLS.items() if method in each.all_members]
        notes = [f"is {' and '.join(bases)}"] * bool(bases) + [f"for `{word}`" for word in uses]
        yield f"class {each.name}{_constructor(each)}" + (f"  # {'; '.join(notes)}" if notes else "")
        spelled = [f".{_spelled(member)}" for member in members(each)]
        if plain := [member for member in spelled if "(" not in member]:
            yield "    " + " ".join(plain)
        yield from (f"    {member}" for member in spelled if "(" in member)


def _constructor(kind):
    if kind.name == "Faults":  # attrs writes it
        fields = (f"{field.name}={field.default}" for field in attrs.fields(Faults))
        return f"(*, {', '.join(fields)})"
    is_made_elsewhere = kind.name == _FOR_VLLM or (kind.docstring and "Made by" in kind.docstring.value)
    return "" if is_made_elsewhere or "__init__" not in kind.members else _arguments(kind["__init__"])


def _spelled(member):
    if not member.is_function:
        return member.name
    return member.name + _arguments(member) + ("  # async" if "async" in member.labels else "")


def _arguments(function):
    words = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        default = each.default
        if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
            default = repr(_constant(default.canonical_path))
        if each.name == "mode":
            default = oct(int(default, 0))
        if each.name != "self":
            words.append(each.name if default is None else f"{each.name}={default}")
    return f"({', '.join(words)})"


def _constant(path):
    if path.startswith("fsmkv.integrations."):
        return eval(str(_package()[path.removeprefix("fsmkv.")].value), {})
    return pkgutil.resolve_name(path)


def _flags(command):
    for each in command.params:
        if each.param_type_name == "argument":
            name = (each.metavar or each.name.upper()).strip("[]")
            yield name if each.required else f"[{name}]"
            continue
        words = [", ".join([*each.opts, *each.secondary_opts])]
        if not each.is_flag:
            words.append(each.metavar)
            words += ["(may repeat)"] * each.multiple + [f"= {each.default}"] * (each.default is not None)
        yield " ".join(words)


def _fields(struct, indent=""):
    """Fields of one shape share a line."""
    shapes = {}
    for field in struct.fields:
        name, inner = _shape(field.type)
        optional = "?" * (not field.required and field.default is field.default_factory is types.NODEFAULT)
        group = (name, inner.cls) if inner else field.name
        shapes.setdefault(group, (name, inner, []))[2].append(field.encode_name + optional)
    for name, inner, fields in shapes.values():
        yield f"{indent}{', '.join(fields)}: {name}"
        if inner:
            yield from _fields(inner, indent + "    ")


def _shape(kind):
    """Its name in JSON's terms, and the object that is in it, if any."""
    if isinstance(kind, types.StructType | types.DataclassType):
        return "object", kind
    if isinstance(kind, types.UnionType):
        names, inners = zip(*map(_shape, kind.types), strict=True)
        return " or ".join(names), next(filter(None, inners), None)
    if isinstance(kind, types.CollectionType | types.DictType):
        is_map = isinstance(kind, types.DictType)
        name, inner = _shape(kind.value_type if is_map else kind.item_type)
        return f"{'map' if is_map else 'list'} of {name}", inner
    if isinstance(kind, types.TupleType):
        return f"[{', '.join(_shape(item)[0] for item in kind.item_types)}]", None
    if isinstance(kind, types.EnumType | types.LiteralType):
        return " or ".join(f'"{value}"' for value in getattr(kind, "values", None) or kind.cls), None
    if isinstance(kind, types.CustomType) and kind.cls is Path:
        return "string", None
    if isinstance(kind, types.AnyType):
        return "not promised", None
    names = {"Bool": "boolean", "Int": "integer", "Float": "number", "Str": "string", "None": "null"}
    return names[type(kind).__name__.removesuffix("Type")], None


def _statistics():
    with tempfile.TemporaryDirectory() as folder, fsmkv.Engine(record=f"{folder}/trace") as engine:
        cache = engine.allocate(fsmkv.Layout(1, 1, 8, "float16", 4), 2)
        for operation in engine.offer("key", cache, [0]), engine.pull(engine.address, "key", cache, [1]):
            operation.wait()
        yield _section("Engine.stats()", _keys(engine.stats(), engine.address))
        yield "`trace` needs `record`, and a staged transport adds [`staging`](metrics.md#stats)."
        yield _section("Prometheus", (f"{each.name}: {each.type}" for each in Collector(engine).describe()))


def _keys(statistics, address, indent=""):
    """Keys whose values have one shape share a line."""
    shapes = {}
    for key, value in statistics.items():
        inner = tuple(_keys(value, address, indent + "    ")) if isinstance(value, dict) else ()
        if key == "at_most":  # The bounds may change.
            inner = (f"{indent}    SECONDS, {list(value)[-1]}",)
        shapes.setdefault(inner, []).append("ADDRESS" if key == address else key)
    for inner, keys in shapes.items():
        yield indent + ", ".join(keys)
        yield from inner
