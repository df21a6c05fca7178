"""Loads a Hugging Face language model into FP8 layers, generates text, and reports memory and speed.

Needs `pip install "fp8mm[transformers]"`. Runs on a Hopper GPU if there is one, else on the CPU.
"""

import argparse
import resource
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import fp8mm
from fp8mm.transformers import from_pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?", help="(default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate (default: %(default)s)")
    parser.add_argument("--save", type=Path, help="a folder in which to save the FP8 model")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")

    has_gpu = torch.cuda.is_available() and fp8mm.is_available()
    model = from_pretrained(arguments.model, device_map="cuda" if has_gpu else "cpu")
    tensors = [*model.parameters(), *model.buffers()]
    in_fp8 = sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.float8_e4m3fn)
    print(f"Weights: {sum(tensor.nbytes for tensor in tensors) / 1e6:.0f} MB, of which {in_fp8 / 1e6:.0f} MB are FP8")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    inputs = inputs.to(model.device)
    options = {"max_new_tokens": arguments.tokens, "do_sample": False}
    if has_gpu:
        # With a static cache, transformers compiles the decoding step and replays it as a CUDA graph. Without one, the
        # host's work for each token hides what FP8 gains.
        options["cache_implementation"] = "static"
        start = time.perf_counter()
        model.generate(**inputs, **options).tolist()
        print(f"The first call, which compiles, took {time.perf_counter() - start:.0f} s")
    start = time.perf_counter()
    output = model.generate(**inputs, **options)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    seconds = time.perf_counter() - start

    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"{len(tokens)} tokens on {model.device}: {len(tokens) / seconds:.1f} tokens/s, the prompt's time included")
    if has_gpu:
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e6:.0f} MB")
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"Peak memory of the process, libraries and mapped files included: {peak / 1e6:.0f} MB")
    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
