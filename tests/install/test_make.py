"""`make demo` is all the set-up that a new machine needs."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.installs import ROOT, run

SYSTEM_PYTHON = "/usr/bin/python3"  # the tests' own may lie in a home that is closed to others
IS_FIT = "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a program as another user")
def test_the_demo_runs_for_a_user_who_owns_only_a_clone_and_a_home(repository):
    if not shutil.which(SYSTEM_PYTHON) or subprocess.run([SYSTEM_PYTHON, "-c", IS_FIT]).returncode:
        pytest.skip(f"{SYSTEM_PYTHON} is not Python 3.11 or newer, with venv")
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are closed to others too
        run("git", "clone", repository, "fsmkv", cwd=home)
        run("chown", "--recursive", "nobody", home, cwd=home)
        demo = subprocess.run(
            ["make", "demo", f"PYTHON={SYSTEM_PYTHON}"],
            cwd=Path(home, "fsmkv"),
            env={"HOME": home, "PATH": os.defpath}
            | {name: value for name, value in os.environ.items() if name.startswith("PIP_")},
            user=nobody.pw_uid,
            group=nobody.pw_gid,
            extra_groups=[],
            capture_output=True,
            text=True,
        )
    assert demo.returncode == 0, demo.stderr
    assert "every byte was right" in demo.stdout


def test_an_environment_that_was_left_without_pip_is_made_again(tmp_path):
    """Debian's Python leaves one so until python3-venv is installed."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path, cwd=ROOT)
    assert f"-m venv {tmp_path}" in run("make", "--dry-run", "demo", f"VENV={tmp_path}", cwd=ROOT).stdout


def test_a_python_that_is_too_old_is_named_and_leaves_no_environment_for_the_next(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = 3, 10, 12")
    old = f"PYTHON=PYTHONPATH={tmp_path} {sys.executable}"
    refusal = run("make", "demo", old, f"VENV={tmp_path}/environment", cwd=ROOT, status=2).stderr
    assert "is older than 3.11" in refusal
    assert not (tmp_path / "environment").exists()
