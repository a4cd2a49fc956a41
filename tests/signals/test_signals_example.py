import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "layer_signals.py"


@pytest.mark.slow
def test_the_example_moves_the_right_bytes():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    lines = [line.partition(", layers")[0] for line in result.stdout.splitlines()]
    assert lines == [f"request-{number}: OK, right bytes: True" for number in (1, 2)]
