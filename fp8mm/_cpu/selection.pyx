# cython: wraparound=False
"""Keeps each row's largest scores, as the columns go by."""

from libc.stdint cimport int64_t


cdef inline bint beats(float score, float other) noexcept nogil:
    """NaN is largest. A tie is no win, so the lower index stays ahead."""
    return not score <= other and other == other


def keep_best(const float[:, ::1] scores, Py_ssize_t first_column, float[:, ::1] values, int64_t[:, ::1] indices):
    """Merges scores into the descending rows of values and indices, which hold the best of all earlier columns."""
    cdef Py_ssize_t row, column, place, last = values.shape[1] - 1
    cdef float score
    with nogil:
        for row in range(scores.shape[0]):
            for column in range(first_column, first_column + scores.shape[1]):
                score = scores[row, column - first_column]
                if column > last and not beats(score, values[row, last]):
                    continue
                place = min(column, last)
                while place and beats(score, values[row, place - 1]):
                    values[row, place], indices[row, place] = values[row, place - 1], indices[row, place - 1]
                    place -= 1
                values[row, place], indices[row, place] = score, column
