"""The environment for a Python process that a test starts."""

import importlib.util
import os
from pathlib import Path


def searching_first(variable, *folders):
    """The value of a search-path variable, with these folders ahead of its own."""
    return os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))


def child_environment():
    """It finds the same fp8mm and `support` as this process, whatever its working folder holds."""
    folders = [Path(file).resolve().parents[1] for file in (importlib.util.find_spec("fp8mm").origin, __file__)]
    return os.environ | {"PYTHONPATH": searching_first("PYTHONPATH", *folders), "PYTHONSAFEPATH": "1"}
