"""Each way to install, on the oldest and the newest Python, and with the oldest dependencies."""

import zipfile

import pytest

from support.installs import EXTENSION, EXTRAS, PROJECT, PYPROJECT, PYTHONS, lowest, run

# Between them, these use every dependency.
SOME_TESTS = [
    "tests/api/test_ready.py",
    "tests/api/test_outcomes.py",
    "tests/cli/test_diagram.py",
    "tests/cli/test_replay_command.py",
]
# Which system calls and constants a Python has depends on the C library that it was built on.
LIST_MISSING_NAMES = """
import ast, importlib, pathlib, fsmkv

for path in pathlib.Path(fsmkv.__file__).parent.rglob("*.py"):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    system = imported & {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in system:
            if not hasattr(importlib.import_module(node.value.id), node.attr):
                print(path.name, ast.unparse(node))
"""


def use_every_command(environment):
    assert environment.run("fsmkv", "--version").stdout == f"fsmkv {PROJECT['version']}\n"
    for command in "run", "replay", "check", "diagram", "bench", "doctor", "daemon":
        assert f"fsmkv {command}" in environment.run("fsmkv", command, "--help").stdout
    environment.serve("--transport", "tcp")
    environment.serve("--transport", "shm", "--prefill", "tp=2", "--layerwise", "--record", "traces")
    assert "Warning" not in environment.run("fsmkv", "run", "--model", "tiny", "--requests", "5").stderr
    assert environment.fsmkv("replay", "traces", "--html", "page.html", "--perfetto", "timeline.json")["ok"]
    assert "pull" in environment.fsmkv("diagram")["machines"]
    assert environment.fsmkv("doctor", "--only", "shm-registered")["ok"]
    assert "memcpy-1" in environment.run("fsmkv", "bench", "-w", "C", "-c", "memcpy-1", "-r", "1").stdout
    environment.run("fsmkv", "daemon", "status", "--name", "/fsmkv-test-of-no-daemon", status=1)


def test_the_wheel_holds_every_file_of_the_package_with_its_extension_compiled_and_nothing_else(
    wheel, repository
):
    sources = run("git", "ls-files", "fsmkv", cwd=repository).stdout.split()
    expected = {name for name in sources if not name.endswith(".h")}
    expected -= set(EXTENSION["sources"])
    expected.add(EXTENSION["name"].replace(".", "/") + ".abi3.so")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_is_for_every_python_from_the_oldest_claimed(wheel):
    assert PROJECT["requires-python"] == f">={PYTHONS[0]}"
    assert f"-cp{PYTHONS[0].replace('.', '')}-abi3-" in wheel.name


@pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
def test_the_wheel_works_alone_and_checks_itself_given_the_testing_extra(new_environment, wheel, python):
    environment = new_environment(python)
    environment.install(wheel)
    use_every_command(environment)
    assert environment.python(LIST_MISSING_NAMES) == ""
    assert "pip install '.[testing]'" in environment.run("fsmkv", "check", status=2).stderr

    environment.install(f"{wheel}[testing]")
    checked = environment.fsmkv("check")
    assert (checked["ok"], checked["rows_never_reached"]) == (True, [])
    environment.pytest(*SOME_TESTS)


@pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
def test_it_installs_from_a_git_url(new_environment, repository, python):
    environment = new_environment(python)
    environment.install(f"fsmkv[testing] @ git+file://localhost{repository}")
    environment.serve()
    assert environment.fsmkv("check")["ok"]


def test_it_builds_and_works_with_the_lowest_versions_declared(new_environment, sdist):
    environment = new_environment(PYTHONS[0])
    needs = [*PYPROJECT["build-system"]["requires"], *PROJECT["dependencies"], *EXTRAS["testing"]]
    environment.install(*lowest(needs))
    environment.install("--no-build-isolation", "--no-deps", sdist)
    environment.run("pip", "check")
    use_every_command(environment)
    assert environment.fsmkv("check")["ok"]
    environment.pytest(*SOME_TESTS)
