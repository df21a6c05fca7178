"""fp8mm.transformers.from_pretrained refuses other formats, and damaged checkpoints, by name."""

import re

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file, save_file  # noqa: E402
from support.checkpoints import (  # noqa: E402
    BLOCKS,
    FBGEMM,
    FP8,
    QUERY,
    ROWS,
    UP,
    compressed,
    edit,
    inverse,
    modelopt,
    plain,
    small_model,
    write_fp8,
)

from fp8mm.torch import convert  # noqa: E402
from fp8mm.transformers import from_pretrained  # noqa: E402


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size is [128]"),
        (FBGEMM | {"activation_scale_ub": "many"}, "activation_scale_ub is 'many'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (modelopt("NVFP4"), "quant_algo is 'NVFP4'"),
        (compressed(type="int", num_bits=4), "g.weights type is 'int4'"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16.weights type is 'int4'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (FP8, "quant_method is 'fp8', but it holds no FP8 weight"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, settings, message):
    if settings["quant_method"] == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    small_model("llama").save_pretrained(tmp_path)
    edit(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=re.escape(message)):
        from_pretrained(tmp_path)


EXPERT = "model.layers.0.mlp.experts.1.up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.weight_scale": None}, "q_proj.weight is FP8, but the checkpoint has neither"),
        ({f"{QUERY}.weight_scale": torch.ones(4, 4)}, "q_proj.weight_scale has shape (4, 4)"),
        ({f"{QUERY}.weight_scale": torch.full((256, 1), torch.nan)}, "q_proj.weight_scale is not finite"),
        ({f"{QUERY}.weight_scale": torch.ones(1, 256)}, "q_proj.weight_scale has shape (1, 256)"),
        ({f"{QUERY}.weight_scale": torch.ones(1, 1)}, "q_proj.weight_scale has shape (1, 1)"),
        ({f"{QUERY}.weight_scale": torch.ones(1)}, "q_proj.weight_scale has shape (1,)"),
        ({f"{QUERY}.weight_scale": torch.ones(256, 1).byte()}, "q_proj.weight_scale has dtype torch.uint8"),
        ({f"{QUERY}.weight_scale": -torch.ones(256, 1)}, "q_proj.weight_scale is negative"),
        ({f"{QUERY}.weight_scale": torch.zeros(256, 1)}, "q_proj.weight is damaged"),
        ({f"{QUERY}.weight": torch.full((256, 256), -torch.nan).to(torch.float8_e4m3fn)}, "q_proj.weight is damaged"),
        ({f"{QUERY}.weight_scale_inv": torch.ones(256, 1)}, "two names for one scale"),
        ({f"{QUERY}.pre_quant_scale": torch.ones(256)}, "q_proj.weight comes with pre_quant_scale"),
        ({f"{QUERY}.weight": None}, "q_proj.weight_scale is a scale, but its weight is missing"),
        ({f"{QUERY}.weight": None, f"{QUERY}.weight_scale": None}, f"nothing where the model has {QUERY}.weight"),
        ({"lm_head.weight": None}, "nothing where the model has lm_head.weight"),
        ({f"{QUERY}.weight_zero_point": torch.ones(1)}, "q_proj.weight_zero_point is not zero"),
        ({f"{QUERY}.input_scale_ub": torch.zeros(1)}, "q_proj.input_scale_ub is 0.0"),
        ({f"{QUERY}.weight": torch.ones(256, 256).char(), f"{QUERY}.weight_scale": None}, "weight holds integers"),
        ({f"{QUERY}.weight": torch.ones(256, 256).to(torch.float8_e5m2)}, "q_proj.weight has dtype F8_E5M2"),
        ({f"{QUERY}.weight": torch.ones(256, 256, dtype=torch.uint8)}, "is missing or is not FP8"),
        ({f"{QUERY}.weight": torch.ones(256, 200).to(torch.float8_e4m3fn)}, "q_proj.weight has shape (256, 200)"),
        ({f"{EXPERT}.weight": torch.ones(128, 256), f"{EXPERT}.weight_scale": None}, "all must be alike"),
    ],
)
def test_tensors_that_would_load_wrongly_are_refused_by_name(tmp_path, changes, message):
    write_fp8(small_model("qwen3_moe", num_experts=2), tmp_path, FBGEMM, ROWS, plain)

    def change(tensors):
        tensors.update(changes)
        for key in [key for key, value in changes.items() if value is None]:
            del tensors[key]

    edit(tmp_path, change)
    with pytest.raises(ValueError, match=re.escape(message)):
        from_pretrained(tmp_path)


def test_experts_under_names_that_the_model_does_not_know_are_refused(tmp_path):
    write_fp8(small_model("qwen3_moe"), tmp_path, FP8, BLOCKS, inverse)

    def rename(tensors):
        for key in list(tensors):
            tensors[key.replace("down_proj", "fc2")] = tensors.pop(key)

    edit(tmp_path, rename)
    with pytest.raises(ValueError, match=r"experts\.0\.fc2\.weight where the model has .*experts\.down_proj"):
        from_pretrained(tmp_path)


def test_arguments_that_cannot_be_honoured_are_refused(tmp_path):
    write_fp8(small_model("llama"), tmp_path, FBGEMM, ROWS, plain)
    with pytest.raises(ValueError, match="has its scales already"):
        from_pretrained(tmp_path, block=BLOCKS)
    with pytest.raises(ValueError, match="scope is 'every'"):
        from_pretrained(tmp_path, scope="every")
    with pytest.raises(TypeError, match="does not take quantization_config"):
        from_pretrained(tmp_path, quantization_config=FP8)


@pytest.mark.parametrize("cut", [(1, 2), (3, 1), (1, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("settings", [FP8, modelopt("FP8_PB_WO")], ids=["fp8", "modelopt"])
def test_a_grid_that_was_cut_short_is_refused(tmp_path, settings, cut):
    write_fp8(small_model("llama"), tmp_path, settings, BLOCKS, inverse)
    key = f"{UP}.weight_scale_inv"
    edit(tmp_path, lambda tensors: tensors.update({key: tensors[key][: cut[0], : cut[1]]}))
    with pytest.raises(ValueError, match=re.escape(f"{key} has shape {cut}; it must be (3, 2)")):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("experts.2.", "experts.7.", r"experts\.3\..* where part 2 of"),
        ("experts.2.up_proj", "experts.7.up_proj", r"experts\.3\.up_proj.weight where part 2 of"),
        ("experts.3.", "spare.", r"has shape \(3, .* in the checkpoint, and \(4, "),
        ("experts.3.up_proj", "spare", "parts of .*gate_up_proj do not fit each other"),
    ],
)
def test_experts_that_are_out_of_place_are_refused(tmp_path, is_quantized, old, new, message):
    (model := small_model("qwen3_moe", num_experts=4)).save_pretrained(tmp_path)
    if is_quantized:
        write_fp8(model, tmp_path, FP8, BLOCKS, inverse)
    edit(tmp_path, lambda tensors: tensors.update({key.replace(old, new): tensors.pop(key) for key in list(tensors)}))
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_a_layer_may_not_take_the_kind_of_scale_that_only_other_layers_have(tmp_path):
    pytest.importorskip("compressed_tensors")
    settings = compressed() | {"config_groups": {"FP8_DYNAMIC": ["Linear"], "FP8": ["re:.*q_proj"]}}
    write_fp8(small_model("llama"), tmp_path, settings, ROWS, plain, re.compile(r"(up|down)_proj\.weight"))
    edit(tmp_path, lambda tensors: tensors.update({f"{UP}.weight_scale": tensors[f"{UP}.weight_scale"][0]}))
    with pytest.raises(ValueError, match=re.escape("up_proj.weight_scale has shape (1,); it must be (384, 1)")):
        from_pretrained(tmp_path)


def test_shards_may_repeat_a_tensor_but_may_not_disagree(tmp_path):
    convert(model := small_model("llama"))
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    key, scale = f"{UP}.weight_scale", model.get_submodule(UP).weight_scale
    file = next(each for each in sorted(tmp_path.glob("*.safetensors")) if key not in load_file(each))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {key: scale}, file)
    assert torch.equal(from_pretrained(tmp_path).get_submodule(UP).weight_scale, scale)
    save_file(tensors | {key: 3 * scale}, file)
    with pytest.raises(ValueError, match="weight_scale has one value in"):
        from_pretrained(tmp_path)
