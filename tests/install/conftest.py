import shutil
import sys

import pytest

from support.installs import ROOT, Environment, find_python, run


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """What a clone would hold if the checkout were committed now. Nothing that was built here is in it."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    settings = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "--all"], ["commit", "--message", "All"]:
        run("git", *settings, *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """`build` makes an sdist, and then the wheel from that alone."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def sdist(wheel):
    (built,) = wheel.parent.glob("*.tar.gz")
    return built


@pytest.fixture
def new_environment(tmp_path):
    """It is deleted whatever the result, since some take gigabytes."""

    def make(version=None):
        python = find_python(version, tmp_path / "python") if version else sys.executable
        return Environment(tmp_path / "environment", python)

    yield make
    shutil.rmtree(tmp_path)
