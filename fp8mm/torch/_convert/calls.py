"""Finds in a forward's bytecode which layers get one input."""

import dis
import re
from collections import defaultdict
from collections.abc import Iterator
from inspect import signature
from types import FunctionType

_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_PASSING = "GET_ITER", "EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"
_BRANCHES = "JUMP|WITH|LOAD_SPECIAL|STORE_SUBSCR|STORE_SLICE"  # A `with` may switch autograd or autocast.


def children_called_alike(forward: object, children: set[str]) -> list[tuple[str, ...]]:
    """Returns the runs of calls `self.<child>(x)` between which nothing branches, and nothing else could touch x."""
    if not isinstance(forward, FunctionType):
        return []
    words = list(_words(forward))
    runs: list[list[str]] = []
    open_runs: dict[str, list[str]] = {}
    # Two variables may be one tensor if they share an origin. The arguments all share one, and "self" has none.
    origins = defaultdict(set, {name: {""} for name in signature(forward).parameters if name != "self"})
    loaded: set[str] = set()
    for index, (action, name) in enumerate(words):
        match words[max(index - 2, 0) : index + 2]:
            case [("LOAD", "self"), ("ATTRIBUTE", child), ("LOAD", _), ("CALL", "1")] if child in children:
                if name not in open_runs:
                    runs.append(open_runs.setdefault(name, []))
                open_runs[name].append(child)
            case _ if action == "BRANCH":
                open_runs.clear()
            case [*_, ("LOAD", _), ("ATTRIBUTE", "shape" | "size" | "dtype" | "device")]:
                pass
            case [*_, (following, _)] if action in ("LOAD", "STORE", "DELETE"):
                if action == "LOAD":
                    loaded |= origins[name]
                    open_runs = {x: run for x, run in open_runs.items() if not origins[x] & origins[name]}
                else:
                    origins[name] |= loaded | {name}
                    loaded = loaded if following == "STORE" else set()
                open_runs.pop(name, None)
    return [tuple(run) for run in runs if len(run) > 1]


def _words(forward: FunctionType) -> Iterator[tuple[str, str]]:
    """Spells the instructions alike for every version of Python."""
    for step in dis.get_instructions(forward):
        word = step.argrepr if step.opname == "BINARY_OP" else step.argval if step.opname in _ATTRIBUTES else ""
        if step.is_jump_target or re.search(_BRANCHES, step.opname) or re.fullmatch(r"\w+_|[-+*/]=", word):
            yield "BRANCH", ""
        if "_FAST" in step.opname or "_DEREF" in step.opname:
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from zip(re.findall("LOAD|STORE|DELETE", step.opname), names, strict=False)
        elif step.opname in _ATTRIBUTES:
            yield "ATTRIBUTE", step.argval
        elif step.opname not in _PASSING:
            yield step.opname, str(step.arg)
