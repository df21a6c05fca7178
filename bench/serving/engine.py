"""One vLLM engine, in a process of its own. Only that process imports vLLM."""

import contextlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from serving.models import MODELS, seed_weights


class Case(NamedTuple):
    phase: str
    size: int  # The sequences that decode together, or the length of the one prompt.


class Started(NamedTuple):
    gpu: str
    layers: int
    kernels: list[str]
    hidden: Any


BATCHES, PROMPTS = (1, 16, 64, 256), (512, 1024, 4096)
CASES = [*(Case("decode", size) for size in BATCHES), *(Case("prefill", size) for size in PROMPTS)]
CONTEXT, NEW_TOKENS = 32, 32  # A decoding sequence starts with the first, and gains the second.
PREFILLS, TIMED_STEPS = 3, 8
RAMP_STEPS = 2  # The scheduler runs ahead of the GPU, so this many steps at each end are not typical.
# The GPU spins for this long before a timed forward pass, so that the host can queue all of it first.
GRAPH_LEAD_CYCLES, EAGER_LEAD_CYCLES = 2_000_000, 80_000_000

_engine: "Engine"


def start(name: str, with_fp8mm: bool, layers: int | None) -> Started:
    global _engine
    model = MODELS[name] | ({"num_hidden_layers": layers} if layers else {})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        _engine = Engine(folder, model, with_fp8mm)
        return _engine.warm_up()


def forward_us(case: Case) -> float:
    return _engine.forward_us(case)


def tokens_per_s(case: Case) -> float:
    return _engine.tokens_per_s(case)


class Engine:
    def __init__(self, folder: str, model: dict[str, Any], with_fp8mm: bool) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The timers must be in the model's process.
        import vllm
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.model_executor.models import llama, qwen3_moe

        for architecture in llama.LlamaForCausalLM, qwen3_moe.Qwen3MoeForCausalLM:
            vllm.ModelRegistry.register_model(architecture.__name__, architecture)  # Otherwise a child inspects it.
        self.layers = model["num_hidden_layers"]
        token_bytes = self.layers * model["num_key_value_heads"] * model["head_dim"] * 4
        with mock.patch.object(DummyModelLoader, "load_weights", lambda _, model, *__: seed_weights(model)):
            self.llm = vllm.LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                max_model_len=max(PROMPTS) + 1,
                max_num_seqs=max(BATCHES),
                max_num_batched_tokens=max(BATCHES) * CONTEXT,
                enable_prefix_caching=False,
                # The engines share the GPU, so each states its cache and claims no share of the rest.
                kv_cache_memory_bytes=token_bytes * (max(BATCHES) + 8) * (CONTEXT + NEW_TOKENS),
                gpu_memory_utilization=0.01,
                compilation_config={"cudagraph_capture_sizes": [*BATCHES, min(PROMPTS)]},
                additional_config={"fp8mm": with_fp8mm},
            )
        (self.model,) = self.llm.apply_model(lambda model: model)

    def warm_up(self) -> Started:
        import torch

        for case in CASES:
            self.tokens_per_s(case)
        hidden = []
        with self.model.register_forward_hook(lambda _, __, result: hidden.append(result[:64].float().cpu().numpy())):
            self.generate(1, PROMPTS[1], 1)
        torch.cuda.empty_cache()
        # The cores of a shared host differ in speed from moment to moment, so all engines take turns on the same one.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        return Started(torch.cuda.get_device_name(), self.layers, self.kernels(), hidden[0])

    def kernels(self) -> list[str]:
        found = set()
        for module in self.model.modules():
            method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
            found |= {getattr(method, "experts_cls", type(None)), type(getattr(method, "fp8_linear", None))}
        return sorted(kind.__name__ for kind in found - {type(None)})

    def forward_us(self, case: Case) -> float:
        with self.forward_passes() as times:
            if case.phase == "decode":
                self.generate(case.size, CONTEXT, 1 + TIMED_STEPS)
            else:
                for _ in range(PREFILLS):
                    self.generate(1, case.size, 1)
        return statistics.median(times[-TIMED_STEPS:])

    def tokens_per_s(self, case: Case) -> float:
        """Decoding is timed over the engine's whole steps, from after the prompts' own to just before the last."""
        if case.phase == "prefill":
            return case.size * PREFILLS / sum(self.generate(1, case.size, 1) for _ in range(PREFILLS))
        starts, step = [], self.llm.llm_engine.step

        def timed_step() -> Any:
            starts.append(time.perf_counter())
            return step()

        with mock.patch.object(self.llm.llm_engine, "step", timed_step):
            self.generate(case.size, CONTEXT, NEW_TOKENS)
        steady = starts[1 + RAMP_STEPS : NEW_TOKENS - RAMP_STEPS]
        return case.size * (len(steady) - 1) / (steady[-1] - steady[0])

    def generate(self, sequences: int, length: int, new_tokens: int) -> float:
        """Returns the seconds from the first request to the last token."""
        import torch
        import vllm

        ids = torch.randint(100_000, (sequences, length), generator=torch.Generator().manual_seed(length)).tolist()
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        begin = time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in ids], sampling, use_tqdm=False)
        return time.perf_counter() - begin

    @contextlib.contextmanager
    def forward_passes(self) -> Iterator[list[float]]:
        """Afterwards the list holds each pass's microseconds on the GPU. A pass is a call, or one graph's replay."""
        import torch

        events: list[Any] = []

        def mark(lead_cycles: int = 0) -> None:
            if lead_cycles:
                torch.cuda._sleep(lead_cycles)  # type: ignore[no-untyped-call]
            events.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            events[-1].record()

        def replay(graph: Any, stock: Any = torch.cuda.CUDAGraph.replay) -> None:
            if len(events) % 2:  # This is a piece of a pass that is being timed.
                stock(graph)
                return
            mark(GRAPH_LEAD_CYCLES)
            stock(graph)
            mark()

        times: list[float] = []
        with (
            mock.patch.object(torch.cuda.CUDAGraph, "replay", replay),
            self.model.register_forward_pre_hook(lambda *_: mark(EAGER_LEAD_CYCLES)),
            self.model.register_forward_hook(lambda *_: mark()),
        ):
            yield times
        torch.cuda.synchronize()
        times += [begin.elapsed_time(end) * 1e3 for begin, end in zip(events[::2], events[1::2], strict=True)]
