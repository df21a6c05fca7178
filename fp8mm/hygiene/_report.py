"""The result of a check, as data, as JSON and in words."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from fp8mm.hygiene._names import Category

Kind = Literal["undefined", "weak", "exported", "needed", "static", "stubs"]

_NAMES_SHOWN = 8


class _Advice(NamedTuple):
    title: str
    consequence: str
    fix: str


_LOOK_UP = (
    "Get each function at run time: libcuda's from cuGetProcAddress, at a pinned version "
    "(fp8mm.driver.entry_point does), and any other from dlsym."
)
_LOAD_LATE = "Use the driver API instead, or dlopen the library on first use."
_UNLINKED = _Advice(
    "undefined symbols that nvcc generates",
    "No library of CUDA's defines these, so the library fails to load or crashes on every machine.",
    "Link every object that nvcc made, and the result of `nvcc -dlink` if any was compiled with -rdc=true or -dc.",
)
_ADVICE: dict[tuple[Category, Kind], _Advice] = {
    ("driver", "undefined"): _Advice(
        "undefined driver symbols",
        "Unless the driver's library is linked or already loaded, the library fails to load or dies at the call; "
        "so it does on a driver that predates the function.",
        _LOOK_UP,
    ),
    ("driver", "weak"): _Advice(
        "weak undefined driver symbols",
        "The library loads, but unless the driver's library was loaded first these stay NULL, and a call crashes.",
        _LOOK_UP,
    ),
    ("driver", "exported"): _Advice(
        "exported driver symbols",
        "They shadow the driver's functions: other libraries in the process can bind to these instead.",
        "Rename them, or hide them with static, -fvisibility=hidden or a version script.",
    ),
    ("driver", "needed"): _Advice(
        "needs the driver library",
        "The library fails to load on a machine with no NVIDIA driver.",
        "Drop the flag that links it, such as -lcuda, -lnvidia-ml or -Wl,-F, and dlopen it on first use.",
    ),
    ("runtime", "undefined"): _Advice(
        "undefined runtime symbols",
        "The library works only beside a CUDA runtime library of the matching major version.",
        _LOAD_LATE,
    ),
    ("runtime", "weak"): _Advice(
        "weak undefined runtime symbols",
        "The library loads, but unless the runtime library was loaded first these stay NULL, and a call crashes.",
        _LOAD_LATE,
    ),
    ("runtime", "exported"): _Advice(
        "exported runtime symbols",
        "They shadow the runtime library's functions: other libraries in the process can bind to these instead.",
        "Hide them with -Wl,--exclude-libs,ALL or a version script, or rename them.",
    ),
    ("runtime", "needed"): _Advice(
        "needs runtime libraries",
        "The library fails to load unless these are bundled or installed, which ties it to one CUDA major version.",
        _LOAD_LATE,
    ),
    ("runtime", "static"): _Advice(
        "contains a static cudart",
        "The library carries a CUDA runtime of its own, which refuses drivers of an older major version.",
        "Use the driver API, and link with -cudart none.",
    ),
    ("runtime", "stubs"): _Advice(
        "searches the toolkit's stubs",
        "Where that folder exists, the loader can take a stub for the real library, and every call to it fails.",
        "Give the folder to the linker with -L or -Wl,-rpath-link, and not with -Wl,-rpath.",
    ),
    ("build", "undefined"): _UNLINKED,
    ("build", "weak"): _UNLINKED,
}


@dataclass(frozen=True)
class Finding:
    """One CUDA symbol or library that `file` depends on or exports."""

    file: str
    category: Category
    kind: Kind
    name: str
    through: tuple[str, ...] = ()  # For an indirect need, these are the libraries between `file` and `name`.

    @property
    def consequence(self) -> str:
        return _ADVICE[self.category, self.kind].consequence

    @property
    def fix(self) -> str:
        return _ADVICE[self.category, self.kind].fix


@dataclass(frozen=True)
class Uninspected:
    """A dependency that was not found or not readable, and so may need the driver unseen."""

    name: str
    needed_by: str


@dataclass(frozen=True)
class Skipped:
    """A file that has nothing to check. `reason` says what it is, such as "a linker script"."""

    file: str
    reason: str


@dataclass
class Report:
    """What `check` saw. It is true when the check passed, and prints as the command does."""

    strict: bool
    libraries: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    allowed: list[Finding] = field(default_factory=list)
    uninspected: list[Uninspected] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def failures(self) -> list[Finding]:
        """The findings that fail the check."""
        return [finding for finding in self.findings if self._fails(finding.category)]

    @property
    def exit_code(self) -> int:
        """It is 0 if the check passed, 1 if a finding fails it, and 2 if anything could not be checked."""
        return 2 if self.errors else 1 if self.failures else 0

    def __bool__(self) -> bool:
        return self.exit_code == 0

    def as_dict(self) -> dict[str, Any]:
        """Returns what `--json` prints."""

        def describe(finding: Finding, fails: bool) -> dict[str, Any]:
            return {**asdict(finding), "fails": fails, "consequence": finding.consequence, "fix": finding.fix}

        return {
            "exit_code": self.exit_code,
            **asdict(self),
            "findings": [describe(finding, self._fails(finding.category)) for finding in self.findings],
            "allowed": [describe(finding, False) for finding in self.allowed],
        }

    def __str__(self) -> str:
        skipped = (f"skipped: {skip.file} is {skip.reason}" for skip in self.skipped)
        errors = (f"could not check: {error}" for error in self.errors)
        return "\n".join([*self._finding_lines(), *self._uninspected_lines(), *skipped, *errors, self._summary()])

    def _fails(self, category: Category) -> bool:
        return self.strict or category != "runtime"

    def _finding_lines(self) -> Iterator[str]:
        groups: dict[tuple[str, Category, Kind], list[str]] = defaultdict(list)
        for finding in self.findings:
            chain = f" (through {' -> '.join(finding.through)})" if finding.through else ""
            groups[finding.file, finding.category, finding.kind].append(finding.name + chain)
        for (file, category, kind), names in groups.items():
            advice = _ADVICE[category, kind]
            yield f"{'FAIL' if self._fails(category) else 'note'} {file}: {advice.title}: {_abridge(names)}"
            if self._fails(category):
                yield f"     {advice.consequence}"
                yield f"     Fix: {advice.fix}"

    def _uninspected_lines(self) -> Iterator[str]:
        users: dict[str, list[str]] = defaultdict(list)
        for dependency in self.uninspected:
            users[dependency.name].append(dependency.needed_by)
        for name, files in sorted(users.items()):
            yield f"not inspected: {name}, needed by {_abridge(files, shown=1)}"

    def _summary(self) -> str:
        failures = len(self.failures)
        counts = {
            "failing": failures,
            "noted (these fail under --strict)": len(self.findings) - failures,
            "allowed": len(self.allowed),
        }
        findings = ", ".join(f"{count} {what}" for what, count in counts.items() if count) or "none"
        verdict = ("Passed" if self.findings or self.allowed else "Clean", "Failed", "Incomplete")[self.exit_code]
        skipped = f" Files skipped: {len(self.skipped)}." if self.skipped else ""
        return f"{verdict}. Libraries checked: {len(self.libraries)}. Findings: {findings}.{skipped}"


def printable(text: str) -> str:
    """Spells out the bytes of a name that are not UTF-8. Python holds them as surrogates, which cannot be written."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _abridge(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
