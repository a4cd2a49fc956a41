"""The configuration of the wheels that are built elsewhere. `make test-arm` runs the one for Arm."""

import sys

from support.installs import ROOT, run


def test_cibuildwheel_builds_one_wheel_for_each_processor():
    listed = run(sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", cwd=ROOT).stdout
    assert listed.split() == ["cp311-manylinux_x86_64", "cp311-manylinux_aarch64"]
