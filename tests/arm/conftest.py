"""Debian's Python for 64-bit Arm under qemu-user, with the wheel installed. `make test-arm` runs these."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support.debian import unpacked
from support.installs import ROOT, run

FOLDER = Path(os.environ.get("FSMKV_TEST_RIG") or ROOT / "build/arm").resolve()
PLATFORMS = "linux_aarch64", "manylinux2014_aarch64", "manylinux_2_28_aarch64"
PROCESSOR = "neoverse-n1"  # QEMU's default signs every return address, which is slow to emulate
PIP = sys.executable, "-m", "pip", "--quiet"


@pytest.fixture(scope="session")
def tools():
    return unpacked(FOLDER, ("qemu-user-static", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"))


@pytest.fixture(scope="session")
def system():
    return unpacked(FOLDER, ("python3", "libpython3-dev", "libstdc++6"), architecture="arm64")


@pytest.fixture(scope="session")
def interpreter(system):
    return (system / "usr/bin/python3").resolve()


@pytest.fixture(scope="session")
def wheel(tools, system, interpreter, tmp_path_factory):
    """Cross-compiled by setuptools, from a copy of the sources. A warning is an error."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "fsmkv", folder / "fsmkv", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder)
    compiler = f"{tools}/usr/bin/aarch64-linux-gnu-gcc --sysroot={tools}"
    headers = f"-I{system}/usr/include/{interpreter.name} -idirafter {system}/usr/include"
    variables = (
        "_PYTHON_HOST_PLATFORM=linux-aarch64",
        f"CC={compiler}",
        f"LDSHARED={compiler} -shared",
        f"CFLAGS={headers} -Wall -Wextra -Werror",
        f"LD_LIBRARY_PATH={tools}/usr/lib/x86_64-linux-gnu",
    )
    run("env", *variables, *PIP, "wheel", "--no-deps", ".", cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def python(tools, system, interpreter, wheel, tmp_path_factory):
    """A script that starts the emulator. It passes for the interpreter, so that children start by it too."""
    folder = tmp_path_factory.mktemp("python")
    version = interpreter.name.removeprefix("python")
    target = "--python-version", version, *(f"--platform={platform}" for platform in PLATFORMS)
    wanted = f"{wheel}[testing]", "pytest-timeout"
    run(*PIP, "install", "--only-binary=:all:", "--target=site", *target, *wanted, cwd=folder)
    script = folder / "python"
    settings = f"PYTHONHOME={system}/usr", f"PYTHONPATH={folder}/site"
    emulator = tools / "usr/bin/qemu-aarch64-static", "-cpu", PROCESSOR, "-L", system, "-0", script
    command = shlex.join(map(str, ("env", *settings, *emulator, interpreter)))
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script
