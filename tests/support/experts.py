"""Mixtures of experts for tests, and the definition that they are held to."""

import numpy as np
from support.blocks import blocks_in
from support.products import BFLOAT16, E4M3, wide

import fp8mm

# With these options, the CPU and the GPU give the same bits.
EXACT = {"activation": "relu", "accumulation": "invariant"}
SCALE_KINDS = {"row": None, "expert": None, "square": (128, 128), "run": (1, 128)}


def random_weight(rng, shape, kind):
    experts, rows, depth = shape
    grid = {
        "row": (rows, 1),
        "expert": (1, 1),
        "square": (blocks_in(rows), blocks_in(depth)),
        "run": (rows, blocks_in(depth)),
    }[kind]
    codes = (40 * rng.standard_normal(shape, np.float32)).astype(E4M3)
    scale = rng.uniform(0.5, 1.5, (experts, *grid)) / 40 / max(depth, 1) ** 0.5
    return fp8mm.Quantized(codes, scale.astype(np.float32), block=SCALE_KINDS[kind])


def random_layer(rng, tokens=(9,), top=2, experts=4, width=48, inner=32, kinds=("row", "row"), dtype=BFLOAT16):
    """Returns the arguments of moe. A token's ids may repeat."""
    return {
        "x": rng.standard_normal((*tokens, width), np.float32).astype(dtype),
        "gate_up": random_weight(rng, (experts, 2 * inner, width), kinds[0]),
        "down": random_weight(rng, (experts, width, inner), kinds[1]),
        "expert_ids": rng.integers(0, experts, (*tokens, top), np.int32),
        "expert_weights": rng.uniform(0.1, 1, (*tokens, top)).astype(np.float32),
    }


def weighted_sum(run_expert, x, experts, expert_ids, expert_weights, dtype):
    """Adds the slots up in order. `run_expert` takes an expert's number and some tokens."""
    results = np.zeros((*expert_ids.shape, x.shape[-1]), dtype)
    for expert in np.unique(expert_ids[(expert_ids >= 0) & (expert_ids < experts)]):
        slots = np.nonzero(expert_ids == expert)
        tokens = np.broadcast_to(x[..., None, :], results.shape)[slots]
        results[slots] = run_expert(expert, tokens).astype(dtype) * expert_weights[slots].astype(dtype)[:, None]
    return sum(np.moveaxis(results, -2, 0), np.zeros(x.shape, dtype))


def by_linear(x, gate_up, down, expert_ids, expert_weights, residual=None, out_dtype=None):
    """Returns the layer's bits under EXACT, from two calls of linear for each expert."""
    out_dtype, hidden_dtype = out_dtype or x.dtype, BFLOAT16 if x.itemsize == 2 else np.float32
    result_dtype = BFLOAT16 if np.dtype(out_dtype).itemsize == 2 else np.float32

    def run_expert(expert, tokens):
        hidden = fp8mm.reference.linear(tokens, gate_up[expert], activation="relu", gated=True, out_dtype=hidden_dtype)
        return fp8mm.reference.linear(hidden, down[expert], out_dtype=result_dtype)

    total = weighted_sum(run_expert, x, gate_up.shape[0], expert_ids, expert_weights, np.float32)
    return (total if residual is None else total + residual.astype(np.float32)).astype(out_dtype)


def in_float64(x, gate_up, down, expert_ids, expert_weights, activate):
    """Returns the layer with nothing quantized but the weights."""
    gate_up, down = (wide(weight.dequantize(device="cpu")) for weight in (gate_up, down))

    def run_expert(expert, tokens):
        gate, up = np.split(wide(tokens) @ gate_up[expert].T, 2, -1)
        return activate(gate) * up @ down[expert].T

    return weighted_sum(run_expert, x, len(down), expert_ids, expert_weights, np.float64)
