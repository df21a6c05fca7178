"""`fp8mm check-symbols`: its options, output and exit codes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.child_process import child_environment
from support.planted import calling, plant, write_wheel

import fp8mm
from fp8mm._cli import main
from fp8mm.hygiene import check


@pytest.fixture(scope="module")
def leak(tmp_path_factory):
    return str(plant(tmp_path_factory.mktemp("command") / "leak.so", calling("cuInit", "cudaMalloc")))


@pytest.mark.parametrize(
    ("options", "exit_code", "summary"),
    [
        ([], 1, "Failed. Libraries checked: 1. Findings: 1 failing, 1 noted"),
        (["--allow", "cuInit"], 0, "Passed. Libraries checked: 1. Findings: 1 noted"),
        (["--allow", "cuInit", "--strict"], 1, "Failed. Libraries checked: 1. Findings: 1 failing, 1 allowed."),
        (
            ["--allow", "cuInit", "--allow", "cuda*", "--strict"],
            0,
            "Passed. Libraries checked: 1. Findings: 2 allowed.",
        ),
        (["missing/a.so"], 2, "Incomplete. Libraries checked: 1. Findings: 1 failing"),
    ],
)
def test_exit_code_and_summary(leak, capsys, options, exit_code, summary):
    assert main(["check-symbols", leak, *options]) == exit_code
    assert capsys.readouterr().out.splitlines()[-1].startswith(summary)


def test_failure_names_the_file_the_consequence_and_the_fix(leak, capsys):
    main(["check-symbols", leak])
    headline, consequence, fix, note, _ = capsys.readouterr().out.splitlines()
    assert headline == f"FAIL {leak}: undefined driver symbols: cuInit"
    assert "fails to load" in consequence
    assert "cuGetProcAddress" in fix
    assert note == f"note {leak}: undefined runtime symbols: cudaMalloc"


def test_json(leak, capsys):
    assert main(["check-symbols", "--json", leak]) == 1
    report = json.loads(capsys.readouterr().out)
    driver, runtime = report.pop("findings")
    assert report == {
        "exit_code": 1,
        "strict": False,
        "libraries": [leak],
        "allowed": [],
        "uninspected": [],
        "errors": [],
        "skipped": [],
    }
    assert "fails to load" in driver.pop("consequence")
    assert "cuGetProcAddress" in driver.pop("fix")
    assert driver == {
        "file": leak,
        "category": "driver",
        "kind": "undefined",
        "name": "cuInit",
        "through": [],
        "fails": True,
    }
    assert (runtime["name"], runtime["fails"]) == ("cudaMalloc", False)


def test_skipped_files_are_listed_beside_a_clean_verdict(tmp_path, capsys):
    plant(tmp_path / "libok.so.1")
    (tmp_path / "libok.so").write_text("INPUT(libok.so.1)")
    assert main(["check-symbols", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"skipped: {tmp_path}/libok.so is a linker script",
        "Clean. Libraries checked: 1. Findings: none. Files skipped: 1.",
    ]
    assert main(["check-symbols", "--json", str(tmp_path)]) == 0
    assert json.loads(capsys.readouterr().out)["skipped"] == [
        {"file": f"{tmp_path}/libok.so", "reason": "a linker script"}
    ]


@pytest.mark.parametrize(
    "settings",
    [{"PYTHONIOENCODING": "ascii"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}],
    ids=["ASCII output", "ASCII file names too"],
)
def test_name_that_the_output_cannot_encode_is_escaped(leak, tmp_path, settings):
    shutil.copy(leak, tmp_path / "é.so")
    write_wheel(tmp_path, {"ü.so": Path(leak).read_bytes()})
    command = [sys.executable, "-m", "fp8mm", "check-symbols", tmp_path]
    result = subprocess.run(command, env=child_environment() | settings, capture_output=True, encoding="ascii")
    assert (result.returncode, result.stderr) == (1, "")
    assert r"/\xe9.so: undefined driver symbols" in result.stdout
    assert r".whl/\xfc.so: undefined driver symbols" in result.stdout


def test_a_reader_that_stops_early_causes_no_traceback(leak):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fp8mm", "check-symbols", leak]
    with open(writer, "w") as closed:
        result = subprocess.run(command, env=child_environment(), stdout=closed, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


def test_long_list_is_abridged_only_in_text(tmp_path):
    report = check(plant(tmp_path / "many.so", calling(*(f"cuCall{index}" for index in range(10)))))
    assert "cuCall7 and 2 more" in str(report)
    assert len(report.as_dict()["findings"]) == 10


def test_size_limit_option(leak, tmp_path, capsys):
    wheel = Path(shutil.make_archive(tmp_path / "demo", "zip", Path(leak).parent)).rename(tmp_path / "demo.whl")
    assert main(["check-symbols", "--max-unpacked-bytes", "100", str(wheel)]) == 2
    assert "the limit is 100" in capsys.readouterr().out


def test_the_recipe_for_ci_runs_from_a_clone_with_nothing_built_or_installed(leak, tmp_path):
    root, clone = Path(__file__).parents[2], tmp_path / "fp8mm"
    for folder in ("fp8mm", "tools"):
        shutil.copytree(root / folder, clone / folder, ignore=shutil.ignore_patterns("*.so", "_cubins", "__pycache__"))
    (recipe,) = re.findall(r"run: python3 (.*)", (root / "docs" / "symbols.md").read_text())
    (tmp_path / "dist").mkdir()
    for library, status, verdict in (plant(tmp_path / "clean.so"), 0, "Clean."), (Path(leak), 1, "Failed."):
        write_wheel(tmp_path / "dist", {"a.so": library.read_bytes()})
        # These flags hide every installed package.
        command = f"{shlex.quote(sys.executable)} -I -S {recipe}"
        result = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (status, "")
        assert result.stdout.splitlines()[-1].startswith(verdict)


def test_fp8mm_itself_is_the_default_and_passes_strict():
    package = Path(fp8mm.__file__).parent
    command = [sys.executable, "-m", "fp8mm", "check-symbols", "--strict", "--json"]
    result = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert set(report["libraries"]) == {str(library) for library in package.rglob("*.so")}
    assert report["uninspected"] == report["skipped"] == []
