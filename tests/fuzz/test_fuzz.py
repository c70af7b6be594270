"""The quick pass. BESE_FUZZ_CASES and BESE_FUZZ_SEED make it longer or different; run.py says more."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = int(os.environ.get("BESE_FUZZ_CASES", 40))


@pytest.mark.timeout(600 + 10 * CASES)
def test_every_damaged_file_gives_a_right_result_or_an_input_error(tmp_path):
    """It has a process of its own, which the caps and any crash can end."""
    options = ["--cases", str(CASES), "--seed", os.environ.get("BESE_FUZZ_SEED", "0")]
    command = [sys.executable, "-m", "tests.fuzz.run", tmp_path, *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, f"the inputs are in {tmp_path}\n{done.stdout}\n{done.stderr}"
    refused = [int(count) for count in re.findall(r"(\d+) refused", done.stdout)]
    assert refused and all(refused), done.stdout
