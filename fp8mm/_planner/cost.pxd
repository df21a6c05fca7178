from fp8mm._base.params cimport Choice
from fp8mm._planner.choice cimport GemmShape, Hardware


# All launches of one variant on one shape have this in common. Times are in microseconds, and a name that ends in 8
# holds the eighth power of one.
cdef struct VariantCost:
    double matrices  # This many have any rows.
    double row_tiles  # This many lie down all matrices.
    double a_rows  # A tile really loads this many.
    double mma8, fill_per_row, chain8, power  # These are for one block of K.
    double memory  # All its traffic takes this long.
    double weights  # Reading them once at the peak bandwidth takes this long.
    double streamed_a  # This is the same for a, if it is too large for L2.
    double tile, launch
    double least  # No launch of the variant is predicted to be faster.


cdef void cost_variant(const Hardware* hardware, const GemmShape* shape, int index, VariantCost* cost) noexcept nogil
cdef double predict_microseconds(
    const Hardware* hardware, const GemmShape* shape, const VariantCost* cost, const Choice* choice
) noexcept nogil
