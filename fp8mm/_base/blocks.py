"""The side of a block of scales, as kernels/enums.h has it."""

SCALE_BLOCK = 128
