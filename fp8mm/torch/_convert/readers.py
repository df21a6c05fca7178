"""Finds in a model's bytecode how it uses its layers: which attributes it reads, and which layers get one input."""

import dis
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import TypeAlias

from torch import nn

# A chain of attributes. It starts with "self", or with "?" for any other value, and "*" stands for a subscript.
_Path: TypeAlias = tuple[str, ...]
_UNKNOWN = frozenset({("?",)})
# These methods build or restructure a model, so they have no part in running it.
_SETUP = re.compile(r"(^|_)(init\w*|reset|tie|resize\w*|prune|load|fuse|weight_norm|deepcopy|repr)(_|$)")
_PASSING = ("GET_ITER", "EXTENDED_ARG", "NOP")
# A loop over what these functions and methods return is a loop over their operands.
_ITERATING_FUNCTIONS = "enumerate", "zip", "reversed", "list", "tuple"
_ITERATING_METHODS = "values", "items", "children", "named_children"
_ITERATING = frozenset({("iterate",)})


def attribute_reads(model: nn.Module) -> dict[int, list[tuple[_Path, str]]]:
    """Maps the id of each module to the chains of attributes that are read from it, each with its reader's name."""
    reads = defaultdict(list)
    paths_by_class = {cls: list(_paths_of_class(cls)) for cls in {type(module) for module in model.modules()}}
    for module in model.modules():
        for (root, *path), reader in paths_by_class[type(module)]:
            # An unknown value may be any module below this one that has a child of the right name.
            for start in [module] if root == "self" else module.modules():
                for child, rest in _follow(start, tuple(path)):
                    reads[id(child)].append((rest, reader))
    return reads


def _follow(module: nn.Module, path: _Path) -> Iterator[tuple[nn.Module, _Path]]:
    """Yields the last module on the path, if that is a descendant, with what is left of the path."""
    if path[:2] == ("*", "*"):  # The first subscript may be a slice.
        yield from _follow(module, path[1:])
    for child in module._modules.values() if path[0] == "*" else [module._modules.get(path[0])]:
        if child is not None and len(path) > 1:
            if path[1] == "*" or path[1] in child._modules:
                yield from _follow(child, path[1:])
            else:
                yield child._modules.get("base_layer") or child, path[1:]  # peft's wrappers pass reads on.


def _paths_of_class(cls: type) -> Iterator[tuple[_Path, str]]:
    for base in cls.__mro__:
        # What these libraries read depends on their modules' settings, so convert has rules of its own for them.
        if base.__module__.startswith(("torch.nn.", "peft.", "fp8mm.", "builtins")):
            continue
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(function, FunctionType) and not _SETUP.search(name):
                for path in _paths_of_function(function):
                    if len(path) > 2:
                        yield path, f"{base.__name__}.{name}"


def _paths_of_function(function: FunctionType) -> set[_Path]:
    """A layer that is handed to a global function which reads some weight counts as read."""
    inner = inspect.unwrap(function)
    function = inner if isinstance(inner, FunctionType) else function
    paths = set(_paths_of_code(function.__code__))
    for name, arguments in _global_calls(function.__code__):
        callee = function.__globals__.get(name)
        if isinstance(callee, FunctionType) and any(
            path[:2] == ("?", "weight") for path in _paths_of_code(callee.__code__)
        ):
            paths |= {("self", argument, "weight") for argument in arguments}
    return paths


@cache
def _global_calls(code: CodeType) -> list[tuple[str, list[str]]]:
    """Returns each global name, with the attributes that are loaded between it and the next call."""
    calls: list[tuple[str, list[str]]] = []
    attributes: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            calls.append((step.argval, attributes := []))
        elif step.opname == "LOAD_ATTR":
            attributes.append(step.argval)
        elif step.opname.startswith("CALL"):
            attributes = []
    return calls


@cache
def _paths_of_code(code: CodeType, iterated: frozenset[_Path] = _UNKNOWN) -> set[_Path]:
    """Returns the longest chains of attributes. Jumps are ignored, since only the top of the stack has to be right.

    `iterated` is what a comprehension loops over, which its code gets as the variable ".0".
    """
    variables: dict[str, frozenset[_Path]] = defaultdict(lambda: _UNKNOWN, self=frozenset({("self",)}))
    variables[".0"] = iterated
    nested: dict[CodeType, frozenset[_Path] | None] = {}
    stack: list[frozenset[_Path]] = []
    found: list[frozenset[_Path]] = []

    def pop() -> frozenset[_Path]:
        return stack.pop() if stack else _UNKNOWN

    def extend(name: str) -> frozenset[_Path]:
        return frozenset((*path, name) for path in pop())

    follows_attribute = False
    for step in dis.get_instructions(code):
        operation = step.opname
        if isinstance(step.argval, CodeType):
            nested[step.argval] = None
        elif operation == "GET_ITER" and stack:
            nested |= {each: stack[-1] for each, paths in nested.items() if paths is None}
        if operation in ("PRECALL", *_PASSING):
            continue
        if is_attribute := operation in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(extend(step.argval))
            found[len(found) - follows_attribute :] = stack[-1:]
            stack += [_UNKNOWN] * dis.stack_effect(step.opcode, step.arg)
        elif "_FAST" in operation or operation in ("LOAD_DEREF", "STORE_DEREF"):
            # From Python 3.13 on, one instruction may load or store two variables.
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            for action, name in zip(re.findall("LOAD|STORE", operation), names, strict=False):
                if action == "LOAD":
                    stack.append(variables[name])
                else:
                    variables[name] = pop()
        elif operation == "BINARY_SUBSCR" or (operation == "BINARY_OP" and step.argrepr == "[]"):
            pop()
            stack.append(_elements(pop()))
        elif operation == "BINARY_SLICE":
            pop(), pop()
        elif operation == "LOAD_GLOBAL" and step.argval in _ITERATING_FUNCTIONS:
            stack += [_ITERATING] * dis.stack_effect(step.opcode, step.arg)
        elif operation in ("CALL", "CALL_KW"):
            stack.append(_result_of_call([pop() for _ in range(step.argval + 2 + (operation == "CALL_KW"))]))
        elif operation == "UNPACK_SEQUENCE":
            stack += [pop()] * step.argval
        elif operation == "SWAP" and len(stack) >= step.argval:
            stack[-1], stack[-step.argval] = stack[-step.argval], stack[-1]
        elif operation == "COPY":
            stack.append(stack[-step.argval] if len(stack) >= step.argval else _UNKNOWN)
        elif operation == "FOR_ITER":
            stack.append(_elements(stack[-1] if stack else _UNKNOWN))
        elif operation in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append(frozenset((*path, "[]") for _ in range(step.argval) for path in pop()))
        else:
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            for _ in range(-effect):
                pop()
            if effect <= 0 and operation.startswith(("CALL", "BINARY", "UNARY", "COMPARE", "BUILD", "UNPACK")):
                pop()
                effect = 1
            stack += [_UNKNOWN] * effect
        follows_attribute = is_attribute
    return set[_Path]().union(*found, *(_paths_of_code(each, paths or _UNKNOWN) for each, paths in nested.items()))


def _result_of_call(operands: list[frozenset[_Path]]) -> frozenset[_Path]:
    paths = frozenset[_Path]().union(*operands)
    if _ITERATING in operands:
        return paths - _ITERATING or _UNKNOWN
    return frozenset(path[:-1] for path in paths if path[-1] in _ITERATING_METHODS) or _UNKNOWN


def _elements(containers: frozenset[_Path]) -> frozenset[_Path]:
    """A path that ends with "[]" is a literal tuple or list that holds the rest of it."""
    return frozenset(path[:-1] if path[-1] == "[]" else path if path == ("?",) else (*path, "*") for path in containers)


def children_called_alike(forward: object, children: set[str]) -> list[tuple[str, ...]]:
    """Returns the runs of calls `self.<child>(x)` between which nothing branches, and nothing else touches x."""
    words: list[tuple[str, str]] = []
    for step in dis.get_instructions(forward) if isinstance(forward, FunctionType) else ():
        if step.is_jump_target or "JUMP" in step.opname:
            words.append(("BRANCH", ""))
        if "_FAST" in step.opname or "_DEREF" in step.opname:
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            words += zip(re.findall("LOAD|STORE|DELETE", step.opname), names, strict=False)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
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
