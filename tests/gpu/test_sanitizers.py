import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

WORKLOAD = Path(__file__).parents[1] / "support" / "sanitizer_workload.py"


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_every_kernel_is_clean(tool):
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "10", sys.executable, "-P", WORKLOAD]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert "workload finished" in result.stdout, result.stdout
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout), result.stdout
