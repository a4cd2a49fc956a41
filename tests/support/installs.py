"""New environments, into which fsmkv is installed as a user would."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
EXTRAS = PROJECT["optional-dependencies"]
(EXTENSION,) = PYPROJECT["tool"]["setuptools"]["ext-modules"]
PYTHONS = [line.split()[-1] for line in PROJECT["classifiers"] if ":: Python :: 3." in line]


def lowest(requirements):
    """Each at its lower bound. One that has none cannot be tested, and so is a mistake."""
    assert all(">=" in requirement for requirement in requirements)
    return [requirement.replace(">=", "==") for requirement in requirements]


def run(*command, cwd, status=0):
    """With nothing in the environment that could lead to the checkout."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == status, f"{command}\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result


def find_python(version, folder):
    """One that is on the PATH, or else one from conda-forge, installed in `folder`."""
    if sys.version.startswith(f"{version}."):
        return sys.executable
    found = shutil.which(f"python{version}")
    # A version manager leaves a stub for a Python that it has not been told to use.
    if found and subprocess.run([found, "-V"], capture_output=True, check=False).returncode == 0:
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"neither python{version} nor micromamba is on the PATH")
    run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={version}", cwd=ROOT)
    return folder / "bin/python"


class Environment:
    def __init__(self, folder, python):
        self.folder = folder
        run(python, "-m", "venv", folder, cwd=folder.parent)

    def run(self, program, *arguments, status=0):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, status=status)

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)

    def python(self, program):
        return self.run("python", "-c", program).stdout.strip()

    def fsmkv(self, *arguments):
        return json.loads(self.run("fsmkv", *arguments, "--json").stdout)

    def serve(self, *options):
        """`fsmkv run`, which checks every byte."""
        summary = self.fsmkv("run", "--model", "tiny", "--requests", "20", *options)
        assert (summary["ok"], summary["failed"]) == (20, 0)

    def pytest(self, *paths):
        """Some of the checkout's tests, on the installed package."""
        self.install("pytest-timeout")
        assert Path(self.python("import fsmkv; print(fsmkv.__file__)")).is_relative_to(self.folder)
        without_the_checkout = "-o", "pythonpath=tests", "-p", "no:cacheprovider"
        self.run("pytest", "--quiet", *without_the_checkout, *(ROOT / path for path in paths))
