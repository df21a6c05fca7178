"""The host's time per eager call on PyTorch tensors."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import fp8mm
import fp8mm.torch
from harness import shapes
from harness.operands import Operands
from harness.results import Row, case
from harness.rig import Rig

# A batch is so short that the launch queue never fills, so the host never waits for the GPU.
BATCH = 100
ROUNDS = 21

Arguments = tuple[torch.Tensor, ...]
Call = Callable[..., object]

# Each takes a, b, scale_a, scale_b and out, and pays for the same wrapper.
CALLS: dict[str, Call] = {
    "fp8mm": lambda a, b, sa, sb, out: fp8mm.matmul(a, b, sa, sb, out_dtype=torch.bfloat16),
    "rowwise": lambda a, b, sa, sb, out: torch._scaled_mm(a, b, sa, sb, out_dtype=torch.bfloat16),
    "fp8mm out=": lambda a, b, sa, sb, out: fp8mm.matmul(a, b, sa, sb, out=out),
    "rowwise out=": lambda a, b, sa, sb, out: torch._scaled_mm(a, b, sa, sb, out_dtype=torch.bfloat16, out=out),
}


def host_time(rig: Rig) -> Iterator[Row]:
    for shape in shapes.HOST:
        operands = Operands(shape, rig.device)
        arguments = _arguments(operands, shape.m)
        entrants = {name: (call, arguments) for name, call in CALLS.items()} | _layers(operands)
        yield case(shape) | _medians(
            [{name: _time(rig, call, [each] * BATCH) for name, (call, each) in entrants.items()} for _ in range(ROUNDS)]
        )
    yield _unseen_shapes(rig)


def _layers(operands: Operands) -> dict[str, tuple[Call, Arguments]]:
    """Each takes bfloat16 activations, and none has a bias or needs a gradient."""
    _, n, k = operands.shape
    original = torch.nn.Linear(k, n, bias=False, device=operands.device, dtype=torch.bfloat16).requires_grad_(False)
    layer = fp8mm.torch.Linear.from_linear(original)
    return {
        "fp8mm linear": (fp8mm.linear, (operands.x, *layer.quantized)),
        "fp8mm Linear": (layer, (operands.x,)),
        "bfloat16 Linear": (original, (operands.x,)),
    }


def _unseen_shapes(rig: Rig) -> Row:
    """Gives every call a new M. The calls pass out=, so that the allocator's growth is not counted."""
    operands = Operands(shapes.UNSEEN, rig.device)
    row_counts = random.Random(0).sample(range(1, shapes.UNSEEN.m + 1), shapes.UNSEEN.m)
    rounds = []
    for start in range(0, len(row_counts), BATCH):
        batch = [_arguments(operands, m) for m in row_counts[start : start + BATCH]]
        times = {}
        for name in ("fp8mm out=", "rowwise out="):
            times[f"{name}, new M"] = _time(rig, CALLS[name], batch)
            times[name] = _time(rig, CALLS[name], batch[-1:] * BATCH)
        rounds.append(times)
    return case(shapes.UNSEEN) | {"case": f"up to {shapes.UNSEEN}"} | _medians(rounds)


def _arguments(operands: Operands, m: int) -> Arguments:
    out = operands.x.new_empty(m, operands.shape.n)
    return operands.a[:m], operands.b(0), operands.scale_a[:m], operands.scale_b, out


def _time(rig: Rig, call: Call, batch: Sequence[Arguments]) -> float:
    rig.synchronize()
    start = time.perf_counter()
    for arguments in batch:
        call(*arguments)
    return (time.perf_counter() - start) * 1e6 / len(batch)


def _medians(rounds: Sequence[dict[str, float]]) -> dict[str, Any]:
    """The first round loads kernels, and is left out."""
    return {"us": {name: statistics.median(times[name] for times in rounds[1:]) for name in rounds[0]}}
