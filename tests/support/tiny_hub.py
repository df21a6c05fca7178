"""A language model that is small enough to stand in for one from the hub."""

import pytest


def save_tiny_model(folder):
    """Writes a Llama with random weights, and a tokenizer whose tokens are bytes."""
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5.17")
    from support.checkpoints import small_model

    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    small_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
