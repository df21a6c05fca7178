"""Finds in a forward's bytecode which layers get one input."""

import dis
import re
from types import FunctionType

_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_PASSING = ("GET_ITER", "EXTENDED_ARG", "NOP")


def children_called_alike(forward: object, children: set[str]) -> list[tuple[str, ...]]:
    """Returns the runs of calls `self.<child>(x)` between which nothing branches, and nothing else touches x."""
    words: list[tuple[str, str]] = []
    for step in dis.get_instructions(forward) if isinstance(forward, FunctionType) else ():
        word = step.argrepr if step.opname == "BINARY_OP" else step.argval if step.opname in _ATTRIBUTES else ""
        # What is changed in place may be x under another name.
        is_write = step.opname in ("STORE_SUBSCR", "STORE_SLICE") or re.fullmatch(r"\w+_|[-+*/]=", word)
        if step.is_jump_target or "JUMP" in step.opname or is_write:
            words.append(("BRANCH", ""))
        if "_FAST" in step.opname or "_DEREF" in step.opname:
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            words += zip(re.findall("LOAD|STORE|DELETE", step.opname), names, strict=False)
        elif step.opname in _ATTRIBUTES:
            words.append(("ATTRIBUTE", step.argval))
        elif step.opname not in ("PRECALL", "PUSH_NULL", *_PASSING):
            words.append((step.opname, str(step.arg)))
    runs: list[list[str]] = []
    open_runs: dict[str, list[str]] = {}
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
            case _ if action in ("LOAD", "STORE", "DELETE"):
                open_runs.pop(name, None)
    return [tuple(run) for run in runs if len(run) > 1]
