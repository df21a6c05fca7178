import functools
import os
import re

import numpy as np
import pytest

import fp8mm

# Left alone, JAX takes three quarters of the GPU from the other frameworks under test.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Further devices show whether results stay on their arguments' device, and make a mesh of two axes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# Under --require-gpu, a skip whose reason names one of these is a failure. The quoted names are importorskip's.
REQUIRED = re.compile(r"needs a Hopper GPU|PyTorch|CuPy|JAX|compute-sanitizer|'(torch|cupy|jax|jaxlib)['.]")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail the tests that would skip for want of a GPU, PyTorch, CuPy, JAX or compute-sanitizer",
    )


def pytest_configure(config):
    if config.getoption("require_gpu"):
        config.pluginmanager.register(RequiredSkipsFail())
        # A module that lacks its framework must not keep the others from running.
        config.option.continue_on_collection_errors = True


class RequiredSkipsFail:
    """Every skip becomes one of two reports: a module's, or a test's, which covers its marks and fixtures too."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self.judge((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return self.judge((yield))

    @staticmethod
    def judge(report):
        if report.skipped and not hasattr(report, "wasxfail"):
            _file, _line, reason = report.longrepr
            if REQUIRED.search(reason):
                report.outcome = "failed"
                report.longrepr = f"--require-gpu forbids this skip: {reason.removeprefix('Skipped: ')}"
        return report


@functools.cache
def why_no_gpu():
    try:
        fp8mm.to_device(np.zeros(1, np.float32))
    except fp8mm.DriverError as error:
        return str(error)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not fp8mm.is_available():
        pytest.skip(f"needs a Hopper GPU: {why_no_gpu()}")
