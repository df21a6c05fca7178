# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Checks of one array, and the phrases that all the checks share."""

from fp8mm._arrays.views cimport ABSENT, HOST, NUMBER, dtype_name, shape_of, view_dtype_name
from fp8mm._base.tensor cimport FLOAT64, UINT8, extents_match, is_fp8
from fp8mm._ops.options cimport parse_format


cdef str shape_text(const View* view):
    return f"{view.name} is a number" if view.form == NUMBER else f"{view.name} has shape {shape_of(&view.tensor)}"


cdef str cast_advice(const View* view, str ordinary):
    if view_dtype_name(view).startswith("complex"):
        return "FP8 has no complex type, and a cast would drop the imaginary part. Work on .real and .imag separately."
    if view_dtype_name(view) == "V1":
        return (
            f"Those are raw bytes, which is how np.load returns float8_e4m3fn. Pass "
            f"{view.name}.view(ml_dtypes.float8_e4m3fn), or if it holds codes, say which with format='e4m3'."
        )
    return ordinary


cdef int refuse_shape(const View* view, const View* owner, str allowed, str fix) except -1:
    raise ValueError(f"{shape_text(view)}; {owner.name} is {shape_of(&owner.tensor)}, so it must be {allowed}.{fix}")


cdef int check_same_shape(const View* view, const View* owner) except -1:
    if view.form == ABSENT:
        return 0
    if view.tensor.rank != owner.tensor.rank or not extents_match(&view.tensor, &owner.tensor, owner.tensor.rank):
        raise ValueError(f"{shape_text(view)}; it must have the shape of {owner.name}, {shape_of(&owner.tensor)}.")
    return 0


cdef int check_limit(const View* view, str what, int64_t size, int64_t limit) except -1:
    if size > limit:
        raise ValueError(f"{shape_text(view)}; {what} must be at most {limit}. Split the call.")
    return 0


cdef int check_floating(const View* view) except -1:
    cdef DType dtype = view.tensor.dtype
    if is_output_type(dtype) or (dtype == FLOAT64 and view.ordinal == HOST):
        return 0
    if dtype == FLOAT64:
        raise TypeError(
            f"{view.name} has dtype float64, which on a GPU is taken only from PyTorch, CuPy and JAX, and without "
            "stream. Cast it to float32."
        )
    fix = "It is quantized already: use fp8mm.matmul or fp8mm.dequantize." if is_fp8(dtype) else "Cast it to float32."
    raise TypeError(
        f"{view.name} has dtype {view_dtype_name(view)}; it must be float32, bfloat16, float16 or float64. "
        f"{cast_advice(view, fix)}"
    )


cdef int check_fp8(View* view, object format) except -1:
    """Also gives a uint8 view the type that `format` names."""
    cdef DType dtype = view.tensor.dtype
    if is_fp8(dtype):
        if format is not None and parse_format(format) != dtype:
            raise TypeError(
                f"format is {format!r}, but {view.name} has dtype {dtype_name(dtype)}. format says what uint8 arrays "
                "hold and converts nothing: leave it out."
            )
        return 0
    if dtype == UINT8 and format is not None:
        view.tensor.dtype = parse_format(format)
        return 0
    name = view_dtype_name(view)
    if dtype == UINT8:
        fix = cast_advice(view, "If it holds FP8 codes, say which with format='e4m3' or format='e5m2'.")
    elif name.startswith("float8"):
        fix = "Hopper reads these bits as other values: convert it to float32 and pass that to fp8mm.quantize."
    else:
        fix = cast_advice(view, "Cast it to float32 if it is not floating, and quantize it with fp8mm.quantize.")
    raise TypeError(f"{view.name} has dtype {name}; it must be float8_e4m3fn or float8_e5m2. {fix}")
