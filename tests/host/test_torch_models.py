"""Converting models, and casting, saving and loading their FP8 layers."""

import copy
import weakref

import pytest

import fp8mm

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from fp8mm.torch import Linear, convert  # noqa: E402

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def language_model():
    def block():
        return nn.ModuleDict({"up_proj": nn.Linear(20, 32), "down_proj": nn.Linear(32, 20, bias=False)})

    layers = nn.ModuleList([block(), block()])
    return nn.ModuleDict({"embed": nn.Embedding(50, 20), "layers": layers, "lm_head": nn.Linear(20, 50, bias=False)})


def fp8_names(model):
    return [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Linear)]


def layout(state):
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}


def checkpoint(**changes):
    return {"weight": torch.randn(6, 20).to(E4M3), "weight_scale": torch.rand(6, 1)} | changes


def test_convert_leaves_the_head_and_says_so():
    model = language_model()
    report = convert(model)
    assert report.converted == fp8_names(model) == [f"layers.{i}.{n}_proj" for i in (0, 1) for n in ("up", "down")]
    assert (report.bytes_before, report.bytes_after) == (4 * (2000 + 2560 + 64), 4 * (2000 + 104 + 64) + 2560)
    assert str(report).splitlines() == [
        "Converted 4 of 5 linear layers to FP8. The model went from 18.5 kB to 11.2 kB.",
        "  left lm_head (4.0 kB): skip names it",
        "  left embed.weight (4.0 kB): an embedding is looked up, not multiplied",
    ]
    assert convert(model).converted == []


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ((), set()),
        ("down_proj", {"layers.0.down_proj", "layers.1.down_proj"}),
        (["layers.0", "lm_head"], {"layers.0.up_proj", "layers.0.down_proj", "lm_head"}),
        (iter(["1.*_proj"]), {"layers.1.up_proj", "layers.1.down_proj"}),
        (lambda name, layer: layer.out_features == 50, {"lm_head"}),
    ],
)
def test_skip(skip, left):
    model = language_model()
    assert set(convert(model, skip).skipped) == left
    assert {name for name, module in model.named_modules() if type(module) is nn.Linear} == left


def test_mistakes_in_converts_arguments_are_pointed_out():
    with pytest.raises(ValueError, match="'proj', which matches no module"):
        convert(model := language_model(), skip=["embed", "proj"])
    assert fp8_names(model) == []
    with pytest.raises(TypeError, match="skip holds None"):
        convert(language_model(), skip=None)
    with pytest.raises(TypeError, match="from_linear"):
        convert(nn.Linear(2, 2))


@pytest.mark.parametrize("skip", [nn.Linear, nn.Linear(2, 2)], ids=["class", "layer"])
def test_a_module_is_not_taken_for_a_skip_function(skip):
    with pytest.raises(TypeError, match=r"skip is .*Linear.*; it must be names"):
        convert(language_model(), skip=skip)


@pytest.mark.parametrize("layer", [nn.Conv1d(4, 4, 3), nn.Embedding(4, 4)], ids=str)
def test_from_linear_refuses_other_layers(layer):
    with pytest.raises(TypeError, match=f"layer is a {type(layer).__name__}; it must be an nn.Linear"):
        Linear.from_linear(layer)


@pytest.mark.parametrize("options", [{"accumulation": "exact"}, {"amax_limit": -1}], ids=str)
def test_a_bad_option_is_refused_before_any_weight_is_lost(options):
    model = language_model()
    with pytest.raises(ValueError, match=next(iter(options))):
        convert(model, **options)
    assert fp8_names(model) == []


def test_a_static_scale_excludes_a_limit():
    state = checkpoint(input_scale=torch.ones(1))
    with pytest.raises(RuntimeError, match="nothing to cap"):
        Linear(20, 6, bias=False, amax_limit=3).load_state_dict(state)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_are_left_unless_untie_is_set(device):
    model = language_model().to(device)
    model.lm_head.weight = model.embed.weight
    assert convert(model, skip=()).skipped == {"lm_head": "its weight is tied to embed.weight"}
    assert convert(model, skip=(), untie=True).converted == ["lm_head"]
    assert model.embed.weight.dtype == torch.float32


def test_a_layer_under_two_names_stays_one_layer():
    model = nn.Sequential(*[nn.Linear(8, 8)] * 2)
    assert convert(model).converted == fp8_names(model) == ["0", "1"]
    assert model[0] is model[1]


def test_layers_that_a_swap_would_break_are_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), Doubling(8, 8), nn.Linear(8, 8)
    ).eval()
    model[2].register_forward_hook(lambda *_: None)
    reasons = convert(model).skipped
    assert fp8_names(model) == ["0.linear1", "0.linear2"]
    assert "reads its weight" in reasons["0.self_attn.out_proj"]
    assert "Doubling" in reasons["1"]
    assert "hooks" in reasons["2"]


@pytest.mark.parametrize("member", [nn.Linear(8, 2), nn.Parameter(torch.ones(8)), nn.Buffer(torch.ones(8))])
def test_a_layer_with_members_of_its_own_is_left(member):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].extra = member
    keys = set(model.state_dict())
    assert convert(model).skipped == {"0": "it holds extra, which would be lost"}
    assert keys <= set(model.state_dict())


def test_a_layers_settings_and_its_hooks_for_loading_are_not_lost():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].multiplier = 3
    model[1].register_load_state_dict_pre_hook(lambda *_: None)
    assert convert(model).skipped == {"1": "it has hooks, which would be lost"}
    assert model[0].multiplier == 3


def test_every_layer_of_a_router_stays_in_float_beside_a_holder_of_experts():
    experts = nn.ModuleDict({"block": nn.ModuleDict(), "head": nn.Linear(8, 8)})
    experts.block.gate = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    experts.block.experts = nn.Module()
    experts.block.experts.local = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    assert list(convert(experts).skipped) == ["block.gate.0", "block.gate.2"]


@pytest.mark.parametrize(("setting", "converts"), [(None, True), ("capacity", False), ("factor", False)])
def test_experts_with_a_setting_that_a_probe_would_miss_are_left(setting, converts):
    class Stack(nn.Module):
        capacity, factor = 100, 1.0

        def forward(self, x, ids, shares):
            gate, up = torch.einsum("tk,tsnk->tsn", x, self.gate_up_proj[ids]).chunk(2, -1)
            y = torch.einsum("tsk,tsnk->tsn", nn.functional.silu(gate) * up, self.down_proj[ids])
            y = (y * shares[..., None]).sum(1)
            return y[: self.capacity] if setting == "capacity" else y * self.factor if setting else y

    stack = Stack()
    stack.gate_up_proj, stack.down_proj = nn.Parameter(torch.ones(3, 32, 8)), nn.Parameter(torch.ones(3, 8, 16))
    assert bool(convert(nn.Sequential(stack), scope="all").converted) == converts


def test_a_float64_model_stays_float64():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).double()
    convert(model)
    x = torch.randn(2, 8, dtype=torch.float64, requires_grad=True)
    model(x).square().sum().backward()
    assert model[0](x).dtype == x.grad.dtype == torch.float64


def test_each_weight_is_freed_before_the_next_is_quantized():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    weights, alive = [weakref.ref(layer.weight) for layer in model], []
    with nn.modules.module.register_module_module_registration_hook(
        lambda *_: alive.append(sum(weight() is not None for weight in weights))
    ):
        convert(model)
    assert alive == [3, 2, 1]


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda layer: layer.half(), torch.float16),
        (lambda layer: layer.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda layer: layer.double(), torch.float64),
        (lambda layer: layer.type(torch.float16), torch.float16),
        (lambda layer: copy.deepcopy(layer).share_memory(), torch.float32),
    ],
)
def test_casts_reach_only_the_bias(cast, dtype):
    layer = Linear.from_linear(nn.Linear(20, 6))
    layer.input_scale = torch.tensor([1e-9])
    before = {name: tensor.clone() for name, tensor in layer.named_buffers()}
    layer = cast(nn.Sequential(layer))[0]
    assert layer.bias.dtype == dtype
    assert layout(dict(layer.named_buffers())) == layout(before)
    assert all(torch.equal(tensor.float(), before[name].float()) for name, tensor in layer.named_buffers())


def test_the_state_dict_has_the_layout_of_per_channel_checkpoints():
    layer = Linear.from_linear(nn.Linear(20, 6, dtype=torch.bfloat16))
    expected = {"weight": (E4M3, (6, 20)), "weight_scale": (torch.float32, (6, 1)), "bias": (torch.bfloat16, (6,))}
    assert layout(layer.state_dict()) == layout(Linear(20, 6, dtype=torch.bfloat16).state_dict()) == expected


@pytest.mark.parametrize("way", ["copy", "assign", "to_empty"])
def test_a_model_round_trips_through_safetensors(tmp_path, way):
    safetensors = pytest.importorskip("safetensors.torch")

    def model():
        return nn.Sequential(nn.Linear(20, 32), nn.Linear(32, 6))

    saved = model()
    convert(saved, amax_limit=1.5)
    saved[1].amax_limit, saved[1].input_scale = None, torch.tensor([0.01])
    safetensors.save_file(saved.state_dict(), tmp_path / "model.safetensors")
    with torch.device("cpu" if way == "copy" else "meta"):
        loaded = model()
    convert(loaded)
    if way == "to_empty":
        loaded.to_empty(device="cpu")
    loaded.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), assign=way == "assign")
    x = torch.randn(4, 20)
    assert torch.equal(loaded(x), saved(x))
    assert layout(loaded.state_dict()) == layout(saved.state_dict())
    assert loaded[0].quantized.data.stride() == (32, 1)  # padded again, to be read in place


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        pytest.param({"weight_scale": torch.linspace(1, 2, 6).bfloat16()[:, None]}, {}, id="per channel"),
        pytest.param({"weight_scale": torch.linspace(1, 2, 6)}, {}, id="flat"),
        pytest.param({"weight_scale": torch.tensor(0.3)}, {}, id="0-d"),
        pytest.param(
            {"weight_scale": torch.tensor([0.3]).half(), "input_scale": torch.tensor([0.25]).half()},
            {"input_scale": 0.25},
            id="static per tensor",
        ),
        pytest.param({"input_scale_ub": torch.tensor([0.5])}, {"amax_limit": 0.5}, id="fbgemm_fp8"),
    ],
)
def test_other_tools_checkpoints_load(changes, options):
    state, layer, x = checkpoint(**changes), Linear(20, 6, bias=False), torch.randn(4, 20)
    given = layout(state)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), fp8mm.linear(x, state["weight"], state["weight_scale"], device="cpu", **options))
    assert layout(layer.state_dict())["weight_scale"] in ((torch.float32, (6, 1)), (torch.float32, (1,)))
    assert layout(state) == given


def test_a_checkpoint_without_a_limit_keeps_the_layers():
    layer = Linear(20, 6, bias=False, amax_limit=3)
    layer.load_state_dict(checkpoint())
    assert layer.amax_limit == 3


@pytest.mark.parametrize("key", ["weight", "weight_scale", "bias"])
@pytest.mark.parametrize("way", ["autograd", "compiled"])
def test_a_tensor_that_was_never_loaded_is_refused(way, key):
    state = checkpoint(bias=torch.ones(6))
    del state[key]
    layer = Linear(20, 6, device="meta")
    layer.load_state_dict(state, assign=True, strict=False)
    if way == "compiled":
        torch.compiler.reset()
        layer = torch.compile(layer, backend="eager", fullgraph=True)
    with pytest.raises((ValueError, RuntimeError), match=f"{key} is on meta and x is on cpu"):
        layer(torch.ones(2, 20, requires_grad=way == "autograd"))


def test_operators_refuse_a_meta_operand_beside_real_ones():
    a, one = torch.ones(2, 16).to(E4M3), torch.ones(1)
    with pytest.raises(ValueError, match="b is on meta and a is on cpu"):
        torch.ops.fp8mm.matmul(a, a.T.to("meta"), one, one, None, None, torch.float32, "accurate")
    with pytest.raises(ValueError, match="scale is on meta and data is on cpu"):
        torch.ops.fp8mm.dequantize(a, one.to("meta"), torch.float32)


def test_a_model_on_meta_gives_shapes():
    result = Linear(20, 6, device="meta")(torch.ones(3, 2, 20, device="meta"))
    assert (result.shape, result.is_meta) == ((3, 2, 6), True)


def test_loading_keeps_the_addresses_that_a_cuda_graph_would_hold():
    layer = Linear(20, 6, bias=False)
    addresses = [tensor.data_ptr() for tensor in layer.buffers()]
    layer.load_state_dict(checkpoint())
    assert [tensor.data_ptr() for tensor in layer.buffers()] == addresses


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(6, 20)}, "weight has dtype torch.float32"),
        ({"weight": torch.ones(6, 20).to(torch.float8_e4m3fnuz)}, "weight has dtype torch.float8_e4m3fnuz"),
        ({"weight": torch.ones(20, 6).to(E4M3)}, "size mismatch for weight"),
        ({"weight_scale": torch.ones(1, 20)}, r"weight_scale has shape \(1, 20\)"),
        ({"weight_scale_inv": torch.ones(1, 1)}, "block scale"),
        ({"input_scale": torch.ones(20)}, r"input_scale has shape \(20,\)"),
        ({"input_scale": torch.zeros(1)}, "input_scale is 0.0"),
        ({"input_scale": torch.tensor(torch.inf)}, "input_scale is inf"),
        ({"input_scale_ub": torch.ones(2)}, r"input_scale_ub has shape \(2,\)"),
        ({"input_scale_ub": torch.zeros(1)}, "input_scale_ub is 0.0"),
        ({"input_scale_ub": torch.tensor([torch.nan])}, "input_scale_ub is nan"),
    ],
)
def test_checkpoints_that_would_load_wrongly_are_refused_even_when_not_strict(changes, message):
    with pytest.raises(RuntimeError, match=message):
        Linear(20, 6, bias=False).load_state_dict(checkpoint(**changes), strict=False)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"scale_weight": torch.tensor(0.001)}, "weight comes with scale_weight, but with no weight_scale"),
        ({"weight_scale": torch.tensor(0.001), "weight_zero_point": torch.ones(1)}, "weight_zero_point is not zero"),
    ],
)
def test_codes_are_not_loaded_without_their_meaning(state, message):
    layer, codes = Linear(16, 1, bias=False), {"weight": torch.full((1, 16), 448.0).to(E4M3)}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(codes | state, strict=False)
    layer.load_state_dict(codes | {"weight_scale": torch.tensor(0.001), "weight_zero_point": torch.zeros(1)})
    assert layer(torch.ones(16)).item() == pytest.approx(7.168)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_limit_round_trips_through_a_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, loaded = nn.Sequential(nn.Linear(20, 6)), nn.Sequential(Linear(20, 6, amax_limit=9))
    convert(saved, amax_limit=0.5)
    dcp.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(loaded), checkpoint_id=tmp_path)
    set_model_state_dict(loaded, state)
    assert loaded[0].amax_limit == 0.5
    assert torch.equal(loaded(x := torch.randn(4, 20)), saved(x))


def test_a_converted_layer_is_a_linear_layer_that_is_not_converted_twice():
    convert(model := nn.Sequential(nn.Linear(8, 8)))
    assert isinstance(model[0], nn.Linear)
    with pytest.raises(TypeError, match="in FP8 already"):
        Linear.from_linear(model[0])
