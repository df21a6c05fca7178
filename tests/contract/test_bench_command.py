"""`fp8mm bench`, on the GPU if there is one and else on the CPU."""

import contextlib
import io
import json
import math
import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest
from support.child_process import child_environment
from support.stand_in import with_stand_in

import fp8mm
from fp8mm._cli import baselines, bench, main, measurement

ALIGNED, UNALIGNED = ["64", "1024", "2048"], ["33", "255", "513"]


def read_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def bench_in_new_process(*arguments):
    command = [sys.executable, "-m", "fp8mm", "bench", "--json", *arguments]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return read_json(result.stdout)


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_prints_a_consistent_line_for_each_shape(out_dtype, capsys):
    assert main(["bench", "64", "1024", "2048", "33", "255", "513", "--out-dtype", out_dtype]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ("runs on the CPU" in lines[0]) != fp8mm.is_available()
    assert lines[-1].split()[:3] == ["33", "255", "513"]
    m, n, k, us, teraflops, gigabytes, error = map(float, lines[-2].split()[:7])
    assert teraflops == pytest.approx(2 * m * n * k / us / 1e6, rel=0.05, abs=1e-3)
    assert gigabytes >= n * k / us / 1e3 - 0.1
    assert 0 < error < (3e-3 if out_dtype == "bfloat16" else 3e-4)


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    matmul = fp8mm.matmul
    monkeypatch.setattr(fp8mm, "matmul", lambda a, b, **options: matmul(a, b, **options | {"scale_a": 0.0}))
    assert main(["bench", "64", "1024", "2048"]) == 1
    assert "WRONG RESULT" in capsys.readouterr().out


def test_a_wrong_result_from_floats_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(measurement, "FLOATS_TOLERANCE", measurement.TOLERANCE / 10)
    assert main(["bench", *UNALIGNED]) == 1
    line = capsys.readouterr().out.splitlines()[-1]
    assert float(line.split()[3]) > 0 and "WRONG RESULT" in line


def test_a_result_of_nan_is_still_json(monkeypatch, capsys):
    monkeypatch.setattr(measurement, "compare", lambda *_: (math.nan, False))
    assert main(["bench", "--json", *ALIGNED]) == 1
    (row,) = read_json(capsys.readouterr().out)["rows"]
    assert (row["correct"], row["error"], row["us"], row["speedup"]) == (False, None, None, None)


def test_json_keeps_the_rows_before_a_failure(capsys):
    assert main(["bench", "--json", *ALIGNED, str(2**62), "1", "16"]) == 1
    output = capsys.readouterr()
    results = read_json(output.out)
    assert [row["m"] for row in results["rows"]] == [64]
    assert output.err == f"fp8mm bench: {results['failure']}\n"


def test_numpy_is_the_baseline_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(bench, "unavailable_reason", lambda: "It is hidden.")
    assert main(["bench", *UNALIGNED]) == 0
    *_, baseline, _, line = capsys.readouterr().out.splitlines()
    assert baseline.startswith(f"Baseline: NumPy {np.__version__}, a float32 product")
    us, *_, baseline_us, speedup = map(float, line.split()[3:9])
    assert speedup == pytest.approx(baseline_us / us, rel=0.01, abs=0.01)
    floats_us, unquantized_us, speedup = map(float, line.split()[9:12])
    assert speedup == pytest.approx(unquantized_us / floats_us, rel=0.01, abs=0.01)


def test_json_is_all_that_is_printed():
    results = bench_in_new_process(*ALIGNED, "--accumulation", "fast")
    assert (results["format_version"], results["accumulation"], results["out_dtype"]) == (1, "fast", "bfloat16")
    assert (results["gpu"] is not None) == (results["no_gpu_reason"] is None) == fp8mm.is_available()
    (row,) = results["rows"]
    assert (row["m"], row["n"], row["k"], row["correct"]) == (64, 1024, 2048, True)
    assert row["tflops"] == pytest.approx(2 * 64 * 1024 * 2048 / row["us"] / 1e6)
    assert (row["baseline_us"] is None) == (results["baseline"] is None), row


def refuse(workload):
    raise RuntimeError("K must be a multiple of 16\nand so on")


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (refuse, "RuntimeError: K must be a multiple of 16"),
        (lambda _: (np.zeros((33, 255)), None), "its result is wrong, with a relative error of 1.0e+00"),
    ],
    ids=["refused", "wrong"],
)
def test_fp8mm_is_timed_on_a_shape_that_the_baseline_fails(monkeypatch, capsys, prepare, reason):
    monkeypatch.setattr(bench, "open_baseline", lambda _: contextlib.nullcontext(baselines.Baseline("peer", prepare)))
    assert main(["bench", *UNALIGNED]) == 0
    line = capsys.readouterr().out.splitlines()[-1]
    assert float(line.split()[3]) > 0
    assert line.endswith(f"(no baseline: {reason})")


@pytest.mark.parametrize("torch", ["absent", "without CUDA"])
@with_stand_in()
def test_a_gpu_without_a_cuda_pytorch_gives_the_reason(torch):
    cpu_build = types.SimpleNamespace(__version__="2.9+cpu", version=types.SimpleNamespace(cuda=None), Tensor=())
    sys.modules["torch"] = None if torch == "absent" else cpu_build
    measurement.compare = lambda *_: (0.0, True)  # The stand-in computes nothing.
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", "--json", "16", "128", "128"]) == 0
    results = read_json(output.getvalue())
    assert ("did not load" if torch == "absent" else "2.9+cpu cannot use CUDA") in results["no_baseline_reason"]
    assert results["rows"][0]["us"] > 0
    assert results["baseline"] is results["rows"][0]["baseline_us"] is None


@pytest.mark.parametrize("is_quantized", [True, False])
def test_pytorch_is_given_the_same_product(rng, is_quantized):
    """This also notices if PyTorch drops or changes `_scaled_mm`, which is private."""
    torch = pytest.importorskip("torch")
    values = [rng.standard_normal((rows, 64), np.float32).astype(ml_dtypes.bfloat16) for rows in (16, 48)]
    a, b = (tuple(fp8mm.quantize(x, device="cpu")) if is_quantized else (x, np.ones((len(x), 1))) for x in values)
    workload = baselines.Workload(a, b, "accurate", "bfloat16", copies=2, calls=4)
    device = "cuda" if fp8mm.is_available() and torch.version.cuda else "cpu"
    if is_quantized and device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this version has no rowwise scales on the CPU")
    product = baselines.pytorch_call(workload, device)(3)
    assert product.dtype == torch.bfloat16
    assert measurement.compare(product.cpu().float().numpy(), workload)[0] < 5e-3


@pytest.mark.gpu
def test_cublaslt_is_the_baseline_on_a_gpu():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    results = bench_in_new_process(*ALIGNED, *UNALIGNED, "2048", "2048", "2048")
    assert results["baseline"].startswith("cuBLASLt")
    before, refused, after = results["rows"]
    assert (before["no_baseline_reason"], after["no_baseline_reason"]) == (None, None)
    assert refused["us"] > 0
    assert refused["no_baseline_reason"]
    assert refused["baseline_us"] is None
    # A graph that ran on another stream than the timer's would seem to beat the tensor cores' peak.
    assert 2 * 2048**3 / after["baseline_us"] / 1e6 < 2000
    assert 2 * 2048**3 / after["floats_baseline_us"] / 1e6 < 1000 and after["floats_us"] > after["us"]


@pytest.mark.parametrize("sizes", [["16", "4096"], ["16", "0", "4096"]])
def test_bad_sizes_are_refused(sizes, capsys):
    assert main(["bench", *sizes]) == 2
    assert f"got {' '.join(sizes)}; give positive sizes in threes" in capsys.readouterr().err
