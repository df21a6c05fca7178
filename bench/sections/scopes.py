"""Times models that are converted with scope="all", which fuses their layers, against scope="linear"."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from fp8mm.torch import convert
from harness.results import Row
from harness.rig import Entrant, Rig, near, prepared_copy

LAYERS, CALLS, TOLERANCE = 4, 3, 0.3
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 1024}
# Each has a type of model, its changes to the default sizes, and the shapes of its inputs.
CASES: list[tuple[str, dict[str, int], list[tuple[int, ...]]]] = [
    ("bert", {}, [(1, 32), (8, 128), (64, 512), (256, 128)]),
    ("vit", {}, [(8, 3, 224, 224), (256, 3, 224, 224)]),
    ("llama", LLAMA, [(1, 1), (32, 1), (1, 256), (1, 2048)]),
]


def scopes(rig: Rig) -> Iterator[Row]:
    for model_type, sizes, shapes in CASES:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=LAYERS, use_cache=False, **sizes)
        with rig.device:
            original = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
        models = {"fp8mm": prepared_copy(original, lambda model: convert(model, (), scope="all"))}
        models['scope="linear"'] = prepared_copy(original, lambda model: convert(model, ()))
        for shape in shapes:
            x = torch.randn(shape).bfloat16() if model_type == "vit" else torch.randint(3, 1000, shape)
            expected = original(x := x.to(rig.device)).last_hidden_state.float()
            entrants = {name: _entrant(model, x, expected) for name, model in models.items()}
            case = f"{model_type}, {'x'.join(map(str, shape))}"
            yield {"case": f"{case}, eager"} | rig.race_uncaptured(entrants, CALLS)
            yield {"case": f"{case}, in a graph"} | rig.race(entrants, CALLS)


def _entrant(model: Any, x: Tensor, expected: Tensor) -> Entrant:
    return near(lambda _: model()(x).last_hidden_state, expected, TOLERANCE)
