"""`fsmkv doctor` on hosts that really have each ailment."""

import ctypes
import errno
import json
import os
import platform
import resource
import signal
import struct
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fsmkv.cli.doctor import CHECKS
from fsmkv.cli.main import app
from support import hosts, libraries, pages
from support.libraries import NAMES_ON_THE_WIRE

pytestmark = pytest.mark.slow

DOCTOR = [sys.executable, "-m", "fsmkv", "doctor"]
REFUSE, KILL, ALLOW = 0x50000 | errno.EPERM, 0x80000000, 0x7FFF0000  # SECCOMP_RET_*


def examine(*checks, within=(), options=(), **keywords):
    """The exit status, and each check's grade with all that it says."""
    only = [word for check in checks for word in ("--only", check)]
    ran = subprocess.run([*within, *DOCTOR, "--json", *only, *options], capture_output=True, **keywords)
    assert ran.stderr == b""
    report = json.loads(ran.stdout)
    assert report["ok"] == (ran.returncode == 0)
    return ran.returncode, *((c["status"], f"{c['detail']} {c['remedy']}") for c in report["checks"])


def in_namespace(flag, script):
    hosts.require_namespaces()
    return ["unshare", flag, "sh", "-ec", f'{script}; exec "$@"', "sh"]


def with_package(folder, name, source):
    """An environment in which this stands in for an installed library."""
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def filter_process_vm_readv(action):
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    # Load the call's number; if it is this one, take the action; otherwise allow it.
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, action), (0x06, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, prctl = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp, zero = 38, 22, ctypes.c_ulong(0)
    assert prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(2), program, zero, zero) == 0


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_every_transport_has_a_check_and_every_check_is_on_the_page():
    page = (pages.SPECS / "commands.md").read_text()
    assert set(CHECKS) >= NAMES_ON_THE_WIRE
    assert [name for name in CHECKS if f"`{name}`" not in page] == []


@pytest.mark.parametrize("check", ["shm", "tcp", *libraries.each("ucx", "nixl", "mpi")])
def test_a_transport_that_works_is_ok(check):
    result = CliRunner().invoke(app, ["doctor", "--only", check])
    assert result.stdout.split()[:7] == [check, "ok", "4", "MiB", "went", "between", "two"]
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (0, "Nothing failed.")


def test_a_small_shared_memory_folder_does_not_matter():
    within = in_namespace("--mount", "mount -t tmpfs -o size=1m tmpfs /dev/shm")
    status, space, allocated = examine("shm-space", "shm", within=within)
    assert (status, allocated[0], "/dev/shm" in space[1]) == (0, "ok", False)


@pytest.mark.parametrize(("mebibytes", "exit_status", "grade"), [(64, 0, "ok"), (1, 1, "failed")])
def test_little_memory(tmp_path, mebibytes, exit_status, grade):
    (meminfo := tmp_path / "meminfo").write_text(f"MemAvailable: {mebibytes << 10} kB\n")
    within = in_namespace("--mount", f"mount --bind {meminfo} /proc/meminfo")
    status, space, allocated = examine("shm-space", "shm", within=within)
    assert (status, space[0], allocated[0]) == (exit_status, "warning", grade)
    assert f"Only {mebibytes} MiB of memory is available" in space[1]
    assert "--memory" in space[1]
    assert ("--memory" in allocated[1]) == (grade == "failed")


def test_process_vm_readv_is_used_unless_yama_forbids_it():
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    status, (grade, words) = examine("shm-registered")
    may_be_forbidden = yama.exists() and yama.read_text() != "0\n"
    assert (status, grade) == (0, "ok") or (may_be_forbidden and "ptrace_scope" in words)


@pytest.mark.parametrize(
    ("action", "expected", "signs"),
    [
        (REFUSE, (0, "warning"), ["process_vm_readv fails (Operation not permitted)", "SYS_PTRACE"]),
        (KILL, (1, "failed"), ["Bad system call", "seccomp"]),
    ],
    ids=["refused", "fatal"],
)
def test_a_seccomp_filter_on_process_vm_readv(action, expected, signs):
    status, (grade, words) = examine("shm-registered", preexec_fn=partial(filter_process_vm_readv, action))
    assert (status, grade) == expected
    assert [sign for sign in signs if sign not in words] == []


@pytest.mark.parametrize(("limit", "exit_status"), [(256, 0), (14, 1)])
def test_a_low_limit_on_descriptors(limit, exit_status):
    lower = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (limit, limit))
    status, descriptors, tcp = examine("descriptors", "tcp", preexec_fn=lower)
    assert (status, descriptors[0]) == (exit_status, "warning")
    assert f"only {limit}" in descriptors[1]
    assert ("ulimit -n" in tcp[1]) == bool(exit_status)


def test_missing_extras_are_absent_and_no_failure(monkeypatch):
    for module in "ucxx", "nixl_cu12", "nixl_cu13", "mpi4py", "cupy":
        monkeypatch.setitem(sys.modules, module, None)
    result = CliRunner().invoke(app, ["doctor", "--json", *(f"--only={name}" for name in CHECKS[-5:])])
    checks = json.loads(result.stdout)["checks"]
    assert (result.exit_code, {check["status"] for check in checks}) == (0, {"absent"})
    assert [c["remedy"].split()[2] for c in checks] == [
        "'.[ucx]'",
        "'.[nixl]'",
        "'.[mpi]'",
        *["'.[cuda12]'"] * 2,
    ]


@pytest.mark.parametrize(
    ("has_driver", "complaint", "expected", "sign"),
    [
        (False, "cudaErrorInsufficientDriver", (0, "absent"), "install NVIDIA's driver"),
        (True, "cudaErrorNoDevice", (0, "absent"), "CUDA_VISIBLE_DEVICES"),
        (True, "cudaErrorInsufficientDriver", (1, "failed"), "the CUDA version that nvidia-smi shows"),
    ],
)
def test_a_gpu_that_cannot_be_used(tmp_path, has_driver, complaint, expected, sign):
    cupy = f"""
import ctypes, fsmkv.gpu.cuda
fsmkv.gpu.cuda.open_library = lambda keep_gil: ctypes.CDLL({None if has_driver else "absent.so"!r})
class cuda:
    class runtime:
        def getDeviceCount():
            raise RuntimeError({complaint!r})
"""
    status, (grade, words) = examine("gpu", env=with_package(tmp_path, "cupy", cupy))
    assert (status, grade) == expected
    assert sign in words


@pytest.mark.parametrize(
    ("source", "sign"),
    [
        (
            "import os; os.write(2, b'\\x1b[2J\\xff bad lane'); os.abort()",
            "signal 6 (Aborted). Its last words",
        ),
        ("import os; print('x' * 200_000, flush=True); os._exit(0)", "exited with status 0"),
        ("raise ImportError('libucp.so.0 is missing')", "does not load (libucp.so.0 is missing)"),
    ],
    ids=["crashes", "exits", "does-not-load"],
)
def test_a_broken_library_is_a_failure_and_the_doctor_goes_on(tmp_path, source, sign):
    command = [*DOCTOR, "--only", "ucx", "--only", "gpu"]
    with_package(tmp_path, "cupy", "import os; os._exit(3)")
    ran = subprocess.run(command, capture_output=True, text=True, env=with_package(tmp_path, "ucxx", source))
    ucx, remedy, gpu, *_, last = ran.stdout.splitlines()
    assert (ran.returncode, ran.stderr, last) == (1, "", "Failed: ucx, gpu.")
    assert (sign in ucx, "'.[ucx]'" in remedy, "status 3" in gpu, "\x1b" in ucx) == (True, True, True, False)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_library_that_hangs_is_given_up_and_killed(tmp_path, is_interrupted):
    hangs = f"""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
open(f"{tmp_path}/{{os.getpid()}}.pid", "w").close()
time.sleep(100)
"""
    command = [*DOCTOR, "--only", "ucx", "--timeout", "100" if is_interrupted else "3"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=with_package(tmp_path, "ucxx", hangs)
    ) as doctor:
        while is_interrupted and doctor.poll() is None and len(list(tmp_path.glob("*.pid"))) < 2:
            time.sleep(0.02)
        if is_interrupted:
            doctor.send_signal(signal.SIGINT)
        else:
            assert b"did not finish within 3 s" in doctor.stdout.read()
        assert doctor.wait() == (128 + signal.SIGINT if is_interrupted else 1)
    assert [file for file in tmp_path.glob("*.pid") if is_running(file.stem)] == []


@pytest.mark.parametrize(
    ("arguments", "sign"),
    [
        ("--only pigeon", "--only must be one of"),
        ("--timeout 0", "--timeout must be"),
        ("--timeout nan", "--timeout must be"),
        ("--transport tcp", "goes with an address"),
        ("localhost", '"host:port"'),
        ("127.0.0.1:0", "port 0"),
        ("127.0.0.1:1 --only tcp", "does not go with an address"),
        ("127.0.0.1:1 --transport rdma", "transport must be one of"),
    ],
)
def test_unusable_input(arguments, sign):
    result = CliRunner().invoke(app, ["doctor", "--json", *arguments.split()])
    assert (result.exit_code, result.stdout) == (2, "")
    assert sign in result.stderr
