"""`fp8mm check-symbols`: its options, output and exit codes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.planted import calling, plant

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
        (["--allow", "cuInit"], 0, "Clean. Libraries checked: 1. Findings: 1 noted"),
        (["--allow", "cuInit", "--strict"], 1, "Failed. Libraries checked: 1. Findings: 1 failing, 1 allowed."),
        (["--allow", "cuInit", "--allow", "cuda*", "--strict"], 0, "Clean. Libraries checked: 1. Findings: 2 allowed."),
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


def test_long_list_is_abridged_only_in_text(tmp_path):
    report = check(plant(tmp_path / "many.so", calling(*(f"cuCall{index}" for index in range(10)))))
    assert "cuCall7 and 2 more" in str(report)
    assert len(report.as_dict()["findings"]) == 10


def test_size_limit_option(leak, tmp_path, capsys):
    wheel = Path(shutil.make_archive(tmp_path / "demo", "zip", Path(leak).parent)).rename(tmp_path / "demo.whl")
    assert main(["check-symbols", "--max-unpacked-bytes", "100", str(wheel)]) == 2
    assert "the limit is 100" in capsys.readouterr().out


def test_fp8mm_itself_is_the_default_and_passes_strict():
    package = Path(fp8mm.__file__).parent
    command = [sys.executable, "-m", "fp8mm", "check-symbols", "--strict", "--json"]
    result = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert set(report["libraries"]) == {str(library) for library in package.rglob("*.so")}
    assert report["uninspected"] == []
