"""The models and engines of serve.py."""
