"""Reads one shared library's symbols and dependencies with nm and readelf."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Linkage = Literal["undefined", "weak", "exported"]

_MAGIC = b"\x7fELF"
_ET_DYN = 3
_NM_LINKAGE: dict[str, Linkage] = {"U": "undefined", "w": "weak", "v": "weak"}
_NM_SYMBOL = re.compile(r"^(?P<name>[^@\s]+)\S* (?P<type>\S)", re.MULTILINE)
# The bracketed part is a processor-specific annotation, such as AArch64's [VARIANT_PCS].
_READELF_SYMBOL = re.compile(
    r"^ *\d+: .*? (?P<binding>GLOBAL|WEAK|UNIQUE) +\w+ +(?:\[.*?\] +)?(?P<section>\w+) (?P<name>[^@\s]+)", re.MULTILINE
)
_READELF_SEGMENT = re.compile(r"^ +(?:LOAD|DYNAMIC) +(0x\w+) +0x\w+ +0x\w+ +(0x\w+)", re.MULTILINE)


class CannotCheck(Exception):
    """Something could not be inspected. The message says why."""


@dataclass(frozen=True)
class Elf:
    soname: str | None
    needed: list[str]
    rpath: list[str]
    runpath: list[str]
    dynamic_symbols: dict[str, Linkage]
    defined_symbols: frozenset[str]  # Includes hidden ones; empty once stripped.


def require_binutils() -> None:
    missing = [tool for tool in ("nm", "readelf") if shutil.which(tool) is None]
    if missing:
        raise CannotCheck(f"{' and '.join(missing)} not found on PATH. Install binutils.")


def has_shared_object_header(path: Path) -> bool:
    header = _read_header(path)
    return (
        header.startswith(_MAGIC)
        and int.from_bytes(header[16:], "big" if header[5:6] == b"\2" else "little") == _ET_DYN
    )


def read_elf(path: Path) -> Elf:
    if not _read_header(path).startswith(_MAGIC):
        raise CannotCheck("not an ELF file.")
    headers = _run(path, "readelf", "--wide", "--file-header", "--program-headers", "--dynamic")
    _require_whole_segments(path, headers)
    if "(SYMTAB)" not in headers:
        raise CannotCheck("not a shared library: it has no dynamic symbol table.")

    # nm finds symbols through section headers. The loader does not need those, and they can be removed.
    has_sections = re.search(r"Start of section headers: +0 ", headers) is None
    dynamic_symbols = (_dynamic_symbols_by_nm(path) if has_sections else {}) or _dynamic_symbols_by_readelf(path)
    if not dynamic_symbols and not has_sections:
        raise CannotCheck("it has no section headers, and readelf finds no symbols. Check it before they are removed.")

    def entries(tag: str) -> list[str]:
        return re.findall(rf"^ *0x\w+ \({tag}\) [^\[\n]*\[(.*)\]$", headers, re.MULTILINE)

    def folders(tag: str) -> list[str]:
        return [folder for entry in entries(tag) for folder in entry.split(":") if folder]

    return Elf(
        soname=next(iter(entries("SONAME")), None),
        needed=entries("NEEDED"),
        rpath=folders("RPATH"),
        runpath=folders("RUNPATH"),
        dynamic_symbols=dynamic_symbols,
        defined_symbols=frozenset(name for name, _ in _nm(path, "--defined-only")) if has_sections else frozenset(),
    )


def _read_header(path: Path) -> bytes:
    """Returns the ELF header's identification and type fields."""
    if not path.is_file():  # Opening a pipe would block.
        raise CannotCheck("not a regular file, or a link to nothing.")
    with path.open("rb") as file:
        return file.read(18)


def _require_whole_segments(path: Path, headers: str) -> None:
    size = path.stat().st_size
    end = max((int(start, 16) + int(length, 16) for start, length in _READELF_SEGMENT.findall(headers)), default=0)
    if end > size:
        raise CannotCheck(f"truncated: its segments end at byte {end}, and it has {size} bytes.")


def _dynamic_symbols_by_nm(path: Path) -> dict[str, Linkage]:
    return {name: _NM_LINKAGE.get(letter, "exported") for name, letter in _nm(path, "--dynamic", "--extern-only")}


def _dynamic_symbols_by_readelf(path: Path) -> dict[str, Linkage]:
    listing = _run(path, "readelf", "--wide", "--use-dynamic", "--symbols")
    return {
        name: "exported" if section != "UND" else "weak" if binding == "WEAK" else "undefined"
        for binding, section, name in _READELF_SYMBOL.findall(listing)
    }


def _nm(path: Path, *options: str) -> list[tuple[str, str]]:
    """Returns each symbol's name, without its version, and its type letter."""
    return _NM_SYMBOL.findall(_run(path, "nm", "--portability", "--no-sort", *options))


def _run(path: Path, *command: str) -> str:
    result = subprocess.run(
        [*command, path.absolute()],  # A relative name could be taken for an option.
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        # Untranslated output, and no fetching of debug files.
        env={**os.environ, "LC_ALL": "C", "DEBUGINFOD_URLS": ""},
    )
    # readelf reports most damage on stderr and still exits with 0.
    if result.returncode != 0 or "readelf: Error:" in result.stderr:
        complaint = result.stderr.strip().partition("\n")[0] or f"{command[0]} exited with {result.returncode}"
        raise CannotCheck(f"truncated or damaged ({complaint}).")
    return result.stdout
