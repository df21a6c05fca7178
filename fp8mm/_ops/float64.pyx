# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""Takes float64, which is CuPy's and NumPy's default type, to the float32 that the kernels read."""

from libc.float cimport FLT_MIN

from fp8mm._arrays.frameworks cimport Framework, framework_of, is_captured
from fp8mm._arrays.views cimport HOST, as_numpy
from fp8mm._base.operands cimport WRITTEN
from fp8mm._base.tensor cimport MAX_RANK, Tensor, element_count, insert_axis, is_same_array, move_axis_last, swap_axes
from fp8mm._cuda.loader cimport Status, raise_for
from fp8mm._launch.walk cimport mark_lost_rows

import sys


cdef object as_float32(object array):
    """Has the array's framework make a copy, on its current stream. Returns None for an array that has no framework."""
    torch, cupy, jax = map(sys.modules.get, ("torch", "cupy", "jax"))
    if torch is not None and isinstance(array, torch.Tensor):
        return array.float()
    if cupy is not None and isinstance(array, cupy.ndarray):
        if array.device.id == cupy.cuda.runtime.getDevice():  # Selecting it again would leave a green context.
            return array.astype("float32")
        with array.device:
            return array.astype("float32")
    if jax is not None and isinstance(array, jax.Array):
        with jax.ensure_compile_time_eval():
            return array.astype("float32")
    return None


cdef int check_narrowable(Call call, const View* view, Framework framework) except -1:
    """A graph would go on reading the copy after its memory was reused, unless the graph's own pool holds it."""
    if is_captured(view.ordinal, framework.current_stream(view.ordinal)):
        if framework.pool_knows_graphs:
            return 0
    elif not is_captured(view.ordinal, call.stream):
        return 0
    raise TypeError(
        f"{view.name} has dtype float64, and the graph that is being captured could not keep its float32 copy alive. "
        f"Cast {view.name} to float32, and keep that array for as long as the graph."
    )


cdef inline Tensor transposed(Tensor tensor) noexcept:
    swap_axes(&tensor, tensor.rank - 2, tensor.rank - 1)
    return tensor


cdef int narrow(Call call, View* view, object array, int traits, const View* first) except -1:
    """Makes a view of float64 on a GPU describe a copy. A stream of the caller's would not wait for that."""
    cdef Tensor wide = view.tensor
    cdef Tensor swapped
    if view.ordinal == HOST or traits & WRITTEN or call.stream_is_explicit:
        return 0
    if first != NULL and first.wide.data != NULL and wide.rank > 1:
        swapped = transposed(wide)
        if is_same_array(&swapped, &first.wide):  # Sharing the copy lets the two share their codes.
            view.tensor = transposed(first.tensor)
            return 0
    check_narrowable(call, view, framework_of(array))
    narrowed = as_float32(array)
    if narrowed is not None:
        call.keep(narrowed, False)
        call.read(view, view.name, narrowed, traits)
        view.wide = wide
    return 0


cdef Tensor as_rows(Tensor tensor, int axis) noexcept:
    if axis != EACH_ELEMENT and tensor.rank:
        move_axis_last(&tensor, axis)
    elif tensor.rank < MAX_RANK:
        insert_axis(&tensor, tensor.rank)
    return tensor


cdef int refuse_lost_rows(const View* view, int axis) except -1:
    import numpy

    cdef Tensor rows = as_rows(view.tensor, axis)
    values = as_numpy(&rows)
    peaks = numpy.maximum(values.max(-1, keepdims=True), -values.min(-1, keepdims=True))
    lost = peaks[(peaks > 0) & (peaks < FLT_MIN)]
    if lost.size:
        what = "a value of" if axis == EACH_ELEMENT else f"values along axis {axis} that reach only"
        raise ValueError(
            f"{view.name} has {what} {lost[0]:.3g}. float64 is read as float32, which ends at 1.2e-38, so that would "
            f"become zero. Multiply {view.name} by a constant first, or set such values to zero yourself."
        )
    return 0


cdef int guard_rows(Call call, const View* view, int axis) except -1:
    """Keeps a row that lies wholly below float32's range from passing for zeros. The call must have started.

    On the host it is refused. On a GPU, where looking would mean waiting, its copy becomes NaN.
    """
    cdef Tensor wide = view.wide, copy = view.tensor
    cdef Status status
    if element_count(&copy) == 0:
        return 0
    if view.ordinal == HOST:
        return refuse_lost_rows(view, axis)
    wide, copy = as_rows(wide, axis), as_rows(copy, axis)
    with nogil:
        status = mark_lost_rows(call.device, &wide, &copy, call.stream)
    return raise_for(status)
