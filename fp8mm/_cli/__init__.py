"""The `fp8mm` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

import fp8mm

COMMANDS: dict[str, str] = {
    "bench": "Check and time matmul on this machine, beside a baseline.",
    "check-symbols": "Check that shared libraries neither need nor shadow the CUDA driver.",
    "doctor": "Show the driver, the GPUs and the backend, and check that they work.",
}


def escape_unprintable() -> None:
    """A file's name may not fit the output's encoding. Python already escapes such characters on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    escape_unprintable()
    parser = argparse.ArgumentParser(prog="fp8mm", description=fp8mm.__doc__)
    parser.add_argument("--version", action="version", version=f"fp8mm {fp8mm.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
