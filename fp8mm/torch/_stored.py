"""The private paths that stored models name. A pickle holds the module of each class, so these can never go."""

import sys
from types import ModuleType

from fp8mm.torch._convert import fusion, recognize, report
from fp8mm.torch._formats import configurations
from fp8mm.torch._layers import experts, left_in_float, linear, shared_input, training
from fp8mm.torch._libraries import adapters

_OLD_PATHS: dict[str, dict[str, object]] = {
    "_adapters": {"_merge": adapters.merge, "_unmerge": adapters.unmerge},
    "_checkpoints": {"dequantize_on_load": left_in_float.dequantize_on_load},
    "_convert": {"Conversion": report.Conversion},
    "_data_parallel": {"_Ignored": lambda _model, own_names: own_names},
    "_experts": {"Experts": experts.Experts},
    "_fusion": {"_GatedMlp": fusion._GatedMlp, "_SharedInputs": fusion._SharedInputs, "_new_fused": fusion._new_fused},
    "_linear": {"Linear": linear.Linear, "_forward": linear._forward},
    "_pretrained": {"_Description": configurations.Description},
    "_recognize": {"GatedForm": recognize.GatedForm},
    "_report": {"Conversion": report.Conversion, "FloatMatrix": report.FloatMatrix},
    "_shared_input": {"SharedInput": shared_input.SharedInput},
    "_training": {"TrainingLinear": training.TrainingLinear, "_forward": training._forward},
}


def offer_old_paths() -> None:
    """Python imports a package before it looks for a module in it, so unpickling finds these."""
    for module, members in _OLD_PATHS.items():
        name = f"fp8mm.torch.{module}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
