"""Under scope="all", a model runs fewer products and computes the same."""

import copy
import gc
import io
import weakref

import pytest
from support.torch_operands import device_fixture, torch  # noqa: F401
from torch import nn

from fp8mm.torch import Linear, convert
from fp8mm.torch._ops.operators import LINEAR


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w3, self.w2, self.w1, self.act = nn.Linear(40, 128), nn.Linear(128, 40), nn.Linear(40, 128), nn.SiLU()

    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(40, 128), nn.Linear(40, 128), nn.Linear(40, 40)

    def forward(self, x):
        q, k = self.q(x).view(-1), self.k(x).view(x.shape[0], -1)
        return self.v(x) * (q.view_as(k) * k).mean(-1, keepdim=True)


class Mutating(Attention):
    def forward(self, x):
        x = x.clone()
        q = self.q(x)
        x.mul_(2)
        return (q * self.k(x))[:, :40]


class Clamping(Mlp):
    def forward(self, x):
        return self.w2(self.act(self.w1(x).clamp(max=7)) * self.w3(x))


class Aliasing(Attention):
    def forward(self, x):
        other = x = x.clone()
        q = self.q(x)
        nn.functional.relu(other, inplace=True)
        return (q * self.k(x))[:, :40]


class Stopping(Attention):
    def forward(self, x):
        q = self.q(x)
        with torch.no_grad():
            k = self.k(x)
        return q * k


class Scaling(Attention):
    def forward(self, x):
        q, k = self.q(x), self.k(x)
        return q.mul_(2) + k


class Configurable(Mlp):
    """`between` takes the module and the hidden values."""

    factor = 1.0

    def forward(self, x):
        return self.w2(type(self).between(self, self.act(self.w1(x)) * self.w3(x)))


class Helped(Mlp):
    def forward(self, x):
        return self.w2(self.between(self.act(self.w1(x)) * self.w3(x)))


def fused_and_plain(device, kinds=(Attention, Mlp), **options):
    torch.manual_seed(0)
    plain = nn.Sequential(*(kind() for kind in kinds)).to(device).eval().requires_grad_(False)
    convert(fused := copy.deepcopy(plain), scope="all", accumulation="invariant", **options)
    convert(plain, accumulation="invariant", **options)
    return fused, plain


def assert_near(result, expected):
    """The epilogue's activation may differ in its last bit, which can move one FP8 code after it."""
    assert (result - expected).norm() < 0.01 * expected.norm()


@pytest.fixture
def x(device):
    return torch.randn(9, 40, generator=torch.Generator().manual_seed(1)).to(device) * 4


def products(model, x):
    """When the input needs a gradient, the result's graph records every product."""
    result = model(x.clone().requires_grad_())  # In PyTorch 2.11 a Function's node does not outlive its result.
    nodes, seen = [result.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return sum(getattr(node, "operator", None) is LINEAR for node in seen)


@pytest.mark.parametrize("block", [None, (128, 128), (1, 128)])
def test_six_products_become_three(device, x, block):
    fused, plain = fused_and_plain(device, block=block)
    assert (products(fused, x), products(plain, x)) == (3, 6)
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert_near(fused(x), plain(x))
    x.requires_grad_()
    assert_near(*(torch.autograd.grad(model(x).square().sum(), x)[0] for model in (fused, plain)))


def test_only_what_is_the_same_is_fused(device, x):
    fused, plain = fused_and_plain(device, (Mutating, Clamping))
    assert products(fused, x) == 4  # The clamping MLP still shares its input.
    assert_near(fused(x * 9), plain(x * 9))


BETWEEN = {
    "clamps in float16": lambda self, h: h.clamp(-0.5, 0.5) if h.dtype == torch.float16 else h,
    "scales in float16": lambda self, h: h / 8 if h.dtype == torch.float16 else h,
    "clamps many rows": lambda self, h: h.clamp(-0.5, 0.5) if len(h) > 8 else h,
    "multiplies by an attribute": lambda self, h: h * self.factor,
    "branches on an attribute": lambda self, h: h if self.factor == 1 else -h,
    "looks for an attribute": lambda self, h: h * getattr(self, "late", 1),
    "reads a configuration": lambda self, h: h * self.config["factor"],
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_forward_that_only_looks_like_a_gated_mlp_computes_what_it_says(device, x, between):
    kind = type("Kind", (Configurable,), {"between": BETWEEN[between], "config": (config := {"factor": 1.0})})
    fused, plain = fused_and_plain(device, [kind])
    for model in fused, plain:
        model[0].factor = model[0].late = config["factor"] = 3.0
    assert_near(fused.half()(x.half()).float(), plain.half()(x.half()).float())


def test_a_gated_mlp_keeps_what_its_forward_records(device, x):
    kind = type("Kind", (Configurable,), {"between": lambda self, h: setattr(self, "hidden", h) or h})
    fused, _ = fused_and_plain(device, [kind])
    fused(x)
    assert fused[0].hidden.shape == (9, 128)


@pytest.mark.parametrize("patched", ["method", "class"])
def test_a_gated_mlp_follows_a_patch(device, x, patched):
    kind = type("Kind", (Helped if patched == "method" else Mlp,), {"between": lambda self, h: h})
    fused, plain = fused_and_plain(device, [kind])
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    assert_near(compiled(x), plain(x))
    if patched == "class":
        kind.forward = Clamping.forward
    else:
        fused[0].between = plain[0].between = torch.neg
    for model in fused, compiled:
        assert_near(model(x * 9), plain(x * 9))


@pytest.mark.parametrize("kind", [Stopping, Scaling])
def test_shared_layers_keep_their_gradients(device, x, kind):
    row = x[:1].requires_grad_()
    assert_near(*(torch.autograd.grad(model(row).sum(), row)[0] for model in fused_and_plain(device, [kind])))


@pytest.mark.parametrize("between", ["clamps in float16", "multiplies by an attribute"])
def test_a_subclass_that_only_looks_like_a_linear_layer_is_left(between):
    members = {"factor": 1.0, "forward": lambda self, x: BETWEEN[between](self, nn.Linear.forward(self, x))}
    assert not convert(nn.Sequential(type("Kind", (nn.Linear,), members)(8, 8)), scope="all").converted


@pytest.mark.parametrize("block", [None, (128, 128), (1, 128)])
def test_many_rows_are_quantized_once_and_never_copied_apart(device, block):
    fused, plain = fused_and_plain(device, [Attention], block=block, amax_limit=3)
    x, graphs = torch.randn(2000, 40, device=device) * 4, []
    compiled = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert torch.equal(fused(x), plain(x)) and torch.equal(compiled(x), plain(x))
    torch._dynamo.mark_dynamic(x, 0)
    assert torch.equal(torch.compile(fused, fullgraph=True, backend="aot_eager")(x), plain(x))
    assert [graphs[0].count(word) for word in ("fp8mm.quantize", "fp8mm.matmul", "contiguous()")] == [1, 3, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [1, 2000])
def test_an_input_that_changes_under_another_name_is_read_again(device, rows, mode):
    fused, plain = fused_and_plain(device, [Aliasing])
    with mode():
        assert torch.equal(fused(x := torch.randn(rows, 40, device=device)), plain(x))


def test_compiled_code_follows_an_assignment_to_data(device, x):
    fused, plain = fused_and_plain(device)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    compiled(x)
    for model in fused, plain:
        CHANGES["data"](model[0], "k")
        CHANGES["data"](model[1], "w1")
    assert_near(compiled(x), plain(x))


CHANGES = {
    "hook": lambda parent, name: getattr(parent, name).register_forward_hook(lambda _, x, y: -y),
    "pre-hook": lambda parent, name: getattr(parent, name).register_forward_pre_hook(lambda _, x: -x[0]),
    "wrap": lambda parent, name: setattr(parent, name, nn.Sequential(getattr(parent, name), nn.Tanh())),
    "replace": lambda parent, name: setattr(
        parent, name, Linear(40, 128, device=parent.get_buffer(f"{name}.weight").device)
    ),
    "assign": lambda parent, name: setattr(layer := getattr(parent, name), "weight_scale", -layer.weight_scale),
    "data": lambda parent, name: setattr(scale := getattr(parent, name).weight_scale, "data", -scale),
    "in place": lambda parent, name: getattr(parent, name).weight_scale.neg_(),
    "limit": lambda parent, name: setattr(getattr(parent, name), "amax_limit", 0.01),
    "no bias": lambda parent, name: setattr(getattr(parent, name), "bias", None),
    "activation": lambda parent, name: setattr(parent, "act", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_are_honoured(device, x, change):
    for kind, name in (Attention, "q"), (Attention, "k"), (Mlp, "w3"):
        fused, plain = fused_and_plain(device, [kind])
        for model in fused, plain:
            CHANGES[change](model[0], name)
        assert (fused(x) - plain(x)).norm() <= 0.01 * plain(x).norm()


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "move", "assign", "safetensors"])
def test_fusion_survives(device, x, way, tmp_path):
    fused, plain = fused_and_plain(device)
    if way == "deepcopy":
        fused = copy.deepcopy(fused)
    elif way == "pickle":
        torch.save(fused, file := io.BytesIO())
        fused = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif way == "move":
        fused.to("meta").to_empty(device=device).load_state_dict(plain.state_dict())
    elif way == "assign":
        fused.to("meta").load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    else:
        safetensors = pytest.importorskip("safetensors.torch")
        safetensors.save_model(fused, tmp_path / "model")
        safetensors.load_model(fused.to_empty(device=device), tmp_path / "model")
    assert products(fused, x) == 3
    for model in fused, plain:
        model[1].w3.weight_scale.neg_()
    assert_near(fused(x), plain(x))


def test_the_compiler_sees_the_fused_products_and_later_changes(device, x):
    fused, plain = fused_and_plain(device)
    counts = []

    def counting(graph, _inputs):
        counts.append(sum("fp8mm.linear" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=counting)
    for _ in range(2):
        assert_near(compiled(x), plain(x))
    for model in fused, plain:
        CHANGES["assign"](model[0], "k")
        CHANGES["wrap"](model[1], "w1")
    assert_near(compiled(x), plain(x))
    assert counts == [3, 6]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["export", "jit", "fx"])
def test_a_fused_model_can_be_traced(device, x, tracer):
    fused, plain = fused_and_plain(device)
    if tracer == "export":
        traced = torch.export.export(fused, (x,)).module()
    else:
        traced = torch.jit.trace(fused, x) if tracer == "jit" else torch.fx.symbolic_trace(fused)
    assert_near(traced(-x), plain(-x))
    assert products(fused, x) == 3
    x.requires_grad_()
    assert_near(*(torch.autograd.grad(model(x).square().sum(), x)[0] for model in (traced, plain)))


@pytest.mark.gpu
def test_a_graph_replays_a_fused_model_with_new_weights():
    fused, plain = fused_and_plain("cuda")
    x, graph = torch.randn(9, 40, device="cuda"), torch.cuda.CUDAGraph()
    fused(x)
    with torch.cuda.graph(graph):
        result = fused(x)
    plain[0].k.weight_scale.neg_()
    fused.load_state_dict(plain.state_dict())
    graph.replay()
    assert_near(result, plain(x))


def test_a_fused_model_is_freed_without_the_collector(device, x):
    fused, _ = fused_and_plain(device)
    fused(x)
    gc.collect()
    weight = weakref.ref(fused[0].k.quantized.data)
    del fused
    assert weight() is None
