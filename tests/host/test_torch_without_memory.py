"""PyTorch tensors that have no memory of their own, and calls under tracers. A miss would crash or return garbage."""

import numpy as np
import pytest
from support import frameworks
from support.products import exact_problem

import fp8mm

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

ARGUMENTS = frameworks.Torch(torch, "cpu").move_all(exact_problem(4, 8, 16) | {"out": np.zeros((4, 8), np.float32)})
WEIGHT = ARGUMENTS["b"].T


def second_half(model, wrap=lambda whole: whole):
    """Returns a view with the model's shape, which starts at an offset in its storage."""
    return wrap(torch.zeros(2, *model.shape, dtype=model.dtype))[1]


def shrunk_to(size):
    def shrink(model):
        view = second_half(model)
        view.untyped_storage().resize_(size(view.nbytes))
        return view

    return shrink


MAKERS = {
    "freed": shrunk_to(lambda _: 0),
    "shrunk to its own size": shrunk_to(lambda size: size),
    "one byte short": shrunk_to(lambda size: 2 * size - 1),
    "meta": lambda model: second_half(model, lambda whole: whole.to("meta")),
    "fake": lambda model: second_half(model, FakeTensorMode().from_tensor),
    "wrapper": lambda model: second_half(model, lambda whole: TwoTensor(whole, whole.clone())),
    "functional": lambda model: second_half(model, torch._to_functional_tensor),
    "zero": lambda model: torch._efficientzerotensor((2, *model.shape), dtype=model.dtype)[1],
}


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("kind", MAKERS)
def test_a_tensor_without_memory_is_refused_in_any_argument(kind, name):
    with pytest.raises(TypeError, match=rf"^{name} is a \w+ with no memory of its own.*fp8mm\.torch"):
        fp8mm.matmul(**ARGUMENTS | {name: MAKERS[kind](ARGUMENTS[name])})


@pytest.mark.parametrize("kind", MAKERS)
def test_it_is_refused_without_the_exchange_api_too(kind, monkeypatch):
    x = MAKERS[kind](torch.ones(4, 8))
    older = frameworks.tensor_type_without_exchange_api(torch, monkeypatch)
    if type(x) is torch.Tensor:
        x.__class__ = older
    with pytest.raises(TypeError, match="no memory of its own"):
        fp8mm.quantize(x)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_an_argument_under_a_transform_is_refused(transform):
    with pytest.raises(TypeError, match="no memory of its own"):
        transform(lambda x: fp8mm.quantize(x[1:]))(torch.ones(2, 4, 8))


def test_a_slice_of_a_dtensor_is_refused():
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        whole = DTensor.from_local(torch.ones(16, 32), init_device_mesh("cpu", (1,)))
        with pytest.raises(TypeError, match="x is a DTensor with no memory of its own"):
            fp8mm.quantize(whole[8:])
    finally:
        torch.distributed.destroy_process_group()


def test_views_that_just_fit_their_storage_are_accepted():
    whole = torch.arange(64.0).view(8, 8)
    emptied = torch.ones(4, 8)[4:]
    emptied.untyped_storage().resize_(0)
    for view in whole[7:], whole[:, 7:], whole.T[3:, 5:], whole[7].expand(100, 8), emptied:
        assert torch.equal(fp8mm.quantize(view).scale, fp8mm.quantize(view.clone()).scale)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_gets_advice_that_works(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=layout)
    with pytest.raises(TypeError, match=r"x is a nested tensor.*torch\.cat\(x\.unbind\(\)\).*x\.to_padded_tensor\(0\)"):
        fp8mm.quantize(x)
    assert fp8mm.quantize(torch.cat(x.unbind())).data.shape == (5, 8)
    assert fp8mm.quantize(x.to_padded_tensor(0)).data.shape == (2, 3, 8)


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "make_fx with fakes": lambda function, x: make_fx(function, tracing_mode="fake")(x),
    "make_fx with symbols": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
    "symbolic_trace": lambda function, _: torch.fx.symbolic_trace(function),
}
CALLS = {
    "linear": lambda x: fp8mm.linear(x, WEIGHT, 1.0),
    "quantize": lambda x: fp8mm.quantize(x).scale,
    "out": lambda x: fp8mm.matmul(*[exact_problem(4, 16, 16)[name] for name in "ab"], 1, 1, out=x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_pointed_to_the_operators(tracer, call):
    with pytest.raises(TypeError, match=r"fp8mm\.torch"):
        TRACERS[tracer](CALLS[call], torch.ones(4, 16))


def test_modes_that_do_not_trace_are_no_obstacle():
    from torch.utils.flop_counter import FlopCounterMode

    expected = CALLS["linear"](torch.ones(4, 16))
    for mode in torch.device("cpu"), FlopCounterMode(display=False):
        with mode:
            assert torch.equal(CALLS["linear"](torch.ones(4, 16)), expected)
