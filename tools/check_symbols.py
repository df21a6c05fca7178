"""Runs `fp8mm check-symbols` from a clone that is neither built nor installed. It needs only Python and binutils."""

import argparse
import sys
import types
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"this is Python {sys.version.split()[0]}, and the check needs 3.11 or later")
    # The checker is pure Python. An empty package in fp8mm's place keeps the compiled modules from being imported.
    package = sys.modules["fp8mm"] = types.ModuleType("fp8mm")
    package.__path__ = [str(Path(__file__).resolve().parents[1] / "fp8mm")]
    from fp8mm._cli import check_symbols, escape_unprintable

    escape_unprintable()
    check_symbols.add_arguments(parser)
    return check_symbols.run(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
