"""Each of two processes runs this with its rank and a file to meet at, and checks models that span them."""

import copy
import sys
import weakref
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

from fp8mm.torch import Experts, Linear, convert, convert_for_training, quantize
from fp8mm.torch.parallel import ColwiseParallel, RowwiseParallel


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256))


def check_lora(rank):
    import peft

    for converts_first in True, False:
        model = mlp()
        if converts_first:
            convert(model)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False))
        if not converts_first:
            convert(model)
        alone, x = copy.deepcopy(model), torch.randn(2, 4, 256)
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            parallel(x[rank]).square().mean().backward()
            alone(x).square().mean().backward()
        gradients = [[each.grad for each in one.parameters() if each.requires_grad] for one in (model, alone)]
        assert len(gradients[0]) == 4
        torch.testing.assert_close(*gradients)


def check_training(rank):
    """Each rank scales its own part of the batch, so the expected gradient is the mean of two separate passes."""
    mesh = init_device_mesh("cpu", (2,))
    for kind, dtype in ("DDP", torch.float32), ("FSDP2", torch.float32), ("FSDP2", torch.bfloat16):
        convert_for_training(model := mlp())
        alone, x = copy.deepcopy(model).to(dtype), torch.randn(2, 24, 256)
        parts = [torch.autograd.grad(alone(each.to(dtype)).square().sum(), alone.parameters()) for each in x]
        if kind == "DDP":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            for part in model[0], model:
                fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        model(x[rank]).square().sum().backward()
        for parameter, first, second in zip(model.parameters(), *parts, strict=True):
            gradient = parameter.grad if kind == "DDP" else parameter.grad.full_tensor()
            torch.testing.assert_close(gradient, (first.float() + second.float()) / 2)


class Mixture(nn.Module):
    """Each rank's tokens leave some of the experts idle."""

    def __init__(self):
        super().__init__()
        self.experts = Experts(4, 32, 24, bias=True)
        self.experts.gate_up_proj, self.experts.down_proj = torch.randn(4, 48, 32) / 8, torch.randn(4, 32, 24) / 8

    def forward(self, x, rank):
        return self.experts(x, torch.tensor([0, rank + 1]).expand(len(x), 2), x[:, :2].sigmoid())


def check_trained_experts(rank):
    for kind in "DDP", "FSDP2":
        torch.manual_seed(0)
        convert_for_training(model := Mixture())
        x = torch.randn(2, 24, 32)
        parts = [torch.autograd.grad(model(x[each], each).square().sum(), model.parameters()) for each in range(2)]
        if kind == "DDP":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model.experts, mesh=(mesh := init_device_mesh("cpu", (2,))))
            fully_shard(model, mesh=mesh)
        model(x[rank], rank).square().sum().backward()
        for parameter, first, second in zip(model.parameters(), *parts, strict=True):
            gradient = parameter.grad if kind == "DDP" else parameter.grad.full_tensor()
            torch.testing.assert_close(gradient, (first + second) / 2)


def check_replaced_layer(rank):
    """The new layer's weight has the name of a buffer that was exempt."""
    convert(model := mlp())
    model[2] = nn.Linear(512, 256)
    model = copy.deepcopy(model)
    alone, x = copy.deepcopy(model), torch.randn(2, 4, 256)
    (parallel := nn.parallel.DistributedDataParallel(model))(x[rank]).square().mean().backward()
    alone(x).square().mean().backward()
    torch.testing.assert_close(parallel.module[2].weight.grad, alone[2].weight.grad)


def check_first_ranks_weights(rank):
    """Only the first rank has loaded the checkpoint, which decides the scales' shapes and the limit too."""
    convert(real := mlp())
    real[0].load_state_dict({"weight": real[0].quantized.data, "weight_scale": torch.tensor(1e-4)}, strict=False)
    real[0].amax_limit, real[2].input_scale = 0.5, torch.tensor([0.01])
    real.extend([Linear.from_linear(nn.Linear(256, 50)), Linear.from_linear(nn.Linear(50, 8)), nn.Linear(8, 8)])
    empty = nn.Sequential(
        Linear(256, 512), nn.ReLU(), Linear(512, 256), Linear(256, 50), Linear(50, 8), nn.Linear(8, 8)
    )
    x = torch.randn(4, 256)
    expected = real(x)
    assert torch.equal(nn.parallel.DistributedDataParallel(empty if rank else real)(x), expected)
    plan = {"0": ColwiseParallel(output_layouts=Replicate())}
    part = nn.Sequential(Linear(256, 512) if rank else copy.deepcopy(real[0]))
    torch.testing.assert_close(parallelize_module(part, init_device_mesh("cpu", (2,)), plan)(x), real[0](x))
    own = nn.Sequential(Linear(8, 8), nn.Linear(8, 8))
    own._ddp_params_and_buffers_to_ignore = ["0.weight", "0.weight_scale"]
    own[0].weight.fill_(rank)
    assert nn.parallel.DistributedDataParallel(own).module[0].weight.unique().tolist() == [rank]


def check_tensor_parallel(rank):
    mesh, plan = init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for block in None, (128, 128), (1, 128):
        convert(whole := mlp(), block=block)
        sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)
        assert sharded[0].weight.shape == sharded[2].weight.shape == (256, 256)
        x = torch.randn(3, 5, 256, requires_grad=True)
        results = [(y := model(x), *torch.autograd.grad(y.square().sum(), x)) for model in (sharded, whole)]
        # Without blocks, each rank finds its own scale for its part of a row.
        for result, expected in zip(*results, strict=True):
            assert (result - expected).norm() < (1e-3 if block else 0.05) * expected.norm()
        saved, folder = sharded.state_dict(), f"{sys.argv[3]}-{block}"
        checkpoint.save(saved, checkpoint_id=folder)
        state = {name: torch.zeros_like(each) for name, each in whole.state_dict().items()}
        checkpoint.load(state, checkpoint_id=folder)
        assert all(torch.equal(state[name].float(), each.float()) for name, each in whole.state_dict().items())
        empty = parallelize_module(
            nn.Sequential(Linear(256, 512, block=block), nn.ReLU(), Linear(512, 256, block=block)), mesh, plan
        )
        empty.load_state_dict(saved)
        assert torch.equal(empty(x), sharded(x))
    with pytest.raises(ValueError, match=r"in_features is 384; .* a multiple of 256"):
        parallelize_module(Linear(384, 8, block=(128, 128)), mesh, RowwiseParallel())


def check_writes_to_a_shard(rank):
    """The ranks' halves of each row differ in size, and the state dict has only one scale for the row."""
    mesh, new = init_device_mesh("cpu", (2,)), mlp()[0].weight.detach() * torch.arange(256)
    layer = parallelize_module(Linear(256, 512, bias=False), mesh, RowwiseParallel())
    layer.load_state_dict({"weight": distribute_tensor(new, mesh, [Shard(1)])})
    codes, scale = quantize(new)
    assert torch.equal(layer.weight_scale, scale)
    assert torch.equal(layer.quantized.data.float(), codes.float().chunk(2, 1)[rank])
    with pytest.raises(RuntimeError, match="All ranks share"):
        layer.weight.data.copy_(new[:, :128])
    with pytest.raises(RuntimeError, match="cannot be sent or received in place"):
        distributed.broadcast(layer.weight.data, 0)


def check_fused_llama(rank):
    from support.architectures import error_of, logits_of, shrunk_model

    convert(model := shrunk_model("llama"), scope="all")
    expected, joined = logits_of(model), weakref.ref(model.model.layers[0].mlp.up_proj.quantized.data.untyped_storage())
    plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    parallelize_module(
        model, init_device_mesh("cpu", (2,)), plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    )
    assert model.model.layers[0].mlp.up_proj.weight.shape == (48, 64)
    assert joined() is None
    assert error_of(logits_of(model), expected) < 0.08


if __name__ == "__main__":
    rank, meeting = int(sys.argv[2]), f"file://{sys.argv[3]}"
    distributed.init_process_group("gloo", meeting, timedelta(seconds=300), world_size=2, rank=rank)
    for check in sys.argv[1].split():
        globals()[check](rank)
    distributed.barrier()
    distributed.destroy_process_group()
