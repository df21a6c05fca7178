import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fp8mm

WORKLOAD = [sys.executable, "-P", "-m", "support.sanitizer_workload"]
# Where this process finds `support` and fp8mm.
SEARCH_PATH = os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, fp8mm.__file__))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_every_kernel_is_clean(tool):
    result = subprocess.run(
        ["compute-sanitizer", "--tool", tool, "--print-limit", "10", *WORKLOAD],
        env=os.environ | {"PYTHONPATH": SEARCH_PATH},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert "workload finished" in result.stdout, result.stdout
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout), result.stdout
