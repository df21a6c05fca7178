"""Lets jax.export store programs whose arguments or results hold a Quantized."""

import json

import jax

from fp8mm._ops.quantized import KINDS, Quantized
from fp8mm._ops.registration import SERIALIZED_NAME, parse_kind, unflatten


def _register(node: type, name: str, stored_kind: str | None = None) -> None:
    jax.export.register_pytree_node_serialization(
        node,
        serialized_name=name,
        serialize_auxdata=lambda kind: json.dumps(kind).encode(),
        deserialize_auxdata=lambda stored: parse_kind(stored_kind or bytes(stored)),
        from_children=lambda aux_data, children: unflatten(aux_data, children),
    )


_register(Quantized, SERIALIZED_NAME)
# Programs that version 0.2 exported spell the format and the block in the name. JAX wants a type for each name.
for _format, _block in KINDS:
    _register(type("Stored", (), {}), f"{SERIALIZED_NAME}({_format}, {_block})", json.dumps((_format, _block)))
