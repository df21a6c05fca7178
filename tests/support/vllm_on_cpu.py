"""Lets vLLM's Python files load and run a model on the CPU, with none of its compiled code.

Only what fp8mm does not replace has a stand-in here: attention, routing, and the quantizer that runs during loading.
"""

# ruff: noqa: E402
import contextlib
import logging.handlers
import sys
import tempfile
import types

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """The CPU's own settings would turn off the compiler that a GPU gets."""

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def opaque_attention_op(cls):
        return True


vllm.platforms.current_platform = Platform()
_LOOKED_UP = torch.library.Library("_C", "FRAGMENT")
for _name in "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul":
    _LOOKED_UP.define(f"{_name}(Tensor! out, Tensor x) -> ()")

from vllm import ModelRegistry, _custom_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_tp_group,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.model_executor.models.transformers import TransformersForCausalLM
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.worker.workspace import init_workspace_manager


class StockKernel:
    """vLLM must find a kernel of its own for every layer, and these take the place of the GPU's."""

    is_supported = can_implement = staticmethod(lambda *_: (True, None))

    def __init__(self, config, **_):
        self.config = config

    def input_quant_key(self):
        return self.config.activation_quant_key

    def process_weights_after_loading(self, layer):
        pass


def _attend(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
    heads = (part.transpose(0, 1).float() for part in (query, key, value))
    return output.copy_(torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1))


def _route(weights, ids, _rows, logits, renormalize, *_, **__):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def _quantize(x, scale=None, **_):
    scale = x.abs().max().float().view(1) / 448 if scale is None else scale
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


linear.choose_scaled_mm_linear_kernel = lambda *_, **__: StockKernel
FixFunctionalizationPass.__call__ = lambda *_: None  # It names the compiled operators.
torch.accelerator.empty_cache = lambda: None
CPUAttentionBackendImpl.forward = _attend
CPUAttentionBackendImpl.do_kv_cache_update = lambda *_, **__: None
_custom_ops.topk_softmax, _custom_ops.scaled_fp8_quant = _route, _quantize
# Newer releases serve Llama, like many other models, through the classes of transformers.
PREFERS_TRANSFORMERS = ModelRegistry.models["LlamaForCausalLM"].load_model_cls() is TransformersForCausalLM
for _model in LlamaForCausalLM, Qwen3MoeForCausalLM, TransformersForCausalLM:
    ModelRegistry.register_model(_model.__name__, _model)  # Otherwise a child process imports vLLM to inspect it.


def _start_plug_ins():
    """A process loads them only once, so this notes what they logged and imported."""
    get_quantization_config("fp8")  # vLLM's own imports complain of the missing GPU libraries.
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("vllm").addHandler(handler)
    load_general_plugins()
    logging.getLogger("vllm").removeHandler(handler)
    return types.SimpleNamespace(lines=handler.buffer, modules=set(sys.modules))


PLUG_IN_START = _start_plug_ins()


@contextlib.contextmanager
def engine(folder, option=True, **arguments):
    """Makes the configuration of an engine the current one."""
    arguments = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}} | arguments
    additional = {} if option is None else {"fp8mm": option}
    config = EngineArgs(str(folder), skip_tokenizer_init=True, additional_config=additional, **arguments)
    config = config.create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        if not torch.distributed.is_initialized():
            _join_a_group_of_one()
        yield config


def _join_a_group_of_one():
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(torch.device("cpu"))


def load(config):
    return get_model(vllm_config=config)


def run(config, module, *inputs):
    with set_forward_context(None, config, num_tokens=len(inputs[0])):
        return module(*inputs)


def become_rank(monkeypatch, rank, ranks):
    """The rank loads its own shard, and returns its own part of each sum."""
    group = get_tp_group()
    monkeypatch.setattr(group, "world_size", ranks)
    monkeypatch.setattr(group, "rank_in_group", rank)
    monkeypatch.setattr(group, "all_reduce", lambda part: part)
