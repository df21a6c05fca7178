"""The sections by name. Each is a function here that takes the rig, and yields a row for each case."""

# They are imported when they run, since all but "cpu" need PyTorch.
SECTIONS = {
    "roofline": "products.roofline",
    "layers": "layer_order.suite",
    "other-layers": "layer_order.other_models",
    "block-layers": "layer_order.block_scales",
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
    "gram": "from_floats.gram",
    "top-k": "top_k.searches",
    "generate": "generate.generate",
    "decoder-layers": "compiled_models.decoder_layers",
    "scopes": "scopes.scopes",
    "training": "training.mlp_block",
    "frozen": "training.frozen_layers",
    "sustained": "products.sustained",
    "cpu": "cpu.cpu_path",  # This lets the GPU cool.
    # These come last, since their peers check offsets by device assertions, which would end all GPU work.
    # Importing vLLM's experts also changes Inductor.
    "moe": "moe.layers",
    "frozen-experts": "trained_experts.frozen",
    "trained-experts": "trained_experts.trained",
    "grouped": "grouped.grouped",
    "groups-along-k": "ragged_axes.along_k",
    "groups-along-n": "ragged_axes.along_n",
}
ALL = ["suite", "models", "long-k", "search", *SECTIONS]
GROUPS = {"all": ALL, "peers": ["layers", "other-layers", "models", "block-layers", "block-scales", "moe"]}
# These spend most of their time in torch.compile, so the warm-up rehearses them. Each tuple is a process's arguments.
REHEARSALS: dict[str, list[tuple[object, ...]]] = {
    "generate": [(("fp8mm",),), (("bfloat16",),)],
    **{name: [()] for name in ("decoder-layers", "training", "linear", "mlp", "quantize")},
}
