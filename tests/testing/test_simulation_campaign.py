import subprocess
import sys

import pytest

from fsmkv.testing.campaign import simulate
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.runs import run_seed


@pytest.mark.slow
def test_a_campaign_is_its_seeds_in_order():
    coverage = simulate(transfers=600, first_seed=40)
    assert coverage.transfers >= 600
    assert coverage == Coverage.sum(map(run_seed, range(40, 40 + coverage.runs)))


@pytest.mark.slow
def test_a_breach_in_a_worker_ends_the_campaign_with_its_seed(tmp_path):
    program = (
        "import sys, tempfile; from fsmkv.machines import PULL; from fsmkv.testing.campaign import main\n"
        "import multiprocessing; multiprocessing.set_start_method('fork')\n"
        f"PULL.exits[PULL.initial].clear(); tempfile.tempdir = {str(tmp_path)!r}; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "--seed", "9"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 1
    assert "has no row" in finished.stderr
    assert f"seed was 9. Its traces are in {tmp_path}" in finished.stderr
