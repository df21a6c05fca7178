"""Shows what the vLLM plug-in has fused, from the calls that compiled code makes."""

import collections
import contextlib
from unittest import mock

from fp8mm._ops import operations


def fused_into(arguments):
    names = [name for name in ("addend", "rms_weight") if arguments.get(name) is not None]
    return " ".join(filter(None, [*names, arguments.get("activation")]))


@contextlib.contextmanager
def direct_products():
    """Counts the linear layers that run, by what is fused into them. It misses any that go through the dispatcher."""
    seen = collections.Counter()

    def counted(function):
        def call(**arguments):
            seen[fused_into(arguments)] += 1
            return function(**arguments)

        return call

    functions = {name: counted(getattr(operations, name)) for name in ("linear", "add_and_linear")}
    with mock.patch.multiple(operations, **functions):
        yield seen
