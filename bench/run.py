"""Benchmarks fp8mm against its peers. Each section writes SECTION.json; report.py draws the tables and the plot."""

import argparse
import functools
import importlib
import importlib.util
import itertools
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fp8mm._cuda.devices import unavailable_reason
from harness import results, shapes, warm_up
from harness.results import Row
from harness.shapes import SUITES, Shape, parse
from report import write_report
from sections import GROUPS, REHEARSALS, SECTIONS

if TYPE_CHECKING:
    from harness.rig import Rig


DEEP_GEMM_JOBS = 8


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = results.describe_machine(arguments.commit)
    if arguments.sections != ["cpu"] and not importlib.util.find_spec("vllm"):
        print("vLLM is not installed, so its kernels take no part.", file=sys.stderr)
    seconds, passed, start = {}, [], time.monotonic()
    if not arguments.no_warm_up and arguments.sections != ["cpu"]:
        warm_up.run(_warm_up_jobs(arguments.sections))
        seconds["warm-up"] = time.monotonic() - start
    if arguments.only_warm_up:
        return 0
    for name in arguments.sections:
        start = time.monotonic()
        passed.append(_run_section(name, arguments.shapes, arguments.out, machine))
        seconds[name] = time.monotonic() - start
    print(write_report(arguments.out))
    spent = ", ".join(f"{name} {each:.0f}" for name, each in seconds.items())
    print(f"\nThis took {sum(seconds.values()):.0f} seconds: {spent}.")
    return 0 if all(passed) else 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*SUITES, *SECTIONS, *GROUPS]
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"any of {', '.join(known)}. The default is roofline and suite; "
        + "; ".join(f"{group} is {', '.join(names)}" for group, names in GROUPS.items()),
    )
    parser.add_argument("--shapes", nargs="+", type=parse, default=[], metavar="MxNxK", help="shapes of your own")
    parser.add_argument("--skip", nargs="+", default=[], metavar="SECTION", help="sections to leave out")
    warming = parser.add_mutually_exclusive_group()
    warming.add_argument("--no-warm-up", action="store_true", help="do not compile the peers in parallel first")
    warming.add_argument("--only-warm-up", action="store_true", help="compile them for a later run, and time nothing")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="folder to write (default: %(default)s)")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    arguments = parser.parse_args(argv)
    for name in arguments.sections + arguments.skip:
        if name not in known:
            parser.error(f"there is no section {name!r}; choose from {', '.join(known)}")
    chosen = arguments.sections or (["roofline"] if arguments.shapes else ["roofline", "suite"])
    names = [name for word in chosen for name in GROUPS.get(word, [word]) if name not in arguments.skip]
    arguments.sections = list(dict.fromkeys(names + (["shapes"] if arguments.shapes else [])))
    if arguments.sections != ["cpu"]:
        if reason := unavailable_reason():
            parser.error(f"only the cpu section runs without a GPU. {reason}")
        if not importlib.util.find_spec("torch"):
            parser.error("the peers need PyTorch: install fp8mm[bench], or use `fp8mm bench`")
    return arguments


@functools.cache
def _gpu() -> tuple["Rig", dict[str, Any]]:
    from harness.rig import Rig

    rig = Rig()
    return rig, results.describe_gpu(rig.timer.gpu_name)


def _function(name: str) -> Any:
    module, function = SECTIONS.get(name, "products.against_peers").split(".")
    return getattr(importlib.import_module(f"sections.{module}"), function)


def _rows(name: str, own_shapes: Sequence[Shape]) -> Iterator[Row]:
    arguments: list[object] = [] if name == "cpu" else [_gpu()[0]]
    if name not in SECTIONS:
        arguments.append(SUITES.get(name, own_shapes))
    yield from _function(name)(*arguments)


def _rehearse(name: str, *arguments: object) -> None:
    from harness.rig import Rehearsal

    list(_function(name)(Rehearsal(), *arguments))


def _warm_up_jobs(names: Sequence[str]) -> dict[str, warm_up.Job]:
    """The longest come first."""
    from harness import expert_peers, peers

    jobs: dict[str, warm_up.Job] = {}
    for name in filter(names.__contains__, REHEARSALS):
        jobs |= {f"{name} {i}": functools.partial(_rehearse, name, *each) for i, each in enumerate(REHEARSALS[name])}
    if "moe" in names and peers.vllm_folder():
        for model, by_blocks in itertools.product(shapes.MOE, (False, True)):
            job = functools.partial(expert_peers.compile_experts, model, by_blocks)
            jobs[f"{model} by {'blocks' if by_blocks else 'rows'}"] = job
    if {"block-scales", "block-layers"} & set(names) and peers.has_deep_gemm():
        suite = shapes.BLOCK_SCALED if "block-scales" in names else SUITES["suite"]
        # One weight's shapes often share a kernel, so they stay together.
        by_weight, step = sorted(suite, key=lambda shape: shape[1:]), -(-len(suite) // DEEP_GEMM_JOBS)
        for i in range(0, len(suite), step):
            jobs[f"DeepGEMM {i // step}"] = functools.partial(peers.compile_deep_gemm, by_weight[i : i + step])
    return jobs


def _run_section(name: str, own_shapes: Sequence[Shape], folder: Path, machine: dict[str, Any]) -> bool:
    """Save after every case, so that neither a failure nor a kill loses what was measured."""
    environment = machine if name == "cpu" else machine | _gpu()[1]
    rows: list[Row] = []
    failure, start = None, time.monotonic()
    try:
        for row in _rows(name, own_shapes):
            rows.append(row)
            results.save(folder, name, environment, rows, "interrupted")
            print(f"{name} {len(rows):2} {row['case']}: {_progress(row)}", file=sys.stderr, flush=True)
    except Exception as error:
        traceback.print_exc()
        failure = results.describe_error(error)
    results.save(folder, name, environment, rows, failure)
    print(f"{name} {'failed after' if failure else 'took'} {time.monotonic() - start:.0f} s", file=sys.stderr)
    return not failure and not any(results.is_ours(entrant) for row in rows for entrant in row.get("wrong", {}))


def _progress(row: Row) -> str:
    notes = [f"{name} {us:.1f} us" for name, us in list(row.get("us", {}).items())[:3]]
    return ", ".join(notes + [f"{name} WRONG" for name in row.get("wrong", {})]) or "done"


if __name__ == "__main__":
    sys.exit(main())
