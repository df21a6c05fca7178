"""Converts a pretrained Hugging Face language model to FP8, and reports its perplexity before and after.

Needs torch and transformers. Runs on a Hopper GPU if there is one, else on the CPU.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8mm
from fp8mm.torch import convert


def language_reference() -> str:
    """Chapters of the Python language reference, which every Python installation holds for help()."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "assignment", "types"))


@torch.inference_mode()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    losses = [model(window[None], labels=window[None], use_cache=False).loss.item() for window in windows]
    return math.exp(sum(losses) / len(losses))


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
    parser.add_argument("--text", type=Path, help="a text file to score (default: the Python language reference)")
    parser.add_argument("--window", type=int, default=512, help="tokens scored together (default: %(default)s)")
    parser.add_argument("--windows", type=int, default=8, help="the most windows to score (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.window < 2 or arguments.windows < 1:
        parser.error("--window must be at least 2, and --windows at least 1")

    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else language_reference()
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < arguments.window:
        parser.error(f"the text has {len(tokens)} tokens, fewer than one window; pass a smaller --window")
    # Most CPUs multiply bfloat16 slowly.
    has_gpu = torch.cuda.is_available() and fp8mm.is_available()
    device, dtype = ("cuda", torch.bfloat16) if has_gpu else ("cpu", torch.float32)
    windows = tokens.unfold(0, arguments.window, arguments.window)[: arguments.windows].to(device)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device).eval()

    print(f"{arguments.model} on {device}, {len(windows)} windows of {arguments.window} tokens")
    before = perplexity(model, windows)
    print(f"{dtype}: perplexity {before:.3f}, {megabytes(model):.0f} MB")
    print(convert(model))
    after = perplexity(model, windows)
    print(f"FP8: perplexity {after:.3f} ({after / before - 1:+.2%}), {megabytes(model):.0f} MB")


if __name__ == "__main__":
    main()
