"""The package's folders are layers, and imports point only down them."""

import ast
import graphlib
import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "fp8mm"

# The top comes first. Names on one line may not import each other. "fp8mm" stands for the package's own __init__.py.
LAYERS = [
    "__main__",
    "_cli",
    "transformers vllm",
    "torch jax reference hygiene _measure",
    "fp8mm _gradients",
    "driver",
    "_ops",
    "_arrays",
    "_cpu _launch",
    "_planner _cuda",
    "_base _errors _plan",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
# These are loaded by name on first use, and the imports in __init__.py are only for type checkers.
LAZY = {("fp8mm", "hygiene"), ("fp8mm", "reference")}
# Quantized's operators call the public functions, which they look up only then.
LAZY |= {("_ops", "fp8mm"), ("_ops", "jax"), ("_ops", "torch")}


def imported_layers(source):
    assert not re.search(r"^\s*from \.", source, re.M), "a relative import would go unseen"
    yield from re.findall(r"^\s*(?:from|c?import) fp8mm\.(\w+)", source, re.M)
    for names in re.findall(r"^\s*(?:from fp8mm c?import (.*)|import fp8mm$)", source, re.M):
        yield from (name if name in DEPTH else "fp8mm" for name in re.findall(r"\w+", names) or [""])


def upward_imports(layer, source):
    return {name for name in imported_layers(source) if name != layer and DEPTH[name] <= DEPTH[layer]}


def test_imports_point_down():
    files = [file for pattern in ("*.py", "*.pyi", "*.pyx", "*.pxd") for file in PACKAGE.rglob(pattern)]
    found, layers = set(), set()
    for file in files:
        layer = file.relative_to(PACKAGE).parts[0].partition(".")[0].replace("__init__", "fp8mm")
        layers.add(layer)
        found |= {(layer, name) for name in upward_imports(layer, file.read_text())}
    assert layers == set(DEPTH)
    assert found == LAZY


def test_every_spelling_of_an_upward_import_is_noticed():
    for line, layer in [
        ("from fp8mm._cuda.loader cimport cuda", "_cuda"),
        ("cimport fp8mm._cuda.abi as cu", "_cuda"),
        ("    from fp8mm import _cpu", "_cpu"),
        ("from fp8mm import matmul", "fp8mm"),
        ("import fp8mm", "fp8mm"),
    ]:
        assert upward_imports("_planner", line) == {layer}


# These are the rooms of fp8mm/torch, from the top. Importing fp8mm.torch itself counts as importing "__init__".
ROOMS = ["__init__", "_stored", "functional", "parallel", "_convert", "_libraries", "_layers", "_formats", "_ops"]


def torch_imports():
    """Maps each file of fp8mm/torch to those of its files that it imports, anywhere in its text."""
    folder = PACKAGE / "torch"
    files = {".".join(file.relative_to(folder).with_suffix("").parts): file for file in folder.rglob("*.py")}
    graph = {name: set() for name in files}
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if (parts := (prefix + alias.name).split("."))[:2] == ["fp8mm", "torch"]:
                    paths = (".".join(parts[2:end]) for end in range(len(parts), 2, -1))
                    graph[name].add(next((path for path in paths if path in files), "__init__"))
    return graph


def test_the_rooms_of_torch_import_downward_and_in_no_circle():
    graph = torch_imports()
    depth = {name: ROOMS.index(name.partition(".")[0]) for name in graph}
    assert {(name, other) for name in graph for other in graph[name] if depth[other] < depth[name]} == set()
    assert "_layers.linear" in graph["parallel"]
    graphlib.TopologicalSorter(graph).prepare()
