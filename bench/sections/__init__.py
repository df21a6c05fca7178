"""The sections by name. Each is a function here that takes the rig, and yields a row for each case."""

# They are imported when they run, since all but "cpu" need PyTorch.
SECTIONS = {
    "roofline": "products.roofline",
    "layers": "layer_order.suite",
    "other-layers": "layer_order.other_models",
    "epilogues": "products.epilogues",
    "mlp": "mlp.mlp_block",
    "block-scales": "products.block_scales",
    "host": "host_time.host_time",
    "invariant": "products.invariant",
    "odd-n": "products.odd_n",
    "repack": "products.repack",
    "error": "accuracy.error_against_k",
    "quantize": "from_floats.quantize",
    "quantize-modes": "from_floats.quantize_modes",
    "linear": "from_floats.linear",
    "decoder-layers": "compiled_models.decoder_layers",
    "training": "training.mlp_block",
    "frozen": "training.frozen_layers",
    "sustained": "products.sustained",
    "cpu": "cpu.cpu_path",  # This lets the GPU cool.
    # These come last, since their peers check offsets by device assertions, which would end all GPU work.
    "moe": "moe.layers",
    "grouped": "grouped.grouped",
}
ALL = ["suite", "models", "long-k", "search", *SECTIONS]
