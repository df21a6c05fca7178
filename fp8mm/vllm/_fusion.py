"""The Inductor pass that moves a gated activation, a residual and an RMSNorm into the linear layers beside them.

It reads the traced operations and knows no model, so whatever differs from these forms is left as it is.
"""

import functools
import inspect
import operator
import sys
from typing import Any

import torch
import vllm.ir.ops  # noqa: F401  It registers the norms' operators.
from torch import Tensor
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.passes.utils.matcher_utils import SubgraphMatcher
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode
from vllm.platforms import current_platform

import fp8mm
from fp8mm.torch._ops.gradients import ACTIVATIONS
from fp8mm.vllm import _operators

_LINEAR, _ADD_AND_LINEAR = _operators.LINEAR.overload, _operators.ADD_AND_LINEAR.overload
_ADD = torch.ops.aten.add.Tensor
_NORM = torch.ops.vllm_ir.rms_norm.default
_ADD_AND_NORM = torch.ops.vllm_ir.fused_add_rms_norm.default
_RESHAPES = torch.ops.aten.reshape.default, torch.ops.aten.view.default
_GATES = "silu", "gelu", "gelu_tanh"
_GATED_ROWS = 16  # A gated weight whose rows are no multiple of this would be repacked on every call.


class FusionPass(InductorPass):  # type: ignore[misc]
    """vLLM has room for one pass, so this one first runs any that the user gave."""

    def __init__(self, earlier: Any = None) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self.earlier is not None and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        graph.eliminate_dead_code()
        for node in graph.find_nodes(op="call_function", target=_LINEAR):
            _keep_batch_axis(node)
        graph.eliminate_dead_code()
        _fuse_gates(graph)
        for node in graph.find_nodes(op="call_function", target=_ADD_AND_NORM):
            _split_addition_from_norm(node)
        for node in graph.find_nodes(op="call_function", target=_NORM):
            _fuse_norm(node)
        for node in graph.find_nodes(op="call_function", target=_LINEAR):
            _fuse_addition(node)

    def uuid(self) -> str:
        """Compiled graphs are cached under this. They name fp8mm's functions, which another release may lack."""
        sources = map(inspect.getsource, (sys.modules[__name__], _operators))
        return str(self.hash_source(*sources, fp8mm.__version__, "" if self.earlier is None else self.earlier.uuid()))


def enable(config: Any) -> None:
    compilation = config.compilation_config
    earlier = compilation.inductor_compile_config.get(current_platform.pass_key)
    if compilation.mode == CompilationMode.VLLM_COMPILE and not isinstance(earlier, FusionPass):
        compilation.inductor_compile_config[current_platform.pass_key] = FusionPass(earlier)


def _arguments(node: Node) -> dict[str, Any]:
    """Returns all of an operator's arguments by name, in the schema's order."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _insert(place: Node, target: Any, arguments: dict[str, Any], value: Any) -> Node:
    """Puts a call before `place`, where all of its inputs exist."""
    with place.graph.inserting_before(place):
        call = place.graph.call_function(target, tuple(arguments.values()))
    call.meta["val"] = value
    return call


def _is_bare_product(node: Node) -> bool:
    """Says whether a node is a linear layer whose epilogue is still free."""
    return node.target is _LINEAR and _arguments(node)["activation"] is None


def _is_batch_of(batch: Node, single: Node) -> bool:
    shape = batch.meta["val"].shape
    return len(shape) == single.meta["val"].ndim + 1 and statically_known_true(
        sym_eq(tuple(shape), (1, *single.meta["val"].shape))
    )


def _keep_batch_axis(product: Node) -> None:
    """Models from transformers have a batch of one, which vLLM drops around each product. That hides its neighbours."""
    users, arguments = list(product.users), _arguments(product)
    if len(users) != 1 or users[0].target not in _RESHAPES:
        return
    if not _is_bare_product(product) or not _is_batch_of(users[0], product):
        return
    x = arguments["x"]
    if x.target in _RESHAPES and _is_batch_of(x.args[0], x):
        batch = x.args[0]
    else:
        batch = _insert(product, torch.ops.aten.unsqueeze.default, {"x": x, "dim": 0}, x.meta["val"].unsqueeze(0))
    users[0].replace_all_uses_with(_insert(product, _LINEAR, arguments | {"x": batch}, users[0].meta["val"]))


@functools.cache
def _gate_matcher(activation: str, rank: int, width: int, dtype: torch.dtype) -> SubgraphMatcher:
    """Inductor spells an activation differently in each release, so the pattern is traced and not written out."""

    def gate(y: Tensor) -> Tensor:
        return ACTIVATIONS[activation](y[..., : width // 2]) * y[..., width // 2 :]

    example = torch.empty(*[2] * (rank - 1), width, dtype=dtype, device="meta")
    return SubgraphMatcher(fwd_only(gate, [example]).graph)


def _fuse_gates(graph: Graph) -> None:
    for product in graph.find_nodes(op="call_function", target=_LINEAR):
        value = product.meta["val"]
        # The two users would be the slices of the gate and of the other half.
        if len(product.users) != 2 or value.shape[-1] % _GATED_ROWS or not _is_bare_product(product):
            continue
        for activation in _GATES:
            for match in _gate_matcher(activation, value.ndim, int(value.shape[-1]), value.dtype).match(graph):
                if match.placeholder_nodes == [product]:
                    (result,) = match.returning_nodes
                    arguments = _arguments(product) | {"activation": activation, "gated": True}
                    result.replace_all_uses_with(_insert(result, _LINEAR, arguments, result.meta["val"]))
    graph.eliminate_dead_code()


def _sole_consumer(normalized: Node, norm: dict[str, Any]) -> Node | None:
    """Returns the linear layer that can apply this norm as it quantizes, if nothing else reads the norm's result."""
    if len(normalized.users) != 1 or norm["weight"] is None or norm["variance_size"] is not None:
        return None
    (user,) = normalized.users
    if user.target is not _LINEAR:
        return None
    arguments = _arguments(user)
    is_only_input = [name for name, value in arguments.items() if value is normalized] == ["x"]
    has_one_weight_for_each_column = norm["weight"].meta["val"].shape == normalized.meta["val"].shape[-1:]
    return user if is_only_input and has_one_weight_for_each_column and arguments["rms_weight"] is None else None


def _are_alike(first: object, second: object) -> bool:
    """Says whether two terms of a sum are tensors of one shape and dtype."""
    values = [term.meta["val"] if isinstance(term, Node) else None for term in (first, second)]
    if not isinstance(values[0], Tensor) or not isinstance(values[1], Tensor):
        return False
    return values[0].dtype == values[1].dtype and statically_known_true(sym_eq(values[0].shape, values[1].shape))


def _split_addition_from_norm(node: Node) -> None:
    """Gives the form that models from transformers have, if the next layer can then absorb the norm."""
    norm = _arguments(node)
    terms = {"x": norm.pop("x"), "residual": norm.pop("x_residual")}
    results: dict[Any, Node] = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    if len(results) != len(node.users) or 0 not in results or _sole_consumer(results[0], norm) is None:
        return
    if not _are_alike(*terms.values()):
        return
    total = _insert(node, _ADD, terms, node.meta["val"][1])
    normalized = _insert(node, _NORM, {"x": total} | norm, results[0].meta["val"])
    for index, result in results.items():
        result.replace_all_uses_with((normalized, total)[index])
    for dead in *results.values(), node:
        node.graph.erase_node(dead)


def _fuse_norm(node: Node) -> None:
    norm = _arguments(node)
    if product := _sole_consumer(node, norm):
        arguments = _arguments(product) | {"x": norm["x"], "rms_weight": norm["weight"], "rms_eps": norm["epsilon"]}
        product.replace_all_uses_with(_insert(product, _LINEAR, arguments, product.meta["val"]))
        node.graph.erase_node(product)
        node.graph.erase_node(node)


def _fuse_addition(product: Node) -> None:
    """The sum then exists only after the product, so nothing may read it earlier."""
    arguments = _arguments(product)
    total = arguments.pop("x")
    if total.target is not _ADD or total.kwargs or arguments["rms_weight"] is None or not _are_alike(*total.args):
        return
    if any(value is total for value in arguments.values()) or any(user < product for user in total.users):
        return
    x, addend = total.args
    if not addend.meta["val"].is_contiguous() or not total.meta["val"].is_contiguous():
        return
    values = product.meta["val"], total.meta["val"]
    both = _insert(product, _ADD_AND_LINEAR, {"x": x, "addend": addend} | arguments, values)
    # Without these, Inductor would be free to give the addend any strides.
    both.meta["eager_input_vals"] = map_arg(both.args, lambda node: node.meta["val"]), {}
    for index, replaced in enumerate((product, total)):
        replaced.replace_all_uses_with(
            _insert(product, operator.getitem, {"both": both, "index": index}, values[index])
        )
    product.graph.erase_node(product)
    product.graph.erase_node(total)
