"""How checkpoints name and store FP8 weights and scales. Nothing here knows a module."""
