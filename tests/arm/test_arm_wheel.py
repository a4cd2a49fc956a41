"""The wheel for 64-bit Arm. Emulation does not show Arm's weaker order of memory accesses."""

import json

import pytest

from support.contents import PATIENCE
from support.installs import PROJECT, ROOT, run

DESCRIBE = """
import json, platform, fsmkv.native
fsmkv.native.crc32c(b"", 0, 1)  # raises if the tables are the only method
print(json.dumps([platform.machine(), fsmkv.native._native.__file__]))
"""
PATIENT_PYTEST = f"""
import pytest, fsmkv.testing.contract
fsmkv.testing.contract.TransportContract.patience = {PATIENCE}
raise SystemExit(pytest.main())
"""


def test_the_wheel_is_for_arm_and_uses_its_crc_instruction(wheel, python):
    assert wheel.name == f"fsmkv-{PROJECT['version']}-cp311-abi3-linux_aarch64.whl"
    described = json.loads(run(python, "-c", DESCRIBE, cwd=python.parent).stdout)
    assert described == ["aarch64", str(python.parent / "site/fsmkv/native/_native.abi3.so")]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_it_serves_a_workload(python, transport):
    options = "--model", "tiny", "--requests", "200", "--transport", transport, "--json"
    summary = json.loads(run(python, "site/bin/fsmkv", "run", *options, cwd=python.parent).stdout)
    assert (summary["ok"], summary["failed"]) == (200, 0)


def test_it_keeps_the_transport_contract(python):
    """qemu-user has no `process_vm_readv`, so private memory is forbidden memory there."""
    run_tests(python, ROOT / "tests/transports/test_contract.py", "-k", "not TestPrivateMemory")


def test_its_extension_passes(python):
    """Of the board's scripts it plays the fixed ones. The search for more is slow to emulate."""
    tests = "transports/test_crc.py", "node/test_atomics.py", "board"
    run_tests(python, *(ROOT / "tests" / each for each in tests), "-k", "not give_the_same_answers")


def run_tests(python, *chosen):
    options = "--quiet", "--timeout=600", "-m", "not needs"
    without_the_checkout = "-o", "pythonpath=tests", "-p", "no:cacheprovider"
    run(python, "-c", PATIENT_PYTEST, *options, *without_the_checkout, *chosen, cwd=python.parent)
