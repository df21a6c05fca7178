"""Compiles small C libraries for the tests."""

import os
import shlex
import subprocess
from pathlib import Path


def compile_shared_library(source, output, *flags):
    """Compiles `source` (a Path to a C file, or C text) to the shared library `output`, and returns its Path.

    `flags` follow the source on the command line, so they may name libraries to link.
    """
    output = Path(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    is_file = isinstance(source, Path)
    inputs = [str(source)] if is_file else ["-x", "c", "-", "-x", "none"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-shared", "-fPIC", "-o", str(output), *inputs, *map(str, flags)]
    result = subprocess.run(command, input="" if is_file else source, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")
    return output
