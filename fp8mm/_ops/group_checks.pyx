# Argument names are C strings, which the messages use as text.
# cython: c_string_type=unicode
# cython: c_string_encoding=ascii
"""The checks of a product that has offsets."""

from libc.stdint cimport int64_t

from fp8mm._arrays.views cimport View, as_numpy
from fp8mm._base.operands cimport OFFSETS, A, B
from fp8mm._base.problem cimport ALONG_K, ALONG_M, ALONG_N, MAX_EXTENT, MAX_GROUPS
from fp8mm._ops.array_checks cimport check_limit, has_shape, refuse_shape, shape_text
from fp8mm._ops.request cimport column_count, group_count, grouping_of

_FORMS = "[M, K] and [G, K, N] for groups along M, [M, K] and [K, N] along K, or [G, M, K] and [K, N] along N"


cdef int check_groups_along_k(const Request* request) except -1:
    cdef const View* offsets = &request.views[OFFSETS]
    if offsets.tensor.rank != 1 or offsets.tensor.shape[0] == 0:
        raise ValueError(f"{shape_text(offsets)}; it must be [G], and say where along K each of the groups ends.")
    cdef int64_t groups = group_count(request), rows = request.views[A].tensor.shape[0]
    check_limit(offsets, "the number of groups", groups, MAX_GROUPS)
    check_limit(&request.views[A], f"with {groups} groups, M", rows, MAX_EXTENT // groups)
    return check_limit(&request.views[B], f"with {groups} groups, N", column_count(request), MAX_EXTENT // groups)


cdef int check_groups(const Request* request) except -1:
    cdef const View* a = &request.views[A]
    cdef const View* b = &request.views[B]
    cdef const View* offsets = &request.views[OFFSETS]
    if not (a.tensor.rank == 2 and b.tensor.rank in (2, 3) or a.tensor.rank == 3 and b.tensor.rank == 2):
        raise ValueError(f"{shape_text(a)} and {shape_text(b)}; with offsets they must be {_FORMS}. Reshape them.")
    if grouping_of(request) == ALONG_K:
        return check_groups_along_k(request)
    cdef const View* stack = b if grouping_of(request) == ALONG_M else a
    cdef int64_t groups = stack.tensor.shape[0]
    if groups == 0:
        raise ValueError(f"{shape_text(stack)}; it must hold one matrix for each of at least one group.")
    if not has_shape(offsets, 1, groups):
        line = "row" if stack == b else "column"
        refuse_shape(offsets, stack, f"({groups},)", f" Give the {line} where each group ends, with no leading zero.")
    if request.options.gated and grouping_of(request) == ALONG_N:
        raise ValueError("gated is True, but groups along N leave the columns no two halves. Leave gated out.")
    return check_limit(stack, "the number of matrices in the batch", groups, MAX_GROUPS)


cdef int check_host_offsets(const Request* request) except -1:
    cdef const View* a = &request.views[A]
    if grouping_of(request) == ALONG_N:
        extent, axis = column_count(request), "the columns of b"
    elif grouping_of(request) == ALONG_K:
        extent, axis = a.tensor.shape[1], "K, the columns of a"
    else:
        extent, axis = a.tensor.shape[0], "the rows of a"
    start = 0
    for group, end in enumerate(as_numpy(&request.views[OFFSETS].tensor).tolist()):
        if not start <= end <= extent:
            raise ValueError(
                f"offsets[{group}] is {end}; it must be from {start} to {extent}, since offsets never decrease or pass "
                f"{axis}. Pass the cumulative sum of the groups' sizes."
            )
        start = end
    return 0
