"""`fp8mm bench`, on the GPU if there is one and else on the CPU."""

import pytest

import fp8mm
from fp8mm._cli import main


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
    monkeypatch.setattr(fp8mm, "matmul", lambda a, b, _, scale_b, **options: matmul(a, b, 0.0, scale_b, **options))
    assert main(["bench", "64", "1024", "2048"]) == 1
    assert "WRONG RESULT" in capsys.readouterr().out


@pytest.mark.parametrize("sizes", [["16", "4096"], ["16", "0", "4096"]])
def test_bad_sizes_are_refused(sizes, capsys):
    assert main(["bench", *sizes]) == 2
    assert f"got {' '.join(sizes)}; give positive sizes in threes" in capsys.readouterr().err
