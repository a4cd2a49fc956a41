"""The wheels that are built elsewhere: their configuration, and the C for Arm."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from support.installs import EXTENSION, ROOT, run

ARM_COMPILER = "aarch64-linux-gnu-gcc"
ELF_MACHINE, AARCH64 = slice(18, 20), 183


def test_cibuildwheel_builds_one_wheel_for_each_processor():
    listed = run(sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", cwd=ROOT).stdout
    assert listed.split() == ["cp311-manylinux_x86_64", "cp311-manylinux_aarch64"]


@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason=f"{ARM_COMPILER} is not installed")
def test_the_c_compiles_for_arm_with_no_warning(tmp_path):
    # This host's Python headers serve, as both have 64-bit longs. Debian's look for a folder by processor.
    (tmp_path / "aarch64-linux-gnu").symlink_to(Path("/usr/include", sysconfig.get_config_var("MULTIARCH")))
    headers = "-isystem", sysconfig.get_path("include"), "-idirafter", tmp_path
    flags = "-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", *EXTENSION["extra-compile-args"]
    built = tmp_path / "extension.so"
    run(ARM_COMPILER, *flags, *headers, *EXTENSION["sources"], "-o", built, cwd=ROOT)
    assert int.from_bytes(built.read_bytes()[ELF_MACHINE], "little") == AARCH64
