"""`fp8mm doctor` on machines played by the stand-in."""

import pytest
from support.stand_in import run_python

import fp8mm
from fp8mm._planner import catalog


def doctor(*arguments, **settings):
    status, output = run_python("-m", "fp8mm", "doctor", *arguments, **settings)
    assert "Traceback" not in output, output
    return status, " ".join(output.split())


@pytest.mark.parametrize(
    ("settings", "finding", "reason"),
    [
        ({"version": None}, "driver none usable", "No NVIDIA driver was found"),
        ({"version": 11080}, "driver none usable", "The NVIDIA driver is too old"),
        ({"missing": ["cuLaunchKernelEx"]}, "missing cuLaunchKernelEx (required)", "The NVIDIA driver does not"),
        ({"version": 12040, "gpus": ()}, "supports CUDA 12.4 GPUs none usable", "cuInit failed"),
        ({"gpus": (80,)}, "compute capability 8.0, 132 SMs, 80 GiB (not Hopper)", "The GPU is not Hopper"),
    ],
)
def test_without_a_usable_gpu_it_says_why_and_checks_the_cpu(settings, finding, reason):
    status, output = doctor(**settings)
    assert status == 0
    assert output.startswith(f"verdict fp8mm works, but only on the CPU. {reason}")
    for words in finding, "backend cpu", f"compiled by {catalog.compiler()}", "ok GEMM on cpu":
        assert words in output


def test_the_version():
    assert run_python("-m", "fp8mm", "--version", version=None) == (0, f"fp8mm {fp8mm.__version__}\n")


def test_a_gpu_can_be_required():
    status, output = doctor("--require-gpu", gpus=())
    assert status == 1 and "FAILED --require-gpu" in output
    assert output.startswith("verdict These checks failed: --require-gpu. cuInit failed")


def test_a_gpu_that_computes_nothing_fails():
    status, output = doctor(gpus=(80, 90))
    assert status == 1 and output.startswith("verdict These checks failed: GEMM on cuda:1. fp8mm ")
    for words in "cuStreamWriteValue32@11070", "backend cuda", "ok stream memory operations on cuda:1":
        assert words in output
    assert "FAILED GEMM on cuda:1" in output and "elements are wrong" in output
    assert "on cuda:0" not in output


def test_a_failed_check_does_not_stop_the_next():
    status, output = doctor(missing=["cuStreamWriteValue32"])
    assert status == 1
    for words in "missing cuStreamWriteValue32 (optional)", "FAILED stream memory operations", "GEMM on cuda:0":
        assert words in output
