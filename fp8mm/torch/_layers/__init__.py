"""The FP8 modules."""
