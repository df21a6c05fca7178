"""Replaces the model in a folder wholly, or not at all."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(\.[^.]+?)?(?:-\d+-of-\d+)?\.safetensors(?:\.index(\.[^.]+)?\.json)?")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder of the same name and file system, whose files move into `folder` if nothing fails."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new" / folder.resolve().name, work / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        yield new
        # The configuration leaves first and comes last, so a process that is killed leaves no mixture that loads.
        written = sorted((each.relative_to(new) for each in new.rglob("*") if each.is_file()), key=_is_config)
        replaced = [
            name for name in dict.fromkeys([*written[::-1], *_outdated(folder, new)]) if (folder / name).exists()
        ]
        for move in [(folder / name, old / name) for name in replaced] + [
            (new / name, folder / name) for name in written
        ]:
            moves.append(move)
            move[1].parent.mkdir(parents=True, exist_ok=True)
            move[0].replace(move[1])
    except BaseException:
        for source, target in reversed(moves):
            if target.exists() or target.is_symlink():
                target.replace(source)
        shutil.rmtree(work)  # If undoing fails, this is not reached, and the old files survive.
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        raise
    shutil.rmtree(work)


def holds_quantized(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and b'"quantization_config"' in (folder / _CONFIG).read_bytes()


def _is_config(name: Path) -> bool:
    return name == Path(_CONFIG)


def _outdated(folder: Path, new: Path) -> list[Path]:
    """Returns the files that a loader would take for parts of the new model, or prefer to them."""
    if not (variants := {*_weight_files(new).values()}):
        return []
    files = _weight_files(folder)
    if (others := [name for name in files if files[name] not in variants]) and _format(folder) != _format(new):
        raise ValueError(f"{folder} holds {others[0]}, which the new {_CONFIG} would misdescribe. Use another folder.")
    return [*files.keys() - others, Path("hf_quant_config.json")]


def _weight_files(folder: Path) -> dict[Path, str | None]:
    """Maps each file of weights, and each index of shards, to its variant."""
    matches = filter(None, (_WEIGHTS.fullmatch(file.name) for file in folder.iterdir()))
    return {Path(match[0]): match[1] or match[2] for match in matches}


def _format(folder: Path) -> object:
    file = folder / _CONFIG
    return json.loads(file.read_bytes()).get("quantization_config") if file.exists() else None
