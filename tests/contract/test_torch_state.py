"""State dicts alias their layers as those of float layers do, and a load is right or refused."""

import copy
import io
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
from support.torch_operands import device_fixture, torch  # noqa: F401
from torch import nn

from fp8mm.torch import Experts, convert

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Pair(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, 32), nn.Linear(width, 32)

    def forward(self, x):
        return self.first(x) * self.second(x)


def fused(device, width=64, **options):
    convert(model := nn.Sequential(Pair(width)).to(device).eval(), scope="all", **options)
    return model


def assert_same_state(state, expected):
    assert list(state) == list(expected)
    assert all(torch.equal(state[key].float().cpu(), expected[key].float().cpu()) for key in state)


@pytest.mark.parametrize("width", [64, 50])
def test_a_state_dict_outlives_its_models_memory_and_is_saved_as_plain_tensors(device, width):
    model = fused(device, width, amax_limit=2)
    state = model.state_dict()
    expected = copy.deepcopy(state)
    model.share_memory()
    del model
    _others = [torch.full((64, width), 7, dtype=torch.uint8, device=device) for _ in range(50)]
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert {type(each) for each in (*loaded.values(), *expected.values())} == {torch.Tensor}
    assert_same_state(loaded, expected)
    assert_same_state(state, expected)


@pytest.mark.parametrize("width", [64, 50])
def test_a_distributed_checkpoint_loads_in_place(device, width, tmp_path):
    from torch.distributed import checkpoint

    saved, loaded = fused(device, width, amax_limit=0.5), fused(device, width, amax_limit=9)
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    with torch.inference_mode():
        checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(loaded(x := torch.randn(4, width, device=device)), saved(x))


def test_a_write_to_part_of_an_entry_reaches_padded_experts(device):
    experts = Experts(2, 50, 8, device=device)
    experts.state_dict()["gate_up_proj"][1].data.copy_(torch.ones(16, 50).to(torch.float8_e4m3fn))
    assert experts.gate_up_proj.sum((1, 2)).tolist() == [0, 800]


@pytest.mark.parametrize("width", [64, 50])
def test_an_entrys_codes_are_not_mixed_up_with_floats(device, width):
    model, floats = fused(device, width), nn.Sequential(Pair(width)).to(device)
    before, entry, new = copy.deepcopy(model.state_dict()), model.state_dict()["0.first.weight"], floats[0].first.weight
    for write in entry.copy_, entry.data.copy_, lambda new: entry.__setitem__(0, new[0]):
        with pytest.raises(ValueError, match="holds codes, which are not its values"):
            write(new.detach())
    with pytest.raises(RuntimeError, match="holds codes, which are not its values"):
        floats.load_state_dict(model.state_dict(), strict=False)
    assert_same_state(model.state_dict(), before)


def test_codes_keep_their_scale_when_a_load_replaces_it(device):
    layer = fused(device)[0].first
    held, before = layer.weight, layer.weight.clone()
    codes = torch.ones(32, 64).to(torch.float8_e4m3fn)
    layer.load_state_dict({"weight": codes, "weight_scale": torch.tensor(0.5)}, strict=False)
    assert torch.equal(held, before) and layer.weight.unique().tolist() == [0.5]


def test_a_layer_that_became_a_float_one_dequantizes_codes():
    layer = fused("cpu")[0].first
    state, before = layer.state_dict(), layer.weight.clone()
    layer.weight = nn.Parameter(torch.zeros(32, 64))
    layer.load_state_dict(state)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("keys", [("weight", "weight_scale"), ("weight_scale", "weight")])
def test_codes_and_their_scale_may_come_apart_but_must_both_come(device, keys):
    saved, loaded, x = fused(device), fused(device), torch.randn(4, 64, device=device)
    state = saved.state_dict()
    first, second = ({key: state.pop(key)} for key in (f"0.second.{each}" for each in keys))
    loaded.load_state_dict(state | first, strict=False)
    with pytest.raises(RuntimeError, match=f"loaded without its {keys[1]},"):
        loaded(x)
    with pytest.raises(RuntimeError, match="loaded without its scale, or its scale without it"):
        x @ loaded[0].second.weight.T
    assert loaded.state_dict()[f"0.second.{keys[1]}"].is_meta
    loaded.load_state_dict(second, strict=False)
    assert torch.equal(loaded(x), saved(x))


@pytest.mark.parametrize("block", [None, (128, 128), (1, 128)])
def test_a_layer_that_was_left_in_float_dequantizes_codes_or_refuses_them(block):
    saved, loaded = (nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 200)) for _ in range(2))
    convert(saved, block=block, amax_limit=5)
    convert(loaded, "1", block=block)
    loaded.load_state_dict(saved.state_dict())
    assert type(loaded[1]) is nn.Linear and torch.equal(loaded[1].weight, saved[1].weight)
    with pytest.raises(RuntimeError, match=r"1\.weight holds FP8 codes, but its layer is in float"):
        loaded.load_state_dict({"1.weight": saved[1].quantized.data}, strict=False)
    assert torch.equal(loaded[1].weight, saved[1].weight)


CHECKPOINTS = {
    "a limit": {"0.input_scale_ub": torch.tensor([0.5])},
    "scalars": {"0.weight_scale": torch.tensor(0.0123), "0.input_scale": torch.tensor(0.0234)},
    "floats": {"0.weight": torch.linspace(-1, 1, 32 * 50).view(32, 50), "0.weight_scale": None},
}


@pytest.mark.parametrize("changes", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("way", ["no map", "map", "dtype", "offloaded"])
def test_accelerate_loads_as_load_state_dict_does(device, changes, way, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def model(place, skip="1"):
        convert(result := nn.Sequential(nn.Linear(50, 32), nn.Linear(32, 8)).to(place), skip)
        return result

    state = {key: each for key, each in (model("cpu", ()).state_dict() | changes).items() if each is not None}
    torch.save(state, file := str(tmp_path / "model.bin"))
    expected, dtype = model(device), torch.bfloat16 if way == "dtype" else None
    expected.load_state_dict(state)
    places = None if way == "no map" else {"": 0 if device == "cuda" else "cpu"}
    loaded = accelerate.load_checkpoint_and_dispatch(model("meta" if places else device), file, places, dtype=dtype)
    if way == "offloaded":
        accelerate.cpu_offload(loaded, torch.device(device), offload_buffers=True)
    x = torch.randn(4, 50, device=device, dtype=dtype)
    for _ in range(2):
        assert torch.equal(loaded(x), expected.to(dtype)(x))


def test_a_replica_computes_the_same(device):
    model, x = fused(device), torch.randn(4, 64, device=device)
    if device == "cuda":
        replica = nn.parallel.replicate(model, [0])[0]
    else:  # replicate takes only GPUs, and does this to each module.
        model = model[0].first
        replica = model._replicate_for_data_parallel()
        replica.bias, replica.weight = model.bias.clone(), model.quantized.data.clone()
    torch.testing.assert_close(replica(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("way", ["plain", "fused", "compiled", "fused and compiled", "autocast"])
def test_a_captured_graph_follows_a_load_or_the_load_is_refused(way, rows):
    torch.compiler.reset()
    convert(model := nn.Sequential(Pair(64)).cuda().eval(), scope="all" if "fused" in way else "linear")
    x, graph = torch.randn(rows, 64, device="cuda"), torch.cuda.CUDAGraph()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if "compiled" in way else model
    with torch.autocast("cuda", enabled=way == "autocast"):
        run(x)
        with torch.cuda.graph(graph):
            result = run(x)
        before, state = model(x), model.state_dict()
        for key in "input_scale", "input_scale_ub":
            with pytest.raises(RuntimeError, match="the CUDA graph that captured it cannot follow"):
                model.load_state_dict(state | {f"0.second.{key}": torch.tensor(0.1)})
        model.load_state_dict(state | {"0.second.weight_scale": torch.tensor(0.01)})
        graph.replay()
        assert torch.equal(result, model(x)) and not torch.equal(result, before)


RECEIVER = "import pickle, sys; print(pickle.load(sys.stdin.buffer).float().sum().item())"


@pytest.mark.gpu
def test_an_entry_of_fused_layers_takes_no_memory_and_is_sent_to_another_process():
    model = fused("cuda")
    allocated, entry = torch.cuda.memory_allocated(), model.state_dict()["0.second.weight"].detach()
    assert torch.cuda.memory_allocated() == allocated
    message = bytes(ForkingPickler.dumps(entry))
    received = subprocess.run([sys.executable, "-c", RECEIVER], input=message, stdout=subprocess.PIPE, check=True)
    assert float(received.stdout) == entry.float().sum().item()


@pytest.mark.gpu
def test_record_stream_protects_an_entry_of_fused_layers():
    state, side = fused("cuda", 65536).state_dict(), torch.cuda.Stream()
    address = state["0.first.weight"].data_ptr()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
    state["0.second.weight"].record_stream(side)
    del state
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    assert [block["state"] for block in blocks if block["address"] == address] == ["active_pending_free"]
