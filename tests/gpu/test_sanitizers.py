import re
import shutil
import subprocess
import sys

import pytest
from support.child_process import child_environment

WORKLOAD = [sys.executable, "-m", "support.sanitizer_workload"]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_every_kernel_is_clean(tool):
    result = subprocess.run(
        ["compute-sanitizer", "--tool", tool, "--print-limit", "10", *WORKLOAD],
        env=child_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert "workload finished" in result.stdout, result.stdout
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout), result.stdout
