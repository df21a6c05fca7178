"""Recognizes a model's layers, swaps them for FP8 ones, and fuses those."""
