"""What the plug-in takes and leaves, and what it says about that."""

import collections
import pickle
import sys

import pytest
from support.vllm_on_cpu import PLUG_IN_START, StockKernel, engine, load
from vllm.config import VllmConfig
from vllm.model_executor import model_loader
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod, Fp8MoEMethod

import fp8mm.vllm
from fp8mm.vllm import _hooks

make_experts = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE


@pytest.fixture
def dense(checkpoint):
    return checkpoint("LLAMA", "fp8-block", mlp_bias=True)[0]


@pytest.fixture
def sparse(checkpoint):
    return checkpoint("QWEN3_MOE", "fp8-block", mlp_bias=False)[0]


def kernel_of(model):
    return type(model.model.layers[0].self_attn.o_proj.quant_method.fp8_linear)


def test_one_line_says_what_was_taken(sparse, log):
    with engine(sparse / "fp8") as config:
        load(config)
    assert log() == [
        "fp8mm took 4 linear layers and 2 expert layers, and left 2 linear layers (not quantized) to vLLM."
    ]


@pytest.mark.parametrize("option", [None, False])
def test_without_the_option_vllm_keeps_its_own_objects(dense, log, option):
    with engine(dense / "fp8", option, enforce_eager=False, compilation_config={"backend": "inductor"}) as config:
        assert type(model_loader.get_model_loader(config.load_config)) is model_loader.DefaultModelLoader
        model = load(config)
    method = model.model.layers[0].mlp.down_proj.quant_method
    assert type(method) is Fp8LinearMethod and kernel_of(model) is StockKernel
    assert not vars(method).keys() & vars(Fp8LinearMethod).keys()
    assert "post_grad_custom_post_pass" not in config.compilation_config.inductor_compile_config
    assert log() == []


def test_the_entry_point_logs_nothing_and_loads_only_the_hooks():
    assert PLUG_IN_START.lines == []
    assert {"fp8mm.vllm._hooks"} == PLUG_IN_START.modules & {"fp8mm.vllm._hooks", "fp8mm.vllm._takeover", "fp8mm.torch"}


@pytest.mark.parametrize("format", ["fp8-block", "compressed-row"])
def test_the_configuration_can_be_sent_to_a_worker(checkpoint, format):
    with engine(checkpoint("LLAMA", format, mlp_bias=True)[0] / "fp8") as config:
        assert type(pickle.loads(pickle.dumps(config.quant_config))) is type(config.quant_config)


def test_an_option_that_is_not_boolean_is_refused(dense):
    with engine(dense / "fp8", "false") as config, pytest.raises(ValueError, match="must be true or false"):
        load(config)


def test_a_loader_from_elsewhere_is_served_too(dense, monkeypatch):
    monkeypatch.setitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "auto", model_loader.DefaultModelLoader)
    with engine(dense / "fp8") as config:
        assert kernel_of(load(config)).__name__ == "Fp8mmLinearKernel"


def test_a_float_model_is_reported(dense, log):
    with engine(dense / "floats") as config:
        load(config)
    assert log() == ["fp8mm took no layers, since the model is not quantized. Add --quantization fp8."]


def test_an_unknown_format_is_reported(dense, log):
    quantization = {"quant_method": "modelopt", "quant_algo": "FP8"}
    with engine(dense / "floats", hf_overrides={"quantization_config": quantization}) as config:
        model_loader.get_model_loader(config.load_config)
    assert log() == ["fp8mm took no layers, since it does not know the format modelopt."]


def another_gpu(config, monkeypatch):
    # Only fp8mm sees this GPU, since vLLM would look for its kernels.
    methods = {"is_cpu": lambda: False, "is_cuda": lambda: True, "is_device_capability": lambda number: number == 89}
    monkeypatch.setattr("fp8mm.vllm._takeover.current_platform", type("Ada", (), methods))


@pytest.mark.parametrize(
    "change, reason",
    [
        (another_gpu, "the device is not a Hopper GPU"),
        (lambda config, _: setattr(config, "lora_config", object()), "LoRA is enabled"),
        (lambda config, _: setattr(config.kernel_config, "linear_backend", "cutlass"), "--linear-backend is cutlass"),
        (
            lambda config, _: setattr(config.offload_config.uva, "cpu_offload_gb", 1),
            "weights are offloaded to the host",
        ),
        (lambda config, _: setattr(config.quant_config, "weight_block_size", [64, 64]), "blocks of 64x64"),
        (lambda _, patch: patch.setenv("VLLM_BATCH_INVARIANT", "1"), "VLLM_BATCH_INVARIANT is set"),
    ],
)
def test_linear_layers_that_fp8mm_cannot_run_stay_with_vllm(dense, log, monkeypatch, change, reason):
    with engine(dense / "fp8") as config:
        change(config, monkeypatch)
        layer = ReplicatedLinear(256, 256, quant_config=config.quant_config, prefix="layer")
        layer.quant_method.process_weights_after_loading(layer)
    assert type(layer.quant_method.fp8_linear) is StockKernel
    assert log() == [f"fp8mm took no layers, and left 1 linear layer ({reason}) to vLLM."]


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"has_bias": True}, "the experts have biases"),
        ({"swiglu_limit": 7.0}, "the activation is clamped or scaled"),
        ({"swiglu_alpha": 1.702}, "the activation is clamped or scaled"),
        ({"activation": "swigluoai"}, "SWIGLUOAI activation"),
        ({"num_experts": 1025, "hidden_size": 16}, "more than 1024 experts"),
        ({"hidden_size": 264}, "a size that is no multiple of 16"),
    ],
)
def test_experts_that_fp8mm_cannot_run_stay_with_vllm(sparse, log, monkeypatch, options, reason):
    monkeypatch.setattr("vllm.model_executor.layers.quantization.fp8.select_fp8_moe_backend", lambda **_: (None, "own"))
    monkeypatch.setattr(Fp8MoEMethod, "process_weights_after_loading", lambda *_: None)
    sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 256, "intermediate_size": 128} | options
    with engine(sparse / "fp8") as config:
        layer = make_experts(**sizes, quant_config=config.quant_config, prefix="layer").routed_experts
        layer.quant_method.process_weights_after_loading(layer)
    assert layer.quant_method.experts_cls == "own"
    (line,) = log()
    assert line.startswith("fp8mm took no layers, and left 1 expert layer") and reason in line


def without_kernel(monkeypatch):
    stock = Fp8LinearMethod.create_weights
    monkeypatch.setattr(
        Fp8LinearMethod, "create_weights", lambda self, *a, **k: (stock(self, *a, **k), vars(self).pop("fp8_linear"))
    )


def without_module(monkeypatch):
    for name in "_takeover", "_experts":
        monkeypatch.delitem(sys.modules, f"fp8mm.vllm.{name}", raising=False)
        monkeypatch.delattr(fp8mm.vllm, name, raising=False)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.fused_moe.oracle.fp8", None)


def with_new_duty(monkeypatch):
    monkeypatch.setattr("fp8mm.vllm._experts.Fp8mmExperts.__abstractmethods__", frozenset({"new_duty"}))


@pytest.mark.parametrize(
    "move, detail", [(without_kernel, "fp8_linear"), (without_module, "oracle.fp8"), (with_new_duty, "new_duty")]
)
def test_extension_points_that_have_moved_give_a_clear_error(sparse, monkeypatch, move, detail):
    with engine(sparse / "fp8") as config:
        load(config)
    monkeypatch.setattr("fp8mm.vllm._takeover._unreported", collections.Counter())
    move(monkeypatch)
    with engine(sparse / "fp8") as config, pytest.raises(RuntimeError, match=f"points have moved: .*{detail}"):
        load(config)


def test_hooks_that_cannot_be_installed_stop_only_those_who_ask(dense, log, monkeypatch):
    monkeypatch.setattr(VllmConfig, "__post_init__", VllmConfig.__post_init__)
    monkeypatch.setattr(_hooks, "install", _hooks.install.__wrapped__)
    monkeypatch.delattr(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER")
    fp8mm.vllm.register()
    with engine(dense / "fp8", None) as config:
        assert config.quant_config is not None and log() == []
    with pytest.raises(RuntimeError, match=r"points have moved: .*_LOAD_FORMAT_TO_MODEL_LOADER"), engine(dense / "fp8"):
        pass
