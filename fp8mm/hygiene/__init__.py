"""Checks that shared libraries neither need nor shadow the CUDA driver, without loading them."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from fp8mm.hygiene._elf import require_binutils
from fp8mm.hygiene._file_types import CannotCheck
from fp8mm.hygiene._graph import DependencyGraph
from fp8mm.hygiene._report import Finding, Report, Skipped, Uninspected, printable
from fp8mm.hygiene._rules import findings_in
from fp8mm.hygiene._targets import NO_LIBRARY, Bundle, open_target

__all__ = ["MAX_UNPACKED_BYTES", "Finding", "Report", "Skipped", "Uninspected", "check"]

MAX_UNPACKED_BYTES = 8 * 2**30


def check(
    *targets: str | os.PathLike[str],
    strict: bool = False,
    allow: str | Iterable[str] = (),
    max_unpacked_bytes: int = MAX_UNPACKED_BYTES,
) -> Report:
    """Looks for CUDA symbols and dependencies in shared libraries and executables.

    Args:
        targets: Libraries, executables, folders, wheels, or names of installed packages. By default, fp8mm itself.
        strict: Also fail on runtime libraries (cudart, NVRTC, cuBLAS, ...), which are otherwise only noted.
        allow: Glob patterns. A finding does not fail if one matches its symbol, its needed library or its file.
        max_unpacked_bytes: A wheel that would unpack to more than this is refused.

    Returns:
        A report that is true only if everything could be checked and nothing fails. What could not be checked is
        listed in its `errors`, not raised, so that one bad file hides no finding in another. Files with nothing to
        check, such as linker scripts, are listed in `skipped`. It is an error if there are no others.
    """
    patterns = [allow] if isinstance(allow, str) else list(allow)
    _validate(targets, patterns, max_unpacked_bytes)
    report = Report(strict=strict)
    try:
        require_binutils()
    except CannotCheck as error:
        report.errors.append(str(error))
        return report

    targets = targets or (Path(__file__).parents[1],)
    for target in targets:
        with ExitStack() as cleanup:
            try:
                bundles = open_target(target, max_unpacked_bytes, cleanup)
            except (CannotCheck, OSError) as error:
                report.errors.append(f"{os.fspath(target)}: {error}")
                continue
            for bundle in bundles:
                _check_bundle(bundle, patterns, report)
    if not report.libraries and not report.errors:
        report.errors = [f"{os.fspath(target)}: {NO_LIBRARY}" for target in targets]
    report.errors = list(dict.fromkeys(map(printable, report.errors)))
    return report


def _validate(targets: Iterable[object], patterns: Iterable[object], max_unpacked_bytes: object) -> None:
    for target in targets:
        if not isinstance(target, str | os.PathLike):
            raise TypeError(
                f"each target must be a path or a package's name; got {target!r}. "
                "Pass several as separate arguments: check(*paths)."
            )
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"allow must hold glob patterns as strings, such as 'cuGL*'; got {pattern!r}.")
    if not isinstance(max_unpacked_bytes, int):
        raise TypeError(f"max_unpacked_bytes must be an int, such as 2**30; got {max_unpacked_bytes!r}.")


def _check_bundle(bundle: Bundle, patterns: list[str], report: Report) -> None:
    graph = DependencyGraph(bundle)
    report.errors += graph.errors
    report.uninspected += graph.uninspected
    report.skipped += graph.skipped
    symbols = (pair for library in graph.libraries for pair in library.elf.dynamic_symbols.items())
    exported = {name for name, linkage in symbols if linkage == "exported"}
    for library in graph.libraries:
        report.libraries.append(library.label)
        for finding in findings_in(library, exported):
            (report.allowed if _is_allowed(finding, patterns) else report.findings).append(finding)


def _is_allowed(finding: Finding, patterns: list[str]) -> bool:
    subjects = (finding.name, finding.file, os.path.basename(finding.file))
    return any(fnmatchcase(subject, printable(pattern)) for subject in subjects for pattern in patterns)
