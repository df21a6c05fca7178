"""Styles for `parallelize_module` that shard FP8 layers, and treat other modules as PyTorch's own styles do."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from fp8mm.torch._layers.linear import Linear, _forward
from fp8mm.torch._libraries.data_parallel import broadcast

__all__ = ["ColwiseParallel", "RowwiseParallel"]


class ColwiseParallel(parallel.ColwiseParallel):
    """Gives each rank some of a layer's outputs."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, Linear):
            return _shard(module, 0, device_mesh, self)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """Gives each rank some of a layer's inputs, and adds up the ranks' results."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, Linear):
            return _shard(module, 1, device_mesh, self)
        return super()._apply(module, device_mesh)


class ShardedLinear(Linear):
    """Holds one rank's part of a layer in plain tensors, which its state dict presents as parts of `DTensor`s."""

    axis: int
    mesh: DeviceMesh
    style: ColwiseParallel | RowwiseParallel

    def forward(self, input: Tensor) -> Tensor:
        mesh, style, is_colwise = self.mesh, self.style, self.axis == 0
        x = input if isinstance(input, DTensor) else DTensor.from_local(input, mesh, style.input_layouts)
        if is_colwise:  # Each rank then computes only its own outputs' share of x's gradient.
            local = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
        else:
            local = x.redistribute(placements=[Shard(-1)]).to_local()
        operands = *self._operands("weight"), self.block, self.bias if is_colwise else None, self.input_scale
        local = _forward(local, *operands, self.amax_limit, self.accumulation, self.fp8_backward)
        y: Any = DTensor.from_local(local, mesh, [Shard(-1) if is_colwise else Partial()])
        y = y.redistribute(placements=style.output_layouts)
        if self.bias is not None and not is_colwise:
            y = y + DTensor.from_local(self.bias.to(y.dtype), mesh, [Replicate()])
        result: Tensor = y.to_local() if style.use_local_output else y
        return result

    def _view(self, name: str) -> Tensor:
        view: Any = super()._view(name)
        if not _has_sharded_scale(self, self.axis):
            view.refusal = "All ranks share this FP8 weight's scales. On every rank, assign to it or load a state dict."
        return view  # type: ignore[no-any-return]

    def _quantize(self, floats: Tensor) -> tuple[Tensor, Tensor]:
        """A row that spans the ranks has one scale, so they quantize it together."""
        if self.axis == 0 or self.block is not None or floats.is_meta:
            return super()._quantize(floats)
        codes, scale = super()._quantize(DTensor.from_local(floats.clone(), self.mesh, [Shard(1)]).full_tensor())
        return codes.chunk(self.mesh.size(), 1)[self.mesh.get_local_rank()].clone(), scale

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, placement in _placements(self, self.axis).items():
            if not keep_vars:
                destination[prefix + name] = DTensor.from_local(destination[prefix + name], self.mesh, [placement])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name, placement in _placements(self, self.axis).items():
            if isinstance(value := state_dict.get(prefix + name), DTensor):
                state_dict[prefix + name] = value.redistribute(self.mesh, [placement]).to_local()
        super()._load_from_state_dict(state_dict, prefix, *others)


def _has_sharded_scale(layer: Linear, axis: int) -> bool:
    return layer.weight_scale.dim() == 2 and (axis == 0 or layer.block is not None)


def _placements(layer: Linear, axis: int) -> dict[str, Placement]:
    placements: dict[str, Placement] = {"weight": Shard(axis)}
    placements["weight_scale"] = Shard(axis) if _has_sharded_scale(layer, axis) else Replicate()
    if layer.bias is not None:
        placements["bias"] = Replicate() if axis else Shard(0)
    return placements


def _shard(layer: Linear, axis: int, mesh: DeviceMesh, style: ColwiseParallel | RowwiseParallel) -> nn.Module:
    """As for a float layer, the weights are those of the style's `src_data_rank`, or else each rank's own."""
    if type(layer) is not Linear:
        raise TypeError(f"The layer is a {type(layer).__name__}; only an fp8mm.torch.Linear can be sharded, once.")
    features, ranks = ("out_features", "in_features")[axis], mesh.size()
    extent, multiple = layer.weight.shape[axis], ranks * (layer.block[axis] if layer.block else 1)
    if extent % multiple:
        raise ValueError(
            f"{features} is {extent}; for {ranks} ranks and block={layer.block} it must be a multiple of {multiple}. "
            "Leave this layer out of the plan."
        )
    layer._leave_group()
    if not layer.weight.is_meta:
        layer.to(mesh.device_type)
        if style.src_data_rank is not None:
            broadcast(layer, mesh.get_group(), style.src_data_rank)
    for name, placement in _placements(layer, axis).items():
        part = (layer.quantized.data if name == "weight" else getattr(layer, name)).detach()
        if isinstance(placement, Shard):
            part = part.chunk(ranks, placement.dim)[mesh.get_local_rank()]
        part = part.clone()
        setattr(layer, name, nn.Parameter(part, getattr(layer, name).requires_grad) if name == "bias" else part)
    layer.__class__ = ShardedLinear
    vars(layer).update({features: extent // ranks, "axis": axis, "mesh": mesh, "style": style})
    layer._align_weights()
    return layer
