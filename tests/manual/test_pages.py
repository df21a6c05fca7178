"""Runs each page's Python blocks in order, as one program. Signatures and formulas belong in `text` blocks."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.frameworks import GPU_KINDS, HOST_KINDS, kind_named
from support.stand_in import with_stand_in
from support.tiny_hub import save_tiny_model

import fp8mm

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.M | re.S)
HUB_NAME = re.compile(r'from_pretrained\(\s*"([\w.-]+/[\w.-]+)"')
# The README's test command installs none of these.
OPTIONAL = {"accelerate", "cupy", "flax", "jax", "optax", "peft", "safetensors", "torch", "transformers", "vllm"}


def run_blocks(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # A traceback then shows the page's own line.
        exec(compile(lines_before + block[1], page, "exec"), names)


@with_stand_in()
def run_blocks_on_the_stand_in(page):
    run_blocks(page)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_a_page_s_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in set(HUB_NAME.findall(page.read_text("utf-8"))):
        save_tiny_model(tmp_path / name)  # transformers takes a folder of that name before it asks the hub.
    try:
        run_blocks(page)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"the rest of the page needs {error.name!r}")
    except fp8mm.DriverError:
        if fp8mm.is_available():
            raise
        run_blocks_on_the_stand_in(page=page)


@pytest.mark.parametrize("kind_name", HOST_KINDS + GPU_KINDS)
def test_the_readme_s_first_result_is_as_near_as_it_says(kind_name):
    kind, example = kind_named(kind_name), BLOCK.search((ROOT / "README.md").read_text("utf-8"))[1]
    example, replaced = re.subn(r"np\.random\.randn(\(.*?\))", r"move(np.random.randn\1)", example)
    assert replaced == 2
    np.random.seed(0)
    names, errors = {"move": kind.move}, []
    for line in example.splitlines():
        exec(line, names)
        if "y" in names:
            exact = kind.fetch(names["x"]) @ kind.fetch(names["weight"]).T
            errors.append(np.linalg.norm(kind.fetch(names.pop("y")) - exact) / np.linalg.norm(exact))
    assert errors == pytest.approx([0.037, 0.037], abs=0.001)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
