"""Times transformers' `generate` on a whole model with random weights, in bfloat16 and after convert."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from fp8mm.torch import convert
from harness.results import Row
from harness.rig import COMPILER_OPTIONS, Entrant, Rig, near
from sections.compiled_models import LLAMA

SIZES = {"num_hidden_layers": 32, "vocab_size": 128256}
PROMPT_TOKENS, NEW_TOKENS = 32, 64
# The first token's logits have passed through every layer's rounding. An unrelated model is off by more than 1.
TOLERANCE = 0.6
ENTRANTS = ("fp8mm", "bfloat16")


def generate(rig: Rig, names: tuple[str, ...] = ENTRANTS) -> Iterator[Row]:
    """The time is for a whole call, with the host's work and the prompt's."""
    models = {name: _model(rig.device) for name in names}
    prompt = torch.randint(SIZES["vocab_size"], (1, PROMPT_TOKENS), device=rig.device)
    with torch.no_grad():
        expected = models[names[0]](prompt).logits[:, -1].float()
    if "fp8mm" in models:
        convert(models["fp8mm"])
    # These are the options with which transformers compiles by default, as it does whenever the cache is static.
    compiling = transformers.CompileConfig(mode=None, options=COMPILER_OPTIONS | {"triton.cudagraphs": True})
    ways = {"default cache": {}, "static cache": {"cache_implementation": "static", "compile_config": compiling}}
    for way, options in ways.items():
        entrants = {name: _entrant(model, prompt, expected, options) for name, model in models.items()}
        row = {"case": f"{LLAMA.name}, {NEW_TOKENS} tokens, {way}", "tokens": NEW_TOKENS}
        yield row | rig.race_uncaptured(entrants, 1, rounds=3 if options else 1)


def _model(device: torch.device) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA.sizes, **SIZES, eos_token_id=None)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # As in a trained model, no layer's output drowns its input, so rounding errors do not snowball.
    model.get_input_embeddings().weight.data.normal_(0, SIZES["num_hidden_layers"] ** 0.5)
    return model.eval().requires_grad_(False)


def _entrant(model: Any, prompt: Tensor, expected: Tensor, options: dict[str, Any]) -> Entrant:
    keywords = options | {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def decode(result: Any) -> Tensor:
        """The last step is held to one eager pass over all the tokens, so that a wrong decoding step shows too."""
        with torch.no_grad():
            last = model(result.sequences[:, :-1]).logits[:, -1].float()
        both: Tensor = result.logits[0] + (result.logits[-1] - last)
        return both

    return near(lambda _: model.generate(prompt, max_new_tokens=NEW_TOKENS, **keywords), expected, TOLERANCE, decode)
