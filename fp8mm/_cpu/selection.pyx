# cython: wraparound=False
"""Keeps each row's largest scores as the columns go by, in a heap whose root is the worst of them."""

from libc.stdint cimport int64_t


cdef inline bint beats(float score, float other) noexcept nogil:
    """NaN is largest. A tie is no win."""
    return not score <= other and other == other


cdef inline bint ranks_ahead(float score, int64_t column, float other, int64_t other_column) noexcept nogil:
    return beats(score, other) or (column < other_column and not beats(other, score))


cdef void replace_worst(float* values, int64_t* indices, Py_ssize_t size, float score, int64_t column) noexcept nogil:
    cdef Py_ssize_t place = 0, child = 1
    while child < size:
        child += child + 1 < size and ranks_ahead(values[child], indices[child], values[child + 1], indices[child + 1])
        if not ranks_ahead(score, column, values[child], indices[child]):
            break
        values[place], indices[place] = values[child], indices[child]
        place, child = child, 2 * child + 1
    values[place], indices[place] = score, column


def keep_best(const float[:, ::1] scores, int64_t first_column, float[:, ::1] values, int64_t[:, ::1] indices):
    """Merges scores into the heaps. Those start with minus infinity, at an index past the last column."""
    cdef Py_ssize_t row, column
    with nogil:
        for row in range(scores.shape[0]):
            for column in range(scores.shape[1]):
                if ranks_ahead(scores[row, column], first_column + column, values[row, 0], indices[row, 0]):
                    replace_worst(
                        &values[row, 0], &indices[row, 0], values.shape[1], scores[row, column], first_column + column
                    )


def sort_best(float[:, ::1] values, int64_t[:, ::1] indices):
    """Turns each heap into a descending row."""
    cdef Py_ssize_t row, last
    cdef float score
    cdef int64_t column
    with nogil:
        for row in range(values.shape[0]):
            for last in range(values.shape[1] - 1, 0, -1):
                score, column = values[row, last], indices[row, last]
                values[row, last], indices[row, last] = values[row, 0], indices[row, 0]
                replace_worst(&values[row, 0], &indices[row, 0], last, score, column)
