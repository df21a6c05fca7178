"""What `layer.weight` gives: a float tensor that holds only the layer's codes and scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8mm._ops.quantized import Quantized, pack
from fp8mm.torch._layers.misreadings import refuse_other_layout, refuse_second_scaling
from fp8mm.torch._ops.functions import dequantize, quantize

E4M3 = torch.float8_e4m3fn
_LIMITS = torch.finfo(E4M3)
_SLACK = 1e-3  # A value within this share of a step from a code is that code, less float32's rounding.
_WHOLE_WRITES = "Change a clone of the whole weight, and pass that to the weight's copy_."
# These methods need memory, so they get a copy.
_EXPORTS = {"__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__", "numpy", "tolist"}
_NO_FLOATS = (
    "An FP8 layer's weight has no floats in memory. Pass layer.weight.clone() for those. To fp8mm's functions, pass "
    "layer.quantized in place of the weight and its scale."
)


@dataclass(frozen=True)
class FP8WeightHasNoAddressPassAClone:
    """Stands for `data_ptr()`. Libraries may compare it, but no kernel takes it. Some errors print only its name."""

    codes: int

    def __index__(self) -> int:
        raise TypeError(_NO_FLOATS)


class _Computed(Tensor):
    """A tensor without memory, whose values each operation asks for."""

    scale: Any = None
    is_ambiguous = False  # It is square, and the float module held its transpose.

    def floats(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            refuse_other_layout(getattr(func, "__name__", ""), args)
            if torch.compiler.is_compiling() or not (args and isinstance(args[0], _Computed)):
                return func(*args, **kwargs or {})
            return _call_method(func, args[0], args[1:], kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, `to` and `reshape` arrive whole, before it is known whether they make a view.
        if func.is_view and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        if type(args[0]) is Weight and (result := args[0]._run_on_codes(func, args, kwargs)) is not None:
            return result
        if func.namespace == "c10d":  # These write to their operands without declaring it.
            raise RuntimeError(f"An FP8 weight cannot be sent or received in place. {_WHOLE_WRITES}")
        refuse_second_scaling(func.overloadpacket.__name__, tree_leaves((args, kwargs)), _Computed)
        if func._schema.is_mutable:
            return _run_in_place(func, args, kwargs)
        plain, options = tree_map_only(_Computed, lambda each: each.floats(), (args, kwargs))
        result = func(*plain, **options)
        if func.is_view:
            for part in tree_leaves(result := tree_map_only(Tensor, _Part, result)):
                part.scale, part.is_ambiguous = args[0].scale, args[0].is_ambiguous
                part.versions = args[0].versions
        return result


class Weight(_Computed):
    """Any operation may read it. Writing all of it quantizes again, and writing through a view is refused."""

    _is_hf_initialized = True  # transformers would otherwise fill a loaded weight with random values.
    # This is a weak reference, since an offloader may keep a weight in its layer.
    layer: Callable[[], Any] = type(None)
    key = ""
    is_alias = is_moved = False
    refusal = ""  # This says why it cannot be quantized again in place.

    @staticmethod
    def __new__(cls: Any, codes: Tensor, scale: Tensor, block: Any, dtype: torch.dtype, *_: bool) -> "Weight":
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)  # type: ignore[no-any-return]

    def __init__(self, codes: Tensor, scale: Tensor, block: Any, dtype: torch.dtype, is_ambiguous: bool) -> None:
        self.codes, self.scale, self.block, self.is_ambiguous = codes, scale, block, is_ambiguous
        torch._C._set_throw_on_mutable_data_ptr(self)  # Compiled extensions would otherwise get a null pointer.

    @property
    def versions(self) -> list[tuple[Tensor, int]]:
        return [(each, each._version) for each in (self.codes, self.scale) if not each.is_inference()]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale"], (self.block, self.dtype, self.is_ambiguous)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_layout: Any) -> "Weight":
        return Weight(inner["codes"], inner["scale"], *context)

    def floats(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.scale.is_meta and not self.is_meta:
            raise RuntimeError("This FP8 weight was loaded without its scale, or its scale without it. Load both.")
        return dequantize(as_quantized(self.codes, self.scale, self.block), out_dtype=dtype or self.dtype)

    def store(self, value: Tensor) -> Self:
        """Takes floats, which it rounds to nearest, or codes, which keep the scale."""
        if type(value) is Weight and (value.scale.shape, value.block) == (self.scale.shape, self.block):
            self._write(value.codes, value.scale)
        elif value.dtype == E4M3 or self.is_meta:
            self._write(value, self.scale)
        else:
            value = value.floats() if isinstance(value, _Computed) else value.detach().resolve_neg()
            is_wide = value.is_floating_point() and value.itemsize > 1
            self._write(*self._quantize(value.to(self.device, None if is_wide else torch.float32).expand(self.shape)))
        return self

    def _write(self, codes: Tensor, scale: Tensor) -> None:
        if not self.is_moved and (layer := self.layer()) is not None and layer._buffers.get(self.key) is not self.codes:
            raise RuntimeError("This FP8 weight's layer has been moved or assigned to since. Read its weight again.")
        self.codes.copy_(codes)
        self.scale.copy_(scale)
        torch.autograd.graph.increment_version(self.codes)  # Below the dispatcher, writes are not counted.

    def update(self, values: Tensor) -> None:
        """Takes floats near the present ones. Rounding to nearest would undo a small change, so this uses chance."""
        values = values.float()
        if self.is_meta or torch.equal(values, self.floats(torch.float32)):
            return
        if not values.isfinite().all():
            raise ValueError(f"The operation gives an FP8 weight values that are not finite. {_WHOLE_WRITES}")
        scale = self._quantize(values)[1]
        # While a scale still fits, keeping it keeps every value that did not change.
        scale = self.scale.where((scale <= self.scale * (1 + _SLACK)) & (scale > self.scale / 4), scale)
        values = values / dequantize(as_quantized(torch.ones_like(self.codes), scale, self.block))
        step = values.abs().clamp(min=_LIMITS.smallest_normal).log2().floor().exp2() * _LIMITS.eps
        # Ranks that hold one weight must draw alike, and updates in a row must not.
        generator = torch.Generator(self.device).manual_seed(int(self.codes.view(torch.uint8).sum()))
        noise = torch.empty_like(values).uniform_(_SLACK, 1 - _SLACK, generator=generator)
        self._write(((values / step + noise).floor() * step).clamp(_LIMITS.min, _LIMITS.max), scale)

    def _quantize(self, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.refusal:
            raise RuntimeError(self.refusal)
        is_per_tensor = self.block is None and self.scale.numel() == 1
        codes, scale = quantize(values, axis=None) if is_per_tensor else quantize(values, block=self.block)
        return codes, scale.reshape(self.scale.shape)

    def _run_on_codes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns None for an operation that needs the floats."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            alias = self._over(self.codes, self.scale)
            return return_and_correct_aliasing(func, args, kwargs, alias)  # type: ignore[no-untyped-call]
        if func is torch.ops.aten.copy_.default:
            return self.store(args[1])
        # accelerate moves a buffer by reading it as an attribute, and may not have brought the scale in yet.
        device, dtype = kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype
        if func is torch.ops.aten._to_copy.default and device != self.device and dtype == self.dtype:
            scale = self.scale if self.scale.is_meta else self.scale.to(device, copy=True)
            return self._over(self.codes.to(device), scale)
        return None

    def _over(self, codes: Tensor, scale: Tensor) -> "Weight":
        result = Weight(codes, scale, self.block, self.dtype, self.is_ambiguous)
        result.layer, result.key, result.refusal = self.layer, self.key, self.refusal
        result.is_alias, result.is_moved = True, self.is_moved or codes is not self.codes
        return result

    def rebind(self, value: Tensor) -> None:
        """Assigns to `data`. As with floats, whatever was taken from the old weight keeps the old values."""
        if value.shape != self.shape:
            raise ValueError(f"The new data has shape {tuple(value.shape)}; it must be {tuple(self.shape)}.")
        if self.is_alias or (layer := self.layer()) is None:
            raise RuntimeError(f"Only a layer's own FP8 weight takes new data. {_WHOLE_WRITES}")
        layer._assign(self.key, value.detach())
        self.codes, self.scale = layer._codes_and_scale(self.key)


class _Part(_Computed):
    """A view of a dequantized copy, where a write would be lost."""

    versions: Sequence[tuple[Tensor, int]] = ()

    @staticmethod
    def __new__(cls: Any, source: Tensor) -> "_Part":
        layout = source.shape, source.stride(), source.storage_offset()
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=source.dtype, device=source.device)  # type: ignore[no-any-return]

    def __init__(self, source: Tensor) -> None:
        self.source = source
        torch._C._set_throw_on_mutable_data_ptr(self)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["source"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_others: Any) -> "_Part":
        return _Part(inner["source"])

    def floats(self) -> Tensor:
        if any(tensor._version != version for tensor, version in self.versions):
            raise RuntimeError("An FP8 weight has changed since this view of it was taken. Take the view again.")
        return self.source


class _Cast(Tensor):
    """What `weight.float()` gives. Its first use checks that it is not scaled again, and makes it a plain tensor."""

    scale: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            operands, name = tree_leaves((args, kwargs)), getattr(func, "__name__", "")
            refuse_second_scaling(name, operands, _Computed, _Cast)
            for each in operands:
                if type(each) is _Cast:
                    del each.scale
                    each.__class__ = Tensor  # type: ignore[assignment]
        return func(*args, **kwargs or {})


def as_quantized(codes: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Quantized[Tensor]:
    return pack(codes, scale.reshape(-1, 1) if scale.dim() < 2 else scale, "e4m3", block)


def may_be_data(tensor: Tensor, data: Tensor) -> bool:
    """PyTorch asks this before `tensor.data = data`, which no subclass sees, and which would leave a null pointer."""
    if isinstance(data, _Computed) and not isinstance(tensor, _Computed):
        raise TypeError(_NO_FLOATS)
    with torch._C.DisableTorchFunction():
        return bool(torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, data))


def _call_method(func: Callable[..., Any], tensor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Handles the methods and attributes that never reach the dispatcher."""
    name = getattr(func, "__name__", "")
    if name == "__set__":
        name = f"{func.__self__.__name__}_"  # type: ignore[attr-defined]
    if name in _EXPORTS:
        result = func(tensor.floats().clone(), *args, **kwargs)
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        return result
    if name == "data_ptr":
        return FP8WeightHasNoAddressPassAClone((tensor.codes if type(tensor) is Weight else tensor.source).data_ptr())
    if name == "share_memory_":
        raise RuntimeError("An FP8 weight has no memory of its own to share. Call share_memory() on its layer.")
    if name == "requires_grad_" and all((*args, *kwargs.values())):
        raise RuntimeError("An FP8 weight is frozen. To train it, assign nn.Parameter(layer.weight.clone()) to it.")
    if name == "data_":
        return tensor.rebind(args[0]) if type(tensor) is Weight else tensor.copy_(args[0])
    result = func(tensor, *args, **kwargs)
    if name in ("float", "double", "half", "bfloat16", "to") and type(result) is Tensor:
        result.__class__, result.scale = _Cast, tensor.scale  # type: ignore[attr-defined]
    return result


def _run_in_place(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    declared = func._schema.arguments
    values = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    targets = [values.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    written: dict[int, Any] = {id(each): each for each in tree_leaves(targets) if isinstance(each, _Computed)}
    if written and (torch.Tag.inplace_view in func.tags or _Part in map(type, written.values())):
        raise RuntimeError(f"An FP8 weight cannot be written through a view, or reshaped in place. {_WHOLE_WRITES}")
    is_pointwise = torch.Tag.pointwise in func.tags or func.__name__.startswith("_foreach")
    dtype = torch.float32 if is_pointwise else None  # 16 bits would round away a small update.
    copies = {key: weight.floats(dtype) for key, weight in written.items()}
    args, kwargs = tree_map_only(
        _Computed, lambda each: copies[id(each)] if id(each) in copies else each.floats(), (args, kwargs)
    )
    result = func(*args, **kwargs)
    for key, weight in written.items():
        weight.update(copies[key])
    originals = {id(copies[key]): weight for key, weight in written.items()}
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)
