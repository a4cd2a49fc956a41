"""Checks specs/daemon.pml with Spin: it must hold as it is, and fail without each part of the design."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = Path(__file__).parents[2] / "specs" / "daemon.pml"
HOLDS, UNSAFE, STUCK = "holds", "two holders", "acceptance cycle"

# Of the workers, which are two unless it says otherwise, TICKETED are fsmkv's and the rest are plain.
CASES = [
    ("TICKETED=0 FAULTS=3", HOLDS),
    ("TICKETED=1 FAULTS=3", HOLDS),
    ("TICKETED=2 FAULTS=3", HOLDS),
    ("TICKETED=1 NO_MAILBOX_RECOVERY", STUCK),
    ("TICKETED=1 NO_LOCK_RECOVERY", STUCK),
    ("TICKETED=2 NO_QUEUE_RECOVERY", STUCK),
    ("TICKETED=2 NO_RESTART_RECOVERY", STUCK),
    ("TICKETED=1 SILENCE_IS_DEATH", UNSAFE),
    ("TICKETED=2 WORKERS=3 FAULTS=1 NO_GATES", UNSAFE),
    ("TICKETED=2 WORKERS=3 FAULTS=1", HOLDS),
]


def verify(macros, *, for_progress):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    commands = [
        ["spin", *(f"-D{macro}" for macro in macros.split()), "-a", MODEL],
        [
            *compiler,
            "-O2" if "WORKERS" in macros else "-O0",
            "-w",
            *([] if for_progress else ["-DNOCLAIM"]),
            "pan.c",
            "-o",
            "pan",
        ],
        ["./pan", "-n", *(["-a"] if for_progress else ["-E"])],
    ]
    with tempfile.TemporaryDirectory() as folder:
        for command in commands:
            report = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    if "errors: 0" not in report:
        problem = re.search(r"pan:1: (.*?) \(at depth", report)[1]
        return UNSAFE if "inside" in problem else problem
    if re.search("too small|not completed|out of memory", report):
        return "the search was cut short"
    return f"{HOLDS} in {int(float(re.search(r'([0-9.e+]+) states, stored', report)[1])):,} states"


def main():
    if not shutil.which("spin"):
        sys.exit("make model needs Spin (on Debian: apt-get install spin).")
    surprises = 0
    for macros, expected in CASES:
        found = verify(macros, for_progress=expected != UNSAFE)
        surprises += (is_surprise := not found.startswith(expected))
        print(f"{macros:<42}{'WRONG' if is_surprise else 'ok':<7}{found}", flush=True)
    sys.exit(bool(surprises))


if __name__ == "__main__":
    main()
