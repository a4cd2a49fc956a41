"""Plants each mutation in a scratch copy of the package, and says which check is the first to catch it.

Arguments choose mutations by a word of their names. The exit status is 1 if one survives.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from mutations import FOR_THE_SEARCH, MUTATIONS, plant

PACKAGE = Path(__file__).resolve().parents[2] / "fsmkv"
LIMIT_SECONDS = 600  # of processor time, so that a busy machine does not end the hunt

# Any exit but a clean one is the hunt's own failure, so a mutant that cannot be imported is not "caught".
RUN_THE_CHECKS = """
import json, pathlib, resource, sys
from fsmkv.testing import conformance, search, side

resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[2]),) * 2)
if pathlib.Path.cwd() not in pathlib.Path(conformance.__file__).parents:
    raise SystemExit("the checks did not come from the scratch copy")
for check in json.loads(sys.argv[1]):
    if isinstance(check, dict):
        problem = search.explore(side.Configuration(**check)).violation
        check = "search"
    else:
        result = conformance.run_check(check, seed=0)
        problem = None if result.ok else result.detail
    if problem is not None:
        print(f"{check}: {' '.join(problem.split()):.110}")
        break
"""
CHEAPEST_FIRST = ["races", "simulation", "search"]

Check = str | dict[str, int]  # the name of one, or the options of a search


def copy_of(package: Path, folder: str) -> Path:
    return shutil.copytree(package, Path(folder, "fsmkv"), ignore=shutil.ignore_patterns("__pycache__"))


def checks_for(mutation: str) -> list[Check]:
    return [FOR_THE_SEARCH[mutation]] if mutation in FOR_THE_SEARCH else [*CHEAPEST_FIRST]


def first_failure(package: Path, mutation: str | None, checks: list[Check]) -> str:
    with tempfile.TemporaryDirectory(prefix="fsmkv-mutant-") as scratch:
        copy = copy_of(package, scratch)
        for path, text in plant(mutation, copy).items() if mutation else ():
            path.write_text(text)
        finished = subprocess.run(
            [sys.executable, "-c", RUN_THE_CHECKS, json.dumps(checks), str(LIMIT_SECONDS)],
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": scratch, "TMPDIR": scratch},  # so that traces go with the copy
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    return finished.stdout.strip()


def main(words: list[str]) -> int:
    names = [name for name in MUTATIONS if not words or any(word in name for word in words)]
    if not names:
        print(f"No mutation's name has {' or '.join(words)}.")
        return 2
    with tempfile.TemporaryDirectory(prefix="fsmkv-mutants-") as folder:
        return hunt(copy_of(PACKAGE, folder), names)  # so that the source may be edited meanwhile


def hunt(package: Path, names: list[str]) -> int:
    for name in names:
        plant(name, package)  # a stale one raises before the long part
    survivors, checks = [], [checks_for(name) for name in names]
    every_check = list({str(check): check for listed in checks for check in listed}.values())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(partial(first_failure, package), [None, *names], [every_check, *checks])
        if failing := next(results):
            pool.shutdown(cancel_futures=True)
            print(f"A check fails with nothing planted. {failing}")
            return 1
        for name, failure in zip(names, results, strict=True):
            print(f"{name:<50}{failure or 'SURVIVED'}", flush=True)
            survivors += [] if failure else [name]
    print(f"{len(names) - len(survivors)} of {len(names)} mutants were caught.")
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
