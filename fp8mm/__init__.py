"""Rowwise-scaled FP8 matmul for NVIDIA Hopper."""
