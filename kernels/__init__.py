"""The CUDA kernels and their ahead-of-time builder. Used by setup.py; not installed."""
