"""How a call reaches matmul, and what it leaves behind in the interpreter."""

import inspect
import pickle
import sys

import numpy as np
import pytest
from support.products import exact_problem

import fp8mm

PROBLEM = exact_problem(3, 5, 16)
OPERANDS = [PROBLEM[name] for name in ("a", "b", "scale_a", "scale_b")]


def test_it_has_a_signature_a_docstring_and_a_name_that_pickles():
    expected = [each for each in inspect.signature(fp8mm.grouped_matmul).parameters.values() if each.name != "offsets"]
    assert list(inspect.signature(fp8mm.matmul).parameters.values()) == expected
    assert fp8mm.matmul.__doc__.startswith("Computes `activation(")
    assert pickle.loads(pickle.dumps(fp8mm.matmul)) is fp8mm.matmul
    assert {getattr(fp8mm, name).__module__ for name in set(fp8mm.__all__) - {"DeviceArray"}} == {"fp8mm"}


@pytest.mark.parametrize(
    "name", ["bias", "activation", "out_dtype", "out", "accumulation", "format", "device", "stream"]
)
def test_each_keyword_reaches_its_own_check(name):
    with pytest.raises(TypeError, match=f"^{name} is "):
        fp8mm.matmul(*OPERANDS, **{name: object()})


def test_calls_leave_reference_counts_as_they_were():
    out = np.zeros((3, 5), np.float32)

    def counts_after_calls():
        for _ in range(20):
            fp8mm.matmul(*OPERANDS, out=out, device="cpu")
            fp8mm.matmul(**PROBLEM, out=out, device="cpu")
            with pytest.raises(ValueError, match="activation is"):
                fp8mm.matmul(*OPERANDS, out=out, activation="tanh")
        return [sys.getrefcount(array) for array in (*OPERANDS, out)]

    assert counts_after_calls() == counts_after_calls()
