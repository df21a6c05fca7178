"""A script that starts one vLLM engine on the GPU: served_engine.py RESULT_FILE ARGUMENTS_AS_JSON."""

import json
import os
import sys

import torch

# Decoding 1 and 16 sequences replays whole graphs, 64 tokens replay graphs in pieces, and more run without graphs.
GRAPH_SIZES = [1, 16, 64]
BATCHES = [(1, 16), (16, 4), (1, 100), (1, 300)]
FORCED_TOKEN, STEPS, VOCABULARY = 7, 4, 256


def prompts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(VOCABULARY, shape, generator=generator) for shape in BATCHES]


def main(result_file, arguments):
    import vllm
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    for model in LlamaForCausalLM, Qwen3MoeForCausalLM:
        vllm.ModelRegistry.register_model(model.__name__, model)  # Otherwise a child process inspects it.
    llm = vllm.LLM(
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=16,
        max_num_batched_tokens=512,
        max_logprobs=VOCABULARY,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=32 << 20,
        compilation_config={"cudagraph_capture_sizes": GRAPH_SIZES},
        **arguments,
    )
    # Every engine is made to continue with the same tokens, so that their later steps can be compared.
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=STEPS, allowed_token_ids=[FORCED_TOKEN], logprobs=VOCABULARY, detokenize=False
    )

    def generate(batch):
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in batch.tolist()], sampling, use_tqdm=False)
        steps = [step for output in outputs for step in output.outputs[0].logprobs]
        return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])

    result = {"logprobs": torch.cat([generate(batch) for batch in prompts()])}
    if os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0" and "additional_config" in arguments:
        from support.served_products import direct_products

        one_step = vllm.SamplingParams(max_tokens=1, detokenize=False)
        with direct_products() as products:
            llm.generate({"prompt_token_ids": prompts()[-1][0].tolist()}, one_step, use_tqdm=False)
        result["products"] = dict(products)
    torch.save(result, result_file)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
