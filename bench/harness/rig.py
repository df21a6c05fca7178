"""Checks PyTorch callables, then races them with the timer of `fp8mm bench`."""

import copy
import functools
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fp8mm._measure.timer import Graph, Timer
from harness.results import Row, describe_error, is_ours

ROUNDS = 5
SUSTAINED_US = 200_000
# Inductor must not keep the tunings that it finds in the warm-up, while other processes share the GPU.
COMPILER_OPTIONS: dict[str, Any] = {"autotune_local_cache": False}


@dataclass(frozen=True)
class Entrant:
    call: Callable[[int], object]
    """Takes the number of the call, and returns a new result."""
    expected: torch.Tensor
    tolerance: float = 0.05
    """For every element, as a share of its magnitude plus the typical one."""
    decode: Callable[..., torch.Tensor] = torch.Tensor.float


class Rig:
    """Makes the timer's GPU and stream PyTorch's current ones."""

    def __init__(self) -> None:
        self.timer = Timer()
        self.device = torch.device("cuda", self.timer.ordinal)
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.timer.stream, self.device))  # type: ignore[no-untyped-call]
        self.counters = torch.zeros(1024, device=self.device)
        self.foreign_kernel()  # A capture must not be the first to load it.

    def foreign_kernel(self, _index: int = 0) -> None:
        self.counters.add_(1)

    def unchained(self, entrants: Mapping[str, Entrant], *names: str) -> dict[str, Entrant]:
        """Returns those of these names behind a small PyTorch kernel, which keeps launches apart. Its time counts."""

        def call(entrant: Entrant, index: int) -> object:
            self.foreign_kernel()
            return entrant.call(index)

        chosen = {name: entrant for name, entrant in entrants.items() if name in names}
        return {f"{name} unchained": replace(each, call=functools.partial(call, each)) for name, each in chosen.items()}

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def capture(self, entrants: Mapping[str, Entrant], calls: int) -> dict[str, Graph]:
        if torch.cuda.current_stream().cuda_stream != self.timer.stream:
            raise RuntimeError("An entrant has changed PyTorch's current stream, so the timer would see nothing.")
        # The memory of finished graphs goes back only here, and cannot once a capture has run out.
        if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(self.device).total_memory / 2:
            torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()  # shared, so that all entrants write to the same memory
        graphs = {}
        for name, entrant in entrants.items():
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool)
            try:
                for index in range(calls):
                    entrant.call(index)
            finally:
                graph.capture_end()
            graphs[name] = Graph(graph.replay, calls)
        return graphs

    def race(self, entrants: Mapping[str, Entrant], calls: int, *, sustained: bool = False) -> Row:
        """Time the entrants whose results are right, in bursts. Sustained: also with the GPU never idle."""
        row = check(entrants)
        graphs = self.capture({name: entrants[name] for name in row["error"]}, calls)
        row["us"] = self.timer.race(graphs, rounds=ROUNDS)
        if sustained:
            long_runs = {}
            for name, graph in graphs.items():
                times = max(1, round(SUSTAINED_US / (row["us"][name] * calls)))
                long_runs[name] = Graph(functools.partial(_repeat, graph.replay, times), calls * times)
            row["sustained_us"] = self.timer.race(long_runs, rounds=3, idle_us=0)
        return row

    def race_uncaptured(self, entrants: Mapping[str, Entrant], calls: int, rounds: int = ROUNDS) -> Row:
        """Times calls as a program makes them, so the host's time counts wherever the GPU has to wait for it."""
        row = check(entrants)
        runs = {name: functools.partial(_repeat, functools.partial(entrants[name].call, 0), calls) for name in entrants}
        row["us"] = self.timer.race({name: Graph(runs[name], calls) for name in row["error"]}, rounds=rounds, idle_us=0)
        return row


class Rehearsal(Rig):
    """Calls each entrant once, so that it compiles, and times nothing."""

    def race(self, entrants: Mapping[str, Entrant], *_others: Any, **_options: Any) -> Row:
        row: Row = check(entrants) | {"us": {}}
        torch.cuda.empty_cache()  # Other rehearsals share the GPU.
        return row

    race_uncaptured = race


def near(
    call: Callable[[int], object],
    expected: torch.Tensor,
    tolerance: float,
    decode: Callable[..., torch.Tensor] = torch.Tensor.float,
) -> Entrant:
    """Returns an entrant that is held to a relative error over its whole result, and not element by element."""
    norm = expected.norm()
    one = torch.ones_like(norm)  # An element's error is measured against twice this.
    return Entrant(call, one, tolerance / 2, lambda result: one + (decode(result) - expected).norm() / norm)


def prepared_copy(original: torch.nn.Module, prepare: Callable[[torch.nn.Module], object]) -> Callable[[], Any]:
    """Makes the copy when it is first asked for, inside an entrant's call, where a peer's failure is a refusal."""

    @functools.cache
    def prepared() -> torch.nn.Module:
        prepare(module := copy.deepcopy(original))
        return module

    return prepared


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles a copy of the function for exact shapes. Callers that shared its code would share its guards too."""
    assert isinstance(function, types.FunctionType)
    own = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    # Starting a pool of workers takes longer than these kernels.
    return torch.compile(
        own, fullgraph=True, dynamic=False, options=COMPILER_OPTIONS | {"compile_threads": 1} | options
    )


def check(entrants: Mapping[str, Entrant]) -> Row:
    """Sort entrants into "error" (right, with the relative error), "wrong", and "refused" (peers only)."""
    row: Row = {"error": {}, "wrong": {}, "refused": {}}
    for name, entrant in entrants.items():
        try:
            result = entrant.call(0)
        except Exception as refusal:
            if is_ours(name):
                raise
            row["refused"][name] = describe_error(refusal)
            continue
        errors = (entrant.decode(result) - entrant.expected).abs_()
        typical = entrant.expected.square().mean().sqrt()
        relative = float(errors.square().mean().sqrt() / typical)
        worst = float(errors.div_(entrant.expected.abs().add_(typical)).max())
        if worst <= entrant.tolerance:
            row["error"][name] = relative
        else:
            row["wrong"][name] = f"an element is off by {worst:.2g} of its size"
    return row


def _repeat(replay: Callable[[], object], times: int) -> None:
    for _ in range(times):
        replay()
