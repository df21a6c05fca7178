"""matmul_topk in PyTorch: eager, compiled, and in a CUDA graph."""

import pytest
from support.torch_operands import device_fixture, integers, product, rowwise, torch  # noqa: F401

import fp8mm
from fp8mm.torch import matmul, matmul_topk, quantize


def assert_selects(result, scores, k):
    expected = scores.float().sort(descending=True, stable=True)
    torch.testing.assert_close(result, (expected.values[..., :k], expected.indices[..., :k]), rtol=0, atol=0)


@pytest.mark.parametrize("block", [None, (128, 128)])
def test_one_compilation_serves_any_rows_and_any_k(device, block):
    def search(queries, index, bias, k):
        return matmul_topk(queries, index.T, k, bias=bias, accumulation="invariant")

    compiled = torch.compile(search, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "eager")
    index, bias = quantize(torch.randn(300, 160, device=device), block=block), torch.randn(300, device=device)
    for rows, k in (5, 3), (40, 17):
        queries = torch.randn(rows, 160, device=device)
        scores = matmul(queries, index.T, bias=bias, accumulation="invariant")
        assert_selects(search(queries, index, bias, k), scores, k)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            assert_selects(compiled(queries, index, bias, k), scores, k)


@pytest.mark.parametrize(("left", "right"), [((32,), (32, 9)), ((2, 3, 32), (32, 9)), ((3, 32), (2, 32, 9))], ids=str)
def test_the_operator_s_fake_matches_it(device, left, right):
    one = torch.ones((), device=device)
    arguments = integers(device, *left), integers(device, *right), 4, one, one
    torch.library.opcheck(torch.ops.fp8mm.matmul_topk.default, arguments, test_utils="test_faketensor")


def test_a_gradient_is_refused_when_it_is_asked_for(device):
    a, b = torch.randn(3, 32, device=device, requires_grad=True), torch.randn(32, 9, device=device)
    values, indices = matmul_topk(a, b, 2)
    assert_selects((values.detach(), indices), matmul(a.detach(), b), 2)
    with pytest.raises(RuntimeError, match="A gradient is wanted for a, but matmul_topk has none"):
        values.sum().backward()


@pytest.mark.gpu
def test_a_graph_replays_on_new_queries():
    a, b, scale_a, scale_b = rowwise("cuda", 20, 30_000, 64)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fp8mm.matmul_topk(a, b, 10, scale_a, scale_b)
    for _ in range(2):
        a.copy_(integers("cuda", 20, 64))
        graph.replay()
        assert_selects(result, product(a, b, scale_a, scale_b), 10)
