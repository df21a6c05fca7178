"""Decides what counts as a finding in one library."""

from collections import deque
from collections.abc import Container, Iterator

from fp8mm.hygiene._graph import Library
from fp8mm.hygiene._names import (
    is_generated_symbol,
    is_static_cudart_symbol,
    is_toolkit_stubs,
    library_category,
    looks_like_nvidia,
    symbol_category,
)
from fp8mm.hygiene._report import Finding, printable


def findings_in(library: Library, exported: Container[str]) -> Iterator[Finding]:
    """`exported` has the symbols that any library beside it, or any that it needs, defines."""
    elf = library.elf
    is_runtime_itself = library_category(elf.soname or library.path.name) == "runtime"
    for name, linkage in sorted(elf.dynamic_symbols.items()):
        category = symbol_category(name)
        if is_generated_symbol(name):
            category = None if name in exported else "build"
        elif not category and name not in exported and looks_like_nvidia(name):
            category = "runtime"
        # A runtime library shadows nothing with its own names, nor does nvcc with the __cuda* glue that it generates.
        is_own_name = (
            linkage == "exported" and category == "runtime" and (is_runtime_itself or name.startswith("__cuda"))
        )
        if category and not is_own_name:
            yield Finding(library.label, category, linkage, printable(name))
    for folder in filter(is_toolkit_stubs, dict.fromkeys(elf.rpath + elf.runpath)):
        yield Finding(library.label, "runtime", "stubs", printable(folder))
    for name in elf.needed:
        if category := library_category(name):
            yield Finding(library.label, category, "needed", printable(name))
    yield from _indirect_driver_needs(library)
    if not is_runtime_itself and any(map(is_static_cudart_symbol, elf.defined_symbols)):
        yield Finding(library.label, "runtime", "static", "libcudart_static.a")


def _indirect_driver_needs(root: Library) -> Iterator[Finding]:
    """Yields the shortest chain to each dependency that needs the driver."""
    chains: dict[Library, tuple[str, ...]] = {root: ()}
    queue = deque([root])
    while queue:
        library = queue.popleft()
        for link, dependencies in library.dependencies.items():
            for dependency in dependencies:
                if dependency in chains:
                    continue
                chains[dependency] = (*chains[library], printable(link))
                queue.append(dependency)
                for name in dependency.elf.needed:
                    if library_category(name) == "driver":
                        yield Finding(root.label, "driver", "needed", printable(name), through=chains[dependency])
