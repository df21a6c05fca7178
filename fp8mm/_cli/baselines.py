"""What `fp8mm bench` times beside fp8mm: cuBLASLt on a GPU, and NumPy on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fp8mm._measure.timer import Graph, Timer

# An operand is a NumPy array of rows of length K, and a column of their scales. Rows of bfloat16 have scales of 1.
Operand = tuple[Any, Any]


@dataclass(frozen=True)
class Workload:
    """The product `a @ b.T`, and how fp8mm is timed on it. A baseline is timed in the same way."""

    a: Operand
    b: Operand
    accumulation: str
    out_dtype: str
    copies: int  # The calls rotate through this many copies of b, so that none finds its own in L2.
    calls: int  # A graph holds this many calls.

    @property
    def is_quantized(self) -> bool:
        return bool(self.a[0].itemsize == 1)


@dataclass(frozen=True)
class Baseline:
    name: str
    prepare: Callable[[Workload], tuple[Any, Graph]]  # It returns the product on the host, and the graph to time.


class NoBaseline(Exception):
    """There is nothing to compare with. The message says why."""


@contextmanager
def open_baseline(timer: Timer | None) -> Iterator[Baseline]:
    """Gives the baseline for the timer's GPU, or for the CPU. Its graphs can be replayed until the block ends."""
    if timer is None:
        yield Baseline(
            f"NumPy {np.__version__}, a float32 product, with the operands converted beforehand", _numpy_product
        )
        return
    try:
        import torch
    except Exception as error:  # A broken installation can raise almost anything.
        raise NoBaseline(f"cuBLASLt is timed through PyTorch, which did not load ({describe(error)})") from error
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise NoBaseline(f"cuBLASLt is timed through PyTorch, and version {torch.__version__} cannot use CUDA here")
    try:
        device = torch.device("cuda", timer.ordinal)
        stream = torch.cuda.ExternalStream(timer.stream, device)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise NoBaseline(f"PyTorch could not open the GPU ({describe(error)})") from error
    name = (
        f"cuBLASLt, as torch._scaled_mm with rowwise scales and as a bfloat16 product, in PyTorch {torch.__version__}"
    )
    # PyTorch replays a graph on its current stream, and the timer watches only its own.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield Baseline(name, partial(_cublaslt_product, device))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def pytorch_call(workload: Workload, device: Any) -> Callable[[int], Any]:
    """Returns a function that takes the number of a call, and multiplies with that call's copy of the weight."""
    import torch

    def upload(operand: Operand) -> tuple[torch.Tensor, torch.Tensor]:
        data, scale = operand
        codes = torch.tensor(data.view(np.uint8), device=device)
        return codes.view(torch.float8_e4m3fn if workload.is_quantized else torch.bfloat16), torch.tensor(
            scale, device=device
        )

    (a, scale_a), (b, scale_b) = upload(workload.a), upload(workload.b)
    weights = [b.T] + [b.clone().T for _ in range(workload.copies - 1)]
    if not workload.is_quantized:
        return lambda index: a @ weights[index % len(weights)]
    out_dtype, fast = getattr(torch, workload.out_dtype), workload.accumulation == "fast"
    return lambda index: torch._scaled_mm(
        a, weights[index % len(weights)], scale_a, scale_b.T, out_dtype=out_dtype, use_fast_accum=fast
    )


def _cublaslt_product(device: Any, workload: Workload) -> tuple[Any, Graph]:
    import torch

    call = pytorch_call(workload, device)
    # The first call also loads the kernel and allocates cuBLASLt's workspace, which a capture must not do.
    product = call(0).cpu().float().numpy()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="relaxed"):
        for index in range(workload.calls):
            call(index)
    return product, Graph(partial(_replay, graph, call), workload.calls)


def _replay(graph: Any, operands_owner: object) -> None:
    """A graph holds only its operands' addresses, so whoever can replay it must keep the operands alive."""
    graph.replay()


def _numpy_product(workload: Workload) -> tuple[Any, Graph]:
    a, b = (data.astype(np.float32) * scale for data, scale in (workload.a, workload.b))
    product = a @ b.T
    return product, Graph(partial(np.matmul, a, b.T, out=product), 1)
