"""Shows what the vLLM plug-in has fused, from the operators that run."""

import collections

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8mm.torch  # noqa: F401

LINEAR = torch.ops.fp8mm.linear.default


class Products(TorchDispatchMode):
    """Counts the linear layers that run, by what is fused into them."""

    def __init__(self):
        super().__init__()
        self.seen = collections.Counter()

    def __torch_dispatch__(self, function, types, values=(), keywords=None):
        if function is LINEAR:
            named = dict(zip((argument.name for argument in LINEAR._schema.arguments), values, strict=False))
            fused = [name for name in ("rms_weight", "residual") if named.get(name) is not None]
            self.seen[" ".join(filter(None, [*fused, named.get("activation")]))] += 1
        return function(*values, **(keywords or {}))
