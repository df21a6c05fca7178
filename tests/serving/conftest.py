"""Importing vLLM changes PyTorch's settings, so these tests have a process of their own: `pytest tests/serving`."""

import functools
import gc
import logging
import os

import pytest

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}

from support import served_checkpoints, vllm_on_cpu  # noqa: F401

gc.freeze()  # vLLM collects garbage twice for each model that it loads.


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns the folder that `served_checkpoints.write` filled, and the float weights."""

    @functools.cache
    def written(name, format, **changes):
        folder = tmp_path_factory.mktemp(format)
        return folder, served_checkpoints.write(folder, getattr(served_checkpoints, name) | changes, format)

    return written


@pytest.fixture
def log(monkeypatch):
    """Returns a function that lists fp8mm's lines so far. A filter outlives vLLM's resetting of the handlers."""
    records = []
    monkeypatch.setattr(logging.getLogger("vllm.fp8mm"), "filters", [records.append])
    return lambda: [record.getMessage() for record in records]
