"""Converted models on two CPU processes, which talk through gloo on loopback."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.child_process import child_environment

pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[1] / "support" / "two_ranks.py"


def run_on_two_ranks(check, folder):
    environment = child_environment() | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, SCRIPT, check, rank, folder / "store"], env=environment) for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_tensor_parallel_layers_and_a_replaced_layer_under_distributed_data_parallel(tmp_path):
    checks = "check_tensor_parallel check_writes_to_a_shard check_replaced_layer check_first_ranks_weights"
    run_on_two_ranks(checks, tmp_path)


def test_training_under_distributed_data_parallel_and_fsdp2(tmp_path):
    run_on_two_ranks("check_training check_trained_experts", tmp_path)


def test_lora_under_distributed_data_parallel_and_a_tensor_parallel_llama(tmp_path):
    """They share their processes, since importing transformers takes most of the time."""
    pytest.importorskip("peft")
    run_on_two_ranks("check_lora check_fused_llama", tmp_path)
